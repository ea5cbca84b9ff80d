"""The tools for NNX models. Each matches the linen tool of its name, and leaves its model alone."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import optax
from flax import nnx
from jax import Array

from jaxbn._core import edits
from jaxbn._core.call import Edit
from jaxbn._core.options import Options
from jaxbn._layers import derived
from jaxbn._layers.nnx import BatchNorm, set_options
from jaxbn._layers.shared import FLAX_OPTIONS
from jaxbn._tools.fold import nnx as folding
from jaxbn._tools.measure import batches as loader
from jaxbn._tools.measure.diagnose import Report, report
from jaxbn._tools.measure.recalibrate import Method, recalibrated
from jaxbn._tools.measure.survey import WithUpdates
from jaxbn._tools.variables import nnx as states
from jaxbn._tools.variables import regularize, trees
from jaxbn._tools.variables.regularize import Rule
from jaxbn._tools.variables.trees import Where

Model = TypeVar("Model")
Forward = Callable[[Any, Any], Any] | None


def swap(model: Model, where: Where = None, **options: Any) -> Model:
    """A copy with jaxbn's layer in the place of `nnx.BatchNorm`, with the same state and options.

    >>> import jax.numpy as jnp, jaxbn
    >>> from flax import nnx
    >>> model, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [3.0]])
    >>> jaxbn.nnx.swap(model)(x + 1e4).round(3).tolist()
    [[-1.0], [1.0]]

    Args:
      model: an NNX model. It is not changed.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
      **options: those of `batch_norm`, such as `axis_name`, for all chosen layers, jaxbn's too.
    """
    return _edited(model, where, edits.Swap(options))


def freeze(model: Model, where: Where = None, *, statistics_only: bool = False) -> Model:
    """A copy whose chosen layers use and keep their running statistics, even after `train()`.

    >>> import jax.numpy as jnp, jaxbn
    >>> from flax import nnx
    >>> model, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [3.0]])
    >>> jaxbn.nnx.freeze(model)(x).round().tolist()
    [[1.0], [3.0]]

    Args:
      model: an NNX model. It is not changed.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
      statistics_only: whether scale and bias still train. Otherwise their gradient is zero, but
        weight decay would move them: mask it with `param_mask`.
    """
    return _edited(model, where, edits.Freeze(statistics_only))


def recalibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    forward: Forward = None,
    method: Method = "average",
    prior: float = 0.0,
) -> Model:
    """A copy whose running statistics are those of `batches`.

    >>> import jax.numpy as jnp, jaxbn
    >>> from flax import nnx
    >>> model, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [3.0]])
    >>> jaxbn.nnx.recalibrate(model, [x, x + 2]).mean[...].tolist()
    [3.0]

    Args:
      model: an NNX model. It is not changed.
      batches: any iterable of batches, such as a data loader. It is read once.
      forward: a function `(model, batch)`. By default it is `model(batch)`.
      method: `"average"` or `"pooled"`, as in `jaxbn.recalibrate`.
      prior: the weight in [0, 1] that the old running mean and variance keep.
    """
    changes = recalibrated(_measuring(model, forward), states.of(model), batches, method, prior)
    return states.copy(model, changes)


def diagnose(model: Any, batches: Iterable[Any], *, forward: Forward = None) -> Report:
    """Compares each layer's running statistics with those of `batches`.

    >>> import jax.numpy as jnp, jaxbn
    >>> from flax import nnx
    >>> model, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [3.0]])
    >>> jaxbn.nnx.diagnose(model, [x]).healthy
    False

    Args:
      model: an NNX model. It is not changed.
      batches: any iterable of batches, such as a data loader. It is read once.
      forward: a function `(model, batch)`. By default it is `model(batch)`.
    """
    return report(_measuring(model, forward), states.of(model), batches)


def fold(model: Model, example: Any, *, forward: Forward = None) -> Model:
    """A copy for inference, with each batch norm merged into a linear layer, if proved right.

    >>> import jax.numpy as jnp, jaxbn
    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
    >>> model.eval()
    >>> len(nnx.state(jaxbn.nnx.fold(model, jnp.ones((1, 3))), nnx.BatchStat))
    0

    Args:
      model: an NNX model in inference mode. It is not changed.
      example: a batch. Only its shapes and the route that it takes matter.
      forward: a function `(model, batch)`. By default it is `model(batch)`.
    """
    return folding.fold(model, loader.converted(example), forward)


def param_mask(model: Any, where: Where = None) -> Any:
    """Like the model's `nnx.Param` state, with True at the scale and bias of batch-norm layers.

    >>> import jax.numpy as jnp, jaxbn
    >>> from flax import nnx
    >>> model, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [3.0]])
    >>> jaxbn.nnx.param_mask(model)["scale"]
    True

    Args:
      model: an NNX model. It is not changed.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
    """
    variables = states.of(model)
    return regularize.mask_of(variables, nnx.as_pure(nnx.state(model, nnx.Param)), where)


def penalty(model: Any, *, scale: Rule = None, bias: Rule = None, where: Where = None) -> Array:
    """The sum of `scale(layer's scale) + bias(layer's bias)` over batch-norm layers.

    >>> import jax.numpy as jnp, jaxbn
    >>> from flax import nnx
    >>> model, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [3.0]])
    >>> float(jaxbn.nnx.penalty(model, scale=lambda scale: 0.5 * abs(scale)))
    0.5

    Args:
      model: an NNX model. It is not changed.
      scale: a function of one layer's scale, or None.
      bias: a function of one layer's bias, or None.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
    """
    return regularize.penalty_of(states.of(model), where, scale, bias)


def constrain(
    model: Any, *, scale: Rule = None, bias: Rule = None, where: Where = None
) -> optax.GradientTransformation:
    """A transformation that makes each update end at `scale(new scale)` and `bias(new bias)`.

    >>> import jax.numpy as jnp, jaxbn
    >>> from flax import nnx
    >>> model, x = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), jnp.array([[1.0], [3.0]])
    >>> limit = jaxbn.nnx.constrain(model, scale=lambda scale: scale.clip(max=0.5))
    >>> optimizer = nnx.Optimizer(model, limit, wrt=nnx.Param)
    >>> _ = optimizer.update(model, nnx.state(model, nnx.Param))
    >>> model.scale[...].tolist()
    [0.5]

    Args:
      model: an NNX model. It is not changed.
      scale: maps one layer's updated scale to an allowed one, or is None.
      bias: the same for its bias.
      where: a predicate on a layer's path, a tuple of names. None chooses every layer.
    """
    return regularize.constraint_of(states.of(model), where, scale, bias)


def _edited(model: Model, where: Where, edit: Edit) -> Model:
    def edited(layer: Any) -> Any:
        layer = derived.on_jaxbn(layer)
        if isinstance(edit, edits.Swap) and isinstance(layer, BatchNorm):
            set_options(layer, edit.applied_to(Options.among(vars(layer))))
        elif isinstance(edit, edits.Swap) and "convention" not in edit.changes:
            # Flax's own options stay its attributes, where a later change finds them.
            own = {k: v for k, v in edit.changes.items() if k in FLAX_OPTIONS}
            for name, value in own.items():
                setattr(layer, name, value)
            layer.jaxbn_edits += (
                edits.Swap({k: v for k, v in edit.changes.items() if k not in own}),
            )
        else:
            layer.jaxbn_edits += (edit,)
        return layer

    if not (layers := states.layers(model)):
        raise ValueError("model has no batch-norm layer of jaxbn or Flax.")
    chosen = trees.choose(list(layers), where)
    others = [path[1:] for path in trees.states(states.of(model)) if path[1:] not in layers]
    if left := [path for path in others if where is None or where(path)]:
        warnings.warn(trees.not_reached(type(edit).__name__.lower(), left), stacklevel=3)
    return states.mapped(model, edited, chosen)


class _Advancing(NamedTuple):
    """Each batch gets the random streams as the one before left them."""

    function: states.Function

    def __call__(self, variables: Any, batch: Any) -> WithUpdates:
        streams = trees.flat(self.function(variables, batch, nnx.RngState)[1])
        return WithUpdates({path: streams[path] for path in self.function.paths if path in streams})


def _measuring(model: Any, forward: Forward) -> Any:
    return _Advancing(states.as_function(states.mapped(model, derived.on_jaxbn), forward))
