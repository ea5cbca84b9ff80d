"""A folded NNX model: what is left of each layer, and modules that check each route."""

import functools
import inspect
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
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

_is_checked: ContextVar[bool] = ContextVar("is_checked", default=False)


def fold(model: Any, example: Any, forward: Any) -> Any:
    variables, layers = states.of(model), states.layers(model)
    function, leaves = (
        states.as_function(states.mapped(model, derived.on_jaxbn), forward),
        trees.flat(variables),
    )

    def veto(pair: pairs.Pair, program: pairs.Program) -> None:
        if pair.norm[1:] not in layers or derived.has_own_call(type(layers[pair.norm[1:]])):
            raise UnprovedError("its module has a call of its own")
        width = leaves[*pair.norm, "mean"].shape[-1]
        for path in leaves.keys() - program.read:
            if path[-1] in ("mean", "kernel") and width in leaves[path].shape[-2:]:
                raise UnprovedError(
                    f"the example does not run {trees.name_of(path[1:-1])}, which could be next to "
                    "this pair on another route; remove it, or give a forward that runs it"
                )

    merged, weights = plan.plan(lambda given: function(given, example)[0], variables, veto)
    by_path = {each.pair.norm[1:]: each for each in merged}

    def replaced(path: Path, node: Any) -> Any:
        if path in by_path:
            return Merged(node, by_path[path])
        merges = [
            _relative(each.record, len(path))
            for each in merged
            if each.pair.norm[1:][: len(path)] == path == each.pair.kernel[1:][: len(path)]
            and not each.keeps_params
        ]
        if not merges or not isinstance(node, nnx.Module) or isinstance(node, nnx.List | nnx.Dict):
            return node
        node = node if hasattr(node, "jaxbn_merges") else derived.rebuilt(node, _guarded)
        node.jaxbn_merges = (*getattr(node, "jaxbn_merges", ()), *merges)
        return node

    return nnx.recursive_map(replaced, states.copy(model, weights))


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
    return merge._replace(kernel=kernel, bias=bias)  # type: ignore[arg-type]


def _guarded(kind: type) -> type:
    names = [n for n in dir(kind) if n == "__call__" or not (n[0] == "_" or hasattr(nnx.Module, n))]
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
        if _is_checked.get() or not containers.found((args, kwargs), _is_array):
            return method(self, *args, **kwargs)
        try:
            failed = _unproved(self, method, args, kwargs)
        except jax.errors.JAXTypeError:
            if method.__name__ == "__call__":
                raise
            return method(self, *args, **kwargs)  # it needs values, so its inner calls are checked
        with setting(_is_checked, True):
            result = method(self, *args, **kwargs)
        # An adapter shows only after its first call, which makes its variables.
        remainder.refuse(failed and _unproved(self, method, args, kwargs))
        return result

    return call


def _unproved(model: Any, method: Any, *given: Any) -> str | None:
    def on_copies(model: Any, given: Any) -> Any:
        args, kwargs = containers.replaced(given, fuse.is_nnx, nnx.clone(fuse.models_in(given)))
        return method(model, *args, **kwargs)

    function = states.as_function(model, on_copies)
    with setting(_is_checked, True):
        return remainder.unproved(
            lambda variables: function(variables, given)[0], states.of(model), model.jaxbn_merges,
            (function.graph, method), given,
        )  # fmt: skip


def _is_array(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray)
