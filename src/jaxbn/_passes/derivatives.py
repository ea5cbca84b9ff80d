"""The passes over x with their analytic derivatives.

With x̂ the standardized x and g = scale * inv_std, the tangent of y is

    g * dx  +  (dbias - g * mean(dx))  +  (dscale - g * mean(dx * x̂)) * x̂.

`_dx_terms` yields the terms that read dx, and `_normalize` adds the rest. Transposed, the second is
one reduction of dy and the first is one map to dx.

They are two passes so that the means can be taken across devices in between, by collectives in the
traced program itself. One `custom_jvp` would have to call them from its rule, which JAX may trace
after `vmap` has returned: `grad(jit(vmap(f, axis_name="i")))` then fails with an unbound axis name.

With a residual, the activation's derivative is a pass of its own, since its result is the
residual's gradient. Where y tells that derivative, it reads y, which the next layer keeps anyway.

Neither rule reads the tangents of the statistics, which the formula already accounts for. The
statistics are differentiable all the same: higher derivatives differentiate the rules.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxbn._passes import backends, pooling, remat, sharding, xla
from jaxbn._passes.epilogue import IDENTITY, Epilogue, reads_its_input
from jaxbn._passes.primitive import Pass, sparse_jvp
from jaxbn._passes.types import (
    Coefficients,
    DxTerms,
    Estimate,
    Moments,
    Primals,
    Spec,
    Sums,
    is_complex,
    valid_count,
    vector_shape,
    working_dtype,
)

# Turns two sums over this device's valid values into means over the batch.
Average = Callable[[Array, Array], Sequence[Array]]


def _by_backends(name: str, **rules: Any) -> Pass:
    return Pass(name, getattr(xla, name), faster=backends.chosen(name), **rules)


_gradient_sums = _by_backends("gradient_sums", returns=Sums)
_spread = Pass("gradient_sums_transposed", xla.gradient_sums_transposed)
_gradient_sums.transposes_to(_spread)

_input_gradient = _by_backends("input_gradient")
_read_dx = Pass("input_gradient_transposed", xla.input_gradient_transposed, returns=DxTerms)
_input_gradient.transposes_to(_read_dx)

_activation_backward = Pass("activation_backward", xla.backward)
_activation_backward.transposes_to(_activation_backward)
_backward_by_output = Pass("backward_by_output", xla.backward_by_output)
_backward_by_output.transposes_to(_backward_by_output)

_take = Pass("pool_take", pooling.take)
_take.transposes_to(Pass("pool_spread", pooling.spread))


def _moments_tangent(spec: Spec, arguments: Any, tangents: Any, found: Estimate) -> Any:
    (x, mask), (dx, _), one = arguments, tangents, jnp.ones_like(found.shift)
    read = _read_dx(
        spec, Primals(x, mask, Coefficients(found.shift, found.remainder, one, one, one)), dx
    )
    count = jnp.maximum(valid_count(x, mask, spec.axes), 1)
    return None, read.constant / count, 2 * read.slope / count


def _placeholders(spec: Spec, at: Primals) -> DxTerms:
    """Values that nothing reads: only their tangents matter."""
    zero = jnp.zeros_like(at.coeffs.shift)
    return DxTerms(at.x.astype(spec.y_dtype), zero, zero)


def _dx_terms_tangent(spec: Spec, arguments: Any, tangents: Any, _: DxTerms) -> Any:
    (at,), (change,) = arguments, tangents
    return [None] * 3 if change.x is None else _read_dx(spec, at, change.x)


def _normalize_tangent(spec: Spec, arguments: Any, tangents: Any, y: Array) -> Array | None:
    (at, _), (change, dx_terms) = arguments, tangents
    inner = _affine_tangent(*_before_residual(spec, at), change, dx_terms)
    if at.residual is None:
        return inner
    terms = [term.astype(spec.y_dtype) for term in (inner, change.residual) if term is not None]
    total = functools.reduce(jnp.add, terms) if terms else None
    if total is None or spec.epilogue == IDENTITY:
        return total
    if not spec.keeps_output:
        return _activation_backward(spec, at, total)
    if spec.epilogue == Epilogue("relu") and at.x.dtype == jnp.bfloat16:
        y = y.astype(at.x.dtype)  # the same signs, in the copy that the next product keeps
    return _backward_by_output(spec, y, total)


def _before_residual(spec: Spec, at: Primals) -> tuple[Spec, Primals]:
    """The part of the layer that the analytic derivative covers."""
    if at.residual is None and not spec.pool:
        return spec, at
    return spec._replace(epilogue=IDENTITY, keeps_output=False), at._replace(residual=None)


def _affine_tangent(spec: Spec, at: Primals, change: Primals, dx_terms: DxTerms) -> Array | None:
    dbias, dscale, zero = change.coeffs.bias, change.coeffs.scale, jnp.zeros_like(at.coeffs.shift)
    factors = Sums(zero if dbias is None else dbias, zero if dscale is None else dscale, zero)
    if spec.batch_stats and dx_terms.dy is not None:
        # Two spellings: under a vmap, the CPU compiler would write out one that two sums share.
        gain = at.coeffs.gain
        slope, constant = (0 - gain) * dx_terms.slope, -gain * dx_terms.constant
        factors = Sums(factors.total, factors.weighted + slope, constant)
    elif dbias is None and dscale is None:
        return dx_terms.dy
    rest = _spread(spec, at, factors)
    return rest if dx_terms.dy is None else dx_terms.dy + rest


def _choose_tangent(spec: Spec, arguments: Any, tangents: Any, found: Any) -> Any:
    dx = tangents[0]
    return None if dx is None else _take(spec, pooling.Choice(*arguments, *found), dx), None


def _pooled_dx_terms_tangent(spec: Spec, arguments: Any, tangents: Any, _: Array) -> Array | None:
    (choice, at, _), change = arguments, tangents[2]
    if change is None:
        return None
    change = _take(spec, choice, change)
    return change if spec.epilogue == IDENTITY else _activation_backward(spec, at, change)


# Takes the tangent of `_dx_terms` through the pool and the activation. Nothing reads its value.
_pooled_dx_terms = Pass(
    "pool_dx_terms",
    lambda spec, choice, at, dy: at.x.astype(dy.dtype),
    tangent=_pooled_dx_terms_tangent,
)
_choose = Pass("pool_choose", pooling.choose, returns=lambda *both: both, tangent=_choose_tangent)
_moments = _by_backends("moments", returns=Estimate, tangent=_moments_tangent)
# Gives moments the derivative of a formula for them, which the compiler drops.
known = Pass(
    "known_moments", lambda spec, formula, value: value, returns=Moments,
    tangent=lambda spec, arguments, tangents, _: tangents[0],
)  # fmt: skip
_dx_terms = Pass("dx_terms", _placeholders, returns=DxTerms, tangent=_dx_terms_tangent)
_normalize = Pass(
    "normalize",
    lambda spec, at, dx_terms: xla.normalize(spec, at),
    faster=lambda spec, at, dx_terms: backends.chosen("normalize")(spec, at),
    tangent=_normalize_tangent,
)


def measure(spec: Spec, x: Array, mask: Array | None) -> Moments:
    """The moments of the valid values on this device."""
    if is_complex(x.dtype):

        @jax.checkpoint
        def by_parts(x: Array, mask: Array | None) -> Moments:
            real, imag = (measure(spec, part, mask) for part in (x.real, x.imag))
            shift = jax.lax.complex(real.shift, imag.shift)
            remainder = jax.lax.complex(real.remainder, imag.remainder)
            return Moments(real.size, shift, remainder, real.var + imag.var)

        return by_parts(x, mask)
    x, mask = sharding.align(x, mask)
    found = _moments(spec._replace(y_dtype=x.dtype), x, mask)
    return Moments(valid_count(x, mask, spec.axes), *found)


def normalize(
    spec: Spec, at: Primals, activation: Callable[[Array], Array], average: Average | None = None
) -> Array:
    """y. `average` is needed where the coefficients hold the statistics of x."""
    shape, dtype = vector_shape(at.x, spec.axes), working_dtype(at.x.dtype)
    coeffs = Coefficients(
        *(sharding.broadcast(vector.astype(dtype), shape, at.x) for vector in at.coeffs)
    )
    at = Primals(*sharding.align(*at._replace(coeffs=coeffs)))
    if isinstance(activation, Epilogue) and not is_complex(dtype):
        return _normalized(spec._replace(epilogue=activation), at, average)

    def unfused(at: Primals) -> Array:
        y = _normalized(spec._replace(y_dtype=dtype), at, average)
        return apply_any(activation, y, at.mask).astype(spec.y_dtype)

    return unfused(at) if spec.for_jet else jax.checkpoint(unfused)(at)


def activated(spec: Spec, z: Array, y: Array) -> Array:
    """The epilogue of z, whose value y is known. If y tells the derivative, z is never read."""
    return _activated(spec._replace(keeps_output=not reads_its_input(spec.epilogue)), z, y)


def _activated_tangent(spec: Spec, arguments: Any, tangents: Any, y: Array) -> Array | None:
    z, dz = arguments[0], tangents[0]
    if dz is None or spec.epilogue == IDENTITY:
        return dz
    if reads_its_input(spec.epilogue):
        return _activation_backward(spec, z, dz)
    return _backward_by_output(spec, y, dz)


# No `custom_jvp` would do: `scan` drops such a rule after one derivative, and keeps only its body.
_activated = Pass("activated", lambda spec, z, y: y, tangent=_activated_tangent)


def apply_any(activation: Callable[[Array], Array], y: Array, mask: Array | None) -> Array:
    """Applies any function. Padding so large that its derivative overflows gets no gradient."""
    value = activation(y)
    if value.shape != y.shape:
        raise ValueError(
            f"activation must be elementwise, but turns shape {y.shape} into {value.shape}; "
            "apply it to the output instead."
        )
    if mask is None:
        return value
    fixed, value = jax.lax.stop_gradient((y, value))
    (nothing,) = jax.vjp(activation, fixed)[1](jnp.zeros_like(value))
    tame = mask | (jnp.isfinite(fixed) & jnp.isfinite(value) & jnp.isfinite(nothing))
    return jnp.where(tame, activation(jnp.where(tame, y, 0)), value)


def _normalized(spec: Spec, at: Primals, average: Average | None) -> Array:
    if is_complex(at.x.dtype):
        return xla.normalize(spec, at)
    if spec.batch_stats or backends.excludes_xla(spec.implementation):
        return _by_passes(spec, at, average)
    # Otherwise JAX's own derivative would keep more than x.
    as_lean = spec.epilogue == IDENTITY and at.x.dtype.itemsize >= 4 and at.mask is None
    if spec.for_jet or (as_lean and not spec.pool):
        return xla.infer(spec, at)
    return _in_plain_jax(spec, at)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_plain_jax(spec: Spec, at: Primals) -> Array:
    """Inference, for exporters and transformations that know only JAX's own primitives."""
    y = xla.infer(spec, at)
    return spec.pool(y) if spec.pool else y


@functools.partial(_in_plain_jax.defjvp, symbolic_zeros=True)
def _in_plain_jax_tangent(spec: Spec, arguments: Any, tangents: Any) -> tuple[Array, Array]:
    moving = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    return sparse_jvp(functools.partial(_by_passes, spec), arguments, moving)


def _by_passes(spec: Spec, at: Primals, average: Average | None = None) -> Array:
    dx_terms = _dx_terms(*_before_residual(spec, at))
    if average:
        means = sharding.align(at.x, *average(dx_terms.constant, dx_terms.slope))[1:]
        dx_terms = DxTerms(dx_terms.dy, *means)
    if spec.pool:
        return _pooled(spec, at, dx_terms)
    keeps_output = at.residual is not None and spec.epilogue.follows_from_output
    return _normalize(spec._replace(keeps_output=keeps_output), at, dx_terms)


def _pooled(spec: Spec, at: Primals, dx_terms: DxTerms) -> Array:
    """Normalizes only what the pool takes. The statistics, and so dx, are those of all x."""
    sign = jnp.sign(jax.lax.stop_gradient(at.coeffs.scale)).astype(at.x.dtype)
    choice = pooling.Choice(at.x, sign, *remat.kept(_choose(spec, at.x, sign)))
    at = at._replace(x=choice.taken)
    dx_terms = dx_terms._replace(dy=_pooled_dx_terms(spec, choice, at, dx_terms.dy))
    return spec.pool.shaped(_normalize(spec._replace(pool=None), at, dx_terms))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def pool_alone(spec: Spec, y: Array) -> Array:
    """A pool that cannot come first. Its gradient is a gather all the same."""
    return spec.pool(y)


@pool_alone.defjvp
def _pool_alone_tangent(spec: Spec, arguments: Any, tangents: Any) -> tuple[Array, Array]:
    (y,), (dy,) = arguments, tangents
    y, sign = sharding.align(y, jnp.ones((1,) * y.ndim, y.dtype))
    taken, note = _choose(spec, y, sign)
    return taken, _take(spec, pooling.Choice(y, sign, taken, note), dy)
