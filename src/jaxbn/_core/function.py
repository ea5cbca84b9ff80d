"""The pure function, and the parameters and state that it takes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxbn._core import checks, conventions
from jaxbn._core.call import Call, Tagged
from jaxbn._core.options import Activation, AxisName, Implementation, Momentum, Options, Renorm
from jaxbn._passes.types import Arrays, is_traced, promoted, real_dtype, working_dtype
from jaxbn._program import linear as linears


def init(
    num_features: int | Sequence[int],
    *,
    use_scale: bool = True,
    use_bias: bool = True,
    dtype: DTypeLike = jnp.float32,
    convention: str = "unbiased",
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Makes the `params` and `state` of a fresh layer.

    >>> import jaxbn
    >>> params, state = jaxbn.init(2)
    >>> params["scale"].tolist(), list(state)
    ([1.0, 1.0], ['mean', 'var', 'count'])

    Args:
      num_features: the size of the channel axis, or the shape of several.
      use_scale: whether `params` has `"scale"`, all ones.
      use_bias: whether `params` has `"bias"`, all zeros.
      dtype: the type of `params`. The state is never below single precision, and its mean is
        complex if this is.
      convention: decides whether `state` has `"count"` beside `"mean"` and `"var"`.
    """
    shape = checks.channel_shape(num_features)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be floating or complex, such as jnp.float32; got {dtype}.")
    params = {}
    if use_scale:
        params["scale"] = jnp.ones(shape, dtype)
    if use_bias:
        params["bias"] = jnp.zeros(shape, dtype)
    real = real_dtype(dtype)
    state = {"mean": jnp.zeros(shape, working_dtype(dtype)), "var": jnp.ones(shape, real)}
    if conventions.lookup(convention).has_count:
        state["count"] = jnp.zeros(shape, real)
    return params, state


def batch_norm(
    params: Arrays,
    state: Arrays,
    x: ArrayLike,
    train: ArrayLike,
    *,
    axis: int | Sequence[int] = -1,
    momentum: Momentum = "default",
    epsilon: ArrayLike | None = None,
    convention: str = "unbiased",
    mask: ArrayLike | None = None,
    kernel: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis_name: AxisName | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    activation: Activation | None = None,
    ghost_size: int | None = None,
    renorm: Renorm | None = None,
    implementation: Implementation = "auto",
) -> tuple[Array, Arrays]:
    """Batch normalization (Ioffe and Szegedy, 2015): `scale * (x - mean) / √(var + ε) + bias`.

    >>> import jax.numpy as jnp, jaxbn
    >>> params, state = jaxbn.init(1)
    >>> y, state = jaxbn.batch_norm(params, state, jnp.array([[1.0], [3.0]]), True)
    >>> y.round(3).tolist(), state["mean"].tolist(), state["var"].tolist()
    ([[-1.0], [1.0]], [2.0], [2.0])

    Args:
      params: `"scale"` and `"bias"`, of the channel shape; either may be absent.
      state: `"mean"`, `"var"` and perhaps `"count"`, of the channel shape.
      x: an array of any rank.
      train: whether to use the batch's statistics and update the state, or to use the
        running ones. May be traced.
      axis: the channel axis or axes. Statistics are taken over all others.
      momentum: in [0, 1] and with the convention's meaning, or `"cumulative"` for the plain
        average of all batches. May be traced. `"default"` is the convention's value, and so is
        None, except under `"torch"`, where None is cumulative as in PyTorch.
      epsilon: added to the variance. None is the convention's value.
      convention: whose defaults and running average to follow: `"unbiased"`, `"flax"`,
        `"keras"`, `"tf_keras"`, `"keras2"` or `"torch"`.
      mask: True at the values that count. It has the rank of x and broadcasts to it.
      kernel: a matrix (in, out) that multiplies x first: the layer then normalizes `x @ kernel`,
        which `axis` and `mask` refer to. On a GPU, a large product that widens the channels is
        usually not stored.
      residual: added before the activation. It broadcasts to y.
      axis_name: the name or names of the `pmap`, `vmap` or `shard_map` axes that split the batch.
      axis_index_groups: lists of indices on those axes; each list holds a batch of its own.
      activation: an elementwise function applied to y, and recomputed in the backward pass.
        Those of `jax.nn` that the manual lists are fused into the passes.
      ghost_size: in training, normalize each run of this many examples on axis 0 by itself.
      renorm: the limits of Batch Renormalization.
      implementation: `"xla"`, `"native"` (the CPU kernel), or `"auto"` for the faster.

    Returns:
      y, with the shape and dtype of `x @ kernel + residual` (float32 for integers), and the new
      state, with the tree, shapes and dtypes of the old one and no gradient.
    """
    options, linear = Options.among(locals()), None
    x = checks.array("x", x)
    if kernel is not None:
        x, linear = linears.call(functools.partial(_times, checks.kernel(kernel, x)), x)
    checks.keys(params, state)
    own_dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.float32
    dtype = promoted(own_dtype, checks.residual(residual, x))
    y, new_state = Call(options, dtype, params, state, x, train, mask, linear, residual).run()
    container: Any = type(state)
    return y, container({key: new_state[key] if new_state else _kept(state[key]) for key in state})


def _kept(value: Any) -> Any:
    """A part of the state that a call leaves as it is. No gradient passes through it either."""
    if isinstance(value, Tagged):
        return jax.tree.map(_kept, value)
    return jax.lax.stop_gradient(value) if is_traced(value) else checks.array("state", value)


def _times(kernel: Array, x: Array) -> Array:
    dtype = jnp.result_type(x, kernel)
    dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    return jax.lax.dot_general(
        x.astype(dtype), kernel.astype(dtype), (([x.ndim - 1], [0]), ((), ()))
    )
