"""Timings on CPU, each beside Flax. Every public function is a subcommand."""

import os
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxbn
from benchmarks import jax_work, shapes, timer, torch_work
from benchmarks.jax_work import Case

POINTS, IMAGES, FEW_IMAGES = (16, 1024, 3), (8, 128, 128, 3), (4, 96, 96, 3)
NETWORKS = (
    ("ResNet-50", Case(IMAGES)),
    ("MobileNetV2", Case(IMAGES)),
    *((name, Case(FEW_IMAGES)) for name in ("EfficientNet-B0", *shapes.PLAIN_NETWORKS)),
    ("PointNet MLP", Case(POINTS)),
    ("PointNet MLP", Case(POINTS, "bfloat16")),
    ("ResNet-50", Case(IMAGES, train=False)),
)
NHWC = (32, 28, 28, 64)
OPTIONS = {
    "3 channels": Case((32, 112, 112, 3)),
    "17 channels": Case((65536, 17)),
    "NCHW": Case((32, 64, 28, 28), axis=1),
    "batch of 2": Case((2, 1024)),
    "float16": Case(NHWC, "float16"),
    "mask": Case(NHWC, masked=True),
    "ghost batches of 32": Case((4096, 256), ghost_size=32),
    "vmap over examples": Case((1024, 512), per_example=True),
    "ReLU": Case(NHWC, activation="relu"),
    "residual and ReLU": Case(NHWC, activation="relu", residual=True),
    "SiLU": Case(NHWC, activation="silu"),
    "GELU": Case(NHWC, activation="gelu"),
    "inference": Case(NHWC, train=False),
}
DEVICES = 8


def networks(*names: str) -> None:
    """A step of whole networks under swap."""
    timer.header("network", "Flax, ms", "swap, ms", "speed-up", "temporary MB: Flax", "swap")
    with timer.racing(rounds=3, seconds=0.3) as race:
        for name, case in NETWORKS:
            if name in names or not names:
                make, both = partial(jax_work.model, name=name, case=case), ("Flax", "swap")
                flax, ours = race({w: partial(jax_work.jitted, make, w) for w in both}).values()
                notes = [case.dtype] * (case.dtype != "float32") + ["inference"] * (not case.train)
                timer.row(
                    ", ".join([name, *notes]),
                    *timer.milliseconds([flax, ours]),
                    *timer.ratios([flax / ours]),
                    *(f"{jax_work.temporary_bytes(make(who)) / 1e6:.0f}" for who in both),
                )


def layer(seed: int = 0) -> None:
    """One layer beside Flax and PyTorch, on tuned shapes and on shapes drawn from the seed."""
    rng, limits = np.random.default_rng(seed), ((8, 48), (12, 40), (12, 40), (24, 200))
    drawn = [tuple(int(rng.integers(*pair)) for pair in limits) for _ in range(4)]
    drawn.append((int(rng.integers(1000, 9000)), int(rng.integers(100, 900))))
    groups = {"tuned": shapes.CPU, "untuned": drawn, "small": [shapes.SMALL]}
    timer.header("shapes", "dtype", "Flax", "Flax, stable variance", "PyTorch")
    with timer.racing(rounds=5, seconds=0.04) as race:
        for dtype in ("float32", "bfloat16"):
            for group, members in groups.items():
                rows = [_speed_ups(race, Case(shape, dtype)) for shape in members]
                for shape, ratios in zip(members, rows, strict=True):
                    timer.row(shape, dtype, *timer.ratios(ratios))
                means = map(statistics.geometric_mean, zip(*rows, strict=True))
                timer.row(f"**{group}**", dtype, *timer.ratios(means))


def _speed_ups(race: timer.Race, case: Case) -> list[float]:
    names = "jaxbn", "Flax", "Flax, stable"
    work = {who: partial(jax_work.jitted, jax_work.layer, who, case) for who in names}
    peers = {who: partial(torch_work.layer, who, *case[:2]) for who in torch_work.LAYOUTS}
    ours, flax, stable, *torch = race({**work, **peers}).values()
    return [seconds / ours for seconds in (flax, stable, min(torch))]


def options(*names: str) -> None:
    """One layer with other shapes and options, with and without the CPU kernel."""
    contenders = "jaxbn", "jaxbn, xla", "Flax"
    timer.header("case", "shape", "default", 'implementation="xla"')
    with timer.racing(rounds=5, seconds=0.02) as race:
        for name in names or OPTIONS:
            make = partial(jax_work.layer, case=OPTIONS[name])
            *ours, flax = race({w: partial(jax_work.jitted, make, w) for w in contenders}).values()
            timer.row(name, OPTIONS[name].shape, *timer.ratios(flax / seconds for seconds in ours))


def compiling() -> None:
    """Seconds to trace and compile a gradient step, and its all-reduces."""
    os.environ["JAX_NUM_CPU_DEVICES"] = str(DEVICES)
    timer.header("network", "Flax, seconds", "swap, seconds", "all-reduces: Flax", "swap")
    for name, case, devices in [
        ("ResNet-50", Case(IMAGES), 1),
        ("ResNet-50", Case(IMAGES, "bfloat16"), 1),
        ("ResNet-50", Case(IMAGES), DEVICES),
        ("MobileNetV2", Case(IMAGES), 1),
        ("50 Dense layers", Case((32, 128, 64)), 1),
    ]:
        results = []
        for contender in ("Flax", "swap"):
            with timer.processes(1) as process:
                results.append(process.submit(_compile, contender, name, case, devices).result())
        seconds, counts = zip(*results, strict=True)
        timer.row(f"{name}, {case.dtype}, on {devices}", *(f"{s:.1f}" for s in seconds), *counts)


def _compile(contender: str, name: str, case: Case, devices: int) -> tuple[float, int]:
    function, (variables, x) = jax_work.model(contender, name, case)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], "batch")
    x = x.update(sharding=jax.NamedSharding(mesh, jax.P("batch"))) if devices > 1 else x
    start = time.perf_counter()
    program = jax.jit(function).lower(variables, x).compile()
    return time.perf_counter() - start, len(re.findall(r" all-reduce\(", str(program.as_text())))


def tools() -> None:
    """The tools on a ResNet-50 that is written for Flax, over its forward passes."""
    names = "forward", "recalibrate", "diagnose", "swap", "freeze", "fold"
    with timer.racing(rounds=3) as race:
        times = race({name: partial(_with_tool, name) for name in names})
    timer.header("after the first call", "time over the forward passes'")
    for name in names[1:]:
        timer.row(name, *timer.ratios([times[name] / times["forward"]]))


def _with_tool(name: str) -> Callable[[], Any]:
    model = jax_work.MODELS["ResNet-50"](jax_work.STYLES["Flax"])
    batches = list(jax.random.normal(jax.random.key(0), (3, 4, 224, 224, 3)))
    variables = jax.jit(partial(model.init, train=False))(jax.random.key(1), batches[0])
    forward: Any = partial(model.apply, train=False)
    if name in ("recalibrate", "diagnose"):
        return partial(getattr(jaxbn, name), forward, variables, batches)
    if name == "fold":
        forward, variables = jaxbn.fold(forward, variables, batches[0])
    elif name != "forward":
        forward = getattr(jaxbn, name)(forward)
    compiled = jax.jit(forward)
    return lambda: jax.block_until_ready([compiled(variables, batch) for batch in batches])
