"""Weight-decay masks, penalties and constraints for the scale and bias of batch-norm layers."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxbn._passes.types import is_complex, rounded_to, working_dtype
from jaxbn._tools.variables import trees

Rule = Callable[[Array], Array] | None


def mask_of(variables: trees.Variables, params: Any, where: trees.Where) -> Any:
    """A tree like `params`, which holds those of `variables` in the framework's own container."""
    chosen = _by_leaf(variables, where, scale=True, bias=True)
    return jax.tree.map_with_path(lambda keys, _: trees.names(keys) in chosen, params)


def penalty_of(variables: trees.Variables, where: trees.Where, scale: Rule, bias: Rule) -> Array:
    leaves = trees.flat(variables)
    rules = _rules(variables, where, scale, bias)
    terms = [jnp.asarray(rule(leaves["params", *path])) for path, rule in rules.items()]
    return jnp.asarray(sum((term.sum(dtype=working_dtype(term.dtype)) for term in terms), 0.0))


def constraint_of(
    variables: trees.Variables, where: trees.Where, scale: Rule, bias: Rule
) -> optax.GradientTransformation:
    rules = _rules(variables, where, scale, bias)

    def project(keys: Any, step: Array, value: Array) -> Array:
        rule = rules.get(trees.names(keys))
        return step if rule is None else _step_to(rule, value, step)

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


def _step_to(rule: Callable[[Array], Array], value: Array, step: Array) -> Array:
    """A step that ends at `rule(value + step)`. Half precision could not hold it."""
    start, step = (array.astype(working_dtype(value.dtype)) for array in (value, step))

    def end_of(step: Array) -> Array:
        return rounded_to(start + step, jnp.finfo(value.dtype).nmant).astype(value.dtype)

    target = rule(end_of(step)).astype(value.dtype)
    step = jnp.where(target == end_of(step), step, target.astype(start.dtype) - start)
    if is_complex(step.dtype):
        return step
    # Even so the sum may round to just outside a bound. The next step over ends inside.
    end = end_of(step)
    beyond = jax.lax.nextafter(step, jnp.where(target > end, jnp.inf, -jnp.inf).astype(step.dtype))
    return jnp.where((end == target) | (rule(end) == end), step, beyond)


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
    if not isinstance(variables, Mapping) or "batch_stats" not in variables:
        raise ValueError(
            "variables hold no batch-norm layer; pass {'params': ..., 'batch_stats': ...}, with "
            "each layer at the same path in both."
        )
    chosen = trees.choose([path[1:] for path in trees.layers(variables)], where)
    return {
        path: values[path[-1]]
        for path in trees.flat(variables.get("params"))
        if path[:-1] in chosen and values.get(path[-1]) is not None
    }
