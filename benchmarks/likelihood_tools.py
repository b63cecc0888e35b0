"""Ways to fit a likelihood. Each imports its library, then returns the call from data to estimates and errors."""

import warnings

import numpy as np


def find_model(name):
    import jax

    from benchmarks.models import MODELS

    jax.config.update("jax_enable_x64", True)
    return MODELS[name]


def by_mlestat(name, columns):
    import mlestat as ml

    model = find_model(name)

    def fit(data):
        result = ml.mle(model.loglik, data, model.init(columns))
        return np.hstack([np.ravel(leaf) for leaf in result.params.values()]), np.sqrt(np.diag(result.cov))

    return fit


def flat_total(name, columns):
    import jax
    from jax.flatten_util import ravel_pytree

    model = find_model(name)
    start, unravel = ravel_pytree(model.init(columns))
    return np.asarray(start), lambda theta, data: jax.vmap(model.loglik, (None, 0))(unravel(theta), data).sum()


def _errors(information):
    return np.sqrt(np.diag(np.linalg.inv(information)))


def by_jax_newton(name, columns):
    """Jitted `jax.hessian` over all rows, with step halving on the value alone."""
    import jax

    start, total = flat_total(name, columns)
    value_at = jax.jit(total)
    derivatives = jax.jit(lambda *at: (*jax.value_and_grad(total)(*at), jax.hessian(total)(*at)))

    def fit(data):
        data, theta = jax.device_put(data), start
        for _ in range(200):
            value, gradient, hessian = jax.device_get(derivatives(theta, data))
            eigenvalues, vectors = np.linalg.eigh(-hessian)
            step = vectors @ (gradient @ vectors / np.abs(eigenvalues))
            if gradient @ step < 1e-8:
                break
            while not value_at(theta + step, data) >= value - 1e-12 * abs(value):
                step = step / 2
            theta = theta + step
        return theta, _errors(-hessian)

    return fit


def by_optimistix(name, columns):
    import jax
    import optimistix

    start, total = flat_total(name, columns)

    @jax.jit
    def solve(data):
        rows = len(jax.tree.leaves(data)[0])
        cost = lambda theta, data: -total(theta, data) / rows
        theta = optimistix.minimise(cost, optimistix.BFGS(1e-7, 1e-7), start, data, max_steps=2000).value
        return theta, jax.hessian(total)(theta, data)

    def fit(data):
        theta, hessian = jax.device_get(solve(data))
        return theta, _errors(-hessian)

    return fit


def by_statsmodels(name, _):
    import statsmodels.api as sm

    model = {"logit": sm.Logit, "probit": sm.Probit, "poisson": sm.Poisson}[name]

    def fit(data):
        result = model(data["y"], data["x"], check_rank=False).fit(disp=False)
        return result.params, result.bse

    return fit


def _canonical_errors(name, x, beta):
    mean = np.exp(x @ beta)
    return _errors((x * (mean / (1 + mean) ** 2 if name == "logit" else mean)[:, None]).T @ x)


def by_glum(name, _):
    from glum import GeneralizedLinearRegressor

    def fit(data):
        family = "binomial" if name == "logit" else name
        model = GeneralizedLinearRegressor(family=family, alpha=0, fit_intercept=False, gradient_tol=1e-6)
        beta = model.fit(data["x"], data["y"]).coef_
        return beta, _canonical_errors(name, data["x"], beta)

    return fit


def by_sklearn(name, _, solver):
    from sklearn.linear_model import LogisticRegression, PoissonRegressor

    warnings.simplefilter("ignore", FutureWarning)

    def fit(data):
        options = {"fit_intercept": False, "solver": solver, "tol": 1e-6, "max_iter": 1000}
        model = LogisticRegression(C=np.inf, **options) if name == "logit" else PoissonRegressor(alpha=0, **options)
        beta = model.fit(data["x"], data["y"]).coef_.ravel()
        return beta, _canonical_errors(name, data["x"], beta)

    return fit


def by_torch_irls(_, columns):
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"

    def fit(data):
        x, y = (torch.as_tensor(data[name], device=device) for name in "xy")
        beta = torch.zeros(columns, dtype=x.dtype, device=device)
        for _ in range(50):
            mean = torch.sigmoid(x @ beta)
            gradient, information = (y - mean) @ x, (x * (mean * (1 - mean))[:, None]).T @ x
            step = torch.linalg.solve(information, gradient)
            beta += step
            if gradient @ step < 1e-8:
                break
        return beta.cpu().numpy(), _errors(information.cpu().numpy())

    return fit


def upload(tool, data):
    """The data on the card, in the form that this tool takes."""
    if tool.startswith("PyTorch"):
        import torch

        return {name: torch.as_tensor(values, device="cuda") for name, values in data.items()}
    import jax

    return jax.block_until_ready(jax.device_put(data))
