"""Timing, and rows in the format that bench/README.md gives."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SAMPLE_SECONDS = 0.002


@dataclass
class Way:
    """One way to move the data. `to_array` makes an array of what `run` returns, to check its bytes."""

    name: str
    run: Callable[[], object]
    to_array: Callable[[object], np.ndarray] = np.asarray


def size_text(size: int) -> str:
    unit, name = next(
        pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= pair[0]
    )
    return f"{size // unit} {name}"


def number_text(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def figure_text(size: int, seconds: float) -> str:
    return f"{number_text(seconds * 1e9)} ns" if size < MIB else f"{number_text(size / seconds / 1e9)} GB/s"


def seconds_per_call(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def first_call_seconds(way: Way, expected: np.ndarray) -> float:
    start = time.perf_counter()
    result = way.run()
    seconds = time.perf_counter() - start
    if not np.array_equal(way.to_array(result), expected):
        raise AssertionError(f"{way.name} gave wrong bytes")
    return seconds


def warm_seconds(ways: list[Way], samples: int) -> list[float]:
    """Medians. The ways take turns, and each call includes freeing its result."""
    calls = [max(1, int(SAMPLE_SECONDS / seconds_per_call(way.run, 1))) for way in ways]
    rounds = [
        [seconds_per_call(way.run, count) for way, count in zip(ways, calls, strict=True)]
        for _ in range(samples)
    ]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


class Table:
    def __init__(self, quick: bool) -> None:
        self.quick = quick
        self.failed = False

    def unmeasured(self, case: str, verdict: str) -> None:
        print("python", case, *"------", " ".join(verdict.split()), sep="\t", flush=True)

    def attempt(self, case: str, measure: Callable[..., None], *arguments: object) -> None:
        try:
            measure(self, *arguments)
        except Exception as error:
            self.failed = True
            self.unmeasured(case, f"FAILED: {type(error).__name__}: {error}")

    def compare(
        self, case: str, expected: np.ndarray, ways: list[Way], target: float = 0, first_call: bool = False
    ) -> None:
        """Rows for Coaster, which is the first of `ways`, against each of the others."""
        first = [first_call_seconds(way, expected) for way in ways]
        warm = warm_seconds(ways, 3 if self.quick or expected.nbytes >= 256 * MIB else 9)
        for peer in range(1, len(ways)):
            if first_call:
                self._row(f"{case}, first call", expected.nbytes, first[0], ways[peer].name, first[peer], 0)
            self._row(case, expected.nbytes, warm[0], ways[peer].name, warm[peer], target)

    def _row(self, case: str, size: int, ours: float, peer: str, theirs: float, target: float) -> None:
        ratio = theirs / ours
        judged = (f"{target:g}x", "met" if ratio >= target else "MISS") if target and not self.quick else "--"
        figures = figure_text(size, ours), peer, figure_text(size, theirs), "-", number_text(ratio)
        print("python", case, *figures, *judged, sep="\t", flush=True)
