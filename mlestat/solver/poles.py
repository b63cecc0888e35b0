"""An unbounded criterion: the ascent ended only because floating point did, in its range or in its precision."""

import numpy as np

from mlestat.solver import verdicts
from mlestat.solver.outcome import Outcome
from mlestat.solver.site import Site
from mlestat.solver.trail import FAR, Trail

_EXTREME = np.log(1e40)  # much further, and powers of a parameter overflow in its derivatives


def examine(site: Site, trail: Trail) -> Outcome | None:
    if (extreme := _out_of_range(site)).any():
        return _running_off(site, extreme * site.log_size(site.point))
    pinned = _out_of_digits(site, trail)
    if not pinned.any() and site.noise < 1e-2 * site.unit:
        return None
    # Where a mean is pinned down to its last digit because a scale has collapsed, the scale is to blame.
    growth = trail.late_growth(site)
    running = (np.abs(growth) > FAR / 3) & ~(pinned & ~site.logarithmic & (growth < 0) & (pinned.sum() == 1))
    scales = running & site.logarithmic
    if running.any():
        return _running_off(site, growth * (scales if scales.any() else running))
    return verdicts.unbounded(site, pinned, site.point) if pinned.any() else None


def _running_off(site: Site, growth: np.ndarray) -> Outcome:
    """The coordinates run off in size: a plain one to infinity or to zero, a logarithmic one to either end."""
    vanishing = ~site.logarithmic & (growth < 0)
    signs = np.sign(growth) * np.where(site.logarithmic, 1, np.sign(site.point))
    return verdicts.unbounded(site, growth != 0, np.where(vanishing, 0.0, site.run_out(signs)))


def _out_of_range(site: Site) -> np.ndarray:
    """The coordinates of extreme size that still gain by going further."""
    size, gradient = site.log_size(site.point), site.evaluation.gradient
    outward = np.where(site.logarithmic, gradient, gradient * site.point) * np.sign(size)
    extreme, gaining = np.abs(size) > _EXTREME, outward > 1e-3 * site.unit
    for j in np.flatnonzero(extreme & site.logarithmic & ~gaining):  # out here the slope may have lost its digits
        away = np.sign(size[j]) * np.eye(size.size)[j]
        behind, ahead = (site.objective.value(site.point + length * away) for length in (-FAR, 0.5))
        gaining[j] = site.value - behind > 0.1 * FAR * site.unit and not -np.inf < ahead < site.value
    return extreme & gaining


def _out_of_digits(site: Site, trail: Trail) -> np.ndarray:
    """The coordinates whose last digit matters, after the curvature has grown by many powers of ten and not settled."""
    resolution, diagonal = site.objective.parameters.resolution(site.point), site.evaluation.hessian.diagonal()
    pinned = np.abs(diagonal) * resolution**2 + np.abs(site.evaluation.gradient) * resolution > 1e-3 * site.unit
    if not pinned.any() or min(foot.sharpness for foot in trail.footprints) > 1e-12 * np.abs(diagonal).max():
        return np.zeros_like(pinned)
    nearby = [site.objective.evaluate(site.point + s * resolution * pinned).hessian.diagonal() for s in (4, -4)]
    return pinned & (not np.allclose(nearby, diagonal, rtol=0.1, atol=0))
