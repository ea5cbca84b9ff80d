"""An LSTM that reads an image row by row, with each way of normalizing it."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jaxbn

NORMS = ("none", "whole sequences", "shared by steps", "per step", "LayerNorm")
# A larger scale saturates the gates (Cooijmans et al., 2016).
_SMALL_SCALE = nn.initializers.constant(0.1)


class Cell(nn.Module):
    norm: str
    train: bool

    @nn.compact
    def __call__(self, carry: tuple[Array, Array], projected: Array) -> tuple[Any, None]:
        def norm(x: Array) -> Array:
            if self.norm == "LayerNorm":
                return nn.LayerNorm()(x)
            if self.norm in ("shared by steps", "per step"):
                return jaxbn.BatchNorm(not self.train, scale_init=_SMALL_SCALE)(x)
            return x

        memory, hidden = carry
        dense = nn.Dense(projected.shape[-1], kernel_init=nn.initializers.orthogonal())
        write, keep, show, new = jnp.split(norm(projected) + norm(dense(hidden)), 4, -1)
        memory = jax.nn.sigmoid(keep + 1) * memory + jax.nn.sigmoid(write) * jnp.tanh(new)
        return (memory, jax.nn.sigmoid(show) * jnp.tanh(norm(memory))), None


class RowLSTM(nn.Module):
    norm: str
    width: int = 64

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        projected = nn.Dense(4 * self.width)(images)
        if self.norm == "whole sequences":
            projected = jaxbn.BatchNorm(not train)(projected)
        # The top rows are blank in every image. Noise keeps their variance from being zero.
        key = self.make_rng("dropout") if train else jax.random.key(0)
        memory, hidden = 0.1 * jax.random.normal(key, (2, len(images), self.width))
        scan = functools.partial(
            nn.scan, Cell, variable_broadcast="params", split_rngs={"params": False}, in_axes=1
        )
        if self.norm != "shared by steps":
            cell = scan(variable_axes={"batch_stats": 0})
        elif self.is_initializing():
            # A scan cannot create the variables that it carries, so init takes one plain step.
            cell, projected = Cell, projected[:, 0]
        else:
            cell = scan(variable_carry="batch_stats" if train else False,
                        variable_broadcast=["params"] if train else True)  # fmt: skip
        (_, hidden), _ = cell(self.norm, train, name="cell")((memory, hidden), projected)
        return nn.Dense(10)(hidden)
