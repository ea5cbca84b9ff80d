"""The networks that benchmarks, experiments and tests share. Each runs in any `Style`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jaxbn


class Style(NamedTuple):
    """How a network writes `activation(norm(linear(x)) + residual)`. The variables are the same."""

    norm: Callable[..., nn.Module] | None = jaxbn.BatchNorm  # None leaves only a bias
    blocks: bool = True  # in one call of jaxbn's layer, or else step by step
    remat: bool = False  # each block of layers under `nn.remat`
    policy: Any = jaxbn.remat_policy


class Part(nn.Module):
    """A network, or a block of one."""

    style: Style = Style()
    dtype: Any = None

    @nn.nowrap
    def unit(
        self, x: Array, train: bool, linear: Any, activation: Any = None, residual: Any = None,
        name: str | None = None,
    ) -> Array:  # fmt: skip
        fields = {"use_running_average": not train, "dtype": self.dtype, "name": name}
        if self.style.norm and self.style.blocks:
            return self.style.norm(activation=activation, **fields)(
                x, linear=linear, residual=residual
            )
        x = linear(x) if linear else x
        x = self.style.norm(**fields)(x) if self.style.norm else x
        x = x if residual is None else x + residual
        return activation(x) if activation else x

    @nn.nowrap
    def conv(self, width: int, size: int, stride: int = 1, **fields: Any) -> nn.Conv:
        use_bias = self.style.norm is None
        return nn.Conv(
            width, (size, size), stride, size // 2, use_bias=use_bias, dtype=self.dtype, **fields
        )

    @nn.nowrap
    def block(self, kind: Any, name: str, **fields: Any) -> Any:
        if self.style.remat:
            kind = nn.remat(kind, policy=self.style.policy, static_argnums=(2,))
        return kind(self.style, self.dtype, name=name, **fields)

    @nn.nowrap
    def head(self, x: Array, classes: int) -> Array:
        return nn.Dense(classes, dtype=self.dtype, name="fc")(x.mean(tuple(range(1, x.ndim - 1))))


class Stack(Part):
    """Dense layers on each point, or 3×3 convolutions, each with batch norm and ReLU."""

    widths: tuple[int, ...] = (64, 64, 128, 1024)
    convolutional: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        dense = functools.partial(nn.Dense, use_bias=self.style.norm is None, dtype=self.dtype)
        for width in self.widths:
            x = self.unit(
                x, train, self.conv(width, 3) if self.convolutional else dense(width), jax.nn.relu
            )
        return self.head(x, 10)


class Residual(Part):
    width: int = 64
    stride: int = 1
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        width, stride, shortcut = self.width, self.stride, x
        convs = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        if stride > 1 or x.shape[-1] != convs[-1][0]:
            conv = self.conv(convs[-1][0], 1, stride, name="downsample_0")
            shortcut = self.unit(x, train, conv, name="downsample_1")
        for index, shape in enumerate(convs, 1):
            residual = shortcut if index == len(convs) else None
            conv = self.conv(*shape, name=f"conv{index}")
            x = self.unit(x, train, conv, jax.nn.relu, residual, name=f"bn{index}")
        return x


class ResNet(Part):
    """ResNet-18 by default, with the layer names of PyTorch's checkpoints."""

    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False
    width: int = 64
    classes: int = 1000
    pool_padding: Any = ((1, 1), (1, 1))  # jax2onnx drops any but "SAME"

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = self.unit(x, train, self.conv(self.width, 7, 2, name="conv1"), jax.nn.relu, name="bn1")
        x = nn.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=self.pool_padding)
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                fields = {"width": self.width << stage, "stride": 2 if stage and not index else 1}
                name = f"layer{stage + 1}_{index}"
                x = self.block(Residual, name, bottleneck=self.bottleneck, **fields)(x, train)
        return self.head(x, self.classes)


ResNet50 = functools.partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True)


class InvertedResidual(Part):
    expansion: int = 6
    width: int = 16
    size: int = 3
    stride: int = 1
    activation: Any = jax.nn.relu6
    excites: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y, wide = x, self.expansion * x.shape[-1]
        if self.expansion > 1:
            y = self.unit(y, train, self.conv(wide, 1), self.activation)
        depthwise = self.conv(wide, self.size, self.stride, feature_group_count=wide)
        y = self.unit(y, train, depthwise, self.activation)
        if self.excites:
            dense = functools.partial(nn.Dense, dtype=self.dtype)
            squeezed = self.activation(dense(x.shape[-1] // 4)(y.mean((1, 2), keepdims=True)))
            y = y * jax.nn.sigmoid(dense(wide)(squeezed))
        same = self.stride == 1 and self.width == x.shape[-1]
        return self.unit(y, train, self.conv(self.width, 1), residual=x if same else None)


class MobileNet(Part):
    """MobileNetV2 by default. A stage is (expansion, width, size, stride, blocks)."""

    stages: tuple[tuple[int, ...], ...] = (
        (1, 16, 3, 1, 1), (6, 24, 3, 2, 2), (6, 32, 3, 2, 3), (6, 64, 3, 2, 4), (6, 96, 3, 1, 3),
        (6, 160, 3, 2, 3), (6, 320, 3, 1, 1),
    )  # fmt: skip
    activation: Any = jax.nn.relu6
    excites: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = self.unit(x, train, self.conv(32, 3, 2), self.activation)
        for stage, (expansion, width, size, stride, blocks) in enumerate(self.stages):
            for index in range(blocks):
                x = self.block(
                    InvertedResidual, f"stage{stage}_{index}", expansion=expansion, width=width,
                    size=size, stride=1 if index else stride, activation=self.activation,
                    excites=self.excites,
                )(x, train)  # fmt: skip
        return self.head(self.unit(x, train, self.conv(1280, 1), self.activation), 1000)


EfficientNetB0 = functools.partial(
    MobileNet,
    stages=(
        (1, 16, 3, 1, 1), (6, 24, 3, 2, 2), (6, 40, 5, 2, 2), (6, 80, 3, 2, 3), (6, 112, 5, 1, 3),
        (6, 192, 5, 2, 4), (6, 320, 3, 1, 1),
    ),
    activation=jax.nn.silu,
    excites=True,
)  # fmt: skip


class VGG(Part):
    """VGG-11's features with batch norm. As in the original, each convolution has a bias."""

    stages: tuple[tuple[int, ...], ...] = ((64,), (128,), (256, 256), (512, 512), (512, 512))

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        for widths in self.stages:
            for width in widths:
                x = self.unit(x, train, nn.Conv(width, (3, 3), dtype=self.dtype), jax.nn.relu)
            x = nn.max_pool(x, (2, 2), (2, 2))
        return self.head(x, 1000)


class DenseNet(Part):
    """DenseNet-121 by default."""

    depths: tuple[int, ...] = (6, 12, 24, 16)
    growth: int = 32

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = self.unit(x, train, self.conv(2 * self.growth, 7, 2), jax.nn.relu)
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(self.depths):
            if stage:
                x = self.conv(x.shape[-1] // 2, 1)(self.unit(x, train, None, jax.nn.relu))
                x = nn.avg_pool(x, (2, 2), (2, 2))
            for _ in range(depth):
                y = self.unit(x, train, None, jax.nn.relu)
                y = self.unit(y, train, self.conv(4 * self.growth, 1), jax.nn.relu)
                x = jnp.concatenate([x, self.conv(self.growth, 3)(y)], -1)
        return self.head(self.unit(x, train, None, jax.nn.relu), 1000)


class UNet(Part):
    """Gives logits for each pixel."""

    widths: tuple[int, ...] = (32, 64, 128, 256)

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        def twice(x: Array, width: int) -> Array:
            x = self.unit(x, train, self.conv(width, 3), jax.nn.relu)
            return self.unit(x, train, self.conv(width, 3), jax.nn.relu)

        skips = []
        for width in self.widths[:-1]:
            skips.append(twice(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = twice(x, self.widths[-1])
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2), dtype=self.dtype)(x)
            x = twice(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return nn.Conv(2, (1, 1), dtype=self.dtype)(x)
