"""The result of a test, and the distributions behind its p-value."""

from dataclasses import dataclass, field

import jax
import numpy as np

from mlestat.numerics.arrays import Array, is_traced

_CONE_DRAWS = 20_000


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class TestResult:
    """`distribution` names the law from which `pvalue` was taken."""

    statistic: Array
    pvalue: Array
    df: float = field(metadata={"static": True})
    name: str = field(metadata={"static": True})
    distribution: str = field(metadata={"static": True})
    note: str = field(default="", metadata={"static": True})

    __test__ = False  # for pytest, which would collect it by its name

    @classmethod
    def chi_square(cls, name: str, statistic: Array, df: float, denominator: Array = np.inf) -> "TestResult":
        """With a finite `denominator`, as for clusters, the statistic over its df is referred to F."""
        law = f"chi-square with {df:.4g} df"
        if not np.isinf(denominator).all():
            law = f"F({df}, {denominator:g}) for the statistic over {df}" if not np.ndim(denominator) else "F"
        return cls(statistic, upper_tail(statistic, df, denominator), df, name, law)

    @property
    def brief(self) -> str:
        return f"{self.statistic:.4g}, p = {self.pvalue:.4g} ({self.distribution})"

    def __repr__(self) -> str:
        if np.ndim(self.statistic) or is_traced(self.statistic):
            return f"{self.name} ({self.distribution})\nstatistic {self.statistic}\npvalue {self.pvalue}"
        return f"{self.name}: {self.brief}" + f"\n{self.note}" * bool(self.note)


def upper_tail(statistic: Array, df: float, denominator: Array = np.inf) -> Array:
    if is_traced(statistic):
        from mlestat import special

        if np.isinf(denominator):
            return special.gammaincc(df / 2, statistic / 2)
        return special.betainc(denominator / 2, df / 2, denominator / (denominator + statistic))
    from scipy.special import chdtrc, fdtrc

    statistic = np.maximum(statistic, 0)
    return np.where(np.isinf(denominator), chdtrc(df, statistic), fdtrc(df, denominator, statistic / df))[()]


def nearest_in_cone(values: np.ndarray, covariance: np.ndarray, signs: np.ndarray) -> tuple[float, int]:
    """The squared distance from values to where those with a sign have that sign, and how many are then not zero."""
    from scipy.optimize import nnls

    bound = signs != 0
    whitening = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(bound, bound)])) * signs[bound]
    solution, distance = nnls(whitening, whitening @ (values * signs)[bound])
    return distance**2, int(np.count_nonzero(solution))


def boundary_test(
    name: str, statistic: float, covariance: np.ndarray, signs: np.ndarray, denominator: float = np.inf
) -> TestResult:
    """For a null that puts the elements with a sign on an edge, from which they can move only that way."""
    edges, inner = np.count_nonzero(signs), np.count_nonzero(signs == 0)
    own = (covariance * signs * signs[:, None])[np.ix_(signs != 0, signs != 0)]
    if edges == 1:
        shares = np.array([0.5, 0.5])
    elif edges == 2:
        both = 0.25 + np.arcsin(own[0, 1] / np.sqrt(own[0, 0] * own[1, 1])) / (2 * np.pi)
        shares = np.array([0.5 - both, 0.5, both])
    else:
        draws = np.random.default_rng(0).standard_normal((_CONE_DRAWS, edges)) @ np.linalg.cholesky(own).T
        shares = np.bincount([nearest_in_cone(draw, own, np.ones(edges))[1] for draw in draws], minlength=edges + 1)
        shares = shares / _CONE_DRAWS
    tails = [
        upper_tail(statistic, df, denominator) if df else float(statistic <= 0) for df in inner + np.arange(edges + 1)
    ]
    law = f"a mixture of chi-squares with {inner} to {inner + edges} df, as the null is on a boundary"
    return TestResult(statistic, float(shares @ tails), signs.size, name, law)
