"""Finds where the mass of a density lies, and places a fixed number of nodes there.

Panels that cover the whole support are split, worst first, until none has a material error or may hide a
peak. The heaviest then give the rule. Masses and errors are held as logarithms, one column per integrand.
"""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mlestat.numerics.arrays import EPSILON
from mlestat.numerics.integrand import HUGE, Integrand
from mlestat.numerics.panels import FAR_COUNTS, FAR_ROUNDING, Continuum, Counts, Sample

_CAPACITY = 160
_KEPT = 48
_GOAL = np.log(1e-11)  # for a panel's error against its own mass
_IMMATERIAL = np.log(1e-17)  # against the whole mass; so small because high moments magnify the tails
_NOISE = np.log(1e-5)  # the most that is put down to rounding in the log-density


class Rule(NamedTuple):
    """`logsumexp(log_weights + vmap(log_density)(points))` is the log-integral, within `error`."""

    points: Array
    log_weights: Array
    error: Array


class Fault(IntEnum):
    NONE = 0
    NO_MASS = 1
    INFINITE_DENSITY = 2
    DIVERGES = 3
    PROBE_DIVERGES = 4
    PROBE_NOT_FINITE = 5
    UNRESOLVED = 6


class _Survey(NamedTuple):
    panel: Array
    mass: Array  # of the integrand's absolute value
    error: Array
    settled: Array  # splitting would not lower the error
    peak: Array  # the place of a peak that is narrower than the nodes are apart
    ceiling: Array  # the most mass that this peak could hide


@partial(jax.jit, static_argnums=0)
def adaptive_rule(domain: Continuum | Counts, integrand: Integrand) -> tuple[Rule, Array]:
    """The rule, and the `Fault` that makes its error infinite."""
    surveys = _refine(domain, integrand)
    total = _log_sum(surveys.mass)
    share = lambda log_mass: jnp.where(log_mass > -jnp.inf, log_mass - total, -jnp.inf)
    order = jnp.argsort(-share(surveys.mass).max(axis=1))

    def place(panel: Array) -> Sample:
        nodes = domain.nodes(panel)
        sample = domain.sample(integrand, panel, nodes.rule)
        return sample._replace(log_stretch=sample.log_stretch + jnp.log(nodes.weights))

    inner = jax.vmap(place)(surveys.panel[order[:_KEPT]])
    outer, beyond, decays = _extrapolate(domain, integrand)
    join = lambda by_panel, by_end: jnp.concatenate([by_panel.reshape(-1, *by_end.shape[1:]), by_end])
    points, log_density, factors, log_weights = map(join, inner, outer)
    shares = share(_log_sizes(log_weights + log_density, factors))
    used = shares.max(axis=1) > domain.negligible

    tails = jnp.exp(share(beyond))
    misjudged = jnp.abs(tails - jnp.exp(shares[-len(tails) :])).sum(axis=0)
    doubts = jnp.exp(share(jnp.concatenate([surveys.error, surveys.mass[order[_KEPT:]]]))).sum(axis=0)
    error = (
        (doubts + misjudged).max()
        + tails[:, 0].sum()  # counted in full, because its mass is extrapolated but not its derivatives
        + jnp.abs(jnp.exp(shares[: -len(tails), 0]).sum() - 1)  # the rule against the surveys
        + EPSILON * jnp.abs(total[0])
    )
    diverges = (~decays & (share(beyond) > _IMMATERIAL)).any(axis=0)
    if isinstance(domain, Counts):
        far = integrand(jnp.asarray(FAR_COUNTS))[0]
        diverges |= jnp.any((far > FAR_ROUNDING * FAR_COUNTS) & (far < HUGE))
    faults = {
        Fault.NO_MASS: total[0] == -jnp.inf,
        Fault.DIVERGES: diverges[0],
        Fault.INFINITE_DENSITY: total[0] > HUGE / 2,
        Fault.PROBE_DIVERGES: diverges.any(),
        Fault.PROBE_NOT_FINITE: (used[:, None] & ~jnp.isfinite(factors)).any(),
        Fault.UNRESOLVED: ~(error < 1e-2) | _may_hide_mass(surveys).any(),
    }
    return _finish(points, log_weights, used, jnp.argmax(shares[:, 0]), error, faults)


@jax.jit
def finite_rule(points: Array, integrand: Integrand) -> tuple[Rule, Array]:
    """The exact rule for a finite set, and its `Fault`."""
    log_density, factors = integrand(points)
    used = log_density > -jnp.inf
    faults = {
        Fault.NO_MASS: ~used.any(),
        Fault.INFINITE_DENSITY: log_density.max() > HUGE / 2,
        Fault.PROBE_NOT_FINITE: (used[:, None] & ~jnp.isfinite(factors)).any(),
    }
    return _finish(points, jnp.zeros(len(points)), used, jnp.argmax(log_density), jnp.zeros(()), faults)


def _finish(
    points: Array, log_weights: Array, used: Array, heaviest: Array, error: Array, faults: dict[Fault, Array]
) -> tuple[Rule, Array]:
    """Park unused nodes on the heaviest, where they cannot poison a derivative, and name the first fault."""
    fault = jnp.array(int(Fault.NONE))
    for name, found in reversed(faults.items()):
        fault = jnp.where(found, int(name), fault)
    points = jnp.where(used.reshape(-1, *[1] * (points.ndim - 1)), points, points[heaviest])
    return Rule(points, jnp.where(used, log_weights, -jnp.inf), jnp.where(fault, jnp.inf, error)), fault


def _refine(domain: Continuum | Counts, integrand: Integrand) -> _Survey:
    """Survey the first panels, two at a time, and then the halves of whichever panel is worst."""
    survey = jax.vmap(partial(_survey, domain, integrand))
    first = domain.first_panels(integrand)

    def urgency(surveys: _Survey) -> Array:
        shares = surveys.error - surveys.mass.max(axis=0)
        shares = jnp.where(surveys.settled | jnp.isnan(shares), -jnp.inf, shares)
        return jnp.where(_may_hide_mass(surveys)[:, None], jnp.inf, shares)

    def unfinished(state: tuple[_Survey, Array]) -> Array:
        surveys, count = state
        worst, shares = urgency(surveys).max(), surveys.mass - surveys.mass.max(axis=0)
        has_room = (shares > worst).any(axis=1).sum() < _KEPT  # or the rule would drop more than the split gains
        return (count < len(first)) | ((count < _CAPACITY) & (worst > _IMMATERIAL) & has_room)

    def step(state: tuple[_Survey, Array]) -> tuple[_Survey, Array]:
        surveys, count = state
        starting = count < len(first)  # one loop for both stages halves the compile time
        worst, column = jnp.divmod(jnp.argmax(urgency(surveys)), surveys.mass.shape[1])
        parent = jax.tree.map(lambda rows: rows[worst], surveys)
        peak = jnp.where(_may_hide_mass(surveys)[worst], parent.peak, jnp.nan)
        halves = domain.split(integrand, jnp.where(starting, jnp.nan, parent.panel), column, peak)
        new = survey(jnp.where(starting, lax.dynamic_slice_in_dim(first, count, 2), halves))
        # A small error that splitting lowers in neither half is rounding noise.
        roughness = new.error - new.mass
        noisy = ((roughness > parent.error - parent.mass - 2) & (roughness < _NOISE)).all(axis=0)
        new = new._replace(settled=new.settled | (noisy & ~starting))
        slots = jnp.stack([count, jnp.where(starting, count + 1, worst)])
        return jax.tree.map(lambda rows, two: rows.at[slots].set(two), surveys, new), count + 1 + starting

    columns = jax.eval_shape(integrand, first[0])[1].shape[1]
    nothing = jnp.full((_CAPACITY, columns), -jnp.inf)
    blank = jnp.full((_CAPACITY, 3), jnp.nan)
    empty = _Survey(blank, nothing, nothing, jnp.ones_like(nothing, bool), blank[:, 0], nothing[:, 0])
    surveys, _ = lax.while_loop(unfinished, step, (empty, jnp.array(0)))
    return surveys


def _survey(domain: Continuum | Counts, integrand: Integrand, panel: Array) -> _Survey:
    nodes = domain.nodes(panel)
    sample = domain.sample(integrand, panel, nodes.survey)
    heights = sample.log_density + sample.log_stretch
    sizes = _log_sizes(heights, sample.factors)[1:-1]
    scale = jnp.maximum(sizes.max(axis=0), -HUGE)
    values = jnp.exp(jnp.minimum(sizes - scale, 0.0))  # XLA may round two copies of a huge size differently
    mass = jnp.log(nodes.checks[0] @ values) + scale
    signed = jnp.where(sample.factors[1:-1] < 0, -values, values)
    truncation = jnp.abs(nodes.checks[1:] @ signed).sum(axis=0)
    # No rule can place a node, or a jump, more finely than floats are spaced.
    blur = domain.spacing * jnp.abs(sample.points) * jnp.exp(-sample.log_stretch)
    rounding = (blur[1:-1, None] * values).max(axis=0)
    error = jnp.log(truncation + rounding) + scale
    settled = (error <= mass + _GOAL) | (truncation <= rounding)

    # Between nodes a peak may rise by many times the drop beside it: by fifty, for the tails of a t.
    inner = heights[1:-1]
    is_peak = (inner >= heights[:-2]) & (inner >= heights[2:]) & (inner > -jnp.inf)
    beside = jnp.concatenate([inner[2:3], inner, inner[-3:-2]])  # past the ends may lie a jump
    drop = jnp.nan_to_num(inner - jnp.minimum(beside[:-2], beside[2:]), posinf=10.0)
    can_split = (nodes.checks[1:] != 0).any() & (blur.max() < 1e-2)
    ceilings = jnp.where(is_peak & (drop > 2) & can_split, inner + 50 * drop, -jnp.inf)
    peak = jnp.asarray(nodes.survey)[1 + jnp.argmax(ceilings)]
    return _Survey(panel, mass, error, settled, peak, ceilings.max())


def _may_hide_mass(surveys: _Survey) -> Array:
    return surveys.ceiling > surveys.mass[:, 0].max() + _IMMATERIAL


def _extrapolate(domain: Continuum | Counts, integrand: Integrand) -> tuple[Sample, Array, Array]:
    """One node for the power law beyond each extreme of the panels, its masses, and whether they decay."""
    points, distances = domain.extremes()
    log_density, factors = jax.vmap(integrand)(jnp.asarray(points))
    sizes = _log_sizes(log_density + np.log(distances), factors)
    rate = (sizes[:, 1] - sizes[:, 0]) / np.abs(np.log(distances[:, 1:] / distances[:, :1]))
    decays = rate > 1e-6
    log_rate = jnp.log(jnp.where(decays, jnp.minimum(rate, HUGE), 1 / HUGE))
    log_weights = jnp.log(distances[:, 0]) - log_rate[:, 0]
    outer = Sample(jnp.asarray(points[:, 0]), log_density[:, 0], factors[:, 0], log_weights)
    return outer, sizes[:, 0] - log_rate, decays


def _log_sizes(log_density: Array, factors: Array) -> Array:
    return log_density[..., None] + jnp.log(jnp.abs(jnp.nan_to_num(factors)))


def _log_sum(logs: Array) -> Array:
    top = jnp.maximum(logs.max(axis=0), -HUGE)
    return top + jnp.log(jnp.exp(jnp.minimum(logs - top, 0.0)).sum(axis=0))
