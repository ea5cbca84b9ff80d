"""Fuses each layer in a function with its neighbours, without an edit to its source."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import jax
from flax.errors import TraceContextError
from jax.experimental.jet import JetTrace
from jax.extend.core import take_current_trace

from jaxbn._core import fusion, marker
from jaxbn._core.call import edits
from jaxbn._passes.types import is_staged, is_traced
from jaxbn._program.splice import Splicer
from jaxbn._tools.rewrite import containers

Function = TypeVar("Function", bound=Callable[..., Any])

_splicer = Splicer(marker.primitive, fusion.Fuser)
# Gives the splicer for a call's arguments. `explain` sets one that reports.
splicer_for: ContextVar[Callable[[Any], Splicer]] = ContextVar(
    "splicer_for", default=lambda arguments: _splicer
)


@dataclasses.dataclass(eq=False)
class Fusing:
    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must be callable, got {type(self.function).__name__}.")
        # `jit` reads the names of arguments from the signature.
        functools.update_wrapper(self, self.function, updated=())

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """So that it can decorate a method."""
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self.function, *args, **kwargs)
        with take_current_trace() as trace:
            in_jet = isinstance(trace, JetTrace)  # it cannot pass a fused layer's derivative rules
        # A splice would drop the steps that only look at a layer whose output is unused.
        if in_jet or any(getattr(edit, "only_looks", False) for edit in edits.value):
            return call()
        # Outside jit each step runs at once, as written, and only inner programs can gain.
        staged, splicer = is_staged(), splicer_for.get()(([self.function], args, kwargs))
        with marker.marking(marker.marking.value or True), splicer.applied():
            return _as_one_program(call) if staged else call()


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


def _as_one_program(call: Any) -> Any:
    """Under a `jit` that takes only NNX's models, so flags and strings stay what they are."""
    # `nnx.jit` writes every variable back, which fails for a model that the caller may only read.
    given = models_in(call)
    is_lent = {id(model): _is_writable(model) for model in given}
    results = []

    def lends(value: Any) -> bool:
        return is_lent.get(id(value), False)

    def returns(value: Any) -> bool:
        return is_traced(value) or (bool(models) and is_nnx(value) and id(value) not in is_lent)

    def program(copies: list[Any]) -> list[Any]:
        results.append(containers.replaced(call, lends, copies)())
        return containers.found(results[-1], returns)

    models = [model for model in given if lends(model)]
    program.__name__ = program.__qualname__ = f"fused_{getattr(call.func, '__name__', 'function')}"
    returned = (sys.modules["flax.nnx"] if models else jax).jit(program, inline=True)(models)
    return containers.replaced(results.pop(), returns, returned)


def is_nnx(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # some pairs of jax and flax cannot import it
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def models_in(value: Any) -> list[Any]:
    return containers.found(value, is_nnx) if "flax.nnx" in sys.modules else []


def _is_writable(model: Any) -> bool:
    """NNX lets only the trace that made a variable change it."""
    nnx = sys.modules["flax.nnx"]
    variables = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]
    try:
        for variable in variables:
            variable.set_raw_value(variable.get_raw_value())
    except TraceContextError:
        return False
    return bool(variables)
