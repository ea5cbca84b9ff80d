"""Sends a checked call to the steps that serve it: a block's or a lone layer's, in either mode."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxbn._core import block, step
from jaxbn._passes.epilogue import Epilogue
from jaxbn._passes.products import Linear
from jaxbn._passes.types import Arrays


def run(
    plan: step.Plan, inputs: step.Inputs, train: bool | Array, linear: Linear | None = None
) -> tuple[Array, Arrays]:
    """y and the new state. `linear` is the layer that makes `inputs.x`, if it is known."""

    def call(function: Callable[..., Any], *operands: Any) -> Any:
        # Another activation may close over tracers or be a new lambda each time: no cache key.
        cached = isinstance(plan.activation, Epilogue)
        return (_traced_once(function) if cached else function)(plan, *operands)

    with jax.named_scope("batch_norm"):
        if not isinstance(train, bool):
            return call(step.train_if, inputs, train)
        steps: Any
        if linear and block.takes(plan, inputs, linear, train):
            steps, operands = block, [inputs._replace(x=None), linear]
        else:
            steps, operands = step, [inputs]
        return (
            call(steps.train, *operands) if train else (call(steps.infer, *operands), inputs.state)
        )


@functools.cache
def _traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """One trace serves every layer of the same shape, and an eager call is one dispatch."""
    return jax.jit(function, static_argnums=0)
