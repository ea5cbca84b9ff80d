"""What the linen layer, the NNX layer and the model tools share: a call, and Flax's rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxbn._core import checks, conventions, function, marker, step
from jaxbn._core.options import Options
from jaxbn._passes.products import Linear
from jaxbn._passes.types import Arrays, is_complex, promoted, real_dtype, working_dtype
from jaxbn._program import linear as linears

_FLAX_OPTIONS = ("axis", "momentum", "epsilon", "axis_name", "axis_index_groups")


class Call(NamedTuple):
    """One call of a layer. A tool is an edit of such calls."""

    options: Options
    dtype: Any
    params: Arrays
    state: Arrays
    x: Array  # what is normalized
    train: bool | Array
    mask: Any = None
    linear: Linear | None = None  # what made x, if that is known
    residual: Any = None
    updating: bool = True
    tag: Any = None  # see Tagged
    frozen: bool = False
    flax_s_own: bool = False  # the model was written for Flax's layer
    instead: Callable[["Call"], Array] | None = None  # makes y, and leaves the state alone

    @property
    def y_dtype(self) -> Any:
        return output_dtype(self.dtype, self.x, self.params, checks.residual(self.residual, self.x))

    def prepare(self) -> tuple[step.Plan, step.Inputs, bool | Array]:
        return function.prepare(
            self.options, self.params, self.state, self.x, self.train, mask=self.mask,
            residual=self.residual, y_dtype=self.y_dtype, updating=self.updating,
        )  # fmt: skip

    def run(self) -> tuple[Array, Arrays | None]:
        """y, and the state to store, if any."""
        if self.instead:
            return self.instead(self._replace(instead=None)).astype(self.y_dtype), None
        y, state = marker.run(*self.prepare(), self.linear)
        return y.astype(self.y_dtype), state if self.updating and self.train is not False else None

    def as_flax_takes_it(self) -> "Call":
        """Flax's layer takes any mask that broadcasts, and statistics of any type."""
        mask, kinds = self.mask, {"mean": working_dtype, "var": real_dtype}
        if mask is not None:
            mask = jax.lax.broadcast_to_rank(checks.array("mask", mask), self.x.ndim).astype(bool)
        if self.train is False:
            return self._replace(mask=mask, flax_s_own=True)
        state = {
            name: value.astype(kinds.get(name, real_dtype)(promoted(value, self.x)))
            for name, value in self.state.items()
        }
        return self._replace(mask=mask, state=state, flax_s_own=True)


Edit = Callable[[Call], Call]


class Tagged(struct.PyTreeNode, nn.meta.AxisMetadata):
    """A stored mean with a tool's note, which travels with it through any transformation.

    It takes the place of one leaf, so a tree with a sharding for each leaf still fits.
    """

    value: Any
    tag: Any

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> "Tagged":
        return self.replace(value=val)

    def add_axis(self, index: int, params: Any) -> "Tagged":
        return self

    def remove_axis(self, index: int, params: Any) -> "Tagged":
        return self


def tag_of(stored: Any) -> Any:
    """The note in a stored mean, inside any other boxes."""
    leaves = jax.tree.leaves(stored, lambda node: isinstance(node, Tagged))
    return next((leaf.tag for leaf in leaves if isinstance(leaf, Tagged)), None)


def through(linear: Any, x: Any) -> tuple[Array, Linear | None]:
    """What a layer normalizes, and the linear layer that makes it, if that is known."""
    if linear is None:
        return checks.array("x", x), None
    if not callable(linear):
        raise TypeError(
            f"linear must be a callable such as a Dense or Conv, got {type(linear).__name__}; "
            "jaxbn.batch_norm takes a plain matrix as kernel=."
        )
    z, layer = linears.call(linear, x)
    return checks.array("linear(x)", z), layer


def options_of_flax(layer: Any) -> Options:
    """The options that do what Flax's own layer does."""
    return Options(convention="flax", **{name: getattr(layer, name) for name in _FLAX_OPTIONS})


def keeps_count(options: Options) -> bool:
    rules = conventions.lookup(options.convention)
    return rules.has_count or isinstance(rules.momentum_for(options.momentum), str)


def initial_value(initializer: Any, like: Any, next_key: Callable[[], Array]) -> Array:
    """Draws no key for the default values, which leaves other layers' keys as they are in Flax."""
    constant = initializer in (jax.nn.initializers.zeros, jax.nn.initializers.ones)
    return initializer(None if constant else next_key(), like.shape, like.dtype)


def output_dtype(dtype: Any, x: Array, params: Arrays, residual: Any = None) -> Any:
    """As in Flax: the layer's `dtype`, or else that which its operands promote to."""
    if dtype is None:
        dtype = promoted(x, *params.values(), residual)
        return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)
    if not jnp.issubdtype(dtype, jnp.complexfloating if is_complex(x.dtype) else jnp.inexact):
        raise TypeError(f"dtype={dtype} cannot hold normalized {x.dtype} data; leave it at None.")
    return jax.dtypes.canonicalize_dtype(dtype)


def is_training(use_running_average: Any) -> bool | Array:
    stored = checks.flag("use_running_average", use_running_average)
    return not stored if isinstance(stored, bool) else ~stored
