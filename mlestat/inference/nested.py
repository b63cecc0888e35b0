"""The likelihood-ratio test between two fits, of which one is a special case of the other."""

from dataclasses import replace

import numpy as np

from mlestat.errors import InputError
from mlestat.fitting.large import LargeSolution
from mlestat.fitting.problem import Solution
from mlestat.inference.hypothesis import TestResult
from mlestat.inference.nulls import read_null
from mlestat.inference.profile import require_ratio
from mlestat.inference.specification import require_same_rows
from mlestat.inference.tests import ratio_test
from mlestat.inputs.layout import listing


def compare_nested(one: Solution, other: Solution) -> TestResult:
    smaller, larger = sorted((one, other), key=lambda solution: solution.problem.parameters.size)
    for solution in (smaller, larger):
        problem = solution.problem
        require_ratio(solution, "A likelihood-ratio test")
        if problem.refuse_criteria() or problem.is_penalised or not solution.outcome.cause.status.ok:
            raise InputError('Only plain likelihood fits that are ok can be compared. Use test({...}, method="lr").')
    require_same_rows(smaller, larger)
    few, many = smaller.problem.parameters, larger.problem.parameters
    if few.size == many.size:
        raise InputError("The fits have equally many parameters, so neither is nested in the other. See vuong_test.")
    same = few.layout == many.layout and smaller.problem.function.key == larger.problem.function.key
    if same and not (few.held[many.held].all() and np.array_equal(few.values[many.held], many.values[many.held])):
        raise InputError("The larger fit fixes something that the smaller one does not, so they are not nested.")
    if same and not isinstance(larger, LargeSolution):
        null = {few.layout.names[i]: few.values[i] for i in np.flatnonzero(few.held & ~many.held)}
        with larger.problem.revisited():
            return ratio_test(read_null(null, many), larger)
    statistic = 2 * (larger.outcome.value - smaller.outcome.value)
    if statistic < -1e-6:
        raise InputError("The larger model fits worse, so it does not contain the smaller, or is at a lower maximum.")
    result = TestResult.chi_square("Likelihood-ratio test of nested fits", max(statistic, 0.0), many.size - few.size)
    bounded = (np.isfinite(many.lower) | np.isfinite(many.upper)) & ~many.held
    shared = set(few.layout.named(~few.held) if same else few.layout.names)
    extra = [name for name in many.layout.named(bounded) if name not in shared]
    note = (
        f"If the smaller model puts {listing(extra)} on the edge of a constraint, this p-value is too large. "
        'Give that null as {name: value}, with method="lr", for the right distribution.'
    )
    return replace(result, note=note) if extra else result
