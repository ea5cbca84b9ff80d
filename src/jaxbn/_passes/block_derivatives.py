"""The passes of a block with their analytic derivatives, in the scheme of `derivatives`.

One thing is new. The kernel's tangent goes past the means to `_spread`, so that its transpose takes
xᵀdy once, for the gradients of both the scale and the kernel.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbn._passes import covariance, sharding, through_z
from jaxbn._passes.derivatives import Average
from jaxbn._passes.primitive import Pass
from jaxbn._passes.products import unmapped, widened
from jaxbn._passes.through_z import Block, BlockDxTerms, BlockSums, Summary, Tangents
from jaxbn._passes.types import Coefficients, Spec, valid_count

_gradient_sums = Pass(
    "block_gradient_sums", through_z.gradient_sums, faster=covariance.gradient_sums,
    returns=BlockSums,
)  # fmt: skip
_spread = Pass("block_gradient_sums_transposed", through_z.gradient_sums_transposed)
_gradient_sums.transposes_to(_spread)

_input_gradient = Pass(
    "block_input_gradient", through_z.input_gradient, faster=covariance.input_gradient,
    returns=Tangents,
)  # fmt: skip
_read_change = Pass(
    "block_input_gradient_transposed", through_z.input_gradient_transposed, returns=BlockDxTerms
)
_input_gradient.transposes_to(_read_change)


def _summary_tangent(spec: Spec, arguments: Any, tangents: Any, found: Summary) -> Any:
    """Only the moments need one: higher derivatives go through z, and read nothing else."""
    (x, mask, kernel, _), (dx, _, dkernel, _) = arguments, tangents
    zero, one = jnp.zeros_like(found.mean), jnp.ones_like(found.mean)
    at = Block(x, mask, kernel, zero, Coefficients(found.mean, zero, one, one, zero), found)
    read = _read_change(spec, at, Tangents(dx, dkernel, None))
    count = jnp.maximum(valid_count(x, mask, spec.axes), 1)
    return read.constant / count, 2 * read.slope / count, *[None] * 5


@unmapped
def _placeholders(spec: Spec, at: Block) -> BlockDxTerms:
    """Values that nothing reads: only their tangents matter."""
    zero = jnp.zeros_like(at.offset)
    return BlockDxTerms(spec.product(at.x, at.kernel), zero, zero, widened(at.kernel), zero)


def _dx_terms_tangent(spec: Spec, arguments: Any, tangents: Any, _: BlockDxTerms) -> Any:
    (at,), (moved,) = arguments, tangents
    change = Tangents(moved.x, moved.kernel, moved.offset)
    return [None] * 5 if all(part is None for part in change) else _read_change(spec, at, change)


def _normalize_tangent(spec: Spec, arguments: Any, tangents: Any, _: Array) -> Array:
    (at, _), (moved, dx_terms) = arguments, tangents
    zero, gain = jnp.zeros_like(at.offset), at.coeffs.gain
    dbias, dscale = (zero if t is None else t for t in (moved.coeffs.bias, moved.coeffs.scale))
    if dx_terms.dy is None:
        return _spread(spec, at, BlockSums(dbias, dscale, zero, None))
    kept = dx_terms.kept
    if spec.batch_stats:
        dscale, kept = dscale - gain * dx_terms.slope, kept - gain * dx_terms.constant
    return dx_terms.dy + _spread(spec, at, BlockSums(dbias, dscale, kept, dx_terms.kernel))


# The forward pass, which has no derivative of its own.
rough_summary = Pass("block_summary", covariance.summarize, returns=Summary)
scale = Pass("block_scale", covariance.scale, returns=covariance.Scaled)
fused_output = Pass("block_output", covariance.normalize)
product = Pass("block_product", through_z.product)
exact_summary = Pass("block_summary_through_z", through_z.summarize, returns=Summary)

# Gives a summary of x and the kernel its derivative.
summary_of = Pass(
    "block_summary_of", lambda spec, x, mask, kernel, found: found, returns=Summary,
    tangent=_summary_tangent,
)  # fmt: skip
_dx_terms = Pass("block_dx_terms", _placeholders, returns=BlockDxTerms, tangent=_dx_terms_tangent)
_normalize = Pass(
    "block_normalize",
    lambda spec, at, dx_terms: through_z.normalize(spec, at),
    faster=lambda spec, at, dx_terms: covariance.normalize_again(spec, at),
    tangent=_normalize_tangent,
)


def aligned(at: Block) -> Block:
    """With vectors of one shape and sharding, and all varying over the same devices."""
    coeffs = Coefficients(*(jnp.broadcast_to(vector, at.offset.shape) for vector in at.coeffs))
    offset, coeffs = sharding.align(at.offset, coeffs)
    return sharding.vary_alike(at._replace(offset=offset, coeffs=coeffs))[0]


def normalize(spec: Spec, at: Block, average: Average | None = None) -> Array:
    """y before any residual and activation. `average` is needed for the batch's statistics."""
    dx_terms = _dx_terms(spec, at)
    if average:
        _, constant, slope = sharding.align(at.offset, *average(dx_terms.constant, dx_terms.slope))
        dx_terms = dx_terms._replace(constant=constant, slope=slope)
    return _normalize(spec, at, dx_terms)
