"""Takes the mean out of a block's input, so that its covariance loses no digits to it."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._passes import derivatives, remat
from jaxbn._passes.products import HIGHEST, Linear, project
from jaxbn._passes.types import Spec, rounded_to


def is_needed(layer: Linear, on_cpu: bool) -> bool:
    """Only if the product is known to be exact. One that rounds x loses more than the sums do.

    Tracing cannot tell whether a GPU has TF32. One without it falls back to z more often instead.
    """
    size = layer.x.dtype.itemsize
    return size == 8 or (size == 4 and (on_cpu or layer.product.precision == HIGHEST))


def centered(
    spec: Spec, x: Array, mask: Array | None, kernel: Array, bias: Array
) -> tuple[Array, Array]:
    """x less a value near its mean, and the layer's output at that value."""
    own = derivatives.measure(spec._replace(product=None), jax.lax.stop_gradient(x), mask)
    # Bits below those of x would round every difference the same way, and bias their sum.
    center = _on_grid(own.shift, jnp.sqrt(own.var) / 16)
    center = remat.kept(jnp.where(jnp.isfinite(center), center, 0))
    return x - center, _project_exactly(spec, center, kernel, bias)


def _project_exactly(spec: Spec, vectors: Array, kernel: Array, bias: Array) -> Array:
    """`project` for terms that may cancel. Their leading bits add without rounding."""
    bits = (jnp.finfo(vectors.dtype).nmant - len(kernel).bit_length()) // 2
    head = _on_grid(vectors, abs(vectors).max(-1, keepdims=True) * 2.0**-bits)
    fixed = jax.lax.stop_gradient(kernel)
    kernel_head = _on_grid(fixed, abs(fixed).max(0, keepdims=True) * 2.0**-bits)
    rest = project(spec, vectors - head, kernel) + project(spec, head, kernel - kernel_head)
    return (project(spec, head, kernel_head) + bias) + rest


def _on_grid(values: Array, spacing: Array) -> Array:
    """Rounds to multiples of the power of two nearest to `spacing`, if there is one."""
    unit = rounded_to(spacing, bits=0)
    exists = (unit > 0) & jnp.isfinite(unit)
    unit = jnp.where(exists, unit, 1)
    return jnp.where(exists, jnp.round(values / unit) * unit, values)
