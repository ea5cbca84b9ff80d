"""The Flax linen layer."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jax import Array
from jax.typing import ArrayLike

from jaxbn._core import checks
from jaxbn._core.call import Call, output_dtype
from jaxbn._core.options import Activation, AxisName, Implementation, Momentum, Options, Renorm
from jaxbn._layers import shared
from jaxbn._passes.types import Arrays, promoted, real_dtype, working_dtype


class BatchNorm(nn.Module):
    """Batch normalization, with the fields of `flax.linen.BatchNorm` and a few more.

    With `convention="flax"` it is a drop-in replacement, with the same variables.

    >>> import jax, jax.numpy as jnp, jaxbn
    >>> layer, x = jaxbn.BatchNorm(use_running_average=False), jnp.array([[1.0], [3.0]])
    >>> variables = layer.init(jax.random.key(0), x)
    >>> y, updates = layer.apply(variables, x, mutable=["batch_stats"])
    >>> updates["batch_stats"]["mean"].tolist()
    [2.0]

    Attributes:
      use_running_average: True for inference with the running statistics, False for training. Give
        it here or in the call.
      axis: the channel axis or axes: -1 for NHWC, 1 for NCHW.
      momentum: of the running statistics, in [0, 1], or `"cumulative"`. By default 0.99 is the
        weight of the old value.
      epsilon: added to the variance. By default it is 1e-5.
      dtype: the type of the output, as for mixed precision. By default x and the parameters are
        promoted to one type. Statistics are never below float32.
      param_dtype: the type of scale and bias.
      use_bias: whether it has a learned bias (beta).
      use_scale: whether it has a learned scale (gamma).
      bias_init: the initializer of the bias, `(key, shape, dtype) -> array`.
      scale_init: that of the scale.
      axis_name: the `pmap`, `vmap` or `shard_map` axes to synchronize over, as PyTorch's
        SyncBatchNorm does.
      axis_index_groups: lists of indices on those axes; each list holds a batch of its own.
      use_fast_variance: accepted, and without effect: the variance is always stable.
      force_float32_reductions: accepted, and without effect.
      convention: whose defaults and running average to follow: `"unbiased"`, `"flax"`, `"keras"`,
        `"tf_keras"`, `"keras2"` or `"torch"`.
      mean_init: the initializer of the running mean.
      var_init: that of the running variance.
      activation: an elementwise function to fuse, such as `jax.nn.relu`.
      ghost_size: in training, normalize each run of this many examples by itself.
      renorm: the limits of Batch Renormalization, a `jaxbn.Renorm`.
      implementation: `"xla"`, `"native"` (the CPU kernel), or `"auto"` for the faster.
    """

    use_running_average: ArrayLike | None = None
    axis: int | Sequence[int] = -1
    momentum: Momentum = "default"
    epsilon: ArrayLike | None = None
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    use_bias: bool = True
    use_scale: bool = True
    bias_init: Initializer = nn.initializers.zeros
    scale_init: Initializer = nn.initializers.ones
    axis_name: AxisName | None = None
    axis_index_groups: Any = None
    use_fast_variance: bool = True
    force_float32_reductions: bool = True
    convention: str = "unbiased"
    mean_init: Initializer = nn.initializers.zeros
    var_init: Initializer = nn.initializers.ones
    activation: Activation | None = None
    ghost_size: int | None = None
    renorm: Renorm | None = None
    implementation: Implementation = "auto"

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        linear: Callable[[Array], Array] | None = None,
        residual: ArrayLike | None = None,
    ) -> Array:
        """`activation(normalize(linear(x)) + residual)`.

        Args:
          x: an array of any rank.
          use_running_average: the mode, unless the layer has it as a field.
          mask: True at the values that count. It has the rank of what is normalized.
          linear: any callable to apply first. Variables and result are those of `self(linear(x))`,
            but if it ends in a product or convolution, that may be fused with the normalization.
            A module that is first made inside it belongs to this layer, so make it outside.
          residual: added before the activation. It broadcasts to the output.
        """
        return run(self, x, use_running_average, mask=mask, linear=linear, residual=residual)


def run(
    layer: Any, x: Any, use_running_average: Any = None, *, mask: Any = None, linear: Any = None,
    residual: Any = None,
) -> Array:  # fmt: skip
    """The call of jaxbn's layer or of Flax's. It is no method, which `tabulate` would show."""
    ours = isinstance(layer, BatchNorm)
    options = Options.among(vars(layer)) if ours else shared.options_of_flax(layer)
    train = shared.is_training(
        nn.merge_param("use_running_average", layer.use_running_average, use_running_average)
    )
    if isinstance(options.activation, nn.Module):
        raise TypeError(
            f"activation must be a function, got the module {type(options.activation).__name__}; "
            "apply it to the layer's output."
        )
    x, seen = shared.through(linear, x)
    shape = tuple(x.shape[axis] for axis in checks.channel_axes(layer.axis, x))
    params = {
        name: layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        for name in checks.PARAM_KEYS
        if getattr(layer, f"use_{name}")
    }
    dtype = promoted(x, output_dtype(layer.dtype, x, params))
    state = _statistics(layer, options, shape, dtype)
    updating = not layer.is_initializing()
    if not updating:
        # The example may be one value, of any batch size, and outside the mapped axis.
        options = options._replace(axis_name=None, axis_index_groups=None)
    call = Call(
        options, layer.dtype, params, state, x, train, mask, seen, residual, updating, layer.path
    )
    y, updated = (call if ours else shared.as_flax_takes_it(call)).run()
    _store(layer, updated or {})
    return y


def _store(layer: Any, state: Arrays) -> None:
    if state and not layer.is_mutable_collection("batch_stats"):
        raise ValueError(
            f"The BatchNorm at {'/'.join(layer.path) or '/'} cannot update 'batch_stats'; pass "
            "mutable=['batch_stats'] to apply, or use_running_average=True for inference."
        )
    for name, value in state.items():
        old = layer.get_variable("batch_stats", name)
        if not (isinstance(layer, BatchNorm) or layer.force_float32_reductions):
            value = value.astype(nn.meta.unbox(old).dtype)
        layer.put_variable("batch_stats", name, nn.meta.replace_boxed(old, value))


def _statistics(
    layer: Any, options: Options, shape: tuple[int, ...], dtype: Dtype
) -> dict[str, Array]:
    stored = layer.has_variable("batch_stats", "mean")
    if not stored and not (layer.is_mutable_collection("batch_stats") and layer.is_initializing()):
        raise ValueError(
            f"The BatchNorm at {'/'.join(layer.path) or '/'} finds no 'batch_stats'; pass "
            "{'params': params, 'batch_stats': batch_stats} to apply, as init returned them, "
            "and in training also mutable=['batch_stats']."
        )

    def create(name: str) -> Any:
        like = jax.ShapeDtypeStruct(shape, (working_dtype if name == "mean" else real_dtype)(dtype))
        initializer = getattr(layer, f"{name}_init", nn.initializers.zeros)
        return shared.initial_value(initializer, like, lambda: layer.make_rng("params"))

    # Loaded statistics keep their tree: those from Flax have no count.
    counts = layer.has_variable("batch_stats", "count") if stored else shared.keeps_count(options)
    names = checks.STATE_KEYS if counts else ("mean", "var")
    return {name: layer.variable("batch_stats", name, create, name).value for name in names}
