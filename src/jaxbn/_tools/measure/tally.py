"""What is known of each channel after some batches. Two tallies merge into one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._program.harvest import NOWHERE, Rows


class Tally(NamedTuple):
    """Each field has an entry for each channel. As a table, the fields are its columns."""

    # These add up.
    calls: Any
    spoiled: Any  # batches with NaN or Inf
    batches: Any  # the others, unless they are empty
    size: Any
    average_size: Any  # the values in batches of at least two
    # These are weighted means. The mean is in two parts, since one float would round it.
    shift: Any
    remainder: Any
    var: Any  # of all values, biased
    average_var: Any  # of the batches' unbiased variances
    # These are the layer's own, and the largest counts.
    frozen: Any
    epsilon: Any
    warm_count: Any
    ghosts: Any
    zero_scale: Any
    bad_params: Any

    @classmethod
    def of(cls, table: Any) -> "Tally":
        """A table for complex data is complex in every column."""
        whole = cls(*(table[..., index] for index in range(len(cls._fields))))
        real = cls(*(column.real for column in whole))
        return real._replace(shift=whole.shift, remainder=whole.remainder)

    @property
    def table(self) -> Array:
        return jnp.stack([jnp.asarray(column).astype(self.shift.dtype) for column in self], -1)

    @property
    def mean(self) -> Any:
        return self.shift + self.remainder

    @property
    def pooled_var(self) -> Any:
        """The unbiased variance of all values."""
        return self.var * (self.size / (self.size - 1).clip(1))


def merged(rows: Rows, count: int) -> Array:
    """The table of `count` channels, from any number of rows for each."""
    at, parts = jnp.where(rows.places == NOWHERE, count, rows.places), Tally.of(rows.values)

    def totals(*columns: Array, join: Any = jax.ops.segment_sum) -> Array:
        return join(jnp.stack(columns, -1), at, count).T

    def shares(sizes: Array, total: Array) -> Array:
        return sizes / jnp.maximum(total[at], 1)

    *sums, size, average_size = totals(*parts[:5])
    # Gaps from one of a channel's own means keep the digits that large means would lose.
    last = jax.ops.segment_max(jnp.where(parts.size > 0, jnp.arange(len(at)), -1), at, count)
    shift = jnp.where(last < 0, 0, parts.shift[last.clip(0)])
    gaps = jnp.where(parts.size > 0, (parts.shift - shift[at]) + parts.remainder, 0)
    (remainder,) = totals(shares(parts.size, size).astype(gaps.dtype) * gaps)
    spread = jnp.where(parts.size > 0, parts.var + abs(gaps - remainder[at]) ** 2, 0)
    variances = totals(
        shares(parts.size, size) * spread,
        shares(parts.average_size, average_size) * parts.average_var,
    )
    own = totals(*parts[9:], join=jax.ops.segment_max).clip(0)
    return Tally._make([*sums, size, average_size, shift, remainder, *variances, *own]).table


@jax.jit
def joined(tables: Array | list[Array]) -> Array:
    """One table from a stack or list of them."""
    stack = jnp.asarray(tables)
    number, count, columns = stack.shape
    at = jnp.tile(jnp.arange(count, dtype="i4"), number)
    return merged(Rows(at, stack.reshape(-1, columns)), count)
