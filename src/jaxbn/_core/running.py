"""The running average of the statistics."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core.conventions import Convention
from jaxbn._passes import sharding
from jaxbn._passes.types import Arrays, Moments, is_complex


def is_fresh(state: Arrays) -> Array:
    """True at channels that have seen no batch and were not loaded."""
    if "count" not in state:
        return jnp.zeros_like(state["var"], bool)
    return (state["count"] == 0) & _is_initial(state)


def is_broken(state: Arrays) -> Array:
    """True at channels that were loaded with values that no data can have."""
    return ~(jnp.isfinite(state["mean"]) & jnp.isfinite(state["var"]) & (state["var"] >= 0))


def renorm_variance(state: Arrays, convention: Convention, epsilon: Any) -> Array:
    """The square of the deviation that renormalization corrects towards."""
    padded = state["var"] + jnp.asarray(epsilon, state["var"].dtype)
    # Keras starts its deviation at 1, not at √(1 + ε).
    return jnp.where(_is_initial(state), 1, padded) if convention.averages_std else padded


# One trace serves each number of channels.
@functools.partial(jax.jit, static_argnames="convention")
def update(
    state: Arrays, batch: Moments, convention: Convention, rate: Any, epsilon: Any
) -> dict[str, Array]:
    """The state after one more batch, whose moments have the channel shape.

    `rate` is the weight that the momentum gives the new value, or None for the plain average.
    """
    batch, given = jax.lax.stop_gradient(batch), state
    state = {name: sharding.shard_like(value, batch.var) for name, value in given.items()}
    new = _by_channel(functools.partial(_updated, convention, rate, epsilon), (state, batch))
    return {name: sharding.shard_like(value, given[name]) for name, value in new.items()}


def _by_channel(function: Callable[[Any], Any], vectors: Any) -> Any:
    """`function(vectors)`, for a function that treats each channel by itself.

    From some 500 channels on, XLA's CPU compiler would share the update between threads. Waking
    one takes longer than updating thousands, so there the channels go through in short pieces.
    """
    first = jax.tree.leaves(vectors)[0]
    medium = first.ndim == 1 and isinstance(first.size, int) and 512 < first.size <= 8192
    if not medium or sharding.is_explicit(first):
        return function(vectors)
    in_pieces = functools.partial(jax.lax.map, function, batch_size=256)
    return jax.lax.platform_dependent(vectors, cpu=in_pieces, default=function)


def _updated(
    convention: Convention, rate: Any, epsilon: Any, vectors: tuple[Arrays, Moments]
) -> dict[str, Array]:
    state, batch = vectors
    var, least = batch.var, 1
    if convention.unbiased:
        divisor = jnp.maximum(batch.size, 2) - 1
        if convention.epsilon_in_divisor:
            divisor -= jnp.asarray(epsilon, var.dtype)
        var, least = var * (batch.size / divisor), 2
    old_mean, old_var = state["mean"], state["var"]
    shift, remainder = (part.astype(old_mean.dtype) for part in (batch.shift, batch.remainder))
    mean, var = shift + remainder, var.astype(old_var.dtype)
    usable = (batch.size >= least) & jnp.isfinite(mean) & jnp.isfinite(var)

    broken = is_broken(state)
    weight, count = _weight(state, broken, convention, rate)
    new = {} if count is None else {"count": jnp.where(usable, count, state["count"])}
    usable &= (weight > 0) & (weight <= 1)
    replaces, weight = broken | (weight == 1), weight.astype(old_var.dtype)
    chance = _hashed_uniform(old_mean.real, old_var, remainder.real, var)
    moved_mean = _add(
        old_mean, weight.astype(mean.dtype) * ((shift - old_mean) + remainder), chance
    )
    if convention.averages_std:
        epsilon = jnp.asarray(epsilon, var.dtype)
        std = jnp.sqrt(renorm_variance(state, convention, epsilon))
        moved_var = jnp.maximum((std + weight * (jnp.sqrt(var + epsilon) - std)) ** 2 - epsilon, 0)
    else:
        moved_var = _add(old_var, weight * (var - old_var), chance)
    for name, seen, moved in (("mean", mean, moved_mean), ("var", var, moved_var)):
        new[name] = jnp.where(usable, jnp.where(replaces, seen, moved), state[name])
    return new


def _is_initial(state: Arrays) -> Array:
    return (state["mean"] == 0) & (state["var"] == 1)


def _weight(
    state: Arrays, broken: Array, convention: Convention, rate: Any
) -> tuple[Array, Array | None]:
    """The weight of the new batch, and the count that includes it."""
    if "count" not in state:
        return jnp.asarray(rate, state["var"].dtype), None
    count = state["count"]
    count = jnp.where(broken | ~jnp.isfinite(count) | (count < 0), 0, count)
    if rate is None:
        return 1 / (count + 1), count + 1
    rate = jnp.asarray(rate, count.dtype)
    if not convention.corrected_start:
        return rate, count + 1
    moves = (rate > 0) & (rate <= 1)
    warm = 1 / jnp.where(moves, rate, 1)
    loaded = (count == 0) & ~_is_initial(state) & ~broken
    grown = jnp.where(loaded, warm, jnp.minimum((1 - rate) * count + 1, warm))
    return jnp.where(moves, 1 / grown, 0), jnp.where(moves, grown, count)


def _add(old: Array, step: Array, chance: Array) -> Array:
    """`old + step`, rounded up or down in proportion, so that steps below a spacing still count."""
    if is_complex(old.dtype):
        return jax.lax.complex(_add(old.real, step.real, chance), _add(old.imag, step.imag, chance))
    nearest = old + step
    lost = step - (nearest - old)
    beyond = jax.lax.nextafter(nearest, jnp.sign(lost) * jnp.finfo(old.dtype).max)
    return jnp.where(chance.astype(old.dtype) * abs(beyond - nearest) < abs(lost), beyond, nearest)


def _hashed_uniform(*vectors: Array) -> Array:
    """Uniform in [0, 1). It is a hash of the bits, so runs repeat and replicas agree."""
    mixed = jnp.uint32(0)
    for vector in vectors:
        mixed ^= jax.lax.bitcast_convert_type(vector.astype(jnp.float32), jnp.uint32)
        mixed = (mixed ^ mixed >> 16) * np.uint32(2654435761)  # 2³² over the golden ratio
    return (mixed >> 8).astype(jnp.float32) * 2.0**-24
