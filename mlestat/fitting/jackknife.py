"""The infinitesimal jackknife: how the estimate, weight matrix included, moves with the count of each unit.

It presumes nothing about the moment conditions. For iterated GMM it is Hansen and Lee's covariance.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from mlestat.covariance.cluster import Cluster
from mlestat.covariance.kinds import Covariance, Meat, Sandwich, Variance
from mlestat.covariance.units import ClusterUnits, independent_units
from mlestat.errors import InputError
from mlestat.fitting.problem import Problem
from mlestat.numerics.arrays import Array, namespace


def jackknife_variance(problem: Problem, covariance: Covariance, natural: Array, basis: Array) -> Variance:
    data, parameters = problem.data, problem.parameters
    data.require_in_memory('cov="misspecified"')
    if not isinstance(covariance, Sandwich | Cluster):
        raise InputError('cov="misspecified" needs independent rows or clusters, so it cannot follow ml.hac.')
    units, xp = independent_units(data, covariance), namespace(natural, basis)
    point = parameters.unconstrain(natural)
    slopes = parameters.jacobian(point)
    lengths = xp.linalg.norm(slopes, axis=0)
    frame = xp.linalg.pinv(slopes / lengths) @ basis / lengths[:, None]

    def equations(shift: Array, counts: Array, columns: dict[int, Array], weights: Array | None) -> Array:
        rows = replace(data.with_values(columns, units.frequencies(counts), weights), is_traced=True)
        at = point + frame @ shift
        return problem.on(rows, units.covariance(counts, covariance)).following(at).objective.gradient(at) @ frame

    derivatives = jax.jit(jax.jacrev(equations, (0, 1)))
    given = problem.function.kept_columns(), None if data.weights is None else data.select(data.weights)
    by_shift, by_count = map(xp.asarray, derivatives(jnp.zeros(frame.shape[1]), 1.0 * units.original, *given))
    influence = xp.linalg.solve(by_shift, by_count)
    influence = influence - (influence @ units.original)[:, None] / units.original.sum()
    matrix, label = (influence * units.original) @ influence.T, "robust to misspecified moments"
    if isinstance(units, ClusterUnits):
        count = units.count
        return Variance(basis, Meat(matrix * count / (count - 1), f"{label} ({units.label}, G/(G-1))", count - 1))
    return Variance(basis, Meat(matrix, label))
