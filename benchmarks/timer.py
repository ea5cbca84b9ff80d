"""Times contenders side by side: each in a process of its own, in alternating rounds."""

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

# Builds the work in the contender's process. The work returns once its results are ready.
Builder = Callable[[], Callable[[], Any]]

_ENVIRONMENT = {
    # Page faults on fresh buffers would otherwise outweigh the work.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # contenders share the accelerator
}
_work: list[Callable[[], Any]] = []


class Race:
    """Keeps one process for each contender's name."""

    def __init__(self, rounds: int, seconds: float, stack: contextlib.ExitStack) -> None:
        self._rounds, self._seconds, self._stack = rounds, seconds, stack
        self._processes: dict[str, Executor] = {}

    def __call__(self, contenders: Mapping[str, Builder]) -> dict[str, float]:
        """Seconds a call for each contender: the median of its rounds' medians."""
        for name, builder in contenders.items():
            if name not in self._processes:
                process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._processes[name] = self._stack.enter_context(process)
            self._processes[name].submit(_build, builder).result()
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self._rounds):
            for name in contenders:
                time.sleep(0.02)  # lets the last contender's threads stop spinning
                times[name].append(self._processes[name].submit(_round, self._seconds).result())
        return {name: statistics.median(values) for name, values in times.items()}


@contextlib.contextmanager
def racing(rounds: int = 7, seconds: float = 0.1) -> Iterator[Race]:
    os.environ.update(_ENVIRONMENT)
    with contextlib.ExitStack() as stack:
        yield Race(rounds, seconds, stack)


def header(*names: str) -> None:
    """Starts a Markdown table."""
    print()
    row(*names)
    print("|" + "---|" * len(names))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(times: Iterable[float]) -> list[str]:
    return [f"{seconds * 1e3:.3g}" for seconds in times]


def _build(builder: Builder) -> None:
    _work.clear()
    _work.append(builder())
    _work[0]()


def _round(seconds: float) -> float:
    (work,) = _work
    work()
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
