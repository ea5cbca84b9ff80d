"""Replaces values inside arguments and results, and leaves all else as the caller made it.

`jax.tree` would sort the keys of a dict, and cannot look into a plain dataclass or a partial.
"""

import collections
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import flax
import jax


def found(value: Any, takes: Callable[[Any], bool]) -> list[Any]:
    taken: list[Any] = []
    _mapped(value, takes, lambda part: taken.append(part) or part)  # type: ignore[func-returns-value]
    return taken


def replaced(value: Any, takes: Callable[[Any], bool], others: Iterable[Any]) -> Any:
    """With `others` in the place of what `found` gives. Only what holds any of that is copied."""
    each = iter(others)
    return _mapped(value, takes, lambda _: next(each))


def _mapped(value: Any, takes: Any, function: Any, around: tuple[int, ...] = ()) -> Any:
    if takes(value):
        return function(value)
    if id(value) in around:
        return value
    old, rebuild = _opened(value)
    new = [_mapped(part, takes, function, (*around, id(value))) for part in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else rebuild(new)


def _opened(value: Any) -> tuple[list[Any], Any]:
    """What it holds directly, and the way to one like it that holds other things."""
    is_pytree = jax.tree_util.is_tree_node(type(value))
    if type(value) in (dict, collections.defaultdict) or (
        isinstance(value, dict) and not is_pytree
    ):
        return list(value.values()), functools.partial(_with_values, value)
    if isinstance(value, flax.core.FrozenDict):
        return [dict(value.items())], lambda new: type(value)(*new)
    if inspect.ismethod(value):
        return [value.__self__], lambda new: types.MethodType(value.__func__, *new)
    if type(value) is functools.partial:
        parts = [value.func, value.args, value.keywords]
        return parts, lambda new: functools.partial(new[0], *new[1], **new[2])
    if is_pytree:
        tree: Any
        parts, tree = jax.tree.flatten(value, lambda part: part is not value)
        return parts, tree.unflatten
    names = []
    if isinstance(value, types.SimpleNamespace) or (
        dataclasses.is_dataclass(type(value)) and not isinstance(value, flax.linen.Module)
    ):
        every = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
        names = [name for name in dict.fromkeys(every) if hasattr(value, name)]
    return [getattr(value, name) for name in names], functools.partial(_with_fields, value, names)


def _with_values(mapping: Any, values: list[Any]) -> Any:
    twin = copy.copy(mapping)
    twin.update(zip(mapping, values, strict=True))
    return twin


def _with_fields(record: Any, names: list[str], values: list[Any]) -> Any:
    twin = copy.copy(record)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(twin, name, value)
    return twin
