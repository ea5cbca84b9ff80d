"""Edits the calls of the batch-norm layers in a linen model, whose source stays as it is."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import flax
import flax.linen as nn
import jax
from flax import traverse_util

from jaxbn._layers import linen, shared
from jaxbn._tools.rewrite import keys
from jaxbn._tools.rewrite.fuse import fuse
from jaxbn._tools.variables import trees

_CALLS = [inspect.unwrap(kind.__call__) for kind in (linen.BatchNorm, nn.BatchNorm)]
_MARK = "jaxbn_mark"

_tools: ContextVar[tuple["Edited", ...]] = ContextVar("tools", default=())
# A part of the key under which every jit caches its traces. Making it later would void them.
_trace_key = jax.make_user_context(())
_inside: ContextVar[bool] = ContextVar("inside", default=False)


class Edited:
    """`forward`, with `edit` applied to each call of the chosen layers. Inner tools come first.

    `around` is a context for the model's outermost call, which may be inside a `jit` in `forward`.
    """

    def __init__(
        self,
        forward: Any,
        edit: shared.Edit,
        where: trees.Where = None,
        around: Callable[[], Any] = contextlib.nullcontext,
        fuses: bool = False,
    ) -> None:
        refuse_nnx(forward)
        if not callable(forward) or isinstance(forward, nn.Module):
            raise TypeError(
                "forward must be a function (variables, batch) around model.apply, "
                f"got {type(forward).__name__}."
            )
        trees.check_where(where)
        forward = fuse(forward) if fuses else forward
        self.forward, self.edit, self.where, self.around = forward, edit, where, around
        self.reached: dict[trees.Path, bool] = {}  # False at another library's layers

    def jaxbn_parts(self) -> tuple[Any, ...]:
        return self.forward, self.edit, self.where

    def chooses(self, path: trees.Path) -> bool:
        return self.where is None or bool(self.where(path))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.under(keys.Keyed.of((self.edit, self.where)), *args, **kwargs)

    def under(self, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The key keeps a `jit` in `forward` from reusing a trace that was edited otherwise."""
        outer = _tools.get()
        with (
            setting(_tools, (*outer, self)),
            _trace_key((_trace_key.value, key)),
            contextlib.nullcontext() if outer else nn.intercept_methods(_intercept),
        ):
            return self.forward(*args, **kwargs)


class Checked(Edited):
    """The same, and it is an error if no layer is chosen."""

    checked = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        refuse_nnx(*args, *kwargs.values())
        result = super().__call__(*args, **kwargs)
        if not self.checked:
            if not any(found and self.chooses(path) for path, found in self.reached.items()):
                # Layers inside a trace that was reused went unseen.
                jax.eval_shape(lambda: [self.under(object(), *args, **kwargs)][:0])
            if not any(self.reached.values()):
                raise ValueError(trees.NO_LAYER)
            trees.choose([path for path, found in self.reached.items() if found], self.where)
            if left := [p for p, found in self.reached.items() if not found and self.chooses(p)]:
                warnings.warn(
                    trees.not_reached(type(self.edit).__name__.lower(), left), stacklevel=2
                )
            self.checked = True
        return result


def refuse_nnx(*values: Any) -> None:
    nnx, parts = sys.modules.get("flax.nnx"), list(keys.parts(values))
    if (
        nnx
        and any(isinstance(part, nnx.Module | nnx.State) for part in parts)
        and not any(isinstance(part, nn.Module) for part in parts)
    ):
        raise TypeError("This tool is for linen; give an NNX model to its namesake in jaxbn.nnx.")


def _intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer, tools = context.module, _tools.get()
    if layer.scope is None:
        return method(*args, **kwargs)
    if not _inside.get():
        with contextlib.ExitStack() as stack:
            stack.enter_context(setting(_inside, True))
            stack.enter_context(_marked(layer, [tool for tool in tools if tool.where]))
            for tool in tools:
                stack.enter_context(tool.around())
            return _intercept(method, args, kwargs, context)

    # Comparing functions passes over a subclass's own __call__, and catches its super call.
    if inspect.unwrap(getattr(context.orig_method, "func", method)) not in _CALLS:
        result = method(*args, **kwargs)
        if context.method_name != "setup" and _has_statistics(layer):
            for tool in tools:
                tool.reached.setdefault(layer.path, False)
        return result
    for tool in tools:
        tool.reached[layer.path] = True
    edits = [tool.edit for tool in reversed(tools) if tool.chooses(layer.path)]
    if not edits or layer.is_initializing():
        return method(*args, **kwargs)
    call = functools.reduce(lambda c, edit: edit(c), edits, linen.gather(layer, *args, **kwargs))
    return linen.finish(layer, call)


def _has_statistics(layer: nn.Module) -> bool:
    own = layer.variables.get("batch_stats", {}) if layer.scope else {}
    return trees.looks_like_a_layer(own)


@contextlib.contextmanager
def _marked(root: nn.Module, tools: list[Edited]) -> Iterator[None]:
    """Like modules under `nn.jit` share a trace, unless their variables' trees differ.

    So each layer's state holds an empty entry meanwhile, whose name says which tools choose it.
    """
    held: Any = root.variables
    if not tools or "batch_stats" not in held or root.is_initializing():
        yield
        return
    given = held["batch_stats"]
    if not root.is_mutable_collection("batch_stats"):  # otherwise it is Flax's own copy
        held["batch_stats"] = flax.core.unfreeze(given)
    marks = {
        path[:-1]: f"{_MARK}{[tool.chooses((*root.path, *path[:-1])) for tool in tools]}"
        for path in traverse_util.flatten_dict(given)
        if path[-1] == "mean"
    }
    for path, mark in marks.items():
        trees.node_at(held["batch_stats"], path)[mark] = {}
    try:
        yield
    finally:
        if root.is_mutable_collection("batch_stats"):
            for path, mark in marks.items():
                del trees.node_at(held["batch_stats"], path)[mark]
        else:
            held["batch_stats"] = given


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    reset = variable.set(value)
    try:
        yield
    finally:
        variable.reset(reset)
