"""The passes over x in plain JAX. They run anywhere, and define what the native ones compute."""

import math

import jax.numpy as jnp
from jax import Array

from jaxbn._types import Frame, Spec, real_dtype, values_per_feature, working_dtype

# The mean of one value in 16 is within sqrt(15) deviations of the true mean, whatever the data.
_SAMPLE_STRIDE = 16


def valid_count(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Array:
    """Valid values per feature, in a shape that broadcasts to a per-feature vector."""
    dtype = real_dtype(x.dtype)
    if mask is None:
        return jnp.full((1,) * x.ndim, values_per_feature(x, axes), dtype)
    repeats = values_per_feature(x, tuple(axis for axis in axes if mask.shape[axis] == 1))
    count = jnp.sum(mask, axes, jnp.uint32, keepdims=True)
    return count.astype(dtype) * jnp.asarray(repeats, dtype)


def moments(
    spec: Spec, x: Array, mask: Array | None, may_slice: bool = False
) -> tuple[Array, Array, Array]:
    """Shift, remainder and variance, from one pass around a rough mean."""
    x = x.astype(working_dtype(x.dtype))
    # A sample could miss the valid values, and slicing a sharded axis moves activations.
    sample = _sample(x, spec.axes) if may_slice and mask is None else x
    shift = _rough_mean(sample, mask, spec.axes)
    steps = _where(mask, x - shift)
    count = jnp.maximum(valid_count(x, mask, spec.axes), 1)
    remainder = _sum(spec, steps) / count
    return shift, remainder, jnp.abs(_sum(spec, steps * steps) / count - remainder * remainder)


def normalize(spec: Spec, x: Array, mask: Array | None, frame: Frame) -> Array:
    y = _affine(frame, _center(x, mask, frame))
    return (jnp.maximum(y, 0) if spec.relu else y).astype(spec.y_dtype)


def gradient_sums(
    spec: Spec, x: Array, mask: Array | None, frame: Frame, dy: Array
) -> tuple[Array, Array, Array]:
    """Sums of dy, of dy times the standardized x, and of dy where x was kept."""
    centered = _center(x, mask, frame)
    dy = _gate(spec, frame, centered, dy)
    weighted = _sum(spec, dy * centered) * frame.inv_std
    return _sum(spec, dy), weighted, _sum(spec, _where(_kept(x, mask), dy))


def gradient_sums_transposed(
    spec: Spec, x: Array, mask: Array | None, frame: Frame, everywhere: Array, slope: Array,
    if_kept: Array,
) -> Array:  # fmt: skip
    centered = _center(x, mask, frame)
    dy = everywhere + slope * (centered * frame.inv_std) + _where(_kept(x, mask), if_kept)
    return _gate(spec, frame, centered, dy).astype(spec.y_dtype)


def input_gradient(
    spec: Spec, x: Array, mask: Array | None, frame: Frame, dy: Array, constant: Array, slope: Array
) -> Array:
    """dx: a direct term, and a line in the standardized x that comes through the statistics."""
    centered = _center(x, mask, frame)
    dx = _direct(spec, x, mask, frame, dy)
    if spec.batch_stats:
        dx += _where(mask, (centered * frame.inv_std) * slope + constant)
    return dx.astype(x.dtype)


def input_gradient_transposed(
    spec: Spec, x: Array, mask: Array | None, frame: Frame, dx: Array
) -> tuple[Array, Array, Array]:
    direct = _direct(spec, x, mask, frame, dx).astype(spec.y_dtype)
    if not spec.batch_stats:
        return direct, jnp.zeros_like(frame.shift), jnp.zeros_like(frame.shift)
    dx = _where(mask, dx.astype(frame.shift.dtype))
    weighted = _sum(spec, dx * _where(mask, _center(x, mask, frame))) * frame.inv_std
    return direct, _sum(spec, dx), weighted


def _sample(x: Array, axes: tuple[int, ...]) -> Array:
    """At least one value in `_SAMPLE_STRIDE` of each feature."""
    index, stride_left = [slice(None)] * x.ndim, _SAMPLE_STRIDE
    for axis in axes:
        if isinstance(x.shape[axis], int):  # not a symbolic size
            stride = min(stride_left, x.shape[axis])
            index[axis], stride_left = slice(None, None, stride), stride_left // stride
    return x[tuple(index)]


def _rough_mean(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Array:
    count = valid_count(x, mask, axes)
    mean = jnp.sum(_where(mask, x), axes, keepdims=True) / jnp.maximum(count, 1)
    low = jnp.min(_where(mask, x, math.inf), axes, keepdims=True)
    high = jnp.max(_where(mask, x, -math.inf), axes, keepdims=True)
    # Clipping makes the mean of a constant exact.
    return jnp.where(count > 0, jnp.clip(mean, low, high), 0)


def _sum(spec: Spec, values: Array) -> Array:
    return jnp.sum(values, spec.axes, keepdims=True)


def _where(condition: Array | None, values: Array, otherwise: float = 0.0) -> Array:
    return values if condition is None else jnp.where(condition, values, otherwise)


def _kept(x: Array, mask: Array | None) -> Array | None:
    """False at NaN or Inf under the mask."""
    return None if mask is None else mask | jnp.isfinite(x)


def _center(x: Array, mask: Array | None, frame: Frame) -> Array:
    return _where(_kept(x, mask), (x.astype(frame.shift.dtype) - frame.shift) - frame.remainder)


def _affine(frame: Frame, centered: Array) -> Array:
    return centered * (frame.inv_std * frame.scale) + frame.bias


def _gate(spec: Spec, frame: Frame, centered: Array, dy: Array) -> Array:
    dy = dy.astype(centered.dtype)
    return jnp.where(_affine(frame, centered) > 0, dy, 0) if spec.relu else dy


def _direct(spec: Spec, x: Array, mask: Array | None, frame: Frame, change: Array) -> Array:
    """How y follows x, or dx follows dy, while the statistics stand still."""
    gated = _gate(spec, frame, _center(x, mask, frame), change)
    return _where(_kept(x, mask), gated * (frame.inv_std * frame.scale))
