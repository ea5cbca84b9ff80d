"""One call of the layer on checked arguments: training, inference, or a traced choice of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core import merge, running
from jaxbn._core.conventions import Convention
from jaxbn._core.options import Activation, Renorm
from jaxbn._passes import derivatives, merging, remat, sharding
from jaxbn._passes.epilogue import Epilogue
from jaxbn._passes.types import (
    Arrays,
    Coefficients,
    Moments,
    Primals,
    Spec,
    real_dtype,
    rounded_to,
    working_dtype,
)

_FEWEST_TO_MERGE = 16  # values of a channel in a ghost batch


class Plan(NamedTuple):
    """The static arguments."""

    axes: tuple[int, ...]  # the axes that are reduced
    y_dtype: np.dtype
    convention: Convention
    devices: merge.Devices
    activation: Activation  # an Epilogue, unless the passes cannot apply it
    ghost_size: int | None
    implementation: str
    for_jet: bool  # see Spec
    pool: Any = None  # likewise
    is_summed: bool = False  # whether only sums read y, so that the compiler need not write it


class Inputs(NamedTuple):
    """The arguments that may be traced."""

    params: Arrays
    state: Arrays
    x: Any  # what is normalized, or None where a block stands in for it
    mask: Array | None
    residual: Array | None
    rate: Any  # the weight of the new value, or None for the plain average
    epsilon: Any
    renorm: Renorm | None
    # What a program shows to be idle in training.
    offset: Array | None = None  # a bias that x lacks: it moves only the running mean
    measured: Moments | None = None  # of x on this device


def traced_once(
    function: Callable[..., Any], plan: Plan, inline: bool = False
) -> Callable[..., Any]:
    """`function` with its plan. One trace serves all layers of a shape, and one eager call."""
    # Another activation may close over tracers or be a new lambda each time: no cache key.
    cached = isinstance(plan.activation, Epilogue)
    return functools.partial(_jitted(function, inline) if cached else function, plan)


@functools.cache
def _jitted(function: Callable[..., Any], inline: bool) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=0, inline=inline)


def infer(plan: Plan, inputs: Inputs) -> Array:
    if inputs.x.size == 0:
        return inputs.x.astype(plan.y_dtype)
    spec = Spec(
        plan.axes, plan.y_dtype, plan.implementation, False, pool=plan.pool, for_jet=plan.for_jet
    )
    at = Primals(inputs.x, inputs.mask, running_coefficients(plan, inputs), inputs.residual)
    return derivatives.normalize(spec, at, plan.activation)


def running_coefficients(plan: Plan, inputs: Inputs) -> Coefficients:
    x, state = inputs.x, inputs.state
    mean, var = (jnp.expand_dims(state[name], plan.axes) for name in ("mean", "var"))
    dtype = working_dtype(x.dtype)
    shift, remainder = mean.astype(dtype), jnp.zeros_like(mean, dtype)
    if real_dtype(mean.dtype).itemsize > real_dtype(dtype).itemsize:
        # The state has digits that the shift lacks. XLA may skip a cast there and back, and adds
        # two constants before it subtracts them from x, unless a barrier hides them.
        rounded = rounded_to(mean, bits=23)
        shift, remainder = jax.lax.optimization_barrier((rounded, mean - rounded))
    inv_std = inverse_std(mean, _add_epsilon(var.astype(real_dtype(dtype)), inputs))
    return Coefficients(shift, remainder, inv_std, *_scale_and_bias(inputs.params, x, plan.axes))


def train(plan: Plan, inputs: Inputs) -> tuple[Array, Arrays]:
    y, batch = normalize_by_batch(plan, inputs)
    if batch and inputs.offset is not None:
        batch = batch._replace(shift=batch.shift + inputs.offset.astype(batch.shift.dtype))
    return y, next_state(plan, inputs, batch)


def ignores_offset(plan: Plan, inputs: Inputs) -> bool:
    """Whether a bias before the layer leaves y alone in training. Devices may differ in theirs."""
    return not plan.devices.names and inputs.mask is None and not inputs.renorm


def next_state(plan: Plan, inputs: Inputs, batch: Moments | None) -> Arrays:
    if batch is None:
        return inputs.state
    return running.update(inputs.state, batch, plan.convention, inputs.rate, inputs.epsilon)


def train_if(plan: Plan, inputs: Inputs, training: Array) -> tuple[Array, Arrays]:
    # Under shard_map both branches must vary over the same axes.
    y_axes = sharding.varying_axes((inputs, training))
    state_axes = sharding.varying_axes((inputs.state, training))
    synchronized = () if plan.devices.groups else plan.devices.names
    state_axes |= sharding.varying_axes(inputs._replace(params={})) - set(synchronized)
    if plan.devices.groups and y_axes:
        y_axes, state_axes = (axes | set(plan.devices.names) for axes in (y_axes, state_axes))

    def typed(y: Array, state: Arrays) -> tuple[Array, Arrays]:
        return sharding.vary(y, y_axes), sharding.vary(state, state_axes)

    return jax.lax.cond(
        training,
        lambda: typed(*train(plan, inputs)),
        lambda: typed(infer(plan, inputs), inputs.state),
    )


def normalize_by_batch(plan: Plan, inputs: Inputs) -> tuple[Array, Moments | None]:
    """y, and the moments of the whole batch in the channel shape, unless it is empty."""
    x, mask, residual, axes, devices = (
        inputs.x,
        inputs.mask,
        inputs.residual,
        plan.axes,
        plan.devices,
    )
    if x.size == 0:
        return x.astype(plan.y_dtype), None
    spec = Spec(axes, plan.y_dtype, plan.implementation, batch_stats=True)
    batch = devices.merge(inputs.measured, even=True) if inputs.measured else None
    if plan.ghost_size:
        # The index of the ghost batch is one more channel axis, and no ghost batch spans devices.
        x, mask, residual = (_split(array, plan.ghost_size) for array in (x, mask, residual))
        whole, spec = spec, spec._replace(axes=tuple(axis + 1 for axis in axes))
        used, axes = remat.kept(derivatives.measure(spec, x, mask)), (0, *spec.axes)
        batch = batch or _of_all_ghosts(whole, devices, inputs, used)
        devices = merge.Devices()
    else:
        used = batch = remat.kept(batch or devices.measure(spec, x, mask))

    at = Primals(x, mask, batch_coefficients(plan, inputs, used, axes), residual)
    y = derivatives.normalize(
        spec._replace(pool=plan.pool), at, plan.activation,
        functools.partial(average, devices, used.size),
    )  # fmt: skip
    return y.reshape(inputs.x.shape) if plan.ghost_size else y, per_channel(batch, plan.axes)


def _of_all_ghosts(spec: Spec, devices: merge.Devices, inputs: Inputs, ghosts: Moments) -> Moments:
    """From their moments, unless those are nearly as large as x or would take two exchanges."""
    x, even = inputs.x, inputs.mask is None
    are_few = isinstance(x.size, int) and x.size >= _FEWEST_TO_MERGE * ghosts.var.size
    if not are_few or sharding.most_shards(x) > 1:
        return devices.measure(spec, x, inputs.mask)
    if not even:
        ghosts = ghosts._replace(size=jnp.zeros_like(ghosts.var) + ghosts.size)
    return devices.merge(merging.merged_rows(ghosts, even), even)


def average(devices: merge.Devices, size: Array, *sums: Array) -> Sequence[Array]:
    return [total / jnp.maximum(size, 1) for total in devices.sum(*sums)]


def batch_coefficients(
    plan: Plan, inputs: Inputs, batch: Moments, axes: tuple[int, ...]
) -> Coefficients:
    """`axes` are those that the parameters lack."""
    var = jnp.where(batch.size > 0, batch.var, 1)  # without valid values any variance serves
    inv_std = inverse_std(batch.shift, _add_epsilon(var, inputs))
    coeffs = Coefficients(
        batch.shift, batch.remainder, inv_std, *_scale_and_bias(inputs.params, batch.shift, axes)
    )
    if inputs.offset is not None:  # NaN or Inf there still shows
        idle = 0 * jnp.expand_dims(inputs.offset, axes).astype(coeffs.bias.dtype)
        coeffs = coeffs._replace(bias=coeffs.bias + idle)
    return _renormalize(coeffs, inputs.renorm, plan, inputs, axes) if inputs.renorm else coeffs


def per_channel(batch: Moments, axes: tuple[int, ...]) -> Moments:
    batch = batch._replace(size=jnp.zeros_like(batch.var) + batch.size)
    return Moments(*(value.squeeze(axes) for value in batch))


def inverse_std(mean: Array, padded_var: Array) -> Array:
    """NaN where a statistic is infinite, which would give zeros that look like a result."""
    finite = jnp.isfinite(mean) & jnp.isfinite(padded_var)
    return jax.lax.rsqrt(jnp.where(finite, padded_var, -1))  # a NaN here would trip jax_debug_nans


def _renormalize(
    coeffs: Coefficients, limits: Renorm, plan: Plan, inputs: Inputs, axes: tuple[int, ...]
) -> Coefficients:
    """Renormalization changes only the scale and the bias."""
    dtype = coeffs.shift.dtype
    shift, remainder, inv_std = jax.lax.stop_gradient(coeffs[:3])
    padded_var = running.renorm_variance(inputs.state, plan.convention, inputs.epsilon)
    unknown = running.is_fresh(inputs.state) | running.is_broken(inputs.state)
    mean, padded_var, unknown = (
        jnp.expand_dims(vector, axes) for vector in (inputs.state["mean"], padded_var, unknown)
    )
    running_inv_std = jax.lax.rsqrt(padded_var.astype(dtype))
    wide = max(dtype, mean.dtype, key=lambda kind: kind.itemsize)
    r_max, d_max = (jnp.asarray(limit, dtype) for limit in limits)
    r = jnp.clip(running_inv_std / inv_std, 1 / r_max, r_max)
    d = jnp.clip(
        ((shift.astype(wide) - mean.astype(wide)).astype(dtype) + remainder) * running_inv_std,
        -d_max,
        d_max,
    )
    r, d = jnp.where(unknown, 1, r), jnp.where(unknown, 0, d)
    return coeffs._replace(scale=coeffs.scale * r, bias=coeffs.scale * d + coeffs.bias)


def _split(array: Any, ghost_size: int) -> Any:
    if array is None:
        return None
    if array.shape[0] == 1:
        return array[None]
    return array.reshape(array.shape[0] // ghost_size, ghost_size, *array.shape[1:])


def _scale_and_bias(params: Arrays, x: Array, axes: tuple[int, ...]) -> list[Array]:
    dtype = working_dtype(x.dtype)
    return [
        jnp.expand_dims(params[name], axes).astype(dtype)
        if name in params
        else jnp.full((1,) * x.ndim, absent, dtype)
        for name, absent in (("scale", 1), ("bias", 0))
    ]


def _add_epsilon(var: Array, inputs: Inputs) -> Array:
    return var + jnp.asarray(inputs.epsilon, var.dtype)
