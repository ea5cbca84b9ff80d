"""The first pass in plain JAX. Under a sharded `jit`, the devices exchange their results once."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._passes import merging, sampling, sharding, sums
from jaxbn._passes.types import (
    Estimate,
    Moments,
    Spec,
    valid_count,
    values_per_channel,
    vector_shape,
    where,
    working_dtype,
)

_FEW_CHANNELS = 128  # whose full table has 100 kB


def moments(spec: Spec, x: Array, mask: Array | None) -> Estimate:
    if values_per_channel(x, spec.axes) == 1:  # one example of a vmap
        shift = where(mask, x.astype(working_dtype(x.dtype)))
        return Estimate(shift, jnp.zeros_like(shift), jnp.zeros_like(shift))
    if not spec.partitioned:
        return _around_rough_mean(spec, x, mask, [None] * len(spec.axes))
    if cuts := _cuts(spec, x):
        by_shards = functools.partial(_by_shards, spec, cuts=cuts)
        return sharding.automatically(by_shards, x, mask, reduced=spec.axes)
    return _around_rough_mean(spec, x, mask, [1] * len(spec.axes))


def _around_rough_mean(
    spec: Spec, x: Array, mask: Array | None, runs: Sequence[int | None]
) -> Estimate:
    shift = sampling.rough_mean(spec, x, mask, runs)
    shifts = sums.unshared(spec, x, mask, (shift, shift))
    steps, again = (where(mask, x.astype(shift.dtype) - copy) for copy in shifts)
    count = jnp.maximum(valid_count(x, mask, spec.axes), 1)
    remainder, square = (total / count for total in sums.together(spec, steps, again * again))
    return Estimate(shift, remainder, jnp.abs(square - remainder * remainder))


def _cuts(spec: Spec, x: Array) -> dict[int, int] | None:
    """Into how many equal parts to cut which reduced axes, so that each part is on one device.

    Unless its type tells, the compiler has yet to shard x. Then the leading axes get a part for
    each device. If that misses a sharded axis, the result is the same and there are more exchanges.
    """
    if not spec.devices or not isinstance(x.size, int):
        return None
    if sharding.is_explicit(x, spec.axes):
        return {axis: n for axis in spec.axes if (n := sharding.shards(x, axis)) > 1}
    # Such a mesh suggests that the batch has only some of the devices.
    has_grid = sum(size > 1 for size in jax.typeof(x).sharding.mesh.shape.values()) > 1
    hedges = has_grid or math.prod(vector_shape(x, spec.axes)) <= _FEW_CHANNELS
    cuts: dict[int, int] = {}
    for axis in spec.axes:
        size, parts = x.shape[axis], math.prod(cuts.values())
        if parts < spec.devices:
            if not has_grid and size * parts % spec.devices and spec.devices % (size * parts):
                return None  # the shards may be uneven, and a cut inside one would move x
            cuts[axis] = math.gcd(size, spec.devices // parts)
        elif hedges and len(cuts) == 1:
            common = math.gcd(size, spec.devices)
            fitting = (n for n in range(1, merging.MOST_ROWS // parts + 1) if common % n == 0)
            cuts[axis] = max(fitting, default=1)
    return {axis: count for axis, count in cuts.items() if count > 1}


def _by_shards(spec: Spec, x: Array, mask: Array | None, cuts: dict[int, int]) -> Estimate:
    """Measures each part as if it were one more channel, and merges the parts."""
    cut, shape, even = sums.Cut(cuts, spec.axes), vector_shape(x, spec.axes), mask is None
    grid, parts = tuple(cuts.values()), math.prod(cuts.values())
    runs = [x.shape[axis] // math.gcd(x.shape[axis], spec.devices or 1) for axis in spec.axes]
    x, mask = cut(x), None if mask is None else cut(mask)
    found = _around_rough_mean(spec._replace(axes=cut.within, devices=1), x, mask, runs)

    def by_part(vector: Array, leading: tuple[int, ...]) -> Array:
        vector = jnp.broadcast_to(vector, found.var.shape)
        return jnp.moveaxis(vector, cut.across, range(len(grid))).reshape(*leading, *shape)

    def total(table: Array) -> Sequence[Array]:
        # Without this, the compiler would take the sums that follow across the devices too.
        return [jax.lax.optimization_barrier(table.sum(range(2, 2 + len(grid))))]

    in_table, size = parts <= merging.MOST_ROWS, valid_count(x, mask, cut.within)
    rows = Moments(*(by_part(vector, grid if in_table else (parts,)) for vector in (size, *found)))
    rows = rows._replace(size=size.reshape(1, *[1] * len(shape))) if even else rows
    if in_table:
        rows = merging.gathered(rows, jnp.eye(parts, dtype=bool).reshape(-1, *grid), total, even)
    return Estimate(*merging.merged_rows(rows, even)[1:])
