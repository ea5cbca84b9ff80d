"""Max pooling before the normalization, in plain JAX.

Normalizing and a non-decreasing activation keep the order of a channel's values, or reverse it
where the scale is negative. So the largest y comes from the largest `x * sign(scale)`, and only
that x need be normalized. Ties go as in JAX, which matters most at a scale of zero: there all tie.

Axes count from the end, so those that `vmap` puts first change nothing.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._passes.products import widened
from jaxbn._passes.types import Spec, working_dtype


class Choice(NamedTuple):
    """What a pool took from x."""

    x: Array
    sign: Array
    taken: Array
    note: Array  # the rest of what `spread` needs to find it again


class Slide(NamedTuple):
    """How a window moves along one axis."""

    axis: int
    size: int
    stride: int
    padding: tuple[int, int]

    @property
    def reach(self) -> range:
        """The windows that hold any of the first `stride` positions. The very first is 0."""
        last = (self.padding[0] + self.stride - 1) // self.stride
        return range((self.padding[0] - self.size) // self.stride + 1, last + 1)


class Window(NamedTuple):
    """`lax.reduce_window` by the maximum. Of equal values, the first gets the gradient."""

    slides: tuple[Slide, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(slide.axis for slide in self.slides)

    def __call__(self, y: Array) -> Array:
        return jax.lax.reduce_window(y, -np.inf, jax.lax.max, *self._geometry(y.ndim))

    def shaped(self, pooled: Array) -> Array:
        return pooled

    def choose(self, x: Array, sign: Array) -> tuple[Array, Array]:
        """The note is the place in the window, which a byte holds."""
        if self.is_large:
            best, first = self(x * sign), x
            for axis, _, stride, (before, _) in self.slides:
                starts = np.arange(best.shape[axis], dtype=np.int32) * stride - before
                first = jnp.take(first, np.maximum(starts, 0), axis)
            return best * sign + jnp.where(sign == 0, first, 0), sign
        views = zip(self._views(x * sign), self._views(x), strict=True)
        best, chosen = next(views)
        place = jnp.zeros_like(best, np.int8)
        for index, (key, value) in enumerate(views, 1):
            place = jnp.where(key > best, np.int8(index), place)
            best, chosen = jnp.maximum(best, key), jnp.where(key > best, value, chosen)
        return jnp.where(jnp.isnan(best), best, chosen), place

    def spread(self, at: Choice, change: Array) -> Array:
        """Each position gathers from the few windows that hold it, so nothing is scattered.

        A pooled axis is split in two for that: runs of `stride` positions, and those in a run.
        """
        if self.is_large:
            return jax.vjp(self.__call__, (at.x * at.sign).astype(change.dtype))[1](change)[0]
        axes = [slide.axis + change.ndim for slide in self.slides]
        inner = [axis + count for count, axis in enumerate(axes, 1)]
        runs = [-(-at.x.shape[slide.axis] // slide.stride) for slide in self.slides]
        terms = []
        for ahead in itertools.product(*(slide.reach for slide in self.slides)):
            padding = [(0, 0, 0)] * change.ndim
            for axis, count, windows in zip(axes, runs, ahead, strict=True):
                padding[axis] = (-windows, count + windows - change.shape[axis], 0)
            place, moved = (
                jnp.expand_dims(jax.lax.pad(array, np.zeros((), array.dtype), padding), inner)
                for array in (at.note, change)
            )
            own = np.expand_dims(self._places(ahead), [*set(range(place.ndim)) - set(inner)])
            terms.append(jnp.where(place == own, moved, 0).astype(working_dtype(change.dtype)))
        shape = list(at.x.shape)
        for slide, count in zip(self.slides, runs, strict=True):
            shape[slide.axis] = count * slide.stride
        whole = functools.reduce(jnp.add, terms).astype(change.dtype)
        whole = whole.reshape(shape, out_sharding=jax.typeof(at.x).sharding)
        return jax.lax.slice(whole, (0,) * whole.ndim, at.x.shape)

    @property
    def is_large(self) -> bool:
        """Too large to write out place by place. XLA's own, slower, pooling then serves."""
        sizes, reaches = zip(*((s.size, len(s.reach)) for s in self.slides), strict=True)
        return math.prod(sizes) > 64 or math.prod(reaches) > 16

    def _geometry(self, rank: int) -> tuple[Any, ...]:
        along = {slide.axis: slide[1:] for slide in self.slides}
        every = (along.get(axis, (1, 1, (0, 0))) for axis in range(-rank, 0))
        return tuple(zip(*every, strict=True))

    def _views(self, x: Array) -> Iterator[Array]:
        """For each place in the window, what all windows hold there."""
        sizes, strides, padding = self._geometry(x.ndim)
        x = jax.lax.pad(x, np.array(-np.inf, x.dtype), [(low, high, 0) for low, high in padding])
        for place in itertools.product(*map(range, sizes)):
            ends = [n - size + 1 + i for n, size, i in zip(x.shape, sizes, place, strict=True)]
            yield jax.lax.slice(x, place, ends, strides)

    def _places(self, ahead: tuple[int, ...]) -> np.ndarray:
        """The place of each position of a run in the window that far ahead, or -1 outside it."""
        places, inside = np.array(0), np.array(True)
        for slide, windows in zip(self.slides, ahead, strict=True):
            within = np.arange(slide.stride) + slide.padding[0] - windows * slide.stride
            places = places[..., None] * slide.size + within
            inside = inside[..., None] & (within >= 0) & (within < slide.size)
        return np.where(inside, places, -1).astype(np.int8)


class Maximum(NamedTuple):
    """`jnp.max` over whole axes. Equal values share the gradient."""

    axes: tuple[int, ...]

    def __call__(self, y: Array) -> Array:
        return jnp.max(y, self.axes)

    def shaped(self, pooled: Array) -> Array:
        return pooled.squeeze(self.axes)

    def choose(self, x: Array, sign: Array) -> tuple[Array, Array]:
        """The note is the number of values that tie."""
        keys = widened(x) * sign.astype(widened(x).dtype)
        best = jnp.max(keys, self.axes, keepdims=True)
        ties = jnp.sum(keys == best, self.axes, best.dtype, keepdims=True)
        mean = jnp.mean(widened(x), self.axes, keepdims=True)
        return jnp.where(sign == 0, mean.astype(x.dtype), best.astype(x.dtype) * sign), ties

    def spread(self, at: Choice, change: Array) -> Array:
        chosen = (widened(at.x) == widened(at.taken)) | (at.sign == 0)
        return jnp.where(chosen, (widened(change) / at.note).astype(change.dtype), 0)


def choose(spec: Spec, x: Array, sign: Array) -> tuple[Array, Array]:
    return spec.pool.choose(x, sign)


def spread(spec: Spec, at: Choice, change: Array) -> Array:
    """The change of x for one of the values that were taken."""
    return spec.pool.spread(at, change)


def take(spec: Spec, at: Choice, change: Array) -> Array:
    """The reverse. Only forward mode and higher derivatives run it."""
    like = jnp.zeros_like(at.taken, change.dtype)
    return jax.vjp(functools.partial(spread, spec, at), like)[1](change)[0]
