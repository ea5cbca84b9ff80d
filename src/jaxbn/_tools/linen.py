"""The tools for linen models. `forward` is the user's function around `model.apply`."""

from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import optax
from jax import Array

from jaxbn._core import edits
from jaxbn._tools.fold.linen import Folded, FoldedModule
from jaxbn._tools.fold.plan import plan
from jaxbn._tools.measure import batches as loader
from jaxbn._tools.measure.diagnose import Report, report
from jaxbn._tools.measure.recalibrate import Method, recalibrated
from jaxbn._tools.rewrite.edited import Edited, check_forward, refuse_nnx
from jaxbn._tools.variables import regularize, trees
from jaxbn._tools.variables.regularize import Rule
from jaxbn._tools.variables.trees import Forward, Variables, Where


def swap(forward: Forward, where: Where = None, **options: Any) -> Forward:
    """Returns `forward` with jaxbn in the place of `flax.linen.BatchNorm`, fused as by `fuse`.

    Each layer keeps its variables, its options and Flax's running average. Put it inside `grad`.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=False), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> y, _ = jaxbn.swap(model.apply)(variables, x + 1e4, mutable=["batch_stats"])
    >>> y.round(3).tolist()
    [[-1.0], [1.0]]

    Args:
      forward: a function around `model.apply`, or one that calls `jaxbn.batch_norm`. The result
        takes the same arguments.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
      **options: those of `batch_norm`, such as `axis_name`, for all chosen layers, jaxbn's too.
    """
    return Edited(forward, edits.Swap(options), where, fuses=True)


def freeze(forward: Forward, where: Where = None, *, statistics_only: bool = False) -> Forward:
    """Returns `forward` with batch-norm layers that use their running statistics and keep them.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=False), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> jaxbn.freeze(model.apply)(variables, x).round().tolist()
    [[1.0], [3.0]]

    Args:
      forward: a function around `model.apply`, or one that calls `jaxbn.batch_norm`. The result
        takes the same arguments.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
      statistics_only: whether scale and bias still train. Otherwise their gradient is zero, but
        weight decay would move them: mask it with `param_mask`.
    """
    return Edited(forward, edits.Freeze(statistics_only), where)


def recalibrate(
    forward: Forward,
    variables: Variables,
    batches: Iterable[Any],
    *,
    method: Method = "average",
    prior: float = 0.0,
) -> Any:
    """Returns `variables` with the statistics of `batches`, for the weights as they are.

    Every layer normalizes by its batch meanwhile, whichever mode `forward` asks for. It is a pure
    function, so `jit` and `vmap` take it.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=True), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> new = jaxbn.recalibrate(model.apply, variables, [x, x + 2])
    >>> new["batch_stats"]["mean"].tolist()
    [3.0]

    Args:
      forward: a function `(variables, batch)` that applies the model.
      variables: the model's variables, with `batch_stats`.
      batches: any iterable of batches, such as a data loader. It is read once.
      method: `"average"` takes the mean of the batches' means and unbiased variances, weighted by
        their sizes (Ioffe and Szegedy, 2015, algorithm 2). `"pooled"` takes the mean and unbiased
        variance of all values.
      prior: the weight in [0, 1] that the old running mean and variance keep.
    """
    check_forward(forward)
    changes = recalibrated(forward, _checked(variables), batches, method, prior)
    return trees.edited(variables, changes)


def diagnose(forward: Forward, variables: Variables, batches: Iterable[Any]) -> Report:
    """Compares each layer's running statistics with those of `batches`, of the training size.

    Every layer normalizes by its batch meanwhile, so a fault shows only in the layer that has it.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=True), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> list(jaxbn.diagnose(model.apply, variables, [x.repeat(50, 0)]).layers[0].problems)
    ['never updated']

    Args:
      forward: a function `(variables, batch)` that applies the model.
      variables: the model's variables, with `batch_stats`.
      batches: any iterable of batches, such as a data loader. It is read once.
    """
    check_forward(forward)
    return report(forward, _checked(variables), batches)


def fold(forward: Any, variables: Any, example: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Merges each batch norm into the linear layer before or after it, where that is proved right.

    The other layers stay, and one warning says why.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.Sequential([nn.Dense(2), nn.BatchNorm(True)]), jnp.ones((1, 3))
    >>> forward, folded = jaxbn.fold(model.apply, model.init(jax.random.key(0), x), x)
    >>> list(folded["params"]), forward(folded, x).shape
    (['layers_0'], (1, 2))

    Args:
      forward: a function `(variables, batch)` that applies the model in inference mode, or a linen
        model itself.
      variables: the model's variables.
      example: a batch. Only its shapes and the route that it takes matter.
      **kwargs: further arguments of the call, such as `train=False`.

    Returns:
      A function for a function and a model for a model, called as the one given. And its variables,
      which hold nothing of the merged batch norms.
    """
    model = forward if isinstance(forward, nn.Module) else None
    forward, example = model.apply if model else forward, loader.converted(example)
    check_forward(forward)
    merged, weights = plan(lambda given: forward(given, example, **kwargs), _checked(variables))
    folded = Folded(forward, variables, merged, ((example,), kwargs))
    variables = folded.folded(variables, weights | folded.shifts(merged))
    return FoldedModule(folded, model.init_with_output) if model else folded, variables


def param_mask(variables: Variables, where: Where = None) -> Any:
    """A tree like `variables["params"]`: True at the scale and bias of batch-norm layers.

    Layers are recognized by their `batch_stats`, so LayerNorm's parameters are False.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=True), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> jaxbn.param_mask(variables)
    {'bias': True, 'scale': True}

    Args:
      variables: the model's variables, with `batch_stats`.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
    """
    return regularize.mask_of(_checked(variables), variables.get("params", {}), where)


def penalty(
    variables: Variables, *, scale: Rule = None, bias: Rule = None, where: Where = None
) -> Array:
    """The sum of `scale(layer's scale) + bias(layer's bias)` over batch-norm layers, for the loss.

    These are Keras's `gamma_regularizer` and `beta_regularizer`. A result that is not a scalar
    is summed.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=True), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> float(jaxbn.penalty(variables, scale=lambda scale: 0.5 * abs(scale)))
    0.5

    Args:
      variables: the model's variables, with `batch_stats`.
      scale: a function of one layer's scale, or None.
      bias: a function of one layer's bias, or None.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
    """
    return regularize.penalty_of(_checked(variables), where, scale, bias)


def constrain(
    variables: Variables, *, scale: Rule = None, bias: Rule = None, where: Where = None
) -> optax.GradientTransformation:
    """A transformation that makes each update end at `scale(new scale)` and `bias(new bias)`.

    These are Keras's `gamma_constraint` and `beta_constraint`. Put it last in an `optax.chain`.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=True), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> limit, params = jaxbn.constrain(variables, scale=jax.nn.relu), variables["params"]
    >>> steps = {"scale": jnp.array([-5.0]), "bias": jnp.array([0.0])}
    >>> limit.update(steps, limit.init(params), params)[0]["scale"].tolist()
    [-1.0]

    Args:
      variables: the model's variables, with `batch_stats`.
      scale: maps one layer's updated scale to an allowed one, or is None.
      bias: the same for its bias.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
    """
    return regularize.constraint_of(_checked(variables), where, scale, bias)


def _checked(variables: Variables) -> Variables:
    refuse_nnx(variables)
    return variables
