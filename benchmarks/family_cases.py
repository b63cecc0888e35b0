"""Family fits beside `scipy.stats`, whose estimates get their errors from the closed-form information."""

import numpy as np

from benchmarks.harness import Case

ROWS = 10**7


def by_mlestat(name):
    def tool():
        import mlestat as ml

        def fit(data):
            result = getattr(ml.families, name).fit(data["x"])
            return list(result.params.values()), list(result.se.values())

        return fit

    return tool


def with_errors(estimates, information, data):
    return estimates, np.sqrt(np.linalg.inv(information).diagonal() / len(data["x"]))


def normal_by_scipy():
    from scipy import stats

    def fit(data):
        mean, sd = stats.norm.fit(data["x"])
        return with_errors([mean, sd], np.diag([1, 2]) / sd**2, data)

    return fit


def gamma_by_scipy():
    from scipy import special, stats

    def fit(data):
        shape, _, scale = stats.gamma.fit(data["x"], floc=0)
        information = [[special.polygamma(1, shape), 1 / scale], [1 / scale, shape / scale**2]]
        return with_errors([shape, scale], information, data)

    return fit


def beta_by_scipy():
    from scipy import special, stats

    def fit(data):
        shapes = stats.beta.fit(data["x"], floc=0, fscale=1)[:2]
        return with_errors(shapes, np.diag(special.polygamma(1, shapes)) - special.polygamma(1, sum(shapes)), data)

    return fit


def case(name, draw, peer):
    tools = {"mlestat": by_mlestat(name), "scipy.stats": peer}
    return Case(f"The {name} family, {ROWS:,} rows", lambda random: {"x": draw(random)}, tools, 3)


CASES = {
    "normal-family": case("normal", lambda random: random.normal(5, 2, ROWS), normal_by_scipy),
    "gamma-family": case("gamma", lambda random: random.gamma(2.5, 3, ROWS), gamma_by_scipy),
    "beta-family": case("beta", lambda random: random.beta(2, 5, ROWS), beta_by_scipy),
}
