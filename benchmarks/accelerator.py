"""Is jaxbn right and fast on this machine's accelerator? Nothing needs building or downloading:

    PYTHONPATH=src python -m benchmarks.accelerator

It runs the accuracy suite, then times the layer and whole networks beside Flax and PyTorch.
"""

import argparse
import importlib.util
import itertools
import math
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import jax

from benchmarks import jax_work, shapes, timer, torch_work
from benchmarks.jax_work import Case
from tests import accuracy, blocks

LAYER_CONTENDERS = ("jaxbn", "Flax", "Flax, stable")
MODEL_CONTENDERS = ("swap", "Flax", "jaxbn", "swap, remat_policy", "no batch norm")


def check_accuracy(small: bool) -> tuple[str, bool]:
    """Returns the platform, and whether every case passed."""
    device, passed = jax.devices()[0], True
    print(f"jax {jax.__version__} on {device.device_kind}")
    timer.header("largest relative error", *accuracy.VARIANTS)
    for name in accuracy.DATA:
        if small and "million" in name:
            continue
        cells = []
        for variant in accuracy.VARIANTS:
            found = accuracy.measure_case(name, variant, implementation="xla")
            failures = accuracy.failures(found, accuracy.dtype_of(name))
            cells.append(f"FAILED: {failures}" if failures else f"{max(found.values()):.1e}")
            passed &= not failures
        timer.row(name, *cells)
    ways = list(itertools.product(("float32", "bfloat16"), (True, False)))
    timer.header("a block", *(f"{dtype}, {train=}" for dtype, train in ways))
    for name in blocks.DATA:
        faults = [
            blocks.failures(*blocks.named_problem(name, dtype), train=train, activation="tanh")
            for dtype, train in ways
        ]
        timer.row(name, *(f"FAILED: {fault}" if fault else "passed" for fault in faults))
        passed &= not any(faults)
    return device.platform, passed


def torch_device(platform: str) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    device = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(platform)
    print(f"\nPyTorch {torch.__version__} on {device}, cuDNN {torch.backends.cudnn.version()}")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--small", action="store_true", help="small sizes, to try it on a CPU")
    small = parser.parse_args().small
    # In a process that ends, and so gives the accelerator's memory back.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        platform, passed = process.submit(check_accuracy, small).result()
        device = process.submit(torch_device, platform).result()
    if not device:
        print("PyTorch cannot use this device, and is left out.")

    calls, layouts = 1 if small else 10, torch_work.LAYOUTS if device else ()
    # A TPU belongs to one process at a time.
    with timer.racing(rounds=5, isolated=platform != "tpu") as race:

        def compare(
            name: str, case: Case, make: Any, names: Sequence[str], in_torch: Any = None
        ) -> None:
            contenders: dict[str, timer.Builder] = {
                who: partial(jax_work.jitted, partial(make, who, case=case), calls=calls)
                for who in names
            }
            for layout in layouts if in_torch else ():
                contenders[layout] = partial(
                    in_torch, layout, case.shape, case.dtype, device or "", calls
                )
            contenders["copy"] = partial(jax_work.jitted, jax_work.copy, case, calls=calls)
            ours, *peers, copy = (time / calls for time in race(contenders).values())
            bandwidth = 2 * math.prod(case.shape) * jax.numpy.dtype(case.dtype).itemsize / copy
            timer.row(
                f"{name} {case.shape} {case.dtype}",
                *timer.milliseconds([ours]),
                f"{bandwidth / 1e9:.0f}",
                *(f"{time / ours:.2f}×" for time in peers),
            )

        def header(names: Sequence[str]) -> None:
            peers = (f"against {who}" for who in (*names[1:], *layouts))
            timer.header("", f"{names[0]}, ms", "copy, GB/s", *peers)

        header(LAYER_CONTENDERS)
        for batch, *rest in shapes.GPU:
            shape = (batch // 64 if small else batch, *rest)
            # PyTorch may pass over cuDNN for bfloat16, so float16 is timed too.
            for dtype in ("bfloat16", "float16"):
                case = Case(shape, dtype, ordered=True)
                compare("layer", case, jax_work.layer, LAYER_CONTENDERS, torch_work.layer)
        header(MODEL_CONTENDERS)
        case = Case((2, 64, 64, 3) if small else (64, 224, 224, 3), "bfloat16")
        for name in shapes.NETWORKS:
            in_torch = torch_work.resnet50 if name == "ResNet-50" else None
            compare(name, case, partial(jax_work.model, name=name), MODEL_CONTENDERS, in_torch)
    if not passed:
        sys.exit("error: the accuracy suite failed; see the first tables.")


if __name__ == "__main__":
    main()
