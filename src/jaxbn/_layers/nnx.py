"""The Flax NNX layer."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Dtype, Initializer
from jax import Array
from jax.typing import ArrayLike

from jaxbn._core import checks, conventions, function
from jaxbn._core.call import Call, Edit
from jaxbn._core.options import Activation, AxisName, Implementation, Momentum, Options, Renorm
from jaxbn._layers import shared
from jaxbn._passes.types import Arrays, working_dtype


class BatchNorm(nnx.BatchNorm):
    """Batch normalization that follows `model.train()` and `model.eval()`.

    It is a `flax.nnx.BatchNorm`. `scale` and `bias` are `nnx.Param`s; `mean`, `var` and `count` are
    `nnx.BatchStat`s.

    >>> import jax.numpy as jnp, jaxbn
    >>> layer = jaxbn.nnx.BatchNorm(1)
    >>> y = layer(jnp.array([[1.0], [3.0]]))
    >>> layer.mean[...].tolist()
    [2.0]

    Args:
      num_features: the number of channels, or the shape of several channel axes.
      use_running_average: True for inference. `train()` and `eval()` set it.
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
      promote_dtype: casts x and the parameters, as in Flax's layer.
      bias_metadata: metadata for the bias, such as its sharding.
      scale_metadata: the same for the scale.
      convention: whose defaults and running average to follow: `"unbiased"`, `"flax"`, `"keras"`,
        `"tf_keras"`, `"keras2"` or `"torch"`.
      mean_init: the initializer of the running mean.
      var_init: that of the running variance.
      activation: an elementwise function to fuse, such as `jax.nn.relu`.
      ghost_size: in training, normalize each run of this many examples by itself.
      renorm: the limits of Batch Renormalization, a `jaxbn.Renorm`.
      implementation: `"xla"`, `"native"` (the CPU kernel), or `"auto"` for the faster.
      rngs: needed only by initializers other than `zeros` and `ones`.
    """

    jaxbn_edits: tuple[Edit, ...] = ()  # what the model tools do to each call

    def __init__(
        self,
        num_features: int | Sequence[int],
        *,
        use_running_average: bool | None = False,
        axis: int | Sequence[int] = -1,
        momentum: Momentum = "default",
        epsilon: float | None = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        axis_name: AxisName | None = None,
        axis_index_groups: Any = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        scale_metadata: Mapping[str, Any] = MappingProxyType({}),
        convention: str = "unbiased",
        mean_init: Initializer = nnx.initializers.zeros,
        var_init: Initializer = nnx.initializers.ones,
        activation: Activation | None = None,
        ghost_size: int | None = None,
        renorm: Renorm | None = None,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        options = Options.among(locals())
        set_options(self, options)
        self.num_features: Any = num_features
        self.use_running_average, self.use_fast_variance = use_running_average, use_fast_variance
        self.dtype, self.param_dtype, self.promote_dtype = dtype, param_dtype, promote_dtype
        self.use_scale, self.use_bias = use_scale, use_bias
        params, state = function.init(num_features, dtype=param_dtype)
        if dtype is not None and working_dtype(dtype).itemsize > 4:
            state = function.init(num_features, dtype=dtype)[1]

        def next_key() -> Array:
            if rngs is None:
                raise ValueError(
                    "rngs is None, but an initializer needs a key; pass nnx.Rngs(seed)."
                )
            return rngs.params()

        def param(initializer: Any, like: Array, metadata: Mapping[str, Any]) -> Any:
            if rngs is None:
                return nnx.Param(shared.initial_value(initializer, like, next_key), **metadata)
            # Draws a key, as Flax's layer does.
            return nnx.Param(initializer(next_key(), like.shape, like.dtype), **metadata)

        absent = nnx.data(None)
        self.scale = param(scale_init, params["scale"], scale_metadata) if use_scale else absent
        self.bias = param(bias_init, params["bias"], bias_metadata) if use_bias else absent
        self.mean = nnx.BatchStat(shared.initial_value(mean_init, state["mean"], next_key))
        self.var = nnx.BatchStat(shared.initial_value(var_init, state["var"], next_key))
        self.count = nnx.BatchStat(state["count"]) if shared.keeps_count(options) else absent

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        linear: Callable[[Array], Array] | None = None,
        residual: ArrayLike | None = None,
    ) -> Array:
        """`activation(normalize(linear(x)) + residual)`. Training updates the statistics in place.

        Args:
          x: an array of any rank.
          use_running_average: overrides the layer's own for this call.
          mask: True at the values that count. It has the rank of what is normalized.
          linear: any callable to apply first. A product or convolution at its end may be fused.
          residual: added before the activation. It broadcasts to the output.
        """
        options = Options.among(vars(self))
        state = arrays(self, "mean", "var", "count")
        return run(self, options, state, x, use_running_average, mask, linear, residual)


def run(
    layer: Any, options: Options, state: Arrays, x: Any, use_running_average: Any, mask: Any,
    linear: Any = None, residual: Any = None,
) -> Array:  # fmt: skip
    """The call of jaxbn's layer or of Flax's."""
    x, seen = shared.through(linear, x)
    stored = layer.use_running_average if use_running_average is None else use_running_average
    params = arrays(layer, "scale", "bias")
    if layer.promote_dtype is not dtypes.promote_dtype:
        # The statistics take part as in Flax, but stay as stored: a cast would stall them.
        operands = x, state["mean"], state["var"], params.get("scale"), params.get("bias")
        x, _, _, scale, bias = layer.promote_dtype(operands, dtype=layer.dtype)
        seen = None
        params = {k: v for k, v in (("scale", scale), ("bias", bias)) if v is not None}
    x, train = checks.array("x", x), shared.is_training(stored)
    call = Call(options, layer.dtype, params, state, x, train, mask, seen, residual)
    for edit in layer.jaxbn_edits:
        call = edit(call)
    y, updated = call.run()
    if updated and not isinstance(layer.mean, nnx.Variable):
        raise TypeError(
            "The BatchNorm holds plain arrays, as after nnx.as_pure, and cannot update its "
            "statistics; train the model itself, or call model.eval() first."
        )
    for name, value in (updated or {}).items():
        getattr(layer, name).set_value(value.astype(state[name].dtype))
    return y


def set_options(layer: Any, options: Options) -> None:
    """Makes each an attribute. As in Flax's layer, `momentum` and `epsilon` are never left open."""
    rules = conventions.lookup(options.convention)
    options = options._replace(
        momentum=rules.momentum_for(options.momentum),
        epsilon=rules.epsilon_for(options.epsilon),
        renorm=nnx.data(options.renorm),  # a schedule may set its limits to arrays
    )
    for name, value in options._asdict().items():
        setattr(layer, name, value)


def arrays(layer: Any, *names: str) -> dict[str, Array]:
    held = {name: getattr(layer, name, None) for name in names}
    return {name: value[...] for name, value in held.items() if value is not None}
