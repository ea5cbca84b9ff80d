"""Merges one batch norm into one linear layer, given their variables."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core import checks, step
from jaxbn._passes.types import Arrays, is_traced, working_dtype


def fold_linear(
    layer_params: Arrays, params: Arrays, state: Arrays, *, epsilon: float, kernel_axis: int = -1
) -> dict[str, Array]:
    """The `"kernel"` and `"bias"` of one layer that does the work of a layer and a batch norm.

    >>> import jax.numpy as jnp, jaxbn
    >>> dense, state = {"kernel": jnp.array([[6.0]])}, {"mean": [2.0], "var": [4.0]}
    >>> merged = jaxbn.fold_linear(dense, {}, state, epsilon=0.0)
    >>> merged["kernel"].tolist(), merged["bias"].tolist()
    ([[3.0]], [-1.0])

    Args:
      layer_params: the `"kernel"`, and any `"bias"`, of a Dense or Conv.
      params: the batch norm's `"scale"` and `"bias"`; either may be absent.
      state: its `"mean"` and `"var"`.
      epsilon: its epsilon.
      kernel_axis: the kernel's axis of output channels: -2 with `transpose_kernel=True`.
    """
    layer_params, params, state = nn.meta.unbox((layer_params, params, state))
    params, state = checks.variables(params, state)
    epsilon = checks.scalar("epsilon", epsilon, 0)
    if "kernel" not in layer_params:
        raise ValueError(
            f"layer_params has {list(layer_params)} but no 'kernel'; pass a Dense's or Conv's."
        )
    kernel = checks.array("layer_params['kernel']", layer_params["kernel"])
    if not jnp.issubdtype(kernel.dtype, jnp.inexact):
        raise TypeError(f"layer_params['kernel'] is {kernel.dtype}; fold before quantizing it.")
    (axis,) = checks.channel_axes(kernel_axis, kernel)
    own_bias = {"bias": layer_params["bias"]} if "bias" in layer_params else {}
    for name, tree in (("layer_params", own_bias), ("params", params), ("state", state)):
        for key, value in tree.items():
            if np.shape(value) != (kernel.shape[axis],):
                raise ValueError(
                    f"{name}[{key!r}] has shape {np.shape(value)}, but the kernel of shape "
                    f"{kernel.shape} has {kernel.shape[axis]} outputs; pass the layers of one pair."
                )

    with jax.numpy_dtype_promotion("standard"):
        dtype = working_dtype(kernel.dtype)
        gain = params.get("scale", 1) * step.inverse_std(
            state["mean"], state["var"].astype(dtype) + epsilon
        )
        bias = (own_bias.get("bias", 0) - state["mean"].astype(dtype)) * gain + params.get(
            "bias", 0
        )
        folded = kernel * jnp.expand_dims(gain, [i for i in range(kernel.ndim) if i != axis])
    merged = {"kernel": folded.astype(kernel.dtype), "bias": bias.astype(kernel.dtype)}
    for name, value in merged.items():
        if is_traced(value):  # an infinite weight could pass for a result behind a ReLU or tanh
            merged[name] = jnp.where(jnp.isfinite(value), value, jnp.nan)
        elif not jnp.isfinite(value).all():
            raise ValueError(
                f"The merged {name} is not finite in {kernel.dtype}; cast layer_params to a wider "
                "type, and check params and state for NaN, Inf and a variance of 0 or less."
            )
    return merged
