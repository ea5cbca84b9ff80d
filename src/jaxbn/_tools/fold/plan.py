"""Merges batch norms into the linear layers next to them, for inference."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core import checks, step
from jaxbn._layers import shared
from jaxbn._passes.types import Arrays, working_dtype
from jaxbn._tools.fold import pairs, weights
from jaxbn._tools.variables import trees
from jaxbn._tools.variables.trees import Path


class Folding(NamedTuple):
    """What to do to a model's variables."""

    shifts: dict[pairs.Pair, Array | None]  # what the norm's place still adds, for lack of a bias
    weights: dict[Path, Array]

    def keeps_params(self, pair: pairs.Pair) -> bool:
        """Whether the statistics went into the norm's own scale and bias, as in half precision."""
        return dict(pair.vectors).get("scale") in self.weights


def plan(
    program: pairs.Program,
    variables: trees.Variables,
    veto: Callable[[pairs.Pair], None] | None = None,
) -> Folding:
    """Merges what it can, and warns of the rest. `veto` may raise an `UnprovedError`."""
    leaves = trees.flat(variables)
    arrays = {path: trees.to_host(leaves[path]) for path in program.read}
    shifts: dict[pairs.Pair, Array | None] = {}
    changed, reasons = set[Path](), dict[Path, str]()
    for norm_first in (False, True):
        for norm in [norm for norm in program.norms if all(pair.norm != norm for pair in shifts)]:
            try:
                pair, links = program.prove(norm, norm_first)
                if veto:
                    veto(pair)
                with np.errstate(all="ignore"):
                    new, shift = weights.merged(pair, links, arrays)
            except pairs.UnprovedError as error:
                reasons[norm[1:]] = ", and ".join(filter(None, (reasons.get(norm[1:]), str(error))))
            else:
                arrays, changed = {**arrays, **new}, changed | set(new)
                mean = leaves[*norm, "mean"]
                shifts[pair] = (
                    None if shift is None else trees.placed_like(shift, mean, shift.dtype)
                )
    done, unseen = (
        {pair.norm[1:] for pair in shifts},
        "the example does not run it as stored, as jaxbn's or Flax's BatchNorm",
    )
    left = [path for path in trees.all_layer_paths(variables) if path not in done]
    if left:
        lines = "".join(f"\n  {trees.name_of(path)}: {reasons.get(path, unseen)}" for path in left)
        warnings.warn(f"fold left these batch-norm layers alone:{lines}", stacklevel=3)
    return Folding(
        shifts, {p: trees.placed_like(arrays[p], leaves[p], arrays[p].dtype) for p in changed}
    )


def in_its_place(call: shared.Call, shift: Array | None, scale: Array | None = None) -> Array:
    """What a merged layer still does."""
    y, features = call.x, checks.feature_axes(call.options.axis, call.x)
    others, dtype = [axis for axis in range(y.ndim) if axis not in features], working_dtype(y.dtype)
    for apply, vector in (jnp.multiply, scale), (jnp.add, shift):
        if vector is not None:
            y = apply(y.astype(dtype), jnp.expand_dims(vector, others).astype(dtype))
    return pairs.ending(call, y)


def fold_linear(
    layer_params: Arrays, params: Arrays, state: Arrays, *, epsilon: float, kernel_axis: int = -1
) -> dict[str, Array]:
    """The `"kernel"` and `"bias"` of one layer that does the work of a layer and a batch norm.

    Args:
      layer_params: the `"kernel"`, and any `"bias"`, of a Dense or Conv.
      params: the batch norm's `"scale"` and `"bias"`; either may be absent.
      state: its `"mean"` and `"var"`.
      epsilon: its epsilon.
      kernel_axis: the kernel's axis of output features: -2 with `transpose_kernel=True`.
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
    (axis,) = checks.feature_axes(kernel_axis, kernel)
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
    return {"kernel": folded.astype(kernel.dtype), "bias": bias.astype(kernel.dtype)}
