"""The passes of a block, by way of z = product(x, kernel).

They define what `covariance` computes without z. Forward mode and higher derivatives run them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._passes import products, xla
from jaxbn._passes.products import unmapped
from jaxbn._passes.types import Coefficients, DxTerms, Primals, Spec, Sums, where


class Summary(NamedTuple):
    """What the forward pass learns of the valid rows on this device."""

    mean: Array  # of z
    var: Array
    total: Array  # of x, as a column
    cross: Array  # xᵀ(z - mean)
    terms: Array  # the mean sum of the squared terms of z - mean, which cancel down to `var`
    spread: Array  # the same for a centered x
    is_accurate: Array  # whether few enough of them cancel


class Block(NamedTuple):
    """Where a block's pass is taken. Without a summary, the statistics are running ones."""

    x: Array
    mask: Array | None
    kernel: Array
    offset: Array  # added to z. The coefficients allow for it, so only its tangent is read.
    coeffs: Coefficients  # its shift is the summary's mean, if there is one
    summary: Summary | None


class Tangents(NamedTuple):
    """The tangents or cotangents of a block's operands. None is zero."""

    x: Array | None
    kernel: Array | None
    offset: Array | None


class BlockSums(NamedTuple):
    """`Sums`, and the one product that both the scale's and the kernel's gradient need."""

    total: Array
    weighted: Array
    kept: Array
    kernel: Array | None  # gain * xᵀdy


class BlockDxTerms(NamedTuple):
    """`DxTerms`, and the sums of dy that the operands' gradients need."""

    dy: Array
    constant: Array
    slope: Array
    kernel: Array
    kept: Array


def kept_rows(at: Block) -> Array | None:
    """False at padding with NaN or Inf, which makes its whole row of z so."""
    return None if at.mask is None else at.mask | jnp.isfinite(at.x).all(-1, keepdims=True)


def kept_x(at: Block) -> Array:
    return where(kept_rows(at), at.x)


def like_kernel(vector: Array, kernel: Array) -> Array:
    return jax.lax.broadcast_to_rank(vector.squeeze(range(vector.ndim - 1)), kernel.ndim)


def _wide(spec: Spec, x: Array, kernel: Array) -> Array:
    return products.forward(spec, products.widened(x), products.widened(kernel))


def _primals(spec: Spec, at: Block) -> tuple[Spec, Primals]:
    z = where(kept_rows(at), _wide(spec, kept_x(at), at.kernel), jnp.inf)
    return spec._replace(y_dtype=z.dtype), Primals(z, at.mask, at.coeffs)


def _unrounded(spec: Spec, x: Array) -> Spec:
    """The backward pass knows z as the exact product, so its statistics must be those of that."""
    exact = products.Product(products.HIGHEST)
    return spec._replace(product=exact) if x.dtype.itemsize > 2 else spec


@unmapped
def product(spec: Spec, x: Array, kernel: Array) -> Array:
    if spec.on_gpu:  # it seldom runs, and a convolution is one product fewer to compile and tune
        return products.fusible(_unrounded(spec, x), *map(products.widened, (x, kernel.T)))
    return products.forward(_unrounded(spec, x), x, kernel)


@unmapped
def summarize(spec: Spec, x: Array, mask: Array | None, z: Array, rough: Summary) -> Summary:
    """Measures again what depends on z."""
    shift, remainder, var = xla.moments(spec, z, mask)
    centered = where(mask, (z - shift) - remainder).astype(x.dtype)
    # By itself this is the product of the backward pass, which a GPU then tunes only once.
    cross = products.outer(
        _unrounded(spec, x), *jax.lax.optimization_barrier((where(mask, x), centered))
    )
    return rough._replace(mean=shift + remainder, var=var, cross=cross)


@unmapped
def normalize(spec: Spec, at: Block) -> Array:
    return xla.normalize(spec, Primals(products.forward(spec, at.x, at.kernel), at.mask, at.coeffs))


@unmapped
def gradient_sums(spec: Spec, at: Block, dy: Array) -> BlockSums:
    x, wide_dy, kernel = map(products.widened, (kept_x(at), dy, at.kernel))
    weights = products.to_kernel(spec, x, wide_dy, kernel) * like_kernel(at.coeffs.gain, kernel)
    return BlockSums(*xla.gradient_sums(*_primals(spec, at), dy), weights)


@unmapped
def gradient_sums_transposed(spec: Spec, at: Block, factors: BlockSums) -> Array:
    dy = xla.gradient_sums_transposed(*_primals(spec, at), Sums(*factors[:3]))
    if factors.kernel is not None:
        dy += at.coeffs.gain * _wide(spec, kept_x(at), factors.kernel)
    return dy.astype(spec.y_dtype)


@unmapped
def input_gradient(spec: Spec, at: Block, dx_terms: BlockDxTerms) -> Tangents:
    (wide, primals), x, kernel = _primals(spec, at), *map(products.widened, (kept_x(at), at.kernel))
    dz = xla.input_gradient(wide, primals, DxTerms(*dx_terms[:3]))
    line = xla.input_gradient(
        wide, primals, DxTerms(jnp.zeros_like(dz), dx_terms.constant, dx_terms.slope)
    )
    return Tangents(
        products.to_input(spec, dz, kernel, x).astype(at.x.dtype),
        (dx_terms.kernel + products.to_kernel(spec, x, line, kernel)).astype(at.kernel.dtype),
        at.coeffs.gain * dx_terms.kept + jnp.sum(line, spec.axes, keepdims=True),
    )


@unmapped
def input_gradient_transposed(spec: Spec, at: Block, change: Tangents) -> BlockDxTerms:
    wide, primals = _primals(spec, at)
    dx, dkernel, doffset = (
        jnp.zeros_like(value) if tangent is None else tangent
        for value, tangent in zip((at.x, at.kernel, at.offset), change, strict=True)
    )
    direct = _wide(spec, where(kept_rows(at), dx), at.kernel)
    whole = direct + _wide(spec, kept_x(at), dkernel) + doffset
    _, constant, slope = xla.input_gradient_transposed(wide, primals, whole)
    dy = (at.coeffs.gain * direct).astype(spec.y_dtype)
    return BlockDxTerms(dy, constant, slope, products.widened(dkernel), at.coeffs.gain * doffset)
