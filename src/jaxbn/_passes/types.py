"""The values that the parts of the library pass to each other."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxbn._passes.epilogue import Epilogue

Arrays = Mapping[str, Any]


class Spec(NamedTuple):
    """What a pass over x knows when it is compiled."""

    axes: tuple[int, ...]  # the axes that are reduced
    y_dtype: np.dtype
    implementation: str
    batch_stats: bool  # whether the statistics are those of x
    epilogue: Epilogue = Epilogue()
    keeps_output: bool = False  # whether the backward pass reads y
    product: Any = None  # how a linear layer multiplies, for the passes that do
    pool: Any = None  # a max pool after the activation, from `pooling`
    mapped: bool = False  # whether such a pass runs under a vmap
    for_jet: bool = False  # without custom derivatives or checkpoints, which `jet` cannot pass
    # Only lowering knows these.
    platform: str | None = None  # "cpu", "cuda", "rocm", or None for any other
    devices: int | None = None  # over which the compiler may split x
    exported: bool = False
    on_ampere: bool = False  # or a later GPU: it has TF32, and products in three bfloat16 passes

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.platform in ("cuda", "rocm")

    @property
    def partitioned(self) -> bool:
        return self.devices != 1


class Coefficients(NamedTuple):
    """y = ((x - shift) - remainder) * inv_std * scale + bias, with vectors of the rank of x."""

    shift: Array
    remainder: Array
    inv_std: Array
    scale: Array
    bias: Array

    @property
    def gain(self) -> Array:
        return self.inv_std * self.scale


class Primals(NamedTuple):
    """Where a pass, or its derivative, is taken. All have the rank of x."""

    x: Array
    mask: Array | None
    coeffs: Coefficients
    residual: Array | None = None  # of the shape of x, added before the activation


class Estimate(NamedTuple):
    """What one pass over x finds."""

    shift: Array
    remainder: Array
    var: Array


class Sums(NamedTuple):
    """Per-channel sums of dy, or the factors of a change of y that they transpose to."""

    total: Array
    weighted: Array  # by the standardized x
    kept: Array  # over the values other than NaN or Inf under the mask


class DxTerms(NamedTuple):
    """What makes dx: dy itself, and a line in the standardized x that the statistics add."""

    dy: Array
    constant: Array
    slope: Array


class Moments(NamedTuple):
    """Statistics of a batch. The mean is in two parts, since one float would round it."""

    size: Array
    shift: Array  # near the mean; carries no derivative
    remainder: Array
    var: Array  # biased

    @property
    def mean(self) -> Array:
        return self.shift + self.remainder


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_computed(value: Any) -> bool:
    """Whether it exists already, as under a `grad` without `jit`."""
    return not is_traced(value) or value.to_concrete_value() is not None


def is_transformed() -> bool:
    """Whether any `jit`, `grad`, `vmap` or the like is around this call."""
    with jax.core.eval_context():
        untraced = get_opaque_trace_state()
    return bool(get_opaque_trace_state() != untraced)


def is_staged() -> bool:
    """Whether operations go into a program, as under `jit`, and are not run at once."""
    return is_transformed() and not is_computed(jax.lax.iota(np.int32, 1))


def is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def promoted(*values: Any) -> np.dtype:
    """The common type of arrays and types, as Flax finds it even under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(value for value in values if value is not None))


def working_dtype(dtype: Any) -> np.dtype:
    """The type of the arithmetic on such data: single precision or better."""
    dtype = np.dtype(dtype)
    return dtype if is_complex(dtype) or dtype == np.float64 else np.dtype(np.float32)


def real_dtype(dtype: Any) -> np.dtype:
    return np.finfo(working_dtype(dtype)).dtype


def vector_shape(x: Array, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def values_per_channel(x: Array, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def valid_count(x: Array, mask: Array | None, axes: tuple[int, ...]) -> Array:
    """Valid values per channel, in a shape that broadcasts to a per-channel vector."""
    dtype = real_dtype(x.dtype)
    if mask is None:
        return jnp.full((1,) * x.ndim, values_per_channel(x, axes), dtype)
    repeats = values_per_channel(x, tuple(axis for axis in axes if mask.shape[axis] == 1))
    # As a float it can share an all-reduce with other sums, but is exact only so far.
    most = values_per_channel(mask, axes)
    counter = dtype if isinstance(most, int) and most <= 2**24 else np.dtype(np.uint32)
    return jnp.sum(mask, axes, counter, keepdims=True).astype(dtype) * jnp.asarray(repeats, dtype)


def where(condition: Array | None, values: Array, otherwise: float = 0.0) -> Array:
    return values if condition is None else jnp.where(condition, values, otherwise)


def rounded_to(value: Array, bits: int) -> Array:
    """To this many bits after the point. Unlike a cast there and back, XLA never skips it."""
    if is_complex(value.dtype):
        return jax.lax.complex(rounded_to(value.real, bits), rounded_to(value.imag, bits))
    return jax.lax.reduce_precision(value, jnp.finfo(value.dtype).nexp, bits)


def not_below_zero(var: Array) -> Array:
    """Removes what rounding did, and keeps the derivatives, even at zero."""
    return var - jax.lax.stop_gradient(jnp.minimum(var, 0))
