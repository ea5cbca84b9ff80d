"""The passes of a block, without its wide z = xW.

With G = xᵀx, the sum of z is (Σx)W and that of z² is colsum(W ⊙ GW). Backward, with A = xᵀdy, the
sum of z dy is colsum(W ⊙ A). What the statistics add to dz is a line in z, and so they add
x W diag(slope) Wᵀ to dx, and GW diag(slope) to dW.

Where the terms of z cancel, as on nearly collinear or constant inputs, these sums lose more digits
than sums over z. G shows that, and the forward pass then makes z after all.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._passes import products, through_z, xla
from jaxbn._passes.products import project, unmapped, widened
from jaxbn._passes.through_z import Block, BlockDxTerms, BlockSums, Summary, Tangents, like_kernel
from jaxbn._passes.types import Primals, Spec, valid_count, where

# How many times the squared terms of a sum may exceed its square. The variance loses that many
# roundings of single precision, and the sums of the backward pass the root of it. A trained
# ResNet-50 reaches 200. Where products round their operands, the layers lose more than that anyway.
_MOST_IN_VARIANCE = {"rounded": 256, "float32": 32, "float64": 1024}
_MOST_IN_GRADIENT = {"rounded": 1e6, "float32": 256, "float64": 1e6}
# The same on average over the channels, for the roundings of a scaled kernel.
_MOST_IN_OUTPUT = 8
# The matrix of the line goes as 1 / x². Times this, it underflows no sooner than x² overflows.
_HEADROOM = 2.0**20


class Scaled(NamedTuple):
    """y = x @ kernel.T + offset, in the type of x. That is all that cuDNN fuses with a residual."""

    kernel: Array
    offset: Array
    is_accurate: Array  # whether `normalize` can be trusted, if the summary can


@unmapped
def summarize(spec: Spec, x: Array, mask: Array | None, kernel: Array) -> Summary:
    x, kernel = where(mask, x), widened(kernel)
    count = jnp.maximum(valid_count(x, mask, spec.axes), 1).squeeze()
    gram = products.outer(_unrounded(spec, x, products.IN_THREE_PASSES), x, x)
    total = jnp.sum(widened(x), spec.axes)[:, None]
    with_z = project(spec, gram, kernel)
    # The diagonal, as a slice: `jnp.diagonal` is a gather, and costs a GPU one more kernel.
    squares = jax.lax.slice(gram.ravel(), (0,), (gram.size,), (len(gram) + 1,))[:, None]
    factors = total, with_z, squares * kernel, (squares - total * total / count) * kernel
    sums = jnp.sum(kernel[None] * jnp.stack(jnp.broadcast_arrays(*factors)), 1)  # as one kernel
    mean, square, terms, spread = (_as_row(row / count, x) for row in sums)
    cross = with_z - total * like_kernel(mean, kernel)
    var, terms = square - mean * mean, terms + mean * mean
    accurate = (terms <= _MOST_IN_VARIANCE[_arithmetic(spec, x)] * var) & jnp.isfinite(terms)
    return Summary(mean, var, total, cross, terms, spread, accurate.all())


@unmapped
def scale(spec: Spec, at: Block) -> Scaled:
    coeffs, dtype, kernel = at.coeffs, at.x.dtype, widened(at.kernel)
    summary, gain = at.summary, coeffs.gain
    assert summary
    mean = coeffs.shift + coeffs.remainder
    offset = coeffs.bias - mean * gain
    if not products.rounds_operands(spec, at.x):
        return Scaled((kernel * like_kernel(gain, kernel)).T, offset, summary.is_accurate)

    if dtype != kernel.dtype:
        # Far from zero the offset is coarse. A gain that differs by one rounding meets it exactly.
        far = abs(mean * gain) > 4 * abs(coeffs.scale) + abs(coeffs.bias)
        nearest = widened(offset.astype(dtype))
        gain = jnp.where(far, (coeffs.bias - nearest) / jnp.where(far, mean, 1), gain)
    scaled = products.as_operand(spec, kernel * like_kernel(gain, kernel), at.x)
    count = jnp.maximum(valid_count(at.x, at.mask, spec.axes), 1)
    offset = coeffs.bias - _as_row(jnp.sum(summary.total * widened(scaled), 0), count) / count
    offset -= coeffs.remainder * gain
    lost = abs(offset - widened(offset.astype(dtype)))
    accurate = lost <= abs(coeffs.scale) / 64 + abs(coeffs.bias) / 256
    excess = gain**2 * (summary.spread - _MOST_IN_OUTPUT * summary.var)
    return Scaled(scaled.T, offset.astype(dtype), jnp.where(accurate, excess, jnp.inf).sum() <= 0)


@unmapped
def normalize(spec: Spec, at: Block, scaled: Scaled) -> Array:
    y = products.fusible(spec, at.x, scaled.kernel)
    y = y.astype(at.x.dtype) if spec.mapped else y  # unfused, it would be written in float32
    y = (y + scaled.offset.astype(y.dtype)).astype(at.x.dtype)
    if at.mask is None:
        return y
    return jnp.where(at.mask | jnp.isfinite(y), y, at.coeffs.bias.astype(y.dtype))


@unmapped
def normalize_again(spec: Spec, at: Block) -> Array:
    """For an activation whose derivative reads its input. That would be as large as z to save."""
    return xla.normalize(spec, Primals(spec.product(at.x, at.kernel), at.mask, at.coeffs))


def gradient_sums(spec: Spec, at: Block, dy: Array) -> BlockSums:
    sums, is_accurate = _sums_by_weights(spec, at, dy)
    # A GPU's host would wait for the answer.
    if not spec.on_cpu and products.rounds_operands(spec, at.x) and at.mask is None:
        return sums
    weighted = jax.lax.cond(
        is_accurate.all(),  # one answer for all that a vmap maps, or both branches would run
        lambda: sums.weighted,
        lambda: through_z.gradient_sums(spec, at, dy).weighted,
    )
    return sums._replace(weighted=weighted)


def _arithmetic(spec: Spec, x: Array) -> str:
    return "rounded" if products.rounds_operands(spec, x) else x.dtype.name


def _unrounded(spec: Spec, x: Array, in_passes: Any) -> Spec:
    """For a product that is to cancel against plain sums, and so must see the same values."""
    if x.dtype.itemsize != 4 or spec.on_cpu or spec.product.convolution:
        return spec
    precision = in_passes if products.rounds_operands(spec, x) else products.HIGHEST
    return spec._replace(product=products.Product(precision))


@unmapped
def _sums_by_weights(spec: Spec, at: Block, dy: Array) -> tuple[BlockSums, Array]:
    coeffs, kernel, most = at.coeffs, widened(at.kernel), _MOST_IN_GRADIENT[_arithmetic(spec, at.x)]
    total = jnp.sum(widened(dy), spec.axes, keepdims=True)
    kept = jnp.sum(where(through_z.kept_rows(at), widened(dy)), spec.axes, keepdims=True)
    exact = _unrounded(spec, at.x, products.IN_SIX_PASSES)  # no `cond` guards it on a GPU
    with_dy = products.to_kernel(exact, through_z.kept_x(at), dy, at.kernel)

    def per_channel(terms: Array) -> Array:
        return _as_row(jnp.sum(terms, range(kernel.ndim - 1)), dy)

    weighted = per_channel(kernel * with_dy) - coeffs.shift * kept
    if at.summary and at.mask is None:  # z is constant: all that is left would be rounding
        weighted = jnp.where(at.summary.var == 0, 0, weighted)
    weighted = (weighted - coeffs.remainder * kept) * coeffs.inv_std
    if at.summary:
        is_accurate = jnp.all(at.summary.terms <= most * at.summary.var)
    else:
        terms = per_channel((kernel * with_dy) ** 2) + (coeffs.shift * kept) ** 2
        is_accurate = jnp.sum(terms * coeffs.inv_std**2) <= most * jnp.sum(weighted**2)
    return BlockSums(total, weighted, kept, with_dy * like_kernel(coeffs.gain, kernel)), is_accurate


def input_gradient(spec: Spec, at: Block, dx_terms: BlockDxTerms) -> Tangents:
    cancels = None
    if at.summary and not products.rounds_operands(spec, at.x):
        # One answer for all that a vmap maps, or both branches would run.
        cancels = jnp.any(at.summary.terms > _MOST_IN_GRADIENT[at.x.dtype.name] * at.summary.var)
    return unmapped(functools.partial(_input_gradient, cancels))(spec, at, dx_terms)


def _input_gradient(
    cancels: Array | None, spec: Spec, at: Block, dx_terms: BlockDxTerms
) -> Tangents:
    coeffs, dtype, kernel = at.coeffs, at.x.dtype, widened(at.kernel)
    scaled = kernel * like_kernel(coeffs.gain, kernel)
    rounded, doffset = products.as_operand(spec, scaled, at.x), coeffs.gain * dx_terms.kept
    if at.mask is None:
        dx = products.to_input(spec, dx_terms.dy, rounded, at.x)
    else:  # nothing is fused, so it must not be rounded yet
        dx = products.forward(spec, dx_terms.dy, rounded.T)
    if not at.summary:
        return Tangents(dx.astype(dtype), dx_terms.kernel.astype(dtype), doffset)

    count = valid_count(at.x, at.mask, spec.axes).squeeze()
    mean, gap, inv_std, kept, constant, slope = (
        like_kernel(vector, kernel)
        for vector in (*coeffs[:3], dx_terms.kept, dx_terms.constant, dx_terms.slope)
    )
    constant -= gap * inv_std * slope
    # A constant z has no line.
    slope = jnp.where(like_kernel(at.summary.var, kernel) == 0, 0, slope)
    dkernel = dx_terms.kernel + at.summary.cross * inv_std * slope + at.summary.total * constant
    doffset += count * _as_row(constant, doffset)

    # The mean of dy has met the rounded kernel, and must leave by the same values.
    row = kernel * (constant - mean * inv_std * slope)
    row = _as_row(jnp.sum(row + (scaled - widened(rounded)) * kept / jnp.maximum(count, 1), 1), dx)
    factors = kernel * inv_std, (kernel * (slope * _HEADROOM)).T

    def by_matrix() -> Array:
        return products.by_wide_matrix(spec, at.x, project(spec, *factors))

    def by_z() -> Array:
        z = products.by_wide_matrix(spec, at.x, kernel)
        return products.by_wide_matrix(spec, z * inv_std.reshape(at.offset.shape), factors[1])

    line = by_matrix() if cancels is None else jax.lax.cond(cancels, by_z, by_matrix)
    line = line.astype(dtype) * (1 / _HEADROOM)
    # In the order and the type in which cuDNN adds them to its accumulator.
    high = row.astype(dtype)
    for term in (high, line, (row - widened(high)).astype(dtype)):
        dx += where(at.mask, term).astype(dx.dtype)
    dx = where(through_z.kept_rows(at), dx)
    return Tangents(dx.astype(dtype), dkernel.astype(dtype), doffset)


def _as_row(vector: Array, like: Array) -> Array:
    return jax.lax.broadcast_to_rank(vector, like.ndim)
