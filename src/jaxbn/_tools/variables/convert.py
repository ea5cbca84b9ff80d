"""Moves variables to and from Flax, PyTorch and Keras, without importing the last two."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core import checks, conventions, running
from jaxbn._passes.types import Arrays, working_dtype

Layer = tuple[dict[str, Array], dict[str, Array]]

_TORCH_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_TORCH_COUNT = "num_batches_tracked"
_KERAS_NAMES = {"scale": "gamma", "bias": "beta", "mean": "moving_mean", "var": "moving_variance"}


def from_flax(variables: Any, *, momentum: float = 0.99) -> Any:
    """The variables of a model with Flax's layer, for the same model with jaxbn's default one.

    Each layer gets the `count` of a long run, and statistics of at least single precision.

    >>> import jaxbn
    >>> state = jaxbn.init(1, convention="flax")[1]
    >>> jaxbn.from_flax(state)["count"].round().tolist()
    [100.0]

    Args:
      variables: a model's variables, its `batch_stats` alone, or the state of an NNX model.
      momentum: that of Flax's layers.
    """
    rate = conventions.lookup("flax").rate_for(momentum)
    if not rate:
        raise ValueError(f"momentum must be a number below 1, got {momentum!r}.")

    def widened(leaf: Any) -> Any:
        return leaf if leaf.dtype.itemsize >= 4 else leaf.astype(np.float32)

    def convert(state: dict[str, Any]) -> dict[str, Any]:
        state |= jax.tree.map(widened, {name: state[name] for name in ("mean", "var")})
        return {
            "count": jax.tree.map(lambda var: jnp.full_like(var, 1 / rate), state["var"])
        } | state

    return _map_states(convert, variables)


def to_flax(variables: Any) -> Any:
    """The variables without `count`: Flax's own tree, and a target for its checkpoints.

    >>> import jaxbn
    >>> list(jaxbn.to_flax(jaxbn.init(1)[1]))
    ['mean', 'var']

    Args:
      variables: a model's variables, its `batch_stats` alone, or the state of an NNX model.
    """
    return _map_states(lambda state: {k: v for k, v in state.items() if k != "count"}, variables)


def from_torch(state_dict: Mapping[str, Any], prefix: str = "") -> Layer:
    """The `params` and `state` of the PyTorch layer at `prefix`, for `convention="torch"`.

    >>> import jaxbn
    >>> state_dict = {"bn.running_mean": [2.0], "bn.running_var": [4.0]}
    >>> params, state = jaxbn.from_torch(state_dict, "bn")
    >>> state["mean"].tolist()
    [2.0]

    Args:
      state_dict: a PyTorch module's, with tensors or arrays.
      prefix: the layer's name in it. The last dot is optional.
    """
    prefix = _dotted(prefix)
    labels = {name: prefix + torch_name for name, torch_name in _TORCH_NAMES.items()}
    # PyTorch has no layer with a bias and no weight.
    required = ["mean", "var", *(["scale"] if labels["bias"] in state_dict else [])]
    for name in required:
        if labels[name] not in state_dict:
            layers = [
                key.removesuffix("running_mean")
                for key in state_dict
                if key.endswith("running_mean")
            ]
            raise ValueError(
                f"state_dict lacks {labels[name]!r}; its layers' prefixes include {layers[:5]}."
            )
    params, state = _layer(
        {n: state_dict[label] for n, label in labels.items() if label in state_dict}, labels
    )
    count = _numpy(state_dict.get(prefix + _TORCH_COUNT, 0))
    if count.size != 1:
        raise ValueError(f"{prefix + _TORCH_COUNT!r} must be one number, got shape {count.shape}.")
    return params, state | {"count": jnp.full_like(state["var"], float(count.item()))}


def to_torch(params: Arrays, state: Arrays, prefix: str = "") -> dict[str, np.ndarray]:
    """The inverse of `from_torch`: NumPy arrays under PyTorch's names.

    A layer with a bias and no scale, which PyTorch cannot express, gets a weight of ones.

    >>> import jaxbn
    >>> list(jaxbn.to_torch(*jaxbn.init(1), prefix="bn"))[:3]
    ['bn.weight', 'bn.bias', 'bn.running_mean']

    Args:
      params: the layer's `"scale"` and `"bias"`; either may be absent.
      state: its `"mean"` and `"var"`, and perhaps `"count"`.
      prefix: the layer's name in the state dict.
    """
    arrays = _arrays(params, state)
    if "bias" in arrays:
        arrays.setdefault("scale", np.ones_like(arrays["bias"]))
    named = {
        # PyTorch cannot read NumPy's bfloat16, and float32 holds it exactly.
        label: arrays[name].astype(np.float32)
        if arrays[name].dtype == jnp.bfloat16
        else arrays[name]
        for name, label in _TORCH_NAMES.items()
        if name in arrays
    }
    named[_TORCH_COUNT] = np.array(np.round(np.max(arrays.get("count", 0))), np.int64)
    return {_dotted(prefix) + label: array for label, array in named.items()}


def from_keras(
    weights: Sequence[Any], *, use_scale: bool | None = None, use_bias: bool | None = None
) -> Layer:
    """The `params` and `state` in a Keras layer's `get_weights()`, for `convention="keras"`.

    Three arrays may start with either gamma or beta: say which the layer lacks, with
    `use_scale=False` or `use_bias=False`. The same goes for six, from a layer with `renorm`.

    >>> import jaxbn
    >>> params, state = jaxbn.from_keras([[1.5], [2.0], [4.0]], use_bias=False)
    >>> params["scale"].tolist(), state["var"].tolist()
    ([1.5], [4.0])

    Args:
      weights: the list from the layer's `get_weights()`.
      use_scale: whether it has gamma (Keras's `scale`). None tells that from the list's length.
      use_bias: whether it has beta (Keras's `center`), likewise.
    """
    if isinstance(weights, Mapping):
        raise TypeError("weights must be the list from the layer's get_weights(), got a dict.")
    if len(weights) in (5, 6, 7):
        weights = _without_renorm(weights)
    choices = [
        ["scale"] * scale + ["bias"] * bias + ["mean", "var"]
        for scale in ((True, False) if use_scale is None else (use_scale,))
        for bias in ((True, False) if use_bias is None else (use_bias,))
        if scale + bias + 2 == len(weights)
    ]
    if len(choices) > 1:
        raise ValueError(
            "weights has one parameter, which may be gamma or beta; pass use_bias=False "
            "(Keras's center=False) or use_scale=False (scale=False)."
        )
    if not choices:
        raise ValueError(
            f"weights has {len(weights)} arrays; expected gamma and beta where the layer uses "
            "them, then moving_mean and moving_variance, and with renorm three more."
        )
    return _layer(dict(zip(choices[0], weights, strict=True)), _KERAS_NAMES)


def to_keras(
    params: Arrays, state: Arrays, *, renorm: bool = False, epsilon: float = 1e-3
) -> list[np.ndarray]:
    """The inverse of `from_keras`: the list for the layer's `set_weights()`.

    >>> import jaxbn
    >>> [array.tolist() for array in jaxbn.to_keras(*jaxbn.init(1))]
    [[1.0], [0.0], [0.0], [1.0]]

    Args:
      params: the layer's `"scale"` and `"bias"`; either may be absent.
      state: its `"mean"` and `"var"`, and perhaps `"count"`.
      renorm: whether the Keras layer has `renorm`, and so takes three more arrays.
      epsilon: that layer's, on which those depend.
    """
    arrays = _arrays(params, state)
    weights = [arrays[name] for name in _KERAS_NAMES if name in arrays]
    if renorm:
        rules = conventions.lookup("keras")
        std = np.sqrt(np.array(running.renorm_variance(arrays, rules, rules.epsilon_for(epsilon))))
        weights += [std, arrays["mean"].copy(), std.copy()]
    return weights


def _map_states(edit: Callable[[dict[str, Any]], dict[str, Any]], variables: Any) -> Any:
    """A copy with each layer's state edited: in `batch_stats` if there is one, or else anywhere."""
    found = False

    def visit(node: Any) -> Any:
        nonlocal found
        if not isinstance(node, Mapping):
            return node
        container: Any = type(node)
        if all(name in node and not isinstance(node[name], Mapping) for name in ("mean", "var")):
            found = True
            return container(edit(dict(node)))
        inside = ["batch_stats"] if "batch_stats" in node else node
        return container({key: visit(node[key]) if key in inside else node[key] for key in node})

    edited = visit(variables)
    if not found:
        raise ValueError(
            f"variables, a {type(variables).__name__}, hold no 'mean' and 'var'; pass a model's "
            "variables with its 'batch_stats', or the nnx.state of an NNX model."
        )
    return edited


def _without_renorm(weights: Sequence[Any]) -> Sequence[Any]:
    """Keras keeps a second average for renorm. It repeats the first if their momenta are equal."""
    arrays = {f"weights[{index}]": _numpy(weight) for index, weight in enumerate(weights)}
    _check_shapes(arrays)
    *_, mean, _, std, renorm_mean, renorm_std = arrays.values()
    if np.any(np.maximum(abs(renorm_mean - mean), abs(renorm_std - std)) > 1e-3 * std):
        raise ValueError(
            "weights holds renorm statistics that differ from the moving ones, as when "
            "renorm_momentum is not momentum, and jaxbn keeps one average. Pass weights[:-3]: "
            "inference is then the same, and training corrects towards the moving statistics."
        )
    return weights[:-3]


def _dotted(prefix: str) -> str:
    return f"{prefix.removesuffix('.')}." if prefix else ""


def _numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor; NumPy cannot read one of bfloat16
        value = value.detach().cpu()
        if str(value.dtype).endswith("bfloat16"):
            return value.float().numpy().astype(jnp.bfloat16)
        value = value.numpy()
    return np.array(value)  # a copy, since the other library updates its own in place


def _layer(given: Mapping[str, Any], labels: Mapping[str, str]) -> Layer:
    arrays = {name: _numpy(value) for name, value in given.items()}
    _check_shapes({labels[name]: array for name, array in arrays.items()})
    return (
        {name: jnp.asarray(arrays[name]) for name in checks.PARAM_KEYS if name in arrays},
        {
            name: jnp.asarray(arrays[name].astype(working_dtype(arrays[name].dtype)))
            for name in ("mean", "var")
        },
    )


def _arrays(params: Arrays, state: Arrays) -> dict[str, np.ndarray]:
    params, state = nn.meta.unbox((params, state))
    checks.variables(params, state)
    arrays = {name: np.array(value) for name, value in {**params, **state}.items()}
    _check_shapes(arrays)
    return arrays


def _check_shapes(arrays: Mapping[str, np.ndarray]) -> None:
    shapes = {name: array.shape for name, array in arrays.items()}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise ValueError(
            f"a layer's arrays must be vectors of one length, got the shapes {shapes}."
        )
