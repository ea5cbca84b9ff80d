"""Weight-decay masks, penalties and constraints for the scale and bias of batch-norm layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxbn._tools import trees

Rule = Callable[[Array], Array] | None


def param_mask(variables: trees.Variables, where: trees.Where = None) -> Any:
    """A tree like `variables["params"]`: True at the scale and bias of batch-norm layers.

    Layers are told by their `batch_stats`, so LayerNorm's parameters are False. `where` is a
    predicate on a layer's path.
    """
    chosen = _by_leaf(variables, where, scale=True, bias=True)
    return jax.tree.map_with_path(lambda keys, _: trees.names(keys) in chosen, _params(variables))


def penalty(
    variables: trees.Variables, *, scale: Rule = None, bias: Rule = None, where: trees.Where = None
) -> Array:
    """The sum of `scale(layer's scale) + bias(layer's bias)` over batch-norm layers, for the loss.

    These are Keras's `gamma_regularizer` and `beta_regularizer`. A result that is not a scalar
    is summed.
    """
    rules = _rules(variables, where, scale, bias)
    terms = [
        jnp.sum(rules[trees.names(keys)](leaf))
        for keys, leaf in jax.tree.leaves_with_path(_params(variables))
        if trees.names(keys) in rules
    ]
    return jnp.asarray(sum(terms, 0.0))


def constrain(
    variables: trees.Variables, *, scale: Rule = None, bias: Rule = None, where: trees.Where = None
) -> optax.GradientTransformation:
    """A transformation that makes each update end at `scale(new scale)` and `bias(new bias)`.

    These are Keras's `gamma_constraint` and `beta_constraint`. Put it last in an `optax.chain`.
    """
    rules = _rules(variables, where, scale, bias)

    def project(keys: Any, step: Array, value: Array) -> Array:
        rule = rules.get(trees.names(keys))
        if rule is None:
            return step
        moved = value + step
        target = rule(moved)
        return jnp.where(target == moved, step, target - value)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("constrain needs params; call optimizer.update(grads, state, params).")
        paths = (trees.names(keys) for keys, _ in jax.tree.leaves_with_path(params))
        if rules and rules.keys().isdisjoint(paths):
            raise ValueError(
                "params has no layer that constrain was made for; pass variables['params']."
            )
        return jax.tree.map_with_path(project, updates, params), state

    return optax.GradientTransformation(optax.init_empty_state, update)


def _params(variables: trees.Variables) -> Any:
    return variables.get("params", {})


def _rules(
    variables: trees.Variables, where: trees.Where, scale: Rule, bias: Rule
) -> dict[trees.Path, Any]:
    for name, rule in (("scale", scale), ("bias", bias)):
        if rule is not None and not callable(rule):
            raise TypeError(
                f"{name} must be a function of one layer's {name}, or None; got {rule!r}."
            )
    return _by_leaf(variables, where, scale=scale, bias=bias)


def _by_leaf(
    variables: trees.Variables, where: trees.Where, **values: Any
) -> dict[trees.Path, Any]:
    return {
        (*path, name): values[name]
        for path in trees.layer_paths(variables, where)
        for name in trees.entries(variables, "params", path)
        if values.get(name) is not None
    }
