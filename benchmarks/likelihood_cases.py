"""Single likelihood fits: against whom they are timed, and the ratio to reach."""

from functools import partial

import numpy as np

from benchmarks import likelihood_tools as tools
from benchmarks.harness import Case

GLM_PEERS = {
    "glum": tools.by_glum,
    "scikit-learn Newton": partial(tools.by_sklearn, solver="newton-cholesky"),
    "scikit-learn L-BFGS": partial(tools.by_sklearn, solver="lbfgs"),
    "statsmodels": tools.by_statsmodels,
}
JAX_PEERS = {"plain JAX Newton": tools.by_jax_newton, "optimistix BFGS": tools.by_optimistix}
TORCH = {"PyTorch IRLS": tools.by_torch_irls}


def likelihood(title, name, rows, columns, peers, target, arrange=lambda data: data, **options):
    simulate = lambda random: arrange(tools.find_model(name).simulate(random, rows, columns))
    bound = {tool: partial(make, name, columns) for tool, make in {"mlestat": tools.by_mlestat, **peers}.items()}
    return Case(f"{title}, {rows:,} rows" if rows > 1 else title, simulate, bound, target, **options)


def sorted_column_major(data):
    order = np.lexsort((data["x"][:, 1], data["y"]))
    return {"x": np.asfortranarray(data["x"][order]), "y": data["y"][order]}


ON_CARD = {"device": "gpu", "upload": tools.upload}
CASES = {
    "logit": likelihood("Logit, 50 columns", "logit", 10**6, 50, GLM_PEERS, 4),
    "logit-sorted": likelihood(
        "Logit, 30 columns, sorted and column-major", "logit", 700_000, 30, GLM_PEERS, 4, sorted_column_major
    ),
    "poisson": likelihood("Poisson, 20 columns", "poisson", 400_000, 20, GLM_PEERS | JAX_PEERS, 5),
    "probit": likelihood(
        "Probit, 25 columns", "probit", 200_000, 25, {"statsmodels": tools.by_statsmodels} | JAX_PEERS, 5
    ),
    "zinb": likelihood("Zero-inflated negative binomial, 41 parameters", "zinb", 500_000, 20, JAX_PEERS, 25),
    "tobit": likelihood("Tobit, 11 parameters", "tobit", 10**5, 10, JAX_PEERS, 5),
    "weibull": likelihood("Censored Weibull, 9 parameters", "weibull", 300_000, 8, JAX_PEERS, 5),
    "multinomial": likelihood("Multinomial logit, 40 parameters", "multinomial", 10**5, 10, JAX_PEERS, 5),
    "conditional": likelihood("Conditional logit, 12 parameters", "conditional", 10**5, 12, JAX_PEERS, 5),
    "mixture": likelihood("Normal mixture, 5 parameters", "mixture", 10**6, 0, JAX_PEERS, 2),
    "curve": likelihood("Nonlinear curve, 5 parameters", "curve", 10**6, 0, JAX_PEERS, 2),
    "logit-wide": likelihood("Logit, 300 columns", "logit", 20_000, 300, GLM_PEERS, 2),
    "items": likelihood("Item response by quadrature, 40 parameters", "items", 4000, 20, JAX_PEERS, 2),
    "garch": likelihood("GARCH, 4 parameters, 5,000 periods", "garch", 1, 5000, JAX_PEERS, 2),
    "gpu-logit": likelihood("Logit, 50 columns, on the card", "logit", 10**7, 50, TORCH, 2.5, **ON_CARD),
    "gpu-upload": likelihood("Logit, 50 columns, from NumPy", "logit", 10**7, 50, TORCH, 2.5, device="gpu"),
    "gpu-zinb": likelihood(
        "Zero-inflated negative binomial, on the card",
        *("zinb", 5 * 10**6, 20, {"plain JAX Newton": tools.by_jax_newton}, 10),
        **ON_CARD,
    ),
}
