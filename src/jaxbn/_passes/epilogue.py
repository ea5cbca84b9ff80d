"""What follows the normalization in the same pass. `csrc/activations.h` holds the table's twin."""

import functools
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Beyond this every derivative in the table is constant, and its formula may overflow.
_FLAT_BEYOND = 1e4


class Entry(NamedTuple):
    """An activation that the passes apply themselves. `backward` multiplies by its derivative."""

    function: Callable[..., Array]  # as users pass it
    backward: Callable[..., Array] | None = None  # (input, change); by default JAX's own
    backward_by_output: Callable[..., Array] | None = None  # (output, change)
    keywords: Mapping[str, Any] = {}  # that choose this entry; a function's first is its default
    parameter: tuple[str, float] | None = None  # a keyword that takes any number, and its default
    keeps_order: bool = True  # whether it never decreases, so that a max pool may come first


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _if_between_0_and(top: float, y: Array, change: Array) -> Array:
    """`where(0 < y < top, change, 0)`, where an infinite top lets Inf pass.

    It works on the bits. The GPU compiler would store booleans, and would rewrite
    `max(a, 0) > 0` as `a > 0`, which keeps `a` in memory.
    """
    if y.dtype.itemsize > 4:  # TPU has no such bitcast
        return jnp.where((y > 0) & ((y < top) | (top == np.inf)), change, 0)
    width = 8 * y.dtype.itemsize
    integer = jnp.dtype(f"int{width}")
    bits, end = jax.lax.bitcast_convert_type(y, integer), np.array(top, y.dtype).view(integer)
    ones = (-bits & (bits - (end + (top == np.inf)))) >> (width - 1)  # where both are negative
    ones = ones.astype(f"int{8 * change.dtype.itemsize}")
    passed = jax.lax.bitcast_convert_type(change, ones.dtype) & ones
    return jax.lax.bitcast_convert_type(passed, change.dtype)


@_if_between_0_and.defjvp
def _if_between_tangent(top: float, arguments: Any, tangents: Any) -> tuple[Array, Array]:
    passes = _if_between_0_and(top, arguments[0], jnp.ones_like(arguments[1])) != 0
    return _if_between_0_and(top, *arguments), jnp.where(passes, tangents[1], 0)


def _leaky_backward(y: Array, change: Array, negative_slope: float) -> Array:
    # Not `y >= 0`, which the GPU compiler would store from the forward pass.
    return jnp.where(-y <= 0, change, negative_slope * change)


_relu_backward, _relu6_backward = (
    functools.partial(_if_between_0_and, top) for top in (np.inf, 6.0)
)

TABLE = {
    "identity": Entry(lambda y: y, lambda y, change: change),
    "relu": Entry(jax.nn.relu, _relu_backward, _relu_backward),
    "relu6": Entry(jax.nn.relu6, _relu6_backward, _relu6_backward),
    "leaky_relu": Entry(
        jax.nn.leaky_relu, _leaky_backward, _leaky_backward, parameter=("negative_slope", 0.01)
    ),
    "silu": Entry(jax.nn.silu, keeps_order=False),
    "gelu": Entry(jax.nn.gelu, keywords={"approximate": True}, keeps_order=False),
    "exact_gelu": Entry(jax.nn.gelu, keywords={"approximate": False}, keeps_order=False),
    "hard_swish": Entry(jax.nn.hard_swish, keeps_order=False),
    "sigmoid": Entry(jax.nn.sigmoid, backward_by_output=lambda y, change: change * (y * (1 - y))),
    "tanh": Entry(jnp.tanh, backward_by_output=lambda y, change: change * ((1 - y) * (1 + y))),
}


class Epilogue(NamedTuple):
    """An entry of the table, with the value of its parameter."""

    name: str = "identity"
    parameter: float = 0.0

    def __call__(self, y: Array) -> Array:
        function = TABLE[self.name].function
        # The passes have their own derivatives, and `jet` cannot pass a custom one.
        plain = function.fun if isinstance(function, jax.custom_jvp) else function
        return plain(y, **self._keywords)

    def as_written(self, y: Array) -> Array:
        """With the derivative rule that users get."""
        return TABLE[self.name].function(y, **self._keywords)

    @property
    def keeps_order(self) -> bool:
        """A slope of zero makes values tie that differ in their derivative."""
        entry = TABLE[self.name]
        return entry.keeps_order and (not entry.parameter or self.parameter > 0)

    @property
    def follows_from_output(self) -> bool:
        """Whether the output tells the derivative. A slope must keep the input's sign for that."""
        entry = TABLE[self.name]
        return entry.backward_by_output is not None and (not entry.parameter or self.parameter > 0)

    @property
    def is_costly(self) -> bool:
        """Whether its derivative does more than let a change pass or stop it."""
        return self.name not in ("identity", "relu", "relu6")

    def backward(self, y: Array, change: Array) -> Array:
        if backward := TABLE[self.name].backward:
            return backward(y, change, **self._keywords)
        return jax.jvp(self.__call__, (jnp.clip(y, -_FLAT_BEYOND, _FLAT_BEYOND),), (change,))[1]

    def backward_by_output(self, output: Array, change: Array) -> Array:
        backward: Any = TABLE[self.name].backward_by_output
        return backward(output, change, **self._keywords)

    @property
    def _keywords(self) -> dict[str, Any]:
        entry = TABLE[self.name]
        return {
            **entry.keywords,
            **({entry.parameter[0]: self.parameter} if entry.parameter else {}),
        }


IDENTITY = Epilogue()


def reads_its_input(activation: Any) -> bool:
    """Whether its derivative does."""
    by_output = isinstance(activation, Epilogue) and activation.follows_from_output
    return not by_output and activation != IDENTITY


def recognize(activation: Callable[..., Array] | None) -> Epilogue | None:
    """The epilogue that does what this function does, if there is one."""
    if activation is None:
        return IDENTITY
    function, given = activation, {}
    if isinstance(activation, functools.partial) and not activation.args:
        function, given = activation.func, activation.keywords
    if not all(isinstance(value, numbers.Real) for value in given.values()):
        return None
    for name, entry in TABLE.items():
        if _is_or_copies(function, entry.function):
            chosen = dict(given)
            parameter = chosen.pop(*entry.parameter) if entry.parameter else 0
            if chosen.items() <= entry.keywords.items():
                return Epilogue(name, float(parameter))
    return None


def _is_or_copies(given: Any, original: Any) -> bool:
    if given is original:
        return True
    # deepcopy and pickle make a new object. A wrapper may borrow the name, so the programs decide.
    namesakes = type(given) is type(original) and _name(given) == _name(original)
    return namesakes and _program(given) == _program(original)


def _name(function: Any) -> str | None:
    # The copy of a jitted function keeps its name only in what it would pickle.
    return getattr(function, "__name__", None) or function.__getstate__().get("function_name")


@functools.lru_cache(maxsize=64)
def _program(function: Callable[..., Array]) -> str:
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    program = jax.make_jaxpr(lambda y, dy: jax.jvp(function, (y,), (dy,)))(scalar, scalar)
    return re.sub(r"name=\S+", "", str(program))  # pickle loses names
