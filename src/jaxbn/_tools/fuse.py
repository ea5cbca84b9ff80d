"""Fuses each layer in a function with its neighbours, without an edit to its source."""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import jax
from jax.experimental.jet import JetTracer

from jaxbn._core import fusion, marker
from jaxbn._passes.types import is_staged, is_traced
from jaxbn._program.splice import Splicer

Function = TypeVar("Function", bound=Callable[..., Any])

_splicer = Splicer(marker.primitive, fusion.Fuser)
# Gives the splicer for a call's arguments. `explain` sets one that reports.
splicer_for: ContextVar[Callable[[Any], Splicer]] = ContextVar(
    "splicer_for", default=lambda arguments: _splicer
)


class Fusing:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, got {type(function).__name__}.")
        # `jit` reads the names of arguments from the signature.
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def jaxbn_parts(self) -> tuple[Any, ...]:
        return (self.function,)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, splicer = self.function, splicer_for.get()(([self.function], args, kwargs))
        if any(isinstance(leaf, JetTracer) for leaf in jax.tree.leaves((args, kwargs))):
            return function(*args, **kwargs)  # jet cannot pass a fused layer's derivative rules
        # Outside jit each step runs at once, as written, and only inner programs can gain.
        call = _as_one_program if is_staged() else _directly
        with marker.marking(marker.marking.value or True), splicer.applied():
            return call(function, args, kwargs)


def fuse(function: Function) -> Function:
    """Returns `function` with each call of jaxbn in it fused with its neighbours.

    A layer takes over the product or convolution before it, and the residual sum, activation and
    max pool after it, wherever the traced program proves that the result is the same.

    >>> import jax, jax.numpy as jnp, jaxbn
    >>> params, state = jaxbn.init(1)
    >>> def forward(x):
    ...     return jax.nn.relu(jaxbn.batch_norm(params, state, x, True)[0])
    >>> jax.jit(jaxbn.fuse(forward))(jnp.array([[1.0], [3.0]])).round(3).tolist()
    [[0.0], [1.0]]

    Args:
      function: any traceable function, with any arguments. NNX models among them are updated as
        by `nnx.jit`. Put the result inside `grad`, and inside or outside `jit`.
    """
    return cast(Function, Fusing(function))


def _directly(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _as_one_program(function: Any, args: Any, kwargs: Any) -> Any:
    """Under a `jit` that takes only NNX's objects and returns only what it traced.

    All else is closed over, so flags and strings stay what they are.
    """
    models, with_models = parted((function, args, kwargs), is_nnx)
    rebuild: list[Any] = []

    def program(models: list[Any]) -> list[Any]:
        function, args, kwargs = with_models(models)
        results, with_results = parted(
            function(*args, **kwargs), lambda leaf: is_traced(leaf) or is_nnx(leaf)
        )
        rebuild[:] = [with_results]
        return results

    program.__name__ = program.__qualname__ = getattr(function, "__name__", "fused")
    results = (sys.modules["flax.nnx"] if models else jax).jit(program, inline=True)(models)
    return rebuild[0](results)


def parted(tree: Any, takes: Callable[[Any], bool]) -> tuple[list[Any], Callable[[Any], Any]]:
    """Some leaves, and the way to a tree with others in their place. NNX's objects are leaves."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree, is_nnx)
    taken = {index: leaf for index, leaf in enumerate(leaves) if takes(leaf)}
    if not taken:
        return [], lambda _: tree
    places, rest = list(taken), [None if i in taken else leaf for i, leaf in enumerate(leaves)]

    def with_others(others: Any) -> Any:
        given = dict(zip(places, others, strict=True))
        return structure.unflatten(given.get(index, leaf) for index, leaf in enumerate(rest))

    return list(taken.values()), with_others


def is_nnx(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)
