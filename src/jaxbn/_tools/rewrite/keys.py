"""Tells whether a function is the same program as one that was traced before."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable, Iterator
from types import CellType, CodeType
from typing import Any


@dataclasses.dataclass(frozen=True)
class Keyed:
    """Equal to another if its value is made of the same parts.

    A lambda that is written in a loop is then one function, until a name in it is bound anew.
    """

    value: Any = dataclasses.field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, value: Any) -> "Keyed":
        return cls(value, tuple(map(_by_value_or_identity, parts(value))))


def parts(value: Any, around: tuple[Any, ...] = ()) -> Iterator[Any]:
    """A function's code and what it refers to, and likewise through partials and tuples."""
    inner: Any
    if any(value is outer for outer in around):  # a function that calls itself
        return
    if inspect.isfunction(value):
        yield value.__code__
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
        bound = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        inner = value.__defaults__, *(value.__kwdefaults__ or {}).items(), *bound
    elif inspect.ismethod(value):
        yield value.__func__
        inner = (value.__self__,)
    elif isinstance(value, functools.partial):
        inner = value.func, value.args, *value.keywords.items()
    elif isinstance(value, tuple):
        inner = value
    elif hasattr(type(value), "jaxbn_parts"):
        inner = value.jaxbn_parts()
    else:
        yield value
        return
    yield type(value), len(inner)
    for part in inner:
        yield from parts(part, (*around, value))


def _names(code: CodeType) -> list[str]:
    nested = [_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)]
    return sum(nested, list(code.co_names))


def _by_value_or_identity(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return Keyed(value, id(value))
    return type(value), value
