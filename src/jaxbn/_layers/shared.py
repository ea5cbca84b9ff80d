"""What the linen layer and the NNX layer share, which is mostly Flax's rules."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxbn._core import checks, conventions
from jaxbn._core.call import Call
from jaxbn._core.options import Options
from jaxbn._passes.products import Linear
from jaxbn._passes.types import promoted, real_dtype, working_dtype
from jaxbn._program import linear as linears

FLAX_OPTIONS = ("axis", "momentum", "epsilon", "axis_name", "axis_index_groups")


def as_flax_takes_it(call: Call) -> Call:
    """Flax's layer takes any mask that broadcasts, and statistics of any type."""
    mask, state, kinds = call.mask, call.state, {"mean": working_dtype, "var": real_dtype}
    if mask is not None:
        mask = jax.lax.broadcast_to_rank(checks.array("mask", mask), call.x.ndim).astype(bool)
    if call.train is not False:
        state = jax.tree.map_with_path(
            lambda keys, value: value.astype(
                kinds.get(keys[0].key, real_dtype)(promoted(value, call.x))
            ),
            state,
        )
    return call._replace(mask=mask, state=state, written_for_flax=True)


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
    return Options(convention="flax", **{name: getattr(layer, name) for name in FLAX_OPTIONS})


def keeps_count(options: Options) -> bool:
    rules = conventions.lookup(options.convention)
    return rules.has_count or isinstance(rules.momentum_for(options.momentum), str)


def initial_value(initializer: Any, like: Any, next_key: Callable[[], Array]) -> Array:
    """Draws no key for the default values, which leaves other layers' keys as they are in Flax."""
    constant = initializer in (jax.nn.initializers.zeros, jax.nn.initializers.ones)
    return initializer(None if constant else next_key(), like.shape, like.dtype)


def is_training(use_running_average: Any) -> bool | Array:
    stored = checks.flag("use_running_average", use_running_average)
    return not stored if isinstance(stored, bool) else ~stored
