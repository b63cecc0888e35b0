"""Where an observation lives, and how to sum or integrate over it."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from mlestat.errors import InputError
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.numerics.integrand import Integrand, capture
from mlestat.numerics.panels import FARTHEST, Continuum, Counts
from mlestat.numerics.quadrature import Fault, Rule, adaptive_rule, finite_rule
from mlestat.precision import require_float64

PointFunction = Callable[[Any], Any]

TOLERANCE = 1e-7

_CAUSES = {
    Fault.NO_MASS: "no mass was found: log_density is -inf or NaN at every point tried. Check its "
    "parameters. If it lives on a narrow range, declare that with Support.interval.",
    Fault.INFINITE_DENSITY: "log_density is +inf at some point, through a pole or an overflow.",
    Fault.DIVERGES: "the integral diverges: the density does not fall off towards an end of the support. "
    "Check that its parameters are in their domain.",
    Fault.PROBE_DIVERGES: "the expectation does not exist: the function grows at least as fast as the "
    "density falls off towards an end of the support.",
    Fault.PROBE_NOT_FINITE: "the function is NaN or infinite where the density has mass, or the expectation "
    "does not exist.",
    Fault.UNRESOLVED: "the integrand could not be resolved. It may have a pole, or too many peaks or jumps.",
}


@dataclass(frozen=True, repr=False)
class Support:
    """The set of values that an observation can take. It finds the mass of a density wherever that lies.

    Use `Support.real`, `Support.positive`, `Support.counts`, `Support.interval` or `Support.values`.

    >>> mean = Support.real.expectation(lambda x: x, lambda x: -0.5 * (x - 1e6) ** 2)
    >>> round(float(mean), 6)
    1000000.0
    """

    _domain: Continuum | Counts | tuple

    real: ClassVar["Support"]
    positive: ClassVar["Support"]
    counts: ClassVar["Support"]

    @classmethod
    def interval(cls, lower: float, upper: float) -> "Support":
        """The numbers from `lower` to `upper`. Either may be infinite.

        >>> Support.interval(0, math.inf)
        Support.positive
        """
        try:
            lower, upper = float(lower), float(upper)
        except (TypeError, ValueError) as error:
            raise InputError(f"The ends of an interval must be fixed numbers, not {lower!r} and {upper!r}.") from error
        size = max((abs(end) for end in (lower, upper) if math.isfinite(end)), default=0.0)
        if not lower < upper:
            raise InputError(f"An interval needs lower < upper, but got {lower} and {upper}.")
        if size > FARTHEST / 1e10 or upper - lower < max(1e-12 * size, 1 / FARTHEST):
            raise InputError(
                f"The interval from {lower} to {upper} is too narrow or too far out for float64. Shift or "
                "rescale the variable, or use inf for an open end."
            )
        return cls(Continuum(lower, upper))

    @classmethod
    def values(cls, values: Any) -> "Support":
        """A finite set of numbers, or of vectors given as rows.

        >>> Support.values(np.eye(2))
        Support.values([[1.0, 0.0], [0.0, 1.0]])
        """
        try:
            points = np.array(list(values), dtype=float)
        except (TypeError, ValueError) as error:
            raise InputError(f"values must be numbers or vectors of one length, not {values!r}.") from error
        if points.ndim > 2 or not points.size or not np.isfinite(points).all():
            raise InputError(f"values must be one or more finite numbers or vectors, not {values!r}.")
        if len(np.unique(points, axis=0)) < len(points):
            raise InputError(f"values must be distinct, but {values!r} holds a repeat.")
        return cls(tuple(points.tolist() if points.ndim == 1 else map(tuple, points.tolist())))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one point: () unless the values are vectors."""
        return np.shape(self._domain[0]) if isinstance(self._domain, tuple) else ()

    @property
    def is_discrete(self) -> bool:
        return not isinstance(self._domain, Continuum)

    @property
    def inner(self) -> Array:
        """Some point of the support that is not an end of an interval."""
        if not isinstance(domain := self._domain, Continuum):
            return 1.0 if isinstance(domain, Counts) else np.array(domain[0])
        lower = domain.lower if math.isfinite(domain.lower) else min(2 * domain.upper, 0.0) - 1
        return (lower + min(domain.upper, lower + 2 * abs(lower) + 2)) / 2

    def contains(self, x: Array) -> Array:
        """Whether each row of `x` is in the support. Finite ends are, except the 0 of `Support.positive`.

        >>> Support.counts.contains([3, 2.5, -1])
        array([ True, False, False])
        """
        xp, domain = namespace(x), self._domain
        try:
            x = xp.asarray(x, dtype=float)
        except (TypeError, ValueError):
            raise InputError(f"x must hold real numbers, not {reprlib.repr(x)}.") from None
        if isinstance(domain, Counts):
            return xp.isfinite(x) & (x >= 0) & (x == xp.floor(x))
        if isinstance(domain, Continuum):
            above = x > 0 if self == Support.positive else x >= domain.lower
            return xp.isfinite(x) & above & (x <= domain.upper)
        if not self.shape:
            return xp.isin(x, xp.asarray(domain))
        if x.shape[-1:] != self.shape:
            raise InputError(f"Each row must have shape {self.shape}, but the array has shape {x.shape}.")
        return (x[..., None, :] == xp.asarray(domain)).all(axis=-1).any(axis=-1)

    def rule(self, log_density: PointFunction, probe: PointFunction | None = None) -> Rule:
        """Points and log-weights fitted to this density, and an estimate of their relative error.

        They have fixed shapes and carry no derivative. The error is infinite where the rule must not be
        used. It also covers the expectation of each element of `probe(x)`, against that of its size.

        >>> rule = Support.positive.rule(lambda x: -2 * x)
        >>> round(float(jnp.exp(rule.log_weights - 2 * rule.points).sum()), 10), bool(rule.error < 1e-10)
        (0.5, True)
        """
        return self._search(capture(log_density, probe, self.shape))[0]

    def log_integral(self, log_density: PointFunction, *, tolerance: float = TOLERANCE) -> Array:
        """The log of the integral, or sum, of `exp(log_density(x))`.

        If the estimated error exceeds `tolerance` this raises `InputError`, or gives NaN under jit or vmap.

        >>> round(float(Support.counts.log_integral(lambda k: k * jnp.log(700) - jax.lax.lgamma(k + 1))), 9)
        700.0
        """
        return self._integrate(_log_integral, capture(log_density, None, self.shape), tolerance)

    def expectation(self, function: PointFunction, log_density: PointFunction, *, tolerance: float = TOLERANCE) -> Any:
        """The mean of `function(x)`, an array or pytree. The density need not be normalised.

        If the estimated error exceeds `tolerance` this raises `InputError`, or gives NaN under jit or vmap.

        >>> round(float(Support.interval(0, 1).expectation(lambda x: x**2, jnp.log)), 10)
        0.5
        """
        return self._integrate(_expectation, capture(log_density, function, self.shape), tolerance)

    def _search(self, integrand: Integrand) -> tuple[Rule, Array]:
        require_float64()
        if isinstance(self._domain, tuple):
            return finite_rule(np.array(self._domain), jax.lax.stop_gradient(integrand))
        return adaptive_rule(self._domain, jax.lax.stop_gradient(integrand))

    def _integrate(self, apply: Callable[[Rule, Integrand, float], Any], integrand: Integrand, tolerance: float) -> Any:
        """The rule is found and applied in two compiled steps, so that a derivative need not compile the first."""
        rule, fault = self._search(integrand)
        if not is_traced(rule.error, tolerance) and (int(fault) or not float(rule.error) <= tolerance):
            cause = _CAUSES.get(Fault(int(fault))) or (
                f"the estimated relative error is {rule.error:.1e}, above the tolerance of {tolerance:.1e}. "
                "Rounding in log_density, a pole or a very heavy tail can cause this. If that accuracy will "
                "do, pass a larger tolerance."
            )
            raise InputError(f"Cannot integrate over {self}, because {cause}")
        return apply(rule, integrand, tolerance)

    def __repr__(self) -> str:
        if isinstance(self._domain, tuple):
            return f"Support.values({np.array(self._domain).tolist()})"
        if isinstance(self._domain, Counts):
            return "Support.counts"
        interval = f"interval({self._domain.lower}, {self._domain.upper})"
        return "Support." + {Support.real: "real", Support.positive: "positive"}.get(self, interval)


def extremes(support: Support) -> tuple[np.ndarray, np.ndarray] | None:
    """For each end, the last point that is integrated and one further in, and their distances to its anchor."""
    return None if isinstance(support._domain, tuple) else support._domain.extremes()


@jax.jit
def _log_integral(rule: Rule, integrand: Integrand, tolerance: float) -> Array:
    centre, centred = _centre(rule, integrand.evaluate(rule.points)[0])
    return _trust(rule, tolerance) * (centre + logsumexp(centred))


@jax.jit
def _expectation(rule: Rule, integrand: Integrand, tolerance: float) -> Any:
    log_densities, values = integrand.evaluate(rule.points)
    masses = _trust(rule, tolerance) * jax.nn.softmax(_centre(rule, log_densities)[1])
    return jax.tree.map(lambda leaf: jnp.tensordot(masses, leaf, 1), values)


def _centre(rule: Rule, log_densities: Array) -> tuple[Array, Array]:
    """The log-density at the heaviest node, and the log-masses relative to it.

    The centre keeps its derivatives. Otherwise higher ones would be raw moments, which cancel far from zero.
    """
    centre = log_densities[jnp.argmax(jax.lax.stop_gradient(rule.log_weights + log_densities))]
    return centre, rule.log_weights + (log_densities - centre)


def _trust(rule: Rule, tolerance: float) -> Array:
    """A factor of one, or of NaN, which spoils derivatives too."""
    return jnp.where(jnp.isfinite(rule.error) & (rule.error <= tolerance), 1.0, jnp.nan)


Support.real = Support.interval(-math.inf, math.inf)
Support.positive = Support.interval(0, math.inf)
Support.counts = Support(Counts())


def require_support(support: Any) -> None:
    if not isinstance(support, Support):
        raise InputError(f"support must be an ml.Support, such as ml.Support.real, not {support!r}.")
