"""The passes over x in plain JAX. They run anywhere, and define what the native ones compute."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._passes import sums
from jaxbn._passes.epilogue import IDENTITY
from jaxbn._passes.moments import moments as moments
from jaxbn._passes.types import DxTerms, Primals, Spec, Sums, where, working_dtype


def normalize(spec: Spec, at: Primals) -> Array:
    return spec.epilogue(_affine(at)).astype(spec.y_dtype)


def infer(spec: Spec, at: Primals) -> Array:
    """`normalize` with running statistics, in steps that onnxruntime folds into a convolution.

    It folds sums and products, but no difference.
    """
    if at.mask is not None:
        return normalize(spec, at)
    coeffs = at.coeffs
    steps = (
        (jax.lax.add, -coeffs.shift),
        (jax.lax.mul, coeffs.gain),
        (jax.lax.add, coeffs.bias - coeffs.remainder * coeffs.gain),
    )
    y = by_channel(at.x.astype(coeffs.shift.dtype), spec.axes, steps)
    y = y if at.residual is None else y + at.residual.astype(y.dtype)
    return spec.epilogue(y).astype(spec.y_dtype)


def by_channel(x: Array, axes: Sequence[int], steps: Sequence[tuple[Any, Array]]) -> Array:
    """Applies each `step(x, vector)`, with the channels second as ONNX's convolutions have them.

    An exporter's own transposes then cancel these, and nothing lies between the convolution and the
    steps. XLA removes them too.
    """
    order = list(range(x.ndim))
    if x.ndim > 2 and list(axes) == order[:-1]:
        order.insert(1, order.pop())
    x = x.transpose(order)
    for step, vector in steps:
        x = step(x, vector.reshape([vector.shape[axis] for axis in order]))
    return x.transpose([order.index(axis) for axis in range(x.ndim)])


def gradient_sums(spec: Spec, at: Primals, dy: Array) -> Sums:
    if not spec.on_cpu:
        return _gradient_sums(spec, at, dy)
    if at.mask is None or spec.partitioned:
        # Keeps the compiler from reading dy again for the bias, and dx out of a slow kernel.
        return jax.lax.optimization_barrier(_gradient_sums(spec, at, dy))
    # The mask matters only where x is not finite, which shows in the sums without it.
    found = gradient_sums(spec, at._replace(mask=None), dy)
    is_finite = jnp.isfinite(found.weighted).all()
    return jax.lax.cond(is_finite, lambda: found, lambda: _gradient_sums(spec, at, dy))


def _gradient_sums(spec: Spec, at: Primals, dy: Array) -> Sums:
    d_input = again = _activation_backward(spec, at, dy)
    if not spec.epilogue.is_costly:
        again = _activation_backward(spec, _unshared(spec, at, copies=2), dy)
    centered = _center(at._replace(coeffs=sums.unshared(spec, at.x, at.mask, at.coeffs)))
    if at.mask is None and spec.on_gpu:  # a kernel fewer; huge padding would overflow here
        total, weighted = sums.together(spec, again, d_input * (centered * at.coeffs.inv_std))
        return Sums(total, weighted, total)
    terms = where(_kept(at), again), d_input * centered
    kept, weighted = sums.together(spec, *terms, has_third=at.mask is not None)
    # Only the bias's gradient waits for this third sum, so a GPU takes it while it makes dx.
    total = (
        kept
        if at.mask is None
        else sums.of(spec, _activation_backward(spec, _unshared(spec, at), dy))
    )
    return Sums(total, weighted * at.coeffs.inv_std, kept)


def gradient_sums_transposed(spec: Spec, at: Primals, factors: Sums) -> Array:
    dy = factors.total + factors.weighted * _standardize(at) + where(_kept(at), factors.kept)
    return _activation_backward(spec, at, dy).astype(spec.y_dtype)


def input_gradient(spec: Spec, at: Primals, dx_terms: DxTerms) -> Array:
    at = _unshared(spec, at)
    dx = _direct(spec, at, dx_terms.dy)
    if spec.batch_stats:
        standard = where(at.mask, _center(at)) * at.coeffs.inv_std  # padding may overflow
        dx += where(at.mask, standard * dx_terms.slope + dx_terms.constant)
    return dx.astype(at.x.dtype)


def input_gradient_transposed(spec: Spec, at: Primals, dx: Array) -> DxTerms:
    direct, zero = _direct(spec, at, dx).astype(spec.y_dtype), jnp.zeros_like(at.coeffs.shift)
    if not spec.batch_stats:
        return DxTerms(direct, zero, zero)
    dx = where(at.mask, dx.astype(zero.dtype))
    weighted = sums.of(spec, dx * where(at.mask, _center(at))) * at.coeffs.inv_std
    return DxTerms(direct, sums.of(spec, dx), weighted)


def backward(spec: Spec, at: Primals | Array, change: Array) -> Array:
    """The change of y for one of the activation's input, which is given or made from `at`."""
    if isinstance(at, Primals):
        return _activation_backward(spec, at, change).astype(spec.y_dtype)
    wide = working_dtype(at.dtype)
    return spec.epilogue.backward(at.astype(wide), change.astype(wide)).astype(spec.y_dtype)


def backward_by_output(spec: Spec, y: Array, change: Array) -> Array:
    return spec.epilogue.backward_by_output(y, change)


def _unshared(spec: Spec, at: Primals, copies: int = 1) -> Primals:
    """Keeps the GPU compiler from writing out the activation's cotangent for its readers.

    It takes barriers of different numbers of `copies` for different values.
    """
    if spec.on_cpu or spec.epilogue == IDENTITY:
        return at
    bias, *_ = jax.lax.optimization_barrier((at.coeffs.bias,) * copies)
    return at._replace(coeffs=at.coeffs._replace(bias=bias))


def _kept(at: Primals) -> Array | None:
    """False at NaN or Inf under the mask."""
    return None if at.mask is None else at.mask | jnp.isfinite(at.x)


def _center(at: Primals) -> Array:
    shift, remainder = at.coeffs.shift, at.coeffs.remainder
    return where(_kept(at), (at.x.astype(shift.dtype) - shift) - remainder)


def _standardize(at: Primals) -> Array:
    return _center(at) * at.coeffs.inv_std


def _affine(at: Primals) -> Array:
    y = _center(at) * at.coeffs.gain + at.coeffs.bias
    return y if at.residual is None else y + at.residual.astype(y.dtype)


def _activation_backward(spec: Spec, at: Primals, change: Array) -> Array:
    return spec.epilogue.backward(_affine(at), change.astype(at.coeffs.shift.dtype))


def _direct(spec: Spec, at: Primals, change: Array) -> Array:
    """How y follows x, or dx follows dy, while the statistics stand still."""
    return where(_kept(at), _activation_backward(spec, at, change) * at.coeffs.gain)
