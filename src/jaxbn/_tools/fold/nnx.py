"""A folded NNX model: what is left of each layer, and modules that check each route."""

import functools
import inspect
from contextvars import ContextVar
from typing import Any, cast

import jax
from flax import nnx
from jax import Array

from jaxbn._core import checks, edits
from jaxbn._core.call import Call
from jaxbn._core.context import setting
from jaxbn._core.options import Options
from jaxbn._layers import derived, shared
from jaxbn._layers.nnx import BatchNorm, arrays
from jaxbn._program.links import UnprovedError
from jaxbn._tools.fold import pairs, plan, remainder
from jaxbn._tools.rewrite import containers, fuse
from jaxbn._tools.variables import nnx as states
from jaxbn._tools.variables import trees
from jaxbn._tools.variables.trees import Path

# Inside a method of a folded model: True if its route is proved, False if it cannot be traced.
_is_proved: ContextVar[bool | None] = ContextVar("is_proved", default=None)
_routes: ContextVar[list[str]] = ContextVar("routes")


def fold(model: Any, example: Any, forward: Any, refused: tuple[str, ...] = ()) -> Any:
    variables, layers = states.of(model), states.layers(model)
    function = states.as_function(states.mapped(model, derived.on_jaxbn), forward)
    leaves = trees.flat(variables)

    def veto(pair: pairs.Pair, program: pairs.Program) -> None:
        if pair.norm[1:] not in layers or derived.has_own_call(type(layers[pair.norm[1:]])):
            raise UnprovedError("its module has a call of its own")
        if trees.name_of(pair.norm[1:]) in refused:
            raise UnprovedError("a method that forward calls returns the tensor before it")
        width = leaves[*pair.norm, "mean"].shape[-1]
        for path in leaves.keys() - program.read:
            if path[-1] in ("mean", "kernel") and width in leaves[path].shape[-2:]:
                raise UnprovedError(
                    f"the example does not run {trees.name_of(path[1:-1])}, which could be next to "
                    "this pair on another route; remove it, or give a forward that runs it"
                )

    merged, weights = plan.plan(lambda given: function(given, example), variables, veto)
    by_path = {each.pair.norm[1:]: each for each in merged}

    def replaced(path: Path, node: Any) -> Any:
        if path in by_path:
            return Merged(node, by_path[path])
        inside = [
            m for m in merged if m.pair.kernel[1:][: len(path)] == path and not m.keeps_params
        ]
        merges = [
            _relative(m.record, len(path)) for m in inside if m.pair.norm[1:][: len(path)] == path
        ]
        if not isinstance(node, nnx.Module) or isinstance(node, nnx.List | nnx.Dict):
            return node
        if merges:
            node = node if hasattr(node, "jaxbn_merges") else derived.rebuilt(node, _guarded)
            node.jaxbn_merges, node.jaxbn_routes = (*getattr(node, "jaxbn_merges", ()), *merges), ()
        elif any(m.pair.kernel[1:-1] == path for m in inside) and callable(node):
            node = derived.rebuilt(node, _watched)
        return node

    folded, routes = nnx.recursive_map(replaced, states.copy(model, weights)), list[str]()
    try:
        with setting(_routes, routes):
            jax.eval_shape(
                lambda: [states.as_function(folded, forward)(states.of(folded), example)][:0]
            )
    except remainder.RouteError as error:
        if error.label in refused or error.label not in [m.record.label for m in merged]:
            raise
        return fold(model, example, forward, (*refused, error.label))
    for _, node in nnx.iter_graph(folded):
        if isinstance(node, nnx.Module) and hasattr(node, "jaxbn_merges"):
            cast(Any, node).jaxbn_routes = tuple(routes)
    return folded


class Merged(nnx.Module):
    """What is left of a folded layer: what its linear layer could not take, and what follows."""

    def __init__(self, layer: Any, merged: plan.Merged) -> None:
        kept = arrays(layer, "scale", "bias") if merged.keeps_params else {}
        bias, scale = kept.get("bias", merged.shift), kept.get("scale")
        self.bias = nnx.data(None) if bias is None else nnx.Param(bias)
        self.scale = nnx.data(None) if scale is None else nnx.Param(scale)
        self.axis, self.label = layer.axis, merged.record.label
        self.activation = vars(layer)["activation"] if isinstance(layer, BatchNorm) else None
        self.use_running_average, self.dtype = True, layer.dtype or merged.dtype
        own = getattr(layer, "jaxbn_edits", [derived.as_in_flax])
        self.written_for_flax = derived.as_in_flax in own
        self.jaxbn_edits = tuple(e for e in own if isinstance(e, edits.Freeze | edits.Swap))

    def __call__(
        self, x: Any, use_running_average: Any = None, *, mask: Any = None, linear: Any = None,
        residual: Any = None,
    ) -> Array:  # fmt: skip
        stored = self.use_running_average if use_running_average is None else use_running_average
        params = arrays(self, "scale", "bias")
        shift = None if "scale" in params else params.pop("bias", None)
        call = Call(
            Options(self.axis, activation=self.activation), self.dtype, params, {},
            checks.array("x", linear(x) if linear else x), shared.is_training(stored), mask,
            residual=residual, written_for_flax=self.written_for_flax,
        )  # fmt: skip
        call = functools.reduce(lambda call, edit: edit(call), self.jaxbn_edits, call)
        return remainder.in_its_place(call, self.label, shift)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _relative(merge: remainder.Merge, depth: int) -> remainder.Merge:
    kernel, bias = (path and (path[0], *path[1 + depth :]) for path in (merge.kernel, merge.bias))
    return merge._replace(kernel=kernel, bias=bias, removed=())  # type: ignore[arg-type]


def _guarded(kind: type) -> type:
    names = [
        n for n in dir(kind) if n == "__call__" or not (n[:2] == "__" or hasattr(nnx.Module, n))
    ]
    methods = {
        name: _checking(getattr(kind, name))
        for name in names
        if callable(value := inspect.getattr_static(kind, name))
        and hasattr(type(value), "__get__")
        and not isinstance(value, staticmethod)
    }
    return derived.subclass(kind, **methods)


def _checking(method: Any) -> Any:
    """Only the outermost call counts: an inner one may well end between a pair."""

    @functools.wraps(method, updated=())
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_proved.get():
            return method(self, *args, **kwargs)
        is_proved = bool(args or kwargs) and _check(self, method, args, kwargs)
        with setting(_is_proved, is_proved):
            return method(self, *args, **kwargs)

    return call


def _check(model: Any, method: Any, *given: Any) -> bool:
    """False for a method that needs values. The calls that it makes are checked in its place."""

    def on_copies(model: Any, given: Any) -> Any:
        args, kwargs = containers.replaced(given, fuse.is_nnx, nnx.clone(fuse.models_in(given)))
        with setting(_is_proved, True):
            return method(model, *args, **kwargs), args, kwargs

    function: Any

    def trace() -> pairs.Program:
        return pairs.Program(lambda variables: function(variables, given), states.of(model))

    function, route = (
        states.as_function(model, on_copies),
        remainder.Route.of(method.__qualname__, given),
    )
    _routes.get([]).append(route.flags)
    try:
        remainder.check(trace, model.jaxbn_merges, route, function.graph, model.jaxbn_routes)
    except (TypeError, AttributeError, IndexError):  # as a tracer raises them
        return False
    return True


def _watched(kind: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_proved.get() is False:
            raise remainder.RouteError(f"the batch norm next to this {kind.__name__}")
        return kind.__call__(self, *args, **kwargs)

    return derived.subclass(kind, __call__=call)
