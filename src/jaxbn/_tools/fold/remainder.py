"""What a folded model still does in a norm's place, and its check of each new route."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core import checks
from jaxbn._core.call import Call, edits
from jaxbn._core.edits import AsWritten, CacheKey
from jaxbn._passes import xla
from jaxbn._passes.types import is_traced, is_transformed, working_dtype
from jaxbn._program.links import UnprovedError
from jaxbn._tools.fold import pairs
from jaxbn._tools.rewrite import intercept
from jaxbn._tools.variables.trees import Path

CHECKING = AsWritten()  # among the edits, it turns each folded layer into a stand-in


class Merge(NamedTuple):
    """What every route must keep to, since the weights have changed."""

    label: str
    norm_first: bool
    kernel: Path
    bias: Path | None
    removed: tuple[Path, ...]  # scale and bias


def in_its_place(call: Call, label: str, shift: Array | None) -> Array:
    """`call.params` holds a scale and a bias only if they now do the whole work."""
    if call.train is not False:
        raise ValueError(
            f"{label} is folded and cannot train; use use_running_average=True, or model.eval()."
        )
    if CHECKING in edits.value:
        return pairs.marked(call, {}, label=label)
    y, channels = call.x, checks.channel_axes(call.options.axis, call.x)
    others, dtype = [axis for axis in range(y.ndim) if axis not in channels], working_dtype(y.dtype)
    scale, shift = call.params.get("scale"), call.params.get("bias", shift)
    steps = [
        (step, jnp.expand_dims(vector.astype(dtype), others))
        for step, vector in ((jnp.multiply, scale), (jnp.add, shift))
        if vector is not None
    ]
    y = xla.by_channel(y.astype(dtype), others, steps) if steps else y
    return pairs.apply_epilogue(call, y)


class RouteError(ValueError):
    def __init__(self, label: str) -> None:
        super().__init__(
            f"These arguments take a route that {label} was not folded for; fold again, with a "
            "forward that takes this route."
        )
        self.label = label


class Route(NamedTuple):
    """What may choose the way through a model."""

    flags: str  # the method, and all of its arguments but the arrays
    shapes: str

    @classmethod
    def of(cls, method: str, given: Any) -> "Route":
        leaves, tree = jax.tree.flatten(given)
        shapes = [(leaf.shape, leaf.dtype) for leaf in leaves if _is_data(leaf)]
        flags = [None if _is_data(x) else (x, getattr(x, "__dict__", None)) for x in leaves]
        return cls(repr((method, tree, flags)), repr(shapes))


def _is_data(leaf: Any) -> bool:
    return is_traced(leaf) or (isinstance(leaf, Array | np.ndarray) and leaf.ndim > 0)


def check(
    trace: Callable[[], pairs.Program], merges: Sequence[Merge], route: Route, model: Any,
    folded_for: Container[str], afresh: bool = False,
) -> None:  # fmt: skip
    """Raises unless the merges hold on this route. `model` is all else that fixes the trace."""
    if not merges or CHECKING in edits.value:
        return
    by_flags, by_call = _proved(CacheKey((merges, route.flags))), _proved(CacheKey((model, route)))
    if intercept.is_flax_patched():  # no trace would show the products
        if not (by_flags or route.flags in folded_for):
            raise ValueError(
                "An exporter or quantizer hides this folded model's layers from a check, and these "
                "are not the arguments that it was folded for. Fold with them, or first call the "
                "folded model with them by itself."
            )
    elif afresh or is_transformed() or not by_call:  # a `jit` asks only once
        with intercept.editing(CHECKING):
            program = trace()
        for merge in merges:
            if not _holds(merge, program):
                raise RouteError(merge.label)
        by_flags[:] = by_call[:] = [True]


@functools.lru_cache(maxsize=256)
def _proved(key: CacheKey) -> list[bool]:
    return []


def _holds(merge: Merge, program: pairs.Program) -> bool:
    if program.read.keys() & merge.removed:
        return False
    if merge.label not in program.norms:
        return not program.read.keys() & {merge.kernel, merge.bias}
    try:
        pair = program.prove(merge.label, merge.norm_first)[0]
    except UnprovedError:
        return False
    return (pair.kernel, pair.bias) == (merge.kernel, merge.bias)
