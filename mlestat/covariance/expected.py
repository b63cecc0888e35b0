"""The expected information of a user's likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mlestat.covariance.kinds import Covariance, Declared
from mlestat.engine import kernels
from mlestat.engine.rows import RowFunction
from mlestat.engine.simulation import Simulator, make_key, require_count, resimulator
from mlestat.errors import InputError
from mlestat.inputs.layout import Layout, listing, suggest
from mlestat.numerics.arrays import Array, is_traced, namespace
from mlestat.numerics.support import Support

_SIMULATED_ROWS = 1_000_000


def expected(
    support: Support | None = None,
    over: str | None = None,
    *,
    simulate: Simulator | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> Covariance:
    """The inverse of the expected information, with the response drawn from the fitted model.

    Args:
        support: The values of the response, over which the expectation is summed or integrated.
        over: The name of the response column. It may be left out if the likelihood reads no other.
        simulate: In place of a support, `simulate(key, params, row)`, which returns the newly drawn columns.
        draws: How often each row is simulated. By default there are a million simulated rows in all.
        seed: For the simulation.
    """
    if (support is None) == (simulate is None) or (over if support is None else draws) is not None:
        raise InputError("ml.expected takes either a support with over=, or simulate= with draws= and seed=.")
    if simulate is not None:
        return Simulated(simulate, draws and require_count("draws", draws), require_count("seed", seed, 0))
    if not isinstance(support, Support):
        raise InputError(f"ml.expected needs an ml.Support, such as ml.Support.counts, not {support!r}.")
    return Integrated(support, over)


@dataclass(frozen=True)
class Integrated(Covariance):
    support: Support
    over: str | None

    label = "expected information"

    def kernel(self, function: RowFunction) -> Callable[..., tuple[Array, Array]]:
        """Sums the information in a basis, beside a measure of how far the scores' means are from zero."""
        read = [function.data.columns[position] for position in function.program.graph.columns]
        names = [column.name for column in read]
        if self.over is None and len(read) > 1:
            raise InputError(f"ml.expected needs over= to say which of {listing(names)} is the response.")
        if self.over is not None and self.over not in names:
            raise InputError(f"over={self.over!r} is not a column that is read. {suggest(self.over, names)}")
        slot = 0 if self.over is None else names.index(self.over)
        if read[slot].shape[1:] != self.support.shape:
            raise InputError(f"The rows of {names[slot]!r} do not have the shape of a point of {self.support}.")
        return _information_kernel(self.support, slot)

    def information(self, function: RowFunction, layout: Layout, natural: Array, basis: Array) -> Array:
        information, fault = function.derivatives(self.kernel(function), natural, basis)[1:]
        xp = namespace(information)
        sound = fault <= 1e-10 * xp.trace(information)
        if not is_traced(sound) and not sound:
            raise InputError(
                f"The scores do not have a mean of zero over {self.support}, or their variance cannot be computed. "
                "The likelihood must be a density of the response on that support, with all terms in the "
                "response kept. For a censored or mixed response, use ml.expected(simulate=...)."
            )
        return xp.where(sound, information, np.nan)


@dataclass(frozen=True)
class Simulated(Covariance):
    simulate: Simulator
    draws: int | None
    seed: int

    label = "expected information, by simulation"

    def information(self, function: RowFunction, layout: Layout, natural: Array, basis: Array) -> Array:
        """The mean Hessian over the simulated rows, which is far less noisy than the variance of their scores."""
        data, draw = function.data, resimulator(function, self.simulate, layout.unflatten(natural))
        draws = self.draws or -(-_SIMULATED_ROWS // data.rows)
        together = min(draws, max(_SIMULATED_ROWS // 8 // data.rows, 1))
        tile = lambda values: None if values is None else np.concatenate([data.select(values)] * together)
        kept = {i: tile(data.columns[i].values) for i in function.program.graph.columns}
        draw_together, keys = (
            jax.jit(jax.vmap(draw)),
            jax.random.split(make_key(self.seed), (draws // together, together)),
        )
        total: Array = 0.0
        for group in keys:
            drawn = {i: np.asarray(new).reshape(-1, *new.shape[2:]) for i, new in draw_together(group).items()}
            copies = function.on(data.with_values(kept | drawn, tile(data.frequencies), tile(data.weights)))
            total -= copies.derivatives(kernels.hessian, natural)[2]
        used = basis.any(axis=1)
        return basis.T @ np.where(used & used[:, None], total, 0) @ basis / (len(keys) * together)


Expected = Integrated | Simulated | Declared


@cache
def _information_kernel(support: Support, slot: int) -> Callable[..., Any]:
    def information(rows: kernels.Rows, parameters: Array, basis: Array) -> tuple[Array, ...]:
        def of_row(row: Sequence[Array]) -> tuple[Array, Array]:
            at = lambda at, y: rows.at(at, [*row[:slot], y.astype(row[slot].dtype), *row[slot + 1 :]])
            density, score = partial(at, parameters), lambda y: rows.mode.jacobian(partial(at, y=y))(parameters) @ basis
            rule = support.rule(density, lambda y: 1e-12 + jnp.sum(score(y) ** 2))
            possible = jax.vmap(density)(rule.points) > -jnp.inf
            points = rule.points[jnp.where(possible, jnp.arange(possible.size), jnp.argmax(possible))]
            masses = jax.nn.softmax(jnp.where(possible, rule.log_weights + jax.vmap(density)(points), -jnp.inf))
            scores = jax.vmap(score)(points)
            return (scores.T * masses) @ scores, jnp.sum((masses @ scores) ** 2) + ~(rule.error < 1e-6)

        return jnp.zeros(()), *(jnp.tensordot(rows.weights, each, 1) for each in rows.each(of_row))

    return information
