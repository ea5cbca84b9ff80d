"""New statistics from those of several data sets."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxbn._core import checks
from jaxbn._passes.types import is_traced, working_dtype
from jaxbn._tools.variables import trees


def merge(states: Sequence[Any], weights: ArrayLike | Sequence[float] | None = None) -> Any:
    """The statistics of the union of several data sets, from those of each.

    >>> import jax.numpy as jnp, jaxbn
    >>> low, high = ({"mean": jnp.array([m]), "var": jnp.array([1.0])} for m in (0.0, 4.0))
    >>> {name: value.tolist() for name, value in jaxbn.merge([low, high]).items()}
    {'mean': [2.0], 'var': [5.0]}

    Args:
      states: like trees: the states of one layer, whole `batch_stats`, or NNX states.
      weights: the size of each data set, in any unit. By default they are equal.

    Returns:
      Such a tree. Each mean is the weighted mean, and each variance that of
      `var + (mean - merged mean)²`. Counts add up, and any other leaf is the first state's.
    """
    if not isinstance(states, Sequence) or not states:
        raise TypeError(f"states must be a list of one or more states, got {states!r:.40}.")
    shapes = [jax.tree.flatten(jax.tree.map(lambda a: str(np.shape(a)), state)) for state in states]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError("states differ in their keys or shapes; take all from the same model.")
    columns = trees.flat(jax.tree.map(lambda *leaves: jnp.stack(leaves), *states))
    layers = {p[:-1] for p in columns if p[-1:] == ("mean",) and (*p[:-1], "var") in columns}
    if not layers or any(path[:1] == ("params",) for path in columns):
        raise ValueError("states must hold 'mean' and 'var' and no 'params'; pass the batch_stats.")
    shares = _shares(weights, len(states))

    def total(values: Any, factors: Any = shares) -> Any:
        factors = jnp.expand_dims(factors, range(1, values.ndim)).astype(values.dtype)
        return jnp.where(factors != 0, factors * values, 0).sum(0)

    def merged(keys: Any, leaf: Any) -> Any:
        *layer, name = trees.names(keys)
        if tuple(layer) not in layers or name not in checks.STATE_KEYS:
            return leaf
        means, own = (columns[*layer, key] for key in ("mean", name))
        means, own = (column.astype(working_dtype(column.dtype)) for column in (means, own))
        pivot = means[shares.argmax()]  # gaps keep the digits that large means would lose
        gaps = means - pivot[None]
        if name == "var":
            return total(own + abs(gaps - total(gaps)[None]) ** 2)
        return pivot + total(gaps) if name == "mean" else total(own, shares > 0)

    return jax.tree.map_with_path(merged, states[0])


def _shares(weights: Any, count: int) -> jax.Array:
    given = jnp.ones(count) if weights is None else jnp.asarray(weights, float)
    if given.shape != (count,) or not (
        is_traced(given) or ((given >= 0).all() and 0 < given.sum() < np.inf)
    ):
        raise ValueError(
            f"weights must be {count} finite numbers, none negative and not all 0; got {weights}."
        )
    return given / given.sum()
