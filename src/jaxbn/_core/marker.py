"""While `fuse` traces, a call of the layer is one step of the program, to be found and replaced.

A transformation that meets such a step takes it for the layer as written.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxbn._core import dispatch, step
from jaxbn._passes.epilogue import Epilogue
from jaxbn._passes.primitive import sparse_jvp
from jaxbn._passes.products import Linear
from jaxbn._passes.types import Arrays, is_complex, is_staged

# Every jit keeps its traces by this value too, so marked ones and others never mix.
marking = jax.make_user_context(False)


class Operands(NamedTuple):
    inputs: step.Inputs
    train: Any  # None, unless it is traced
    linear: Linear | None


class Map(NamedTuple):
    """A `vmap` around a layer. Each axis is 0 or None."""

    name: Any
    size: int
    in_axes: tuple[int | None, ...]  # by leaf
    out_axes: tuple[int | None, ...]


class Layer(NamedTuple):
    """All of a call but its arrays. Its results are y and, unless `train` is False, the state."""

    plan: step.Plan
    train: bool | None
    tree: Any  # of its operands
    maps: tuple[Map, ...] = ()  # from the inside out

    def apply(self, *leaves: Any, run: Callable[..., Any] = dispatch.run) -> list[Array]:
        def each(*leaves: Any) -> tuple[Array, ...]:
            inputs, traced, linear = self.tree.unflatten(leaves)
            y, state = run(self.plan, inputs, traced if self.train is None else self.train, linear)
            return (y,) if self.train is False else (y, *jax.tree.leaves(dict(state)))

        for name, size, in_axes, out_axes in self.maps:
            each = jax.vmap(each, in_axes, out_axes, axis_name=name, axis_size=size)
        return list(each(*leaves))


def run(
    plan: step.Plan, inputs: step.Inputs, train: bool | Array, linear: Linear | None = None
) -> tuple[Array, Arrays]:
    """`dispatch.run`, or a step that stands for it."""
    # Another activation may close over tracers.
    if not (
        marking.value
        and isinstance(plan.activation, Epilogue)
        and not (plan.for_jet or is_complex(plan.y_dtype) or inputs.x.size == 0)
        and is_staged()
    ):
        return dispatch.run(plan, inputs, train, linear)
    fixed = train if isinstance(train, bool) else None
    leaves, tree = jax.tree.flatten(Operands(inputs, train if fixed is None else None, linear))
    y, *state = primitive.bind(*leaves, layer=Layer(plan, fixed, tree))
    return y, dict(zip(sorted(inputs.state), state, strict=True)) if state else inputs.state


def _evaluate(*leaves: Any, layer: Layer) -> list[Array]:
    return layer.apply(*leaves)


def _abstract_evaluate(*avals: Any, layer: Layer) -> Sequence[Any]:
    return _jitted(layer).trace(*avals).jaxpr.out_avals


@functools.lru_cache(maxsize=256)
def _jitted(layer: Layer) -> Any:
    return jax.jit(functools.partial(_evaluate, layer=layer))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, layer: Layer) -> Any:
    moving = tuple(None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents)
    results, (dy, *_) = sparse_jvp(layer.apply, tuple(primals), moving)
    return results, [dy, *(ad.Zero(jax.typeof(value).to_tangent_aval()) for value in results[1:])]


def _batch(axis: Any, leaves: Sequence[Any], dims: Sequence[Any], *, layer: Layer) -> Any:
    in_axes = tuple(None if dim is None else 0 for dim in dims)
    if 0 not in in_axes and axis.name not in layer.plan.devices.names:
        results = primitive.bind(*leaves, layer=layer)
        return results, [None] * len(results)
    leaves = [
        leaf if dim is None else jnp.moveaxis(leaf, dim, 0)
        for leaf, dim in zip(leaves, dims, strict=True)
    ]
    if _joins_the_batch(axis.name, layer, layer.tree.unflatten(in_axes)):
        results = _with_one_more_axis(axis.name, layer, leaves, in_axes)
        return results, [0] + [None] * (len(results) - 1)
    added = Map(axis.name, axis.size, in_axes, ())
    added = added._replace(out_axes=_out_axes(layer, added, leaves))
    return primitive.bind(*leaves, layer=layer._replace(maps=(*layer.maps, added))), added.out_axes


def _joins_the_batch(name: Any, layer: Layer, axes: Operands) -> bool:
    """Whether a `vmap` maps the examples of one batch, as Equinox's users write it."""
    plan, inputs = layer.plan, axes.inputs
    shared = name in plan.devices.names and not plan.devices.groups and not plan.ghost_size
    others = axes._replace(inputs=inputs._replace(x=None, mask=None, residual=None))
    return (
        (layer.train is False or shared)
        and inputs.x == 0
        and not (layer.maps or axes.linear or jax.tree.leaves(others))
    )


def _with_one_more_axis(name: Any, layer: Layer, leaves: Sequence[Any], in_axes: Any) -> Any:
    (inputs, train, _), axes = layer.tree.unflatten(leaves), layer.tree.unflatten(in_axes).inputs
    if inputs.mask is not None and axes.mask is None:
        inputs = inputs._replace(mask=inputs.mask[None])
    if inputs.residual is not None:
        inputs = inputs._replace(residual=jnp.broadcast_to(inputs.residual, inputs.x.shape))
    names = tuple(other for other in layer.plan.devices.names if other != name)
    plan = layer.plan._replace(
        axes=(0, *(axis + 1 for axis in layer.plan.axes)),
        devices=layer.plan.devices._replace(names=names),
    )
    return primitive.bind(*jax.tree.leaves((inputs, train)), layer=layer._replace(plan=plan))


def _out_axes(layer: Layer, added: Map, leaves: Sequence[Any]) -> tuple[int | None, ...]:
    """Those that the layer as written would have, for a caller that expects some to be None."""
    mapped: list[bool] = []

    @jax.custom_batching.custom_vmap
    def seen(*results: Array) -> Any:
        return results

    @seen.def_vmap
    def note(size: int, flags: list[bool], *results: Array) -> Any:
        mapped[:] = flags
        return results, tuple(flags)

    each = jax.vmap(
        lambda *given: seen(*layer.apply(*given)), added.in_axes, axis_name=added.name,
        axis_size=added.size,
    )  # fmt: skip
    count = len(jax.eval_shape(each, *leaves))
    return tuple(0 if flag else None for flag in mapped or [False] * count)


primitive = Primitive("jaxbn_layer")
primitive.multiple_results = True
primitive.def_impl(_evaluate)
primitive.def_abstract_eval(_abstract_evaluate)
ad.primitive_jvps[primitive] = _jvp
batching.fancy_primitive_batchers[primitive] = _batch
mlir.register_lowering(primitive, mlir.lower_fun(_evaluate, multiple_results=True))
