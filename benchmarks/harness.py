"""Runs each tool on each case in a fresh process, so that first calls and peak memory are its own.

The tools then take turns at their repeat calls, so that a machine whose speed drifts favours none.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Columns = dict[str, Any]
# A tool imports what it needs, then returns the call that is timed: from the data to estimates and errors.
Tool = Callable[[], Callable[[Columns], tuple[Any, Any]]]

_REPEAT_SECONDS, _TURNS, _FEWEST_CALLS, _MOST_CALLS = 3.0, 10, 3, 300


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


class Stopwatch:
    """Makes the first call at once, and the repeat calls in turns."""

    def __init__(self, fit: Callable[[Columns], tuple[Any, Any]], data: Columns, duration: float) -> None:
        self.fit, self.data, self.duration = fit, data, duration
        self.first, self.repeats = self._call(), list[float]()

    def take_turn(self, turn: int) -> Timing:
        share = (turn + 1) / _TURNS
        while len(self.repeats) < share * (_MOST_CALLS if sum(self.repeats) < share * self.duration else _FEWEST_CALLS):
            self.repeats.append(self._call())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Timing(self.first, float(np.median(self.repeats)), peak, *self.answer)

    def _call(self) -> float:
        start = time.perf_counter()
        self.answer = list(map(np.asarray, self.fit(self.data)))
        return time.perf_counter() - start


def in_turns(takers: list[Callable[[int], Timing]]) -> list[Timing]:
    return [[take(turn) for take in takers] for turn in range(_TURNS)][-1]


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with _fresh_process() as process:
        return process.submit(function, *arguments).result()


def _fresh_process() -> ProcessPoolExecutor:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the processes share a card
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def run(find_case: Callable[[str], Case], name: str, *groups: list[str]) -> dict[str, Timing]:
    """The tools of one group are in memory together."""
    timings = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "data.npz"
        in_fresh_process(_simulate, find_case, name, path)
        for tools in groups:
            with ExitStack() as stack:
                processes = [stack.enter_context(_fresh_process()) for _ in tools]
                for tool, process in zip(tools, processes):
                    process.submit(_begin, find_case, name, tool, path).result()
                takers = [lambda turn, own=own: own.submit(_take_turn, turn).result() for own in processes]
                timings |= zip(tools, in_turns(takers))
    return timings


def _simulate(find_case: Callable[[str], Case], name: str, path: Path) -> None:
    np.savez(path, **find_case(name).simulate(np.random.default_rng(0)))


def _begin(find_case: Callable[[str], Case], name: str, tool: str, path: Path) -> None:
    global _stopwatch, _data_bytes
    case, data = find_case(name), dict(np.load(path))
    _data_bytes, fit = sum(values.nbytes for values in data.values()), case.tools[tool]()
    _stopwatch = Stopwatch(fit, data if case.upload is None else case.upload(tool, data), _REPEAT_SECONDS)


def _take_turn(turn: int) -> Timing:
    timing = _stopwatch.take_turn(turn)
    return timing._replace(extra_bytes=timing.extra_bytes - _data_bytes)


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
