"""Does every variant of a block compile for an H100? Some programs abort the compiler's process.

It needs the environment that `benchmarks.plans` describes, and scipy.
"""

import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jaxbn
from benchmarks import h100, jax_work

SHAPE = (32, 14, 14, 64)
LINEAR: dict[str, Any] = {
    "dense": nn.Dense,
    "1×1": functools.partial(nn.Conv, kernel_size=(1, 1)),
    "3×3": functools.partial(nn.Conv, kernel_size=(3, 3)),
}


class EveryActivation(nn.Module):
    """A block for each. Some have a residual, and some a mask."""

    linear: str
    dtype: str
    train: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = None
        for index, activation in enumerate(jax_work.ACTIVATIONS.values()):
            linear = LINEAR[self.linear](4 * x.shape[-1], dtype=self.dtype)
            norm = jaxbn.BatchNorm(not self.train, dtype=self.dtype, activation=activation)
            mask = x[..., :1] > 0 if index % 4 == 3 else None
            y = norm(x, linear=linear, residual=y if index % 3 else None, mask=mask)
            x = nn.Dense(x.shape[-1], dtype=self.dtype)(y)
        return x


def compile_gradient(model: nn.Module, x: Any, remat: bool) -> None:
    from tests import blocks  # needs scipy, which the other commands do not

    def loss(variables: Any, x: Array) -> Array:
        return jnp.mean(model.apply(variables, x, mutable=["batch_stats"])[0] ** 2)

    function = jax.checkpoint(loss, policy=jaxbn.remat_policy) if remat else loss
    with blocks.in_form("without z"):
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        h100.compiled(jax.grad(function, (0, 1)), (variables, x))


def main() -> None:
    """For contributors: whether every variant of a block compiles for an H100."""
    flags = True, False
    for linear, dtype, train, remat in itertools.product(
        LINEAR, ("bfloat16", "float32"), flags, flags
    ):
        print(f"{linear}, {dtype}, {train=}, {remat=}", end=": ", flush=True)
        compile_gradient(
            EveryActivation(linear, dtype, train), jax.ShapeDtypeStruct(SHAPE, dtype), remat
        )
        print("compiles")
