"""A rough mean from a sample of x, around which one pass finds the moments without cancelling."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._passes import sums
from jaxbn._passes.types import Spec, rounded_to, valid_count, where, working_dtype

# The mean of one value in n is within √(n - 1) deviations of the true mean, whatever the data, so
# the variance loses at most n roundings. A GPU's sums, which are trees, round less.
_STRIDE, _STRIDE_ON_GPU = 16, 32


def rough_mean(spec: Spec, x: Array, mask: Array | None, runs: Sequence[int | None]) -> Array:
    """A value within a few deviations of the mean, and exactly that of a constant channel.

    `runs` has an entry for each reduced axis: a length that no edge between devices cuts, or None
    if the whole axis is on one device.
    """
    axes, bits = spec.axes, jnp.finfo(x.dtype).nmant
    x, mask = _sample(x, mask, axes, runs, _STRIDE_ON_GPU if spec.on_gpu else _STRIDE)
    x = x.astype(working_dtype(x.dtype))
    if spec.on_gpu and not spec.partitioned:
        return _by_averaging(x, mask, axes)
    count = valid_count(x, mask, axes)
    share = 1 / jnp.maximum(count, 1)
    if bits < jnp.finfo(x.dtype).nmant:
        # Half-precision values are so coarse that rounding their mean removes its error.
        return rounded_to(jnp.sum(where(mask, x * share), axes, keepdims=True), bits)
    if mask is None and not spec.partitioned:
        pivot = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    else:
        pivot = jnp.where(count > 0, jnp.max(where(mask, x, -math.inf), axes, keepdims=True), 0)
    return pivot + jnp.sum(where(mask, x - pivot), axes, keepdims=True) * share


def _by_averaging(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Array:
    """The mean, by averaging averages. That needs no kernels for a pivot or a count."""

    def average(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, Array]:
        count = a[0] + b[0]
        # A GPU's n / n need not be 1. `jnp.where` is a call, on which XLA crashes in a dead reduce.
        share = jax.lax.select(a[0] > 0, b[0] / count, jnp.ones_like(count))
        return count, a[1] + (b[1] - a[1]) * share

    pair = where(mask, jnp.ones_like(x)), where(mask, x)
    # The compiler would write the sample out for a single stage, which occupies few cores.
    return sums.in_two_stages(pair, average, axes)[1]


def _sample(
    x: Array, mask: Array | None, axes: tuple[int, ...], runs: Sequence[int | None], most: int
) -> tuple[Array, Array | None]:
    """At least one in `most` of each channel's valid values."""
    varying = [axis for axis in axes if mask is not None and mask.shape[axis] != 1]
    choices: list[dict[int, int]] = [{}]  # of strides by axis
    for axis, run in zip(axes, runs, strict=True):
        size = x.shape[axis]
        if isinstance(size, int):  # not a symbolic one
            # Zero stands for any length, since every stride divides it.
            run = run or (size if axis in varying else 0)
            choices = [
                strides | {axis: stride}
                for strides in choices
                for stride in range(1, min(size, most // math.prod(strides.values())) + 1)
                if run % stride == 0
            ]

    def cost(strides: dict[int, int]) -> tuple[int, int]:
        left = math.prod(-(-x.shape[axis] // stride) for axis, stride in strides.items())
        return left, sum(stride > 1 for axis, stride in strides.items() if axis in varying)

    for axis, stride in min(reversed(choices), key=cost).items():
        if mask is not None and axis in varying and stride > 1:
            x, mask = _first_valid(x, mask, axis, stride)
        else:
            x = jax.lax.slice_in_dim(x, 0, None, stride, axis)
    return x, mask


def _first_valid(x: Array, mask: Array, axis: int, stride: int) -> tuple[Array, Array]:
    """Of each run of this many values on the axis."""
    x, mask = (a.reshape(*a.shape[:axis], -1, stride, *a.shape[axis + 1 :]) for a in (x, mask))
    first = jnp.argmax(mask, axis + 1, keepdims=True)
    taken = jnp.take_along_axis(x, first, axis + 1, mode="promise_in_bounds")
    return taken.squeeze(axis + 1), mask.any(axis + 1)
