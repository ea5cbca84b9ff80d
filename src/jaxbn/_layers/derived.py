"""NNX has no interceptors, so a copy of a module changes its behaviour by being of a subclass."""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from flax import nnx
from jax.tree_util import is_tree_node

from jaxbn._core.call import Call
from jaxbn._core.context import setting
from jaxbn._layers import nnx as layers
from jaxbn._layers import shared
from jaxbn._passes.types import promoted

_reached: ContextVar[list[Any]] = ContextVar("reached")


def rebuilt(module: Any, derive: Callable[[type], type]) -> Any:
    """A new module with the same attributes, whose class is `derive(type(module))`."""
    twin = _blank(type(module), derive)
    vars(twin).update(vars(module))
    return twin


def _blank(kind: type, derive: Callable[[type], type]) -> Any:
    return object.__new__(_derived(kind, derive))


@functools.cache
def _derived(kind: type, derive: Callable[[type], type]) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        """No module holds this class, so a pickle says how to make it again."""
        if type(self) is not made:
            return object.__reduce_ex__(self, protocol)
        return _blank, (kind, derive), vars(self)

    made: Any = derive(kind)
    if made not in (layers.BatchNorm, _JaxbnBase):
        made.__reduce_ex__ = reduce
    return made


def subclass(kind: type, *more: type, **methods: Any) -> type:
    """It has the same name."""
    body, is_pytree = {"__module__": kind.__module__, **methods}, is_tree_node(kind)
    return type(kind)(kind.__name__, (kind, *more), body, pytree=is_pytree)


def on_jaxbn(layer: Any) -> Any:
    """The layer if it is jaxbn's, or else one that shares its variables and runs on jaxbn."""
    if isinstance(layer, layers.BatchNorm | _JaxbnBase):
        return layer
    if type(layer) is nnx.BatchNorm and not vars(layer).keys() & _ONLY_OURS:
        twin = rebuilt(layer, _ours)
        layers.set_options(twin, shared.options_of_flax(layer))
    else:
        twin = rebuilt(layer, _on_jaxbn_base)
    twin.jaxbn_edits = (as_in_flax,)
    return twin


_ONLY_OURS = {"activation", "convention", "count", "ghost_size", "implementation", "renorm"}


def _ours(kind: type) -> type:
    return layers.BatchNorm


class _JaxbnBase(nnx.BatchNorm):
    """Where a subclass's `super().__call__` leads. It reads only the attributes of Flax's layer."""

    def __call__(self, x: Any, use_running_average: Any = None, *, mask: Any = None) -> Any:
        _reached.get([]).append(self)
        options, state = shared.options_of_flax(self), layers.arrays(self, "mean", "var")
        return layers.run(self, options, state, x, use_running_average, mask)


def _on_jaxbn_base(kind: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        reached: list[Any] = []
        with setting(_reached, reached):
            y = kind.__call__(self, *args, **kwargs)
        if not reached and self.jaxbn_edits[1:]:
            warnings.warn(
                f"swap and freeze left a {kind.__name__} alone: its call does not reach that of "
                "Flax's BatchNorm through super().",
                stacklevel=2,
            )
        return y

    if kind is nnx.BatchNorm:
        return _JaxbnBase
    return subclass(kind, _JaxbnBase, **{"__call__": call} if has_own_call(kind) else {})


def has_own_call(kind: Any) -> bool:
    return all(
        kind.__call__ is not k.__call__ for k in (nnx.BatchNorm, layers.BatchNorm, _JaxbnBase)
    )


def as_in_flax(call: Call) -> Call:
    """In Flax's layer for NNX the statistics too decide the output's type."""
    dtype = call.dtype or promoted(call.x, call.state["mean"], *call.params.values())
    return shared.as_flax_takes_it(call)._replace(dtype=dtype)
