"""ResNet-18 and ResNet-50 in linen, with the layer names of PyTorch's checkpoints."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax import Array

import jaxbn


def _conv(width: int, size: int, stride: int, dtype: Any, name: str) -> nn.Conv:
    return nn.Conv(
        width, (size, size), stride, padding=size // 2, use_bias=False, dtype=dtype, name=name
    )


class Block(nn.Module):
    norm: Callable[..., nn.Module]
    width: int
    stride: int
    bottleneck: bool
    dtype: Any

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, stride = self.width, self.stride
        convs = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for index, conv in enumerate(convs, 1):
            y = self.norm(name=f"bn{index}")(_conv(*conv, self.dtype, f"conv{index}")(y))
            if index < len(convs):
                y = jax.nn.relu(y)
        if x.shape != y.shape:
            x = _conv(y.shape[-1], 1, stride, self.dtype, "downsample_0")(x)
            x = self.norm(name="downsample_1")(x)
        return jax.nn.relu(x + y)


class ResNet(nn.Module):
    """ResNet-18 by default; `depths=(3, 4, 6, 3), bottleneck=True` is ResNet-50."""

    norm: Callable[..., nn.Module] = jaxbn.BatchNorm
    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    width: int = 64
    classes: int = 1000
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        norm = functools.partial(self.norm, use_running_average=not train, dtype=self.dtype)
        x = jax.nn.relu(norm(name="bn1")(_conv(self.width, 7, 2, self.dtype, "conv1")(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                name = f"layer{stage + 1}_{index}"
                x = Block(
                    norm, self.width << stage, stride, self.bottleneck, self.dtype, name=name
                )(x)
        return nn.Dense(self.classes, dtype=self.dtype, name="fc")(x.mean((1, 2)))
