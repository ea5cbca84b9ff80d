"""Times contenders side by side: each in a process of its own, in alternating rounds."""

import contextlib
import functools
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

# Builds the work in the contender's process. The work returns once its results are ready.
Builder = Callable[[], Callable[[], Any]]

DEFAULT_ALLOCATOR = "BENCHMARK_DEFAULT_ALLOCATOR"  # if this variable is set, malloc is left alone
# Page faults on fresh buffers would otherwise outweigh the work.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
}
_NUMBER = re.compile(r"(\d+\.\d+×|\d+(?:\.\d+)?(?:e[+-]\d+)?)")
_work: dict[str, Callable[[], Any]] = {}


Race = Callable[[Mapping[str, Builder]], dict[str, float]]


def processes(count: int) -> Executor:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # they share the accelerator
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def racing(
    rounds: int = 7, seconds: float = 0.1, isolated: bool = True, optional: Container[str] = ()
) -> Iterator[Race]:
    """Yields a function from named contenders to their seconds a call: a median of medians.

    Each name keeps its process from race to race. Without `isolated`, all share one.
    An `optional` contender that fails to build is reported and left out.
    """
    if DEFAULT_ALLOCATOR not in os.environ:
        os.environ.update(_KEEP_FREED_MEMORY)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def process(name: str) -> Executor:
            return stack.enter_context(processes(1))

        def race(contenders: Mapping[str, Builder]) -> dict[str, float]:
            homes = {name: process(name if isolated else "") for name in contenders}
            builds = {name: homes[name].submit(_build, name, contenders[name]) for name in homes}
            for name, build in builds.items():
                if name in optional and (error := build.exception()):
                    print(f"\n{name} is left out: {error!r:.300}")
                    del homes[name]
                else:
                    build.result()
            times: dict[str, list[float]] = {name: [] for name in homes}
            for _ in range(rounds):
                for name, home in homes.items():
                    time.sleep(0.02)  # lets the last contender's threads stop spinning
                    times[name].append(home.submit(_round, name, seconds).result())
            return {name: statistics.median(values) for name, values in times.items()}

        yield race


def positive_integer(text: str) -> int:
    """A type for argparse, which reports the ValueError by this name."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def header(*names: str) -> None:
    """Starts a Markdown table."""
    print()
    row(*names)
    print("|" + "---|" * len(names))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(times: Iterable[float]) -> list[str]:
    return [f"{seconds * 1e3:.{3 if seconds < 1 else 5}g}" for seconds in times]


def ratios(values: Iterable[float]) -> list[str]:
    return [f"{value:.2f}×" for value in values]


def merged(lines: Sequence[str]) -> str:
    """One line from its like in each run: each number is the median, and ratios have a range."""
    return "".join(map(_summary, zip(*map(_NUMBER.split, lines), strict=True)))


def _summary(pieces: Sequence[str]) -> str:
    if not _NUMBER.fullmatch(pieces[0]):
        return pieces[0]
    values = [float(piece.removesuffix("×")) for piece in pieces]
    if pieces[0].endswith("×"):
        return f"{statistics.median(values):.2f}× ({min(values):.2f}–{max(values):.2f})"
    return pieces[values.index(statistics.median_high(values))]


def _build(name: str, builder: Builder) -> None:
    _work.pop(name, None)
    _work[name] = builder()
    _work[name]()


def _round(name: str, seconds: float) -> float:
    work = _work[name]
    work()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
