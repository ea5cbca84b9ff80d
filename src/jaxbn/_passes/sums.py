"""Sums over the reduced axes, in the form that each compiler does best."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._passes.types import Spec, values_per_channel, vector_shape

_GROUPS = 128  # of rows, in the first stage of a sum
_WIDE = 512  # channels, which occupy a GPU with so few groups
_SMALL = 2**20  # values, whose passes take less time than one more kernel

Join = Callable[..., tuple[Array, ...]]


class Cut(NamedTuple):
    """Cuts some of the reduced axes into equal parts. Each gets an axis of parts before it."""

    parts: dict[int, int]  # by axis, in order
    reduced: tuple[int, ...]

    def __call__(self, array: Array) -> Array:
        for axis, parts in reversed(self.parts.items()):
            parts = parts if array.shape[axis] != 1 else 1  # a mask may broadcast
            array = array.reshape(*array.shape[:axis], parts, -1, *array.shape[axis + 1 :])
        return array

    @property
    def across(self) -> tuple[int, ...]:
        """The axes of parts."""
        return tuple(axis + before for before, axis in enumerate(self.parts))

    @property
    def within(self) -> tuple[int, ...]:
        """The reduced axes of a part."""
        return tuple(axis + sum(axis >= other for other in self.parts) for axis in self.reduced)


def of(spec: Spec, values: Array) -> Array:
    return jnp.sum(values, spec.axes, keepdims=True)


def together(spec: Spec, first: Array, second: Array, has_third: bool = False) -> Sequence[Array]:
    """A GPU sums in two stages, and only one `reduce` of a pair keeps the second to one kernel.

    Across devices that would be two all-gathers, and three terms would not fit in shared memory.
    """
    if not (spec.on_gpu and spec.axes and isinstance(first.size, int)):
        return of(spec, first), of(spec, second)
    terms: Any = first, second
    # Of two operands, a costly derivative would count twice and be written out. Or a third sum may
    # take the place of one. But a GPU reads real operands in wider steps.
    if spec.epilogue.is_costly or (has_third and spec.partitioned):
        terms = (jax.lax.complex(first, second),)
    elif spec.partitioned:
        return of(spec, first), of(spec, second)
    if not spec.partitioned and (groups := _better_groups(first, spec.axes)):
        totals = in_two_stages(terms, _add, spec.axes, groups)
    else:
        totals = [jnp.expand_dims(total, spec.axes) for total in _reduce(terms, _add, spec.axes)]
    return totals if len(totals) == 2 else (totals[0].real, totals[0].imag)


def _better_groups(x: Array, axes: tuple[int, ...]) -> int | None:
    """How many groups of rows a first stage should have, unless the compiler chooses well."""
    rows = values_per_channel(x, axes)
    if before := _before_last_run(x, axes):
        return values_per_channel(x, before)
    if 256 <= rows <= 4096 and x.size > _SMALL:
        return rows // _GROUPS  # it would take one, and leave most cores idle
    if x.shape[-1] >= _WIDE and _GROUPS**2 < rows <= 1024 * _GROUPS:
        return _GROUPS  # it would take √rows, and write more partial sums
    return None


def _before_last_run(x: Array, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The reduced axes that a kept one parts from the last, where channels are last too."""
    kept = [axis for axis in range(axes[-1]) if axis not in axes and x.shape[axis] != 1]
    is_by_rows = kept and axes[-1] < x.ndim - 1 and isinstance(x.size, int)
    return tuple(axis for axis in axes if is_by_rows and axis < kept[-1] and x.shape[axis] != 1)


def in_two_stages(
    terms: tuple[Array, ...], join: Join, axes: tuple[int, ...], groups: int = _GROUPS
) -> Sequence[Array]:
    """`lax.reduce` from zeros: within groups, and then across them.

    A group is rows that follow each other. Over any others, a GPU would have one thread loop.
    """
    x, parts = terms[0], {}
    left = max(groups, values_per_channel(x, _before_last_run(x, axes)))
    for axis in axes:
        size = x.shape[axis] if isinstance(x.shape[axis], int) else 1
        parts[axis] = max(count for count in range(1, left + 1) if size % count == 0)
        left = left // size if parts[axis] == size else 1
    cut = Cut(parts, axes)
    partial = _reduce(tuple(cut(term) for term in terms), join, cut.within)
    if len(terms) == 1:  # the compiler would merge the stages again
        partial = jax.lax.optimization_barrier(partial)
    return [total.reshape(vector_shape(x, axes)) for total in _reduce(partial, join, axes)]


def _reduce(terms: tuple[Array, ...], join: Join, axes: tuple[int, ...]) -> tuple[Array, ...]:
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    return tuple(jax.lax.reduce(terms, zeros, join, axes))


def _add(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(map(jnp.add, a, b))


def unshared(spec: Spec, x: Array, mask: Array | None, vectors: Any) -> Any:
    """The same values, which the compiler takes for others.

    On CPU a sum takes in only arithmetic that nothing else uses, and the rest is written out at
    the size of x. Taking it in pays along rows of channels that need no mask or widening.
    """
    in_rows = x.ndim - 1 not in spec.axes and isinstance(x.shape[-1], int) and x.shape[-1] >= 16
    pays = spec.on_cpu and in_rows and mask is None and x.dtype.itemsize >= 4
    return jax.lax.optimization_barrier(vectors) if pays else vectors
