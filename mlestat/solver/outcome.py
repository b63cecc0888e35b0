"""How a search ended, and what to tell the user."""

from dataclasses import dataclass, replace
from enum import Enum, StrEnum

import numpy as np

from mlestat.inputs.layout import listing
from mlestat.inputs.parameters import Parameters


class Status(StrEnum):
    CONVERGED = "converged"
    BOUNDARY = "boundary"
    NOT_SMOOTH = "not_smooth"
    NO_MAXIMUM = "no_maximum"
    NOT_IDENTIFIED = "not_identified"
    NOT_CONVERGED = "not_converged"

    @property
    def ok(self) -> bool:
        return self in (Status.CONVERGED, Status.BOUNDARY, Status.NOT_SMOOTH)

    def __repr__(self) -> str:
        return repr(self.value)


class Cause(Enum):
    """A status, with the text that explains it."""

    REGULAR = Status.CONVERGED, "The maximum is certified: the gradient is zero and the curvature is definite."
    CONSTRAINT = (
        Status.BOUNDARY,
        "The maximum lies on the edge of a constraint, at {values}. No standard error is valid there, and the "
        "others are conditional on it. The data do not call for more than the model with that value fixed.",
    )
    SUPPORT = (
        Status.BOUNDARY,
        "The maximum lies on the edge of the support, at {values}: one step further, some row is impossible. "
        "No standard error is valid there, and the others are conditional on it. Such an estimate is not "
        "normally distributed; use an interval made for an endpoint.",
    )
    KINK = (
        Status.NOT_SMOOTH,
        "The maximum lies at a kink in {names}, where the Hessian says nothing about precision. "
        'For standard errors use with_cov("opg"), or a bootstrap.',
    )
    JUMP = (
        Status.NOT_SMOOTH,
        "The {criterion} jumps near the estimate, as it does at a threshold or a change point. Derivatives do not "
        "see jumps, so this may be only a local maximum, and no standard error is valid. Hold the threshold with "
        "fixed= and compare its values, or smooth the step, as with jax.nn.sigmoid.",
    )
    JUMP_AT_ROOT = (
        Status.NOT_SMOOTH,
        "The equations are solved, but there are jumps in {moments} as the parameters move, as in an indicator such "
        "as y < mean. Derivatives do not see jumps, so they would give wrong standard errors. Use fit.bootstrap(), "
        "or smooth the step, as with jax.nn.sigmoid.",
    )
    RUNAWAY = (
        Status.NO_MAXIMUM,
        "There is no maximum: the {criterion} keeps rising towards a limit as {directions}. Typically some rows "
        "are predicted perfectly (separation, or a group whose counts are all zero), or a simpler limiting model "
        "fits best. Drop or merge the term, hold it with fixed=, or add a penalty{firth}.",
    )
    UNBOUNDED = (
        Status.NO_MAXIMUM,
        "There is no maximum: the {criterion} grows without bound as {directions}. Typically a density closes in "
        "on rows that it fits exactly (a scale vanishes, a covariance becomes singular), or lacks its normalising "
        "constant, or a parameter lacks its constraint. Check the formula, keep the parameter away from that "
        "limit with ml.bounded or fixed=, or look for a local maximum from other starts.",
    )
    ROUNDED = (
        Status.NO_MAXIMUM,
        "There is no maximum that float64 can find: the values are all equal, or so close together for their size "
        "that rounding hides what sets them apart. If they do differ, subtract a constant from them, or fit a "
        "family with a location, such as the normal.",
    )
    RIDGE = (
        Status.NOT_IDENTIFIED,
        "The {criterion} is flat in {combination}, so the data do not determine {them}. Typically columns are "
        "collinear or all zero, or parameters enter only through a sum or a product. Drop a term, or hold a "
        "parameter with fixed=.",
    )
    UNREACHED = (
        Status.NO_MAXIMUM,
        "The equations have no solution that could be found: no values of {names} reach the sample moments, and "
        "the nearest are {values}. The data lie outside what the model or its constraints allow, such as counts "
        "with less spread than the model implies. Check the equations, or try another start.",
    )
    UNSETTLED = (
        Status.NOT_CONVERGED,
        "The weight matrix could not be settled, because an earlier step failed or the steps do not converge. "
        "The start may be too far from the answer, or there may be too few clusters for the moments, weak "
        "identification, or conditions that fail. Try a nearer start, or another weighting.",
    )
    JUMP_IN_THE_WAY = (
        Status.NOT_CONVERGED,
        "There are jumps in {moments} as the parameters move, as in an indicator such as y < mean, or under "
        "ml.integrated in a density whose edge moves. Derivatives do not see jumps, so they give neither the estimate "
        "nor its errors. Smooth the step, as with jax.nn.sigmoid, or write the mean in closed form. For a quantile, "
        "give ml.mle minus the check loss.",
    )
    PLATEAU = (
        Status.NOT_CONVERGED,
        "The moments do not change with {names} near {values}, though they do further away, so the search has no "
        "slope to follow. Typically every row is clipped or saturated there. Start nearer the answer.",
    )
    QUADRATURE = (
        Status.NOT_CONVERGED,
        "No maximum could be certified; the search stopped at {values}. The log-partition is integrated over the "
        "support, which fails for a very heavy tail or a strong pole, and loses digits far from zero. Give "
        "log_partition in closed form, or fit the family of transformed values, such as their logarithms or their "
        "distances from the mean.",
    )
    UNCERTIFIED = (
        Status.NOT_CONVERGED,
        "No maximum was certified. Under jit, vmap or grad the cause is not looked for: fit outside them to see it.",
    )
    UNKNOWN = (
        Status.NOT_CONVERGED,
        "No maximum could be certified, and no cause was found; the trouble lies in {names}. Try a start nearer "
        "the answer (ml.mle takes several, as starts=), constrain the parameters to where the model is valid, and "
        "check that the function is smooth and stays finite: take logs with jax.nn.log_sigmoid, logcdf or "
        "logsumexp, not of a probability that can round to 0 or 1.",
    )

    @property
    def status(self) -> Status:
        return self.value[0]

    @property
    def text(self) -> str:
        return self.value[1]


JUMPS = Cause.JUMP, Cause.JUMP_AT_ROOT, Cause.JUMP_IN_THE_WAY


@dataclass(frozen=True)
class Outcome:
    """`root @ root.T` is the inverse curvature in the coordinates, over the directions where that is valid."""

    cause: Cause
    point: np.ndarray
    value: float
    root: np.ndarray
    estimate: np.ndarray  # on the natural scale, and exactly on any edge that `point` only approaches
    culprits: np.ndarray  # a mask of elements
    heading: np.ndarray | None = None  # the limit to which each culprit is running, or NaN
    iterations: int = 0
    moments: str = ""  # those that are to blame

    def explain(self, names: tuple[str, ...], criterion: str) -> str:
        blamed = np.flatnonzero(self.culprits)
        heading = np.full(len(names), np.nan) if self.heading is None else self.heading
        goals = {np.inf: "+infinity", -np.inf: "-infinity"}
        running = [
            f"{names[i]} goes to {goals.get(heading[i], f'{heading[i]:g}')}" for i in blamed if heading[i] == heading[i]
        ]
        listed = listing([names[i] for i in blamed])
        return self.cause.text.format(
            criterion=criterion,
            firth=' such as penalty="firth"' if criterion == "log-likelihood" else "",
            names=listed,
            moments=self.moments,
            values=listing([f"{names[i]} = {self.estimate[i]:.6g}" for i in blamed]),
            directions=listing(running) or f"{listed} move",
            combination=listed if blamed.size == 1 else f"a combination of {listed}",
            them="it" if blamed.size == 1 else "them",
        )


def blame_all(outcome: Outcome, cause: Cause, parameters: Parameters) -> Outcome:
    return replace(outcome, cause=cause, culprits=~parameters.held, root=outcome.root[:, :0])
