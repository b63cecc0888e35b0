# Writes r_values.json, the numbers from R against which inference is tested: Rscript r_values.R
library(sandwich); library(pscl); library(brglm2); library(MASS); library(jsonlite)
tight <- glm.control(epsilon = 1e-15, maxit = 200)
errors <- function(v) unname(sqrt(diag(v)))
values <- list(versions = lapply(list(sandwich = "sandwich", pscl = "pscl", brglm2 = "brglm2"),
                                 function(name) as.character(packageVersion(name))))

data(PetersenCL)
line <- lm(y ~ x, PetersenCL)
values$two_way <- errors(vcovCL(line, ~ firm + year, type = "HC0", cadjust = TRUE, multi0 = FALSE))

series <- lm(y ~ price.index + income.level, freeny)
kernels <- list(bartlett = "Bartlett", parzen = "Parzen", quadratic_spectral = "Quadratic Spectral")
values$kernels <- lapply(kernels, function(k)
  errors(kernHAC(series, kernel = k, bw = 4, prewhite = 0, adjust = FALSE, tol = 1e-12)))
# These weights make each score count alike, whatever its units.
alike <- apply(estfun(series), 2, function(score) {
  model <- ar(score, order.max = 1, aic = FALSE, method = "ols")
  (1 - model$ar[1])^4 / model$var.pred[1]^2
})
values$bandwidths <- lapply(kernels, function(k) bwAndrews(series, kernel = k, prewhite = 0, weights = alike))
values$automatic <- lapply(setNames(names(kernels), names(kernels)), function(k)
  errors(kernHAC(series, kernel = kernels[[k]], bw = values$bandwidths[[k]], prewhite = 0, adjust = FALSE, tol = 1e-12)))

inflated <- zeroinfl(art ~ kid5 + ment | 1, bioChemists, control = zeroinfl.control(reltol = 1e-15))
spread <- glm.nb(art ~ kid5 + ment, bioChemists, control = glm.control(epsilon = 1e-12, maxit = 200))
printed <- grep("^(Raw|AIC|BIC)", capture.output(vuong(inflated, spread, digits = 10)), value = TRUE)
values$vuong <- as.numeric(sapply(strsplit(printed, " +"), `[`, 2))

flowers <- transform(iris, y = Species == "setosa")
values$firth <- lapply(list(logit = "logit", probit = "probit"), function(link) {
  fit <- glm(y ~ Sepal.Length + Sepal.Width, binomial(link), flowers, method = "brglmFit",
             type = "MPL_Jeffreys", epsilon = 1e-11, maxit = 5000, slowit = 0.3)
  list(params = unname(coef(fit)), se = errors(vcov(fit)))
})
write_json(values, "r_values.json", digits = 12, auto_unbox = TRUE, pretty = TRUE)
