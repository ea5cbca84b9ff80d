"""What XLA's H100 compiler plans. A plan is not a timing, and needs no GPU.

It does need XLA's CUDA compiler, in an environment of its own (4 GB, Python 3.12+):

    pip install "jax[cuda13]==0.11.2" flax optax
    JAX_PLATFORMS=cpu PYTHONPATH=src python -m benchmarks plan
"""

import math
from typing import Any

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

from benchmarks import h100, jax_work, shapes, timer
from benchmarks.jax_work import Case

DEVICES = 8
NETWORKS = (*shapes.NETWORKS, *shapes.PLAIN_NETWORKS, "PointNet MLP")
CONTENDERS = (
    "Flax", "Flax, remat", "Flax, remat with dots_saveable", "swap", "swap, remat_policy", "jaxbn",
    "no batch norm",
)  # fmt: skip


def networks(*names: str) -> None:
    """The H100 compiler's plan for a gradient step of whole networks."""
    for name in names or NETWORKS:
        for dtype in ("bfloat16", "float32"):
            _table(name, dtype)


def _table(name: str, dtype: str) -> None:
    case, flax = Case(shapes.of_network(name, dtype), dtype), None
    columns = "GB moved", "temporary GB", "kernels", "conditionals", "estimated ms saved"
    timer.header(f"{name}, {dtype}", *columns, "distinct products", "other distinct kernels")
    for contender in CONTENDERS if dtype == "bfloat16" else ("Flax", "swap"):
        if "remat" in contender and name not in shapes.NETWORKS:
            continue
        plan = h100.plan(*jax_work.model(contender, name, case))
        flax = flax or plan
        timer.row(
            contender,
            f"{plan.bytes_moved / 1e9:.1f} ({plan.bytes_moved / flax.bytes_moved:.3f})",
            f"{plan.temp_bytes / 1e9:.2f} ({plan.temp_bytes / flax.temp_bytes:.3f})",
            f"{plan.kernels} ({plan.kernels / flax.kernels:.2f})",
            plan.conditionals,
            f"{(flax.seconds - plan.seconds) * 1e3:.1f}",
            plan.tuned,
            plan.fusions,
        )


def _one_device(contender: str, case: Case) -> h100.Plan:
    return h100.plan(*jax_work.layer(contender, case))


def _synchronized(contender: str, case: Case, manual: bool) -> h100.Plan:
    """Each device holds a shard of the case's shape, under `shard_map` or a sharded `jit`."""
    mesh = Mesh(np.array(h100.devices(DEVICES)), "batch")
    whole = case._replace(shape=(DEVICES * case.shape[0], *case.shape[1:]))
    function, arguments = jax_work.layer(contender, whole)
    specs = P(), P("batch"), P(), P(), P("batch")
    if manual:
        function, _ = jax_work.layer(contender, case._replace(axis_name="batch"))
        results = P("batch"), P(), (P(), P("batch"), P())
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=results)
    return h100.plan(function, arguments, tuple(NamedSharding(mesh, spec) for spec in specs))


def layer() -> None:
    """The H100 compiler's plan for one layer: its passes over x, kernels and collectives."""
    ways: dict[str, Any] = {
        "one device": _one_device,
        "ReLU": lambda who, case: _one_device(who, case._replace(activation="relu")),
        "SiLU": lambda who, case: _one_device(who, case._replace(activation="silu")),
        "mask": lambda who, case: _one_device(who, case._replace(masked=True)),
        "`axis_name`": lambda who, case: _synchronized(who, case, manual=True),
        "sharded `jit`": lambda who, case: _synchronized(who, case, manual=False),
    }
    timer.header("bfloat16", "", *map(str, shapes.GPU), "most kernels", "collectives")
    for name, make in ways.items():
        for contender in ("jaxbn", "Flax", "Flax, stable"):
            plans = {s: make(contender, Case(s, "bfloat16", ordered=True)) for s in shapes.GPU}
            timer.row(
                name,
                contender,
                *(f"{plan.bytes_moved / (2 * math.prod(s)):.2f}" for s, plan in plans.items()),
                max(plan.kernels for plan in plans.values()),
                max(plan.collectives for plan in plans.values()),
            )
