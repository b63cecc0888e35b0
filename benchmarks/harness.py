"""Runs each tool on each case in a fresh process, so that first calls and peak memory are its own."""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Columns = dict[str, Any]
# A tool imports what it needs, then returns the call that is timed: from the data to estimates and errors.
Tool = Callable[[], Callable[[Columns], tuple[Any, Any]]]

_REPEAT_SECONDS = 2.0


@dataclass(frozen=True)
class Case:
    title: str
    simulate: Callable[[np.random.Generator], Columns]
    tools: dict[str, Tool]  # mlestat first
    target: float  # the ratio to the fastest peer that a repeat call should reach
    device: str = "any"
    upload: Callable[[str, Columns], Columns] | None = None  # done for each tool before the clock starts
    agreement: float = 0.02  # in standard errors for estimates, and relative for the errors; peers stop early


class Timing(NamedTuple):
    first: float
    repeat: float
    extra_bytes: float  # the peak of the whole process, less the data
    estimates: np.ndarray
    errors: np.ndarray


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(find_case: Callable[[str], Case], name: str, tools: list[str]) -> dict[str, Timing]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.npz"
        in_fresh_process(_simulate, find_case, name, path)
        return {tool: in_fresh_process(_time, find_case, name, tool, path) for tool in tools}


def _simulate(find_case: Callable[[str], Case], name: str, path: Path) -> None:
    np.savez(path, **find_case(name).simulate(np.random.default_rng(0)))


def _time(find_case: Callable[[str], Case], name: str, tool: str, path: Path) -> Timing:
    case = find_case(name)
    data = dict(np.load(path))
    size, fit = sum(values.nbytes for values in data.values()), case.tools[tool]()
    if case.upload is not None:
        data = case.upload(tool, data)
    timing = time_calls(fit, data, _REPEAT_SECONDS)
    return timing._replace(extra_bytes=timing.extra_bytes - size)


def time_calls(fit: Callable[[Columns], tuple[Any, Any]], data: Columns, duration: float) -> Timing:
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds[1:]) < duration and len(seconds) < 200):
        start = time.perf_counter()
        estimates, errors = map(np.asarray, fit(data))
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Timing(seconds[0], float(np.median(seconds[1:])), peak, estimates, errors)


def disagreement(ours: Timing, theirs: Timing) -> float:
    """A peer that gives no errors gives a single NaN for them."""
    gaps = [(theirs.estimates - ours.estimates) / ours.errors]
    if theirs.errors.ndim or not np.isnan(theirs.errors):
        gaps.append(theirs.errors / ours.errors - 1)
    return float(max(np.max(np.abs(gap)) for gap in gaps))


def report(case: Case, timings: dict[str, Timing]) -> bool:
    """Print one case, and say whether it met its target with answers that agree."""
    ours, *peers = timings.values()
    print(f"\n{case.title}\n  {'':22}{'first':>10}{'repeat':>11}{'memory':>10}{'ratio':>8}{'gap':>9}")
    for tool, timing in timings.items():
        line = f"  {tool:22}{timing.first:9.3f}s{timing.repeat:10.4f}s{timing.extra_bytes / 1e6:7.0f} MB"
        if timing is not ours:
            line += f"{timing.repeat / ours.repeat:7.1f}x{disagreement(ours, timing):9.0e}"
        print(line)
    if not peers:
        return True
    ratio = min(peer.repeat for peer in peers) / ours.repeat
    agree = all(disagreement(ours, peer) < case.agreement for peer in peers)
    verdict = "met" if ratio >= case.target else "MISSED"
    print(f"  {ratio:.1f}x the fastest peer, target {case.target:g}x {verdict}{'' if agree else '; ANSWERS DIFFER'}")
    return agree and ratio >= case.target
