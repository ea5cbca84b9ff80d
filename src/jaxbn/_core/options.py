"""The options that the function and both layers share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jax import Array
from jax.typing import ArrayLike

Activation = Callable[[Array], Array]
AxisName = Hashable
Implementation = str  # "auto", or a key of `backends.BACKENDS`
Momentum = ArrayLike | Literal["default", "cumulative"] | None


class Renorm(NamedTuple):
    """The limits of Batch Renormalization (Ioffe, 2017). Both may be traced.

    >>> import jax.numpy as jnp, jaxbn
    >>> params, state = jaxbn.init(1, convention="flax")  # a running mean of 0 and variance of 1
    >>> x, limits = jnp.array([[1.0], [3.0]]), jaxbn.Renorm(r_max=1.0, d_max=1.0)
    >>> y, _ = jaxbn.batch_norm(params, state, x, True, convention="flax", renorm=limits)
    >>> y.round().tolist()
    [[0.0], [2.0]]

    Attributes:
      r_max: the correction of the deviation is clipped to `[1 / r_max, r_max]`.
      d_max: the correction of the mean is clipped to `[-d_max, d_max]`.
    """

    r_max: ArrayLike = 3.0
    d_max: ArrayLike = 5.0


class Options(NamedTuple):
    """As the user gave them, unchecked. `batch_norm` documents each."""

    axis: int | Sequence[int] = -1
    momentum: Momentum = "default"
    epsilon: ArrayLike | None = None
    convention: str = "unbiased"
    axis_name: AxisName | None = None
    axis_index_groups: Sequence[Sequence[int]] | None = None
    activation: Activation | None = None
    ghost_size: int | None = None
    renorm: Renorm | None = None
    implementation: Implementation = "auto"

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> "Options":
        """Picks them from a function's arguments or a layer's attributes."""
        return cls(*(values[name] for name in cls._fields))
