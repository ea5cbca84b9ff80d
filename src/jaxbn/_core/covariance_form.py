"""Training of a dense layer and its normalization, with statistics from the input's covariance.

The forward pass is one `cond`: without z if that is accurate, and otherwise through z. It stands
outside differentiation, which would give it a second `cond` and save what either branch needs.
The backward pass is the same for both, and is attached to the results.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._core import step
from jaxbn._passes import block_derivatives as passes
from jaxbn._passes import centering, derivatives, remat, sharding, xla
from jaxbn._passes.epilogue import IDENTITY, Epilogue
from jaxbn._passes.products import Linear
from jaxbn._passes.through_z import Block, Summary
from jaxbn._passes.types import (
    Arrays,
    Coefficients,
    Moments,
    Primals,
    Spec,
    valid_count,
    where,
    working_dtype,
)


def train(
    plan: step.Plan, inputs: step.Inputs, layer: Linear, centers: bool
) -> tuple[Array, Arrays]:
    layer, devices = layer.as_dense(), plan.devices
    spec = Spec(plan.axes, plan.y_dtype, plan.implementation, True, product=layer.product)
    x, mask, kernel = sharding.vary_alike(*sharding.align(layer.x, inputs.mask), layer.kernel)
    offset = bias_of(layer)
    if centers:
        x, offset = centering.centered(spec, x, mask, kernel, offset)
    if not devices.names and mask is None:  # it moves only the batch's mean, which y does not see
        offset = jax.lax.stop_gradient(offset)
    (at,) = sharding.vary_alike(Block(x, mask, kernel, offset, None, None))  # type: ignore[arg-type]

    # Any other activation may close over tracers, and needs JAX's own derivative.
    ending = plan.activation if isinstance(plan.activation, Epilogue) else IDENTITY
    spec_of_ending = spec._replace(epilogue=ending)
    y, summary, merged = remat.kept(
        _forward(plan, spec_of_ending, *jax.lax.stop_gradient((inputs, at)))
    )

    summary = passes.summary_of(spec, at.x, at.mask, at.kernel, summary)
    batch, at = _with_coefficients(plan, inputs, at, summary, merged)
    z = passes.normalize(spec, at, functools.partial(step.average, devices, batch.size))
    y = derivatives.activated(spec_of_ending, _plus(z, inputs.residual), y)
    if ending != plan.activation:
        y = derivatives.apply_any(plan.activation, y.astype(offset.dtype), mask).astype(y.dtype)
    return y, step.next_state(plan, inputs, step.per_channel(batch, plan.axes))


def _forward(
    plan: step.Plan, spec: Spec, inputs: step.Inputs, at: Block
) -> tuple[Array, Summary, Moments | None]:
    """y, this device's summary, and the moments of the batch if it spans devices."""
    rough = passes.rough_summary(spec, at.x, at.mask, at.kernel)
    rough_batch, at = _with_coefficients(plan, inputs, at, rough)
    scaled = passes.scale(spec, at)

    def results(y: Array, summary: Summary, batch: Moments) -> Any:
        y = spec.epilogue(_plus(y, inputs.residual))
        # In one array, since a branch copies each that it passes on.
        rows = [
            part.reshape(-1, y.shape[-1]) for part in (summary.mean, summary.var, summary.cross)
        ]
        return y, jnp.concatenate(rows), batch if plan.devices.names else None

    def measured_again(z: Array) -> tuple[Summary, Moments, Coefficients]:
        summary = passes.exact_summary(spec, at.x, at.mask, z, rough)
        batch, exact = _with_coefficients(plan, inputs, at, summary)
        return summary, batch, exact.coeffs

    def through_z() -> Any:
        z = passes.product(spec, at.x, at.kernel)
        if plan.devices.names:
            kept = rough, rough_batch, at.coeffs
            summary, batch, coeffs = jax.lax.cond(is_lossy, measured_again, lambda z: kept, z)
        else:
            summary, batch, coeffs = measured_again(z)
        y = xla.normalize(spec._replace(epilogue=IDENTITY), Primals(z, at.mask, coeffs))
        return results(y, summary, batch)

    def without_z() -> Any:
        y = passes.fused_output(spec._replace(epilogue=IDENTITY), at, scaled)
        return results(y, rough, rough_batch)

    # All must agree to exchange again. This sum needs no moments, so it shares their all-reduce.
    failures = jax.lax.psum((~rough.is_accurate).astype(rough.var.dtype), plan.devices.names)
    is_lossy = _anywhere(failures > 0)
    y, rows, batch = jax.lax.cond(is_lossy | _anywhere(~scaled.is_accurate), through_z, without_z)
    mean, var = (row.reshape(rough.mean.shape) for row in rows[:2])
    return y, rough._replace(mean=mean, var=var, cross=rows[2:]), batch


def _with_coefficients(
    plan: step.Plan, inputs: step.Inputs, at: Block, summary: Summary, merged: Moments | None = None
) -> tuple[Moments, Block]:
    """The moments of the whole batch, and `at` with them. `merged` is their value, if known."""
    shift = jax.lax.stop_gradient(at.offset + summary.mean)
    remainder, count = (at.offset - shift) + summary.mean, valid_count(at.x, at.mask, plan.axes)
    own = Moments(count, where(count > 0, shift), where(count > 0, remainder), summary.var)
    batch = plan.devices.merge(own, even=at.mask is None)
    batch = (
        derivatives.known(Spec(plan.axes, plan.y_dtype, "xla", True), batch, merged)
        if merged
        else batch
    )
    gap = (batch.shift - shift) + (batch.remainder - remainder)
    coeffs = step.batch_coefficients(plan, inputs, batch, plan.axes)._replace(
        shift=summary.mean, remainder=gap
    )
    return batch, passes.aligned(at._replace(coeffs=coeffs, summary=summary))


def bias_of(layer: Linear) -> Array:
    """As a vector of the passes, with zeros for none."""
    dtype = working_dtype(layer.x.dtype)
    bias = jnp.zeros(layer.kernel.shape[-1], dtype) if layer.bias is None else layer.bias
    return jax.lax.broadcast_to_rank(bias.astype(dtype), layer.x.ndim)


def _plus(y: Array, residual: Array | None) -> Array:
    return y if residual is None else y + residual


@jax.custom_batching.custom_vmap
def _anywhere(flag: Array) -> Array:
    """Whether it is set in any example of the `vmap`s around it. Or both branches would run."""
    return flag


@_anywhere.def_vmap
def _anywhere_mapped(size: int, mapped: Any, flags: Array) -> tuple[Array, bool]:
    return _anywhere(flags.any()), False
