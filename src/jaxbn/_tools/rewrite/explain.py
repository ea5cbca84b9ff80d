"""Tells what `fuse` does with each layer of a function, and why it does no more."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbn._core import edits, fusion, marker
from jaxbn._core.context import setting
from jaxbn._core.fusion import Fused
from jaxbn._passes.epilogue import IDENTITY
from jaxbn._program import neighbours, patterns
from jaxbn._program.graph import Node
from jaxbn._program.splice import Splicer
from jaxbn._tools.rewrite import containers, fuse, intercept
from jaxbn._tools.variables import trees

_UNSEEN = (
    "not reached: it is unused, is Flax's own layer (swap it, and see `where`), has an activation "
    "of its own, or is differentiated inside the function (put fuse inside grad)"
)
_POOLS = ("reduce_window_max", "reduce_max")
_FORMS: dict[tuple[bool, ...], str] = {
    (True, True): "CPU and GPU",
    (True, False): "CPU",
    (False, True): "GPU",
}


class Row(NamedTuple):
    name: str
    input: str
    fused: tuple[str, ...]
    reasons: tuple[str, ...]  # for what is not


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    layers: tuple[Row, ...]
    is_applied: bool = True  # or else the function would first need `swap` or `fuse`

    def __repr__(self) -> str:
        if not self.layers:
            return f"No batch-norm layer was found. If there is one, it was {_UNSEEN}."
        table = [("layer", "input", "fused", "why not more")] + [
            (row.name, row.input, ", ".join(row.fused) or "nothing", "; ".join(row.reasons))
            for row in self.layers
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        note = "The function is not fused yet. Under swap or fuse it would be:"
        return "\n".join(lines if self.is_applied else [note, *lines])


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """A table of what is fused with each batch norm under `jit`, and why the rest is not.

    It only traces the function, so nothing is computed and no model changes.

    >>> import jax, jax.numpy as jnp, jaxbn
    >>> def forward(state, x):
    ...     return jax.nn.relu(jaxbn.batch_norm({}, state, x, True)[0] + x)
    >>> jaxbn.explain(forward, jaxbn.init(4)[1], jnp.ones((8, 4))).layers[0].fused
    ('residual', 'relu')

    Args:
      function: what `fuse` or `swap` takes or returns, or a function that calls their result.
      *args, **kwargs: its arguments. A `jax.ShapeDtypeStruct` can stand for an array.

    Returns:
      The table, to print. Its `layers` have the fields `name`, `input`, `fused` and `reasons`.
    """
    call = functools.partial(function, *args, **kwargs)
    if calls := _calls(call):
        return Explanation(tuple(itertools.chain(*calls)))
    # As under `swap`, but finding no layer is no error here.
    with intercept.editing(edits.Swap({})):
        calls = _calls(functools.partial(fuse.fuse(function), *args, **kwargs))
    return Explanation(tuple(itertools.chain(*calls)), is_applied=False)


def _calls(call: Any) -> list[tuple[Row, ...]]:
    """The rows of each call of a fused function that this one makes."""
    calls: list[tuple[dict[int, str], list[Fused], Any]] = []

    def splicer(arguments: Any) -> Splicer:
        found: list[Fused] = []
        calls.append((_names(arguments), found, containers.found(arguments, _is_data)))  # keeps ids
        return Splicer(marker.primitive, lambda: fusion.Fuser(found.append), reuses=False)

    def trace(arrays: list[Any], state: Any) -> None:
        models, others = iter(nnx.merge(graph, state) if graph else ()), iter(arrays)
        parts = (next(others if _is_data(part) else models) for part in given)
        containers.replaced(call, is_given, parts)()

    def is_given(part: Any) -> bool:
        return _is_data(part) or fuse.is_nnx(part)

    given, models = containers.found(call, is_given), fuse.models_in(call)
    nnx: Any = sys.modules.get("flax.nnx")
    graph, state = nnx.split(models) if models else (None, None)
    with setting(fuse.splicer_for, splicer), marker.marking(object()):  # no old trace
        jax.eval_shape(trace, list(filter(_is_data, given)), state)
    return [tuple(_rows(names, found)) for names, found, _ in calls]


def _is_data(leaf: Any) -> bool:
    is_float = isinstance(leaf, np.ndarray) and jax.numpy.issubdtype(leaf.dtype, np.inexact)
    return is_float or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _names(arguments: Any) -> dict[int, str]:
    """Layers go by where the arguments hold their running mean."""
    leaves = {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(arguments)}
    return {
        id(leaf): trees.name_of(path[2:-1])
        for path, leaf in reversed(leaves.items())  # a shared layer has its first name
        if path[-1:] == ("mean",) and (*path[:-1], "var") in leaves
    }


def _path(keys: Any) -> trees.Path:
    names = (jax.tree_util.keystr((key,), simple=True) for key in keys)
    return tuple(name for name in names if name not in ("batch_stats", "value"))


def _rows(names: dict[int, str], found: list[Fused]) -> Iterator[Row]:
    known = [names.get(id(_running_mean(fused.marked).array)) for fused in found]
    for number, (name, fused) in enumerate(zip(known, found, strict=True), 1):
        kind = f"{fused.x.aval.dtype}[{','.join(map(str, fused.x.shape))}]"
        reasons = tuple(filter(None, (_why_not_before(fused), _why_not_after(fused))))
        name = name or f"{fused.marked.scope}/#{number}".lstrip("/")
        yield Row(name, kind, tuple(_parts(fused)), reasons)
    if all(known):
        unseen = [name for name in reversed(names.values()) if name not in known]
        yield from (Row(name, "", (), (_UNSEEN,)) for name in unseen)


def _running_mean(step: Any) -> Node:
    """Its source, through calls, slices, casts and earlier calls of a shared layer."""
    mean = step.equation.params["layer"].tree.unflatten(step.operands).inputs.state["mean"]
    source = patterns.way_back(
        mean, lambda node: node.primitive is not marker.primitive and len(node.operands) == 1
    )[-1]
    return _running_mean(source.step) if source.primitive is marker.primitive else source


def _parts(fused: Fused) -> Iterator[str]:
    if fused.linear and fused.forms is not None:
        where = _FORMS.get(tuple(fused.forms))
        kind = "convolution" if fused.linear.product.convolution else "dense"
        yield f"{kind} (covariance form on {where})" if where else kind
    named = {
        "bias": fused.spares_bias,
        "known moments": fused.reuses_moments,
        "residual": fused.has_residual,
        fused.plan.activation.name: fused.plan.activation != IDENTITY,  # type: ignore[attr-defined]
        "max pool": fused.plan.pool,
        "a max pool's gradient": fused.pools_afterwards,
    }
    yield from (name for name, is_fused in named.items() if is_fused)


def _why_not_before(fused: Fused) -> str | None:
    if fused.forms is not None:
        return None
    if fused.linear:
        if not fused.linear.product.is_pointwise:
            return "only a plain 1×1 convolution would gain"
        return "the product has a type, layout or sharding that blocks do not take"
    moves = ("reshape", "transpose", "convert_element_type")
    if not patterns.affine_behind(
        fused.x, lambda n: n.op in moves, lambda n: n.shape != fused.x.shape
    ):
        return None
    if fused.marked.equation.params["layer"].train is None:
        return "the product stays, since the mode is traced"
    return "the product has a second reader, or a form that blocks do not take"


def _why_not_after(fused: Fused) -> str | None:
    activation: Any = fused.plan.activation
    readers = [reader.op for reader in neighbours.before_pool(fused.y)[0].readers]
    readers = readers if set(readers) & set(_POOLS) else [node.op for node in fused.y.readers]
    if fused.plan.pool:
        return None
    if any(op in _POOLS for op in readers):
        if not activation.keeps_order:
            return f"no pool can come before {activation.name}, which changes the order of values"
        if len(readers) > 1:
            return "the pool's input has a second reader"
        return "a residual, mask or ghost batches, or its window, keep the pool out"
    if activation != IDENTITY or not readers or set(readers) <= {*patterns.PRODUCTS}:
        return None
    if fused.has_residual and readers == ["add"]:
        return "a block takes one residual"
    if len(readers) > 1:
        return f"the output has {len(readers)} readers"
    return {
        "opaque": "the output leaves its function, or enters a loop, branch, checkpoint or layer",
        "jaxbn_layer": None,
        "custom_jvp_call": "what follows has a derivative of its own, and is no known activation",
        "add": "a later layer takes the sum, or its terms differ in shape or type",
        "max": "a maximum is not relu, whose gradient at 0 differs; use jax.nn.relu",
    }.get(readers[0], f"`{readers[0]}` follows, and starts no known activation")
