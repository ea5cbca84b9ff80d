"""The passes over x in plain JAX. They run anywhere, and define what the native ones compute."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._passes.epilogue import IDENTITY
from jaxbn._passes.types import (
    Estimate,
    Point,
    Pull,
    Spec,
    Sums,
    real_dtype,
    rounded_to,
    values_per_feature,
    working_dtype,
)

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


def moments(spec: Spec, x: Array, mask: Array | None) -> Estimate:
    """One pass around a rough mean."""
    if values_per_feature(x, spec.axes) == 1:  # one example of a vmap
        shift = where(mask, x.astype(working_dtype(x.dtype)))
        return Estimate(shift, jnp.zeros_like(shift), jnp.zeros_like(shift))
    shift = _rough_mean(spec, x, mask)
    shifts = _unshared(spec, x, mask, (shift, shift))
    steps, again = (where(mask, x.astype(shift.dtype) - copy) for copy in shifts)
    count = jnp.maximum(valid_count(x, mask, spec.axes), 1)
    remainder = _sum(spec, steps) / count
    var = jnp.abs(_sum(spec, again * again) / count - remainder * remainder)
    return Estimate(shift, remainder, var)


def normalize(spec: Spec, at: Point) -> Array:
    return spec.epilogue(_affine(at)).astype(spec.y_dtype)


def gradient_sums(spec: Spec, at: Point, dy: Array) -> Sums:
    dy = _gate(spec, at, dy)
    centered = _center(at._replace(frame=_unshared(spec, at.x, at.mask, at.frame)))
    weighted = _sum(spec, dy * centered) * at.frame.inv_std
    return Sums(_sum(spec, dy), weighted, _sum(spec, where(_kept(at), dy)))


def gradient_sums_transposed(spec: Spec, at: Point, factors: Sums) -> Array:
    dy = factors.total + factors.weighted * _standardize(at) + where(_kept(at), factors.kept)
    return _gate(spec, at, dy).astype(spec.y_dtype)


def input_gradient(spec: Spec, at: Point, pull: Pull) -> Array:
    if not spec.on_cpu and spec.epilogue != IDENTITY:
        # Or the GPU compiler would share the gated dy with the sums, and write it out.
        at = at._replace(frame=at.frame._replace(bias=jax.lax.optimization_barrier(at.frame.bias)))
    dx = _direct(spec, at, pull.dy)
    if spec.batch_stats:
        dx += where(at.mask, _standardize(at) * pull.slope + pull.constant)
    return dx.astype(at.x.dtype)


def input_gradient_transposed(spec: Spec, at: Point, dx: Array) -> Pull:
    direct, zero = _direct(spec, at, dx).astype(spec.y_dtype), jnp.zeros_like(at.frame.shift)
    if not spec.batch_stats:
        return Pull(direct, zero, zero)
    dx = where(at.mask, dx.astype(zero.dtype))
    weighted = _sum(spec, dx * where(at.mask, _center(at))) * at.frame.inv_std
    return Pull(direct, _sum(spec, dx), weighted)


def gate(spec: Spec, at: Point | Array, change: Array) -> Array:
    """The change of y for one of the activation's input, which is given or made from a point."""
    if isinstance(at, Point):
        return _gate(spec, at, change).astype(spec.y_dtype)
    wide = working_dtype(at.dtype)
    return spec.epilogue.gate(at.astype(wide), change.astype(wide)).astype(spec.y_dtype)


def gate_by_output(spec: Spec, y: Array, change: Array) -> Array:
    return spec.epilogue.gate_by_output(y, change)


def _sample(x: Array, axes: tuple[int, ...]) -> Array:
    """At least one value in `_SAMPLE_STRIDE` of each feature."""
    index, stride_left = [slice(None)] * x.ndim, _SAMPLE_STRIDE
    for axis in axes:
        if isinstance(x.shape[axis], int):  # not a symbolic size
            stride = min(stride_left, x.shape[axis])
            index[axis], stride_left = slice(None, None, stride), stride_left // stride
    return x[tuple(index)]


def _rough_mean(spec: Spec, x: Array, mask: Array | None) -> Array:
    """A value within four deviations of the mean, and exactly that of a constant feature."""
    # A sample could miss the valid values, and slicing a sharded axis moves activations.
    axes, sampled = spec.axes, mask is None and not spec.partitioned
    bits = jnp.finfo(x.dtype).nmant
    x = (_sample(x, axes) if sampled else x).astype(working_dtype(x.dtype))
    count = valid_count(x, mask, axes)
    share = 1 / jnp.maximum(count, 1)
    if bits < jnp.finfo(x.dtype).nmant:
        # Half-precision values are so coarse that rounding their mean removes its error.
        mean = jnp.sum(where(mask, x * share), axes, keepdims=True)
        return rounded_to(mean, bits)
    if sampled:
        pivot = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    else:
        pivot = jnp.where(count > 0, jnp.max(where(mask, x, -math.inf), axes, keepdims=True), 0)
    return pivot + jnp.sum(where(mask, x - pivot), axes, keepdims=True) * share


def _unshared(spec: Spec, x: Array, mask: Array | None, vectors: Any) -> Any:
    """The same values, which the compiler takes for others.

    On CPU a sum takes in only arithmetic that nothing else uses, and the rest is written out at
    the size of x. Taking it in pays along rows of features that need no mask or widening.
    """
    in_rows = x.ndim - 1 not in spec.axes and isinstance(x.shape[-1], int) and x.shape[-1] >= 16
    pays = spec.on_cpu and in_rows and mask is None and x.dtype.itemsize >= 4
    return jax.lax.optimization_barrier(vectors) if pays else vectors


def _sum(spec: Spec, values: Array) -> Array:
    return jnp.sum(values, spec.axes, keepdims=True)


def where(condition: Array | None, values: Array, otherwise: float = 0.0) -> Array:
    return values if condition is None else jnp.where(condition, values, otherwise)


def _kept(at: Point) -> Array | None:
    """False at NaN or Inf under the mask."""
    return None if at.mask is None else at.mask | jnp.isfinite(at.x)


def _center(at: Point) -> Array:
    shift, remainder = at.frame.shift, at.frame.remainder
    return where(_kept(at), (at.x.astype(shift.dtype) - shift) - remainder)


def _standardize(at: Point) -> Array:
    return _center(at) * at.frame.inv_std


def _affine(at: Point) -> Array:
    y = _center(at) * at.frame.gain + at.frame.bias
    return y if at.residual is None else y + at.residual.astype(y.dtype)


def _gate(spec: Spec, at: Point, change: Array) -> Array:
    return spec.epilogue.gate(_affine(at), change.astype(at.frame.shift.dtype))


def _direct(spec: Spec, at: Point, change: Array) -> Array:
    """How y follows x, or dx follows dy, while the statistics stand still."""
    return where(_kept(at), _gate(spec, at, change) * at.frame.gain)
