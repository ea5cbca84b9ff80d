"""What a folded model still does in a norm's place, and its check of each new route."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core import checks
from jaxbn._core.call import Call, edits
from jaxbn._core.edits import AsWritten, Same
from jaxbn._passes import xla
from jaxbn._passes.types import is_traced, working_dtype
from jaxbn._program import patterns
from jaxbn._program.links import UnprovedError, way_back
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
    neighbours: frozenset[Path]


def in_its_place(call: Call, label: str, shift: Array | None) -> Array:
    """`call.params` holds a scale and a bias only if they now do the whole work."""
    if call.train is not False:
        raise ValueError(
            f"{label} is folded and cannot train; use use_running_average=True, or model.eval()."
        )
    if CHECKING in edits.value:
        return pairs.marked(call, {}, label=label)
    y, features = call.x, checks.feature_axes(call.options.axis, call.x)
    others, dtype = [axis for axis in range(y.ndim) if axis not in features], working_dtype(y.dtype)
    scale, shift = call.params.get("scale"), call.params.get("bias", shift)
    steps = [
        (step, jnp.expand_dims(vector.astype(dtype), others))
        for step, vector in ((jnp.multiply, scale), (jnp.add, shift))
        if vector is not None
    ]
    y = xla.by_channel(y.astype(dtype), others, steps) if steps else y
    return pairs.ending(call, y)


def unproved(
    forward: Callable[[Any], Any], variables: Any, merges: Iterable[Merge], model: Any, given: Any
) -> str | None:
    """A merge that does not hold in `forward`, which the model and the `given` arguments fix."""
    tree: Any
    leaves, tree = jax.tree.flatten((given, jax.tree.structure(variables)))
    passed = _passed(Same((model, tree, [*map(_what_may_choose_a_route, leaves)])))
    if passed or CHECKING in edits.value:
        return None
    with intercept.editing(CHECKING):
        program = pairs.Program(forward, variables)
    failed = next((merge.label for merge in merges if not _holds(merge, program)), None)
    passed += [] if failed else [True]
    return failed


def refuse(label: str | None) -> None:
    if label:
        raise ValueError(
            f"These arguments take a route that {label} was not folded for; fold again, with a "
            "forward that takes this route."
        )


@functools.lru_cache(maxsize=128)
def _passed(route: Same) -> list[bool]:
    return []


def _what_may_choose_a_route(leaf: Any) -> Any:
    if not isinstance(leaf, Array | np.ndarray):
        return leaf
    is_flag = not (is_traced(leaf) or leaf.ndim or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
    return leaf.item() if is_flag else f"{leaf.dtype}{leaf.shape}"


def neighbours(kernel: Path, program: pairs.Program) -> frozenset[Path]:
    """The variables that are read in the kernel's module, by their paths in it."""
    start = len(kernel) - 1
    return frozenset(path[start:] for path in program.read if path[:start] == kernel[:start])


def _holds(merge: Merge, program: pairs.Program) -> bool:
    weights = [
        node
        for path, node in program.read.items()
        if path == merge.bias or path[: len(merge.kernel)] == merge.kernel
    ]
    marks = program.norms.get(merge.label)
    if not (marks and weights):
        return not (marks or weights)
    try:
        pair = program.prove(merge.label, merge.norm_first)[0]
        return (pair.kernel, pair.bias) == (merge.kernel, merge.bias)
    except UnprovedError:
        if not _is_replaced(merge, program):
            return False
    # All that can still be proved is that the value in between reaches no result by another way.
    reached = {*marks} if merge.norm_first else {*weights}
    of_weights = {*weights}
    for node in program.nodes:
        if of_weights.intersection(node.operands):
            of_weights.add(node)
        ends = node in (of_weights if merge.norm_first else marks)
        if reached.intersection(node.operands) and not ends:
            reached.add(node)
    return program.nodes[-1] not in reached


def _is_replaced(merge: Merge, program: pairs.Program) -> bool:
    """Whether an exporter, a quantizer or an adapter has taken over the linear layer."""
    is_multiplied = any(
        way_back(operand, masks=True)[-1] is program.read.get(merge.kernel)
        for node in program.nodes
        if node.op in patterns.PRODUCTS
        for operand in node.operands
    )
    added = neighbours(merge.kernel, program) - merge.neighbours
    return not is_multiplied or bool(added)
