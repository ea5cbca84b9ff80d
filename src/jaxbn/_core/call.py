"""One call of the layer, from the function or a module: its record, its checks and its edits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.jet import JetTracer

from jaxbn._core import checks, conventions, marker, merge, step
from jaxbn._core.options import Options
from jaxbn._passes.epilogue import recognize
from jaxbn._passes.products import Linear
from jaxbn._passes.types import (
    Arrays,
    is_complex,
    is_traced,
    promoted,
    values_per_channel,
    working_dtype,
)

Edit = Callable[["Call"], "Call"]

# What the tools do to each call, the outermost tool first. Every jit keeps its traces by this
# value too, so edits must be equal only if they do the same.
edits = jax.make_user_context(())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tagged:
    """A running mean with an edit for whichever call reads it.

    It takes the place of one leaf, so it passes any transformation, and a tree with a sharding for
    each leaf still fits.
    """

    value: Any
    edit: Edit = dataclasses.field(metadata={"static": True})

    def __getitem__(self, index: Any) -> "Tagged":
        return jax.tree.map(lambda value: value[index], self)

    def astype(self, dtype: Any) -> "Tagged":
        return jax.tree.map(lambda value: value.astype(dtype), self)


class Call(NamedTuple):
    """A tool is an edit of such calls."""

    options: Options
    dtype: Any
    params: Arrays
    state: Arrays
    x: Array  # what is normalized
    train: Any
    mask: Any = None
    linear: Linear | None = None  # what made x, if that is known
    residual: Any = None
    updating: bool = True  # otherwise no state is kept, and a batch of any size will do
    path: tuple[Any, ...] | None = None  # in the model, if that is known
    frozen: bool = False
    written_for_flax: bool = False
    instead: Callable[["Call"], Array] | None = None  # makes y, and leaves the state alone

    @property
    def y_dtype(self) -> Any:
        return output_dtype(self.dtype, self.x, self.params, checks.residual(self.residual, self.x))

    def run(self) -> tuple[Array, Arrays | None]:
        """y and the state to store, if any, as the tools around this call would have them."""
        mean, chain = self.state["mean"], [*edits.value]
        while isinstance(mean, Tagged):
            mean, chain = mean.value, [*chain, mean.edit]
        call = self._replace(state={**self.state, "mean": mean})
        for edit in reversed(chain) if self.updating else ():
            call = edit(call)
        y, state = call.evaluate()
        return y, state and {**state, "mean": _tagged_like(self.state["mean"], state["mean"])}

    def evaluate(self) -> tuple[Array, Arrays | None]:
        if self.instead:
            return self.instead(self._replace(instead=None)), None
        plan, inputs, train = self.prepare()
        y, state = marker.run(plan, inputs, train, self.linear)
        return y.astype(self.y_dtype), state if self.updating and train is not False else None

    def prepare(self) -> tuple[step.Plan, step.Inputs, bool | Array]:
        """Checks the arguments, and parts the static from the traced ones."""
        options, x, updating = self.options, self.x, self.updating
        params, state = checks.variables(self.params, self.state)
        train, residual = checks.flag("train", self.train), checks.residual(self.residual, x)
        own_dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else np.dtype(np.float32)
        dtype = promoted(self.y_dtype, residual)
        # The passes widen half precision as they go, which spares a copy of x.
        wide = working_dtype(promoted(own_dtype, dtype))
        x_dtype = own_dtype if wide == working_dtype(own_dtype) else wide
        x = x.astype(x_dtype)
        dtype = dtype if dtype == x_dtype else wide
        channels = checks.channel_axes(options.axis, x)
        axes = tuple(index for index in range(x.ndim) if index not in channels)
        checks.match_channels("params", params, x, channels)
        checks.match_channels("state", state, x, channels)
        checks.choices(options, x)
        rules = conventions.lookup(options.convention).for_call(options, x, channels)
        rate, epsilon = rules.rate_for(options.momentum), rules.epsilon_for(options.epsilon)

        devices, ghost = merge.Devices(), None
        if train is not False:
            devices = checks.devices(options.axis_name, options.axis_index_groups)
            if options.ghost_size and (updating or x.shape[0] % options.ghost_size == 0):
                ghost = checks.ghost_size(options.ghost_size, x, channels, train)
            if updating:
                checks.updatable(state, x, cumulative=rate is None)
        # A traced train may well be False, and then one example is fine.
        if train is True and updating and rules.unbiased:
            count = (
                ghost * values_per_channel(x, axes[1:]) if ghost else values_per_channel(x, axes)
            )
            checks.several_values(
                count if ghost else count * devices.size, x, options.convention, ghost
            )

        activation: Any = recognize(options.activation) or options.activation
        plan = step.Plan(
            axes,
            dtype,
            rules,
            devices,
            activation,
            ghost,
            options.implementation,
            isinstance(x, JetTracer),
        )
        state = {key: jax.lax.stop_gradient(v) if is_traced(v) else v for key, v in state.items()}
        mask, renorm = checks.mask(self.mask, x, channels), checks.renorm(options.renorm)
        if residual is not None:
            residual = jnp.broadcast_to(residual.astype(dtype), x.shape)
            if mask is not None:  # NaN or Inf in the padding counts for nothing here too
                residual = jnp.where(mask | jnp.isfinite(residual), residual, 0)
        return plan, step.Inputs(params, state, x, mask, residual, rate, epsilon, renorm), train


def output_dtype(dtype: Any, x: Array, params: Arrays, residual: Any = None) -> Any:
    """As in Flax: the layer's `dtype`, or else that which its operands promote to."""
    if dtype is None:
        dtype = promoted(x, *params.values(), residual)
        return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)
    if not jnp.issubdtype(dtype, jnp.complexfloating if is_complex(x.dtype) else jnp.inexact):
        raise TypeError(f"dtype={dtype} cannot hold normalized {x.dtype} data; leave it at None.")
    return jax.dtypes.canonicalize_dtype(dtype)


def _tagged_like(old: Any, mean: Array) -> Any:
    return Tagged(_tagged_like(old.value, mean), old.edit) if isinstance(old, Tagged) else mean
