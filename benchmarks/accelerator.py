"""Is jaxbn right and fast on this machine's accelerator? Nothing needs building or downloading:

    PYTHONPATH=src python -m benchmarks accelerator

The most important results come first: accuracy, then ResNet-50 beside Flax and PyTorch, then the
rest. Each goes to the screen and to a file at once. Programs compile side by side, and nothing is
timed meanwhile. The exit status is 1 unless the whole accuracy suite ran and passed.
"""

import argparse
import contextlib
import importlib.util
import io
import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks import checks, jax_work, shapes, timer, torch_work
from benchmarks.jax_work import Case

_MOST_PROCESSES = 16  # each takes half a gigabyte of the accelerator


class BudgetSpent(BaseException):
    """Nothing on its way out may take it for an error of one contender."""


class Tee(io.TextIOBase):
    def __init__(self, *streams: Any) -> None:
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
            stream.flush()
        return len(text)


@contextlib.contextmanager
def within(minutes: float) -> Iterator[None]:
    def stop(*_: Any) -> None:
        for child in multiprocessing.active_children():
            child.kill()
        raise BudgetSpent

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes)
    try:
        yield
    except BudgetSpent:
        print(f"\nThe budget of {minutes:g} minutes is spent. --budget gives more.")
    signal.setitimer(signal.ITIMER_REAL, 0)


def describe() -> tuple[str, str | None, str]:
    """JAX's platform, PyTorch's name for that device if it can use it, and the versions."""
    device = jax.devices()[0]
    text = f"jax {jax.__version__} on {device.device_kind}"
    if importlib.util.find_spec("torch"):
        import torch

        names = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}
        if name := names.get(device.platform):
            versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
            return device.platform, name, f"{text}; {versions}"
    return device.platform, None, f"{text}; PyTorch cannot use it, and is left out"


def compile_seconds(contender: str, name: str, case: Case) -> float:
    function, arguments = jax_work.model(contender, name, case)
    jax.devices()
    start = time.perf_counter()
    jax.jit(function).lower(*arguments).compile()
    return time.perf_counter() - start


class Timings:
    """The tables of times. `device` is PyTorch's."""

    def __init__(self, race: timer.Race, device: str | None, calls: int) -> None:
        self._race, self._device, self._calls = race, device, calls

    def network(self, name: str, case: Case, *more: str, modes: Sequence[str] = ()) -> None:
        make = partial(jax_work.model, name=name, case=case)
        peers = {mode: partial(torch_work.resnet, name, mode) for mode in modes}
        self._compare(name, case, make, ("swap", "Flax", *more), peers)

    def layer(self, case: Case, *more: str, layouts: Sequence[str] = ()) -> None:
        make = partial(jax_work.layer, case=case._replace(ordered=True))
        peers = {layout: partial(torch_work.layer, layout) for layout in layouts}
        self._compare("one layer", case, make, ("jaxbn", "Flax", *more), peers)

    def _compare(self, name: str, case: Case, make: Any, names: Sequence[str], peers: Any) -> None:
        contenders = {who: partial(jax_work.jitted, make, who, calls=self._calls) for who in names}
        for who, peer in peers.items() if self._device else ():
            contenders[who] = partial(peer, case.shape, case.dtype, self._device, self._calls)
        times = self._race(contenders)
        timer.header(f"{name}, {case.shape}, {case.dtype}", "ms", f"speed-up of {names[0]}")
        for who, seconds in times.items():
            ratio = timer.ratios([seconds / times[names[0]]])
            timer.row(who, *timer.milliseconds([seconds / self._calls]), *ratio)


def time_compiling(name: str, case: Case) -> None:
    """Each alone, in a new process, which has tuned nothing yet."""
    timer.header(f"tracing and compiling {name}, {case.dtype}", "seconds")
    for contender in ("Flax", "swap"):
        with timer.processes(1) as process:
            seconds = process.submit(compile_seconds, contender, name, case).result()
        timer.row(contender, f"{seconds:.1f}")


def time_all(platform: str, device: str | None) -> None:
    images, modes = Case(shapes.IMAGES, "bfloat16"), torch_work.MODES
    # A TPU belongs to one process at a time.
    racing = partial(timer.racing, rounds=5, isolated=platform != "tpu", optional=modes)
    with racing() as race:
        timings = Timings(race, device, calls=10)
        timings.network("ResNet-50", images, "swap, remat_policy", "no batch norm", modes=modes)
    time_compiling("ResNet-50", images)
    with racing() as race:
        timings = Timings(race, device, calls=10)
        timings.network("ResNet-50", Case(shapes.IMAGES_IN_FLOAT32), modes=modes)
        # PyTorch may pass over cuDNN for bfloat16, so float16 is timed too.
        for dtype, shape in itertools.product(("bfloat16", "float16"), shapes.GPU):
            timings.layer(Case(shape, dtype), "Flax, stable", layouts=torch_work.LAYOUTS)
        for name in (*shapes.NETWORKS[1:], *shapes.PLAIN_NETWORKS):
            timings.network(name, images._replace(shape=shapes.of_network(name, images.dtype)))


def time_small(device: str | None) -> None:
    with timer.racing(rounds=1, isolated=False) as race:
        timings = Timings(race, device, calls=1)
        timings.network("ResNet-5", Case((2, 16, 16, 3)), modes=torch_work.MODES[1:])
        timings.layer(Case(shapes.SMALL, "bfloat16"), layouts=torch_work.LAYOUTS)
    time_compiling("one Dense layer", Case((2, 4, 8)))


def main(*arguments: str) -> None:
    """Accuracy and speed on this machine's GPU or TPU, beside Flax and PyTorch."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks accelerator",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("--budget", type=float, default=8, help="minutes (default: 8)")
    parser.add_argument(
        "--out", type=Path, default="runs/accelerator.md", help="the file to add to"
    )
    parser.add_argument("--small", action="store_true", help="a little of each, to try it out")
    given, passed = parser.parse_args(arguments), False
    if not 0 < given.budget < 1e6:
        parser.error(f"--budget must be a positive number of minutes, not {given.budget:g}")
    try:
        given.out.parent.mkdir(parents=True, exist_ok=True)
        file = given.out.open("a", encoding="utf-8")
    except OSError as error:
        parser.error(f"--out must name a file that can be written: {error}")
    with file, contextlib.redirect_stdout(Tee(sys.stdout, file)), within(given.budget):
        # This process starts no backend, and those that do give the memory back when they end.
        with timer.processes(1) as process:
            platform, device, versions = process.submit(describe).result()
        print(f"\n# {versions}")
        count = 1 if platform == "tpu" else min(os.cpu_count() or 1, _MOST_PROCESSES)
        with timer.processes(count) as pool:
            passed = checks.run(pool.map, given.small)
        if given.small:
            time_small(device)
        else:
            time_all(platform, device)
        print("\nAll is done.")
    if not passed:
        sys.exit("error: the accuracy suite failed or did not end; see the first tables.")


if __name__ == "__main__":
    main(*sys.argv[1:])
