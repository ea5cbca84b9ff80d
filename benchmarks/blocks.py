"""Is any block slower than its layers? Each row is a gradient step that is drawn from a seed.

On CPU it is timed. With `--plan`, in the environment that `benchmarks.plans` describes, the time
is the estimate for an H100.
"""

import argparse
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import Array

import jaxbn
from benchmarks import h100, jax_work, timer
from benchmarks.jax_work import Program


class Draw(NamedTuple):
    shape: tuple[int, ...]
    widths: tuple[int, ...]
    dtype: str
    activation: str = "relu"
    train: bool = True
    window: int = 0  # of a convolution, or 0 for a dense layer
    seeds: int = 0  # of an ensemble under vmap


# Once slower than their layers.
KNOWN = (
    Draw((24, 700, 6), (48, 96, 320, 768), "float32"),
    Draw((8, 512, 3), (64, 128, 512), "float32", seeds=4),
)


class Net(nn.Module):
    draw: Draw
    blocks: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        _, widths, dtype, activation, train, window, _ = self.draw
        for width in widths:
            layer: Any = partial(nn.Conv, kernel_size=(window, window)) if window else nn.Dense
            linear = layer(width, use_bias=False, dtype=dtype)
            norm = jaxbn.BatchNorm(
                not train, dtype=dtype, activation=jax_work.ACTIVATIONS[activation]
            )
            x = norm(x, linear=linear) if self.blocks else norm(linear(x))
        return x


def step(draw: Draw, blocks: bool) -> Program:
    net, x = Net(draw, blocks), jax.ShapeDtypeStruct(draw.shape, draw.dtype)
    variables = jax.eval_shape(net.init, jax.random.key(0), x)
    dy = x.update(shape=(*x.shape[:-1], draw.widths[-1]))

    def gradient(variables: Any, x: Array, dy: Array) -> Any:
        def forward(params: Any) -> Any:
            return net.apply({**variables, "params": params}, x, mutable=["batch_stats"])

        y, backward, state = jax.vjp(forward, variables["params"], has_aux=True)
        y, dy = jax.lax.optimization_barrier((y, dy))  # as in a model
        return y, state, backward(dy)

    if not draw.seeds:
        return Program(gradient, (variables, x, dy))
    variables, dy = jax.tree.map(lambda a: a.update(shape=(draw.seeds, *a.shape)), (variables, dy))
    return Program(jax.vmap(gradient, (0, None, 0)), (variables, x, dy))


def drawn(rng: np.random.Generator, most_values: float) -> Draw:
    def between(low: float, high: float) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    narrow = between(8, 256)
    wide, window = min(between(narrow / 2, narrow * 32), 2048), int(rng.choice([0, 0, 1, 1, 3]))
    if rng.random() < 0.7:  # as most models have them
        narrow, wide = (-(-width // 8) * 8 for width in (narrow, wide))
    seeds, train = int(rng.choice([0, 0, 0, 4])), window != 3 and bool(rng.random() < 0.8)
    values = between(most_values / 100, most_values) / max(seeds, 1) / max(window, 1) ** 2
    batch = max(round(values / max(wide, narrow) / 196), 1)
    if rng.random() < 0.5:
        batch = 2 ** round(np.log2(batch))
    dtype, activation = rng.choice(["float32", "bfloat16"]), rng.choice(["relu", "relu", "silu"])
    shape = (batch, 14, 14, 16) if window else (batch, 196, 16)
    return Draw(shape, (narrow, wide), str(dtype), str(activation), train, window, seeds)


def main(*arguments: str) -> None:
    """For contributors: whether any block is slower than its unfused layers."""
    parser = argparse.ArgumentParser("python -m benchmarks blocks", description=__doc__)
    parser.add_argument("seed", type=timer.positive_integer, nargs="?", default=0)
    parser.add_argument("count", type=timer.positive_integer, nargs="?", default=30)
    parser.add_argument("--plan", action="store_true", help="estimate for an H100")
    given = parser.parse_args(arguments)
    rng = np.random.default_rng(given.seed)
    draws = [*KNOWN, *(drawn(rng, 4e8 if given.plan else 2e7) for _ in range(given.count))]
    timer.header(*Draw._fields, "blocks, ms", "against the unfused layers")
    gains = []
    with timer.racing(rounds=7) as race:
        for draw in draws:
            if given.plan:
                ours, layers = (h100.plan(*step(draw, flag)).seconds for flag in (True, False))
            else:
                ours, layers = race(
                    {
                        str(flag): partial(jax_work.jitted, step, draw, flag)
                        for flag in (True, False)
                    }
                ).values()
            gains.append(layers / ours)
            timer.row(*draw, *timer.milliseconds([ours]), *timer.ratios(gains[-1:]))
    timer.header("least", "geometric mean", "most")
    timer.row(*timer.ratios([min(gains), np.exp(np.mean(np.log(gains))), max(gains)]))
