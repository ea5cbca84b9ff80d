"""Lets the tools' edits reach Flax's linen layer, in a model whose source stays as it is."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import flax
import flax.linen as nn
import jax

from jaxbn._core.call import Edit, edits
from jaxbn._core.context import setting
from jaxbn._core.edits import AsWritten, FilteredEdit
from jaxbn._layers import linen
from jaxbn._tools.rewrite import census
from jaxbn._tools.variables import trees

_FLAX_CALL = inspect.unwrap(nn.BatchNorm.__call__)
_MARK = "jaxbn_mark"

_inside: ContextVar[bool] = ContextVar("inside", default=False)


@contextlib.contextmanager
def editing(edit: Edit) -> Iterator[None]:
    """A context in which `edit` applies to each call of batch norm, before those of outer ones."""
    outer = edits.value
    with edits((*outer, edit)), contextlib.nullcontext() if outer else nn.intercept_methods(_visit):
        yield


def is_flax_patched() -> bool:
    """While they run, jax2onnx replaces Flax's layers and Qwix the code of JAX's products.

    A trace cannot tell that from a model's own change to a layer, which `fold` must refuse
    (`test_a_changed_flag_in_an_object_is_another_route`, `test_a_folded_linen_model_becomes_int8`).
    """
    return _patchable() != _UNPATCHED


def _patchable() -> tuple[Any, ...]:
    return nn.Dense.__call__, jax.lax.dot_general.__code__


_UNPATCHED = _patchable()


def _visit(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer, original = context.module, context.orig_method
    if layer.scope is None or context.method_name == "setup" or layer.is_initializing():
        return method(*args, **kwargs)
    state = layer.variables.get("batch_stats", {})
    # Comparing functions passes over a subclass's own __call__, and catches its super call.
    if inspect.unwrap(original.func) is _FLAX_CALL and _is_edited(layer.path, state):
        _divert(original, linen.run)
    if _inside.get():
        result = method(*args, **kwargs)
    else:
        paths = [(*layer.path, *path[1:]) for path in trees.states({"batch_stats": state})]
        if paths and any(getattr(edit, "may_share", False) for edit in edits.value):
            _divert(original, _with_marks(original.func, paths))
        with setting(_inside, True):
            result = census.noted(method(*args, **kwargs), "held", paths)
    is_norm = any(trees.is_mean(name) and hasattr(state[name], "shape") for name in state)
    return census.noted(result, "entered", [layer.path]) if is_norm else result


def _is_edited(path: trees.Path, state: Any) -> bool:
    is_folded = state.get("var", ...) is None
    return is_folded or any(
        edit.chooses(path) if isinstance(edit, FilteredEdit) else not isinstance(edit, AsWritten)
        for edit in edits.value
    )


def _divert(original: Any, function: Callable[..., Any]) -> None:
    """Makes this one call of a method, a `functools.partial`, end in another function.

    An interceptor that called the function itself would skip all those that the user sets inside
    it, and Flax has no way to be the innermost (`test_the_user_s_interceptors_are_kept`).
    """
    original.__setstate__((function, original.args, {}, None))


def _with_marks(method: Callable[..., Any], paths: list[trees.Path]) -> Callable[..., Any]:
    """Like modules under `nn.jit` share a trace, unless their variables' trees differ.

    So each layer's state holds an empty entry meanwhile, whose name says which tools choose it.
    """
    choices = [edit for edit in edits.value if isinstance(edit, FilteredEdit)]

    def changed(variables: Any, root: trees.Path, add: bool) -> Any:
        variables = trees.edited(flax.core.unfreeze(variables), {})
        for path in paths:
            state = trees.node_at(variables, ("batch_stats", *path[len(root) :]))
            answers = path if census.label in edits.value else [e.chooses(path) for e in choices]
            mark = f"{_MARK}{answers}"
            if state is not None:
                state.setdefault(mark, {}) if add else state.pop(mark, None)
        return variables

    def marked(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return method(module, *args, **kwargs)

    def run(root: nn.Module, *args: Any, **kwargs: Any) -> Any:
        add, remove = (functools.partial(changed, root=root.path, add=a) for a in (True, False))
        body = nn.compact(marked) if hasattr(method, "compact") else marked
        mutable = root.is_mutable_collection("batch_stats")
        lifted = nn.map_variables(body, "batch_stats", add, remove, mutable=mutable)
        return lifted(root, *args, **kwargs)

    return run
