"""A linear layer and the normalization after it as one step."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxbn._core import cost, covariance_form, step
from jaxbn._passes import block_derivatives, centering, derivatives, sharding, unfused
from jaxbn._passes.epilogue import Epilogue, reads_its_input
from jaxbn._passes.primitive import sparse_jvp
from jaxbn._passes.products import Linear
from jaxbn._passes.through_z import Block
from jaxbn._passes.types import Arrays, Spec, is_computed

Way = Callable[..., Any]  # (plan, inputs, layer)


def takes(plan: step.Plan, inputs: step.Inputs, layer: Linear, train: bool) -> bool:
    """Whether the steps here can serve this call, in place of the layer's own z."""
    z = inputs.x
    if (
        plan.for_jet
        or (inputs.mask is None and is_computed(z))
        or z.dtype != layer.x.dtype
        or z.dtype.name not in ("bfloat16", "float32", "float64")
        or z.ndim < 2
        or plan.axes != tuple(range(z.ndim - 1))
        or not all(isinstance(size, int) and size > 0 for size in (*z.shape, *layer.x.shape))
        or not sharding.splits_only_rows(layer.x, layer.kernel, z)
    ):
        return False
    if layer.product.is_pointwise:
        return True
    return not train and _spares_z_in_inference(plan, inputs, layer)


def forms(plan: step.Plan, inputs: step.Inputs, layer: Linear) -> list[bool]:
    """Whether training does without z: on CPU, and elsewhere."""
    x, kernel = jax.eval_shape(Linear.as_dense, layer)[:2]
    shards = sharding.most_shards(layer.x)
    work = cost.Work(
        math.prod(x.shape[:-1]) // shards, len(kernel), kernel.shape[1], x.dtype.itemsize,
        plan.activation, has_residual=inputs.residual is not None, has_mask=inputs.mask is not None,
    )  # fmt: skip
    possible = (
        plan.y_dtype == x.dtype  # or dy would be rounded before its mean leaves it
        and plan.ghost_size is None
        and plan.pool is None
        and not plan.is_summed
        and sharding.varying_axes(inputs) <= sharding.varying_axes(layer)
        and (inputs.mask is None or inputs.mask.shape[-1] == 1)
    )
    # Under a sharded `jit`, centering would be one more exchange between the devices.
    return [
        possible
        and machine.gains(work._replace(waits=shards > 1 and centering.is_needed(layer, cpu)))
        for cpu, machine in ((True, cost.CPU), (False, cost.H100))
    ]


def train(plan: step.Plan, inputs: step.Inputs, layer: Linear) -> tuple[Array, Arrays]:
    """Its `jit` must be inlined. Behind the edge of one, the choice of the platform would stay a
    conditional in the backward pass on jax 0.10, and its all-reduces would join no others.
    """
    on_cpu: Way
    on_cpu, elsewhere = (
        _way(covariance_form.train, centers=centering.is_needed(layer, cpu))
        if without_z
        else _way(_train_through_z)
        for cpu, without_z in zip((True, False), forms(plan, inputs, layer), strict=True)
    )
    if on_cpu is _way(_train_through_z) and elsewhere is not on_cpu:
        # What a checkpoint keeps for one platform, it fills with zeros on the other.
        on_cpu = _way(_train_through_z, kept=False)
    return _by_platform(on_cpu, elsewhere, plan, inputs, layer)


@functools.cache
def _way(function: Way, **options: bool) -> Way:
    bound = functools.update_wrapper(functools.partial(function, **options), function)
    return lambda plan, *operands: step.traced_once(bound, plan)(*operands)


def _by_platform(on_cpu: Way, elsewhere: Way, plan: step.Plan, *operands: Any) -> Any:
    """Only lowering knows the platform. Where the choice depends on it, both ways are traced."""
    if on_cpu is elsewhere:
        return on_cpu(plan, *operands)
    cpu, default = (functools.partial(way, plan) for way in (on_cpu, elsewhere))
    return jax.lax.platform_dependent(*operands, cpu=cpu, default=default)


def _train_through_z(
    plan: step.Plan, inputs: step.Inputs, layer: Linear, kept: bool = True
) -> tuple[Array, Arrays]:
    # A checkpoint makes z again if it is much larger than x.
    kept &= layer.kernel.shape[-1] < 2 * layer.kernel.shape[-2]
    if step.ignores_offset(plan, inputs):
        inputs, layer = inputs._replace(offset=layer.bias), layer._replace(bias=None)
    z = unfused.output(layer, inputs.mask, plan.implementation, kept)
    return step.train(plan, inputs._replace(x=z))


def infer(plan: step.Plan, inputs: step.Inputs, layer: Linear) -> Array:
    """The forward pass is that of the layers. The backward pass may do without z."""
    # Any other activation may close over tracers, which a custom derivative cannot follow.
    way: Way = _infer if isinstance(plan.activation, Epilogue) else _infer_through_z
    return way(plan, inputs, layer)


def _infer_through_z(plan: step.Plan, inputs: step.Inputs, layer: Linear) -> Array:
    z = unfused.output(layer, inputs.mask, plan.implementation)
    return step.infer(plan, inputs._replace(x=z))


def _infer_without_z(plan: step.Plan, inputs: step.Inputs, layer: Linear) -> Array:
    value = _infer_through_z(plan, *jax.lax.stop_gradient((inputs, layer)))
    layer = layer.as_dense()
    spec = Spec(plan.axes, plan.y_dtype, plan.implementation, False, product=layer.product)
    coeffs = step.running_coefficients(plan, inputs._replace(x=layer.x))
    offset = covariance_form.bias_of(layer)
    coeffs = coeffs._replace(shift=coeffs.shift - offset)
    at = Block(layer.x, None, layer.kernel, offset, coeffs, summary=None)
    y = block_derivatives.normalize(spec, block_derivatives.aligned(at))
    y = y if inputs.residual is None else y + inputs.residual
    epilogue: Any = plan.activation
    return derivatives.activated(spec._replace(epilogue=epilogue), y, value)


_infer = jax.custom_jvp(_infer_through_z, nondiff_argnums=(0,))


@functools.partial(_infer.defjvp, symbolic_zeros=True)
def _infer_tangent(plan: step.Plan, arguments: Any, tangents: Any) -> tuple[Array, Array]:
    moving = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    inputs, layer = arguments
    z = jax.eval_shape(layer.product, layer.x, layer.kernel)
    # The scale's gradient comes from xᵀdy. That is free only if the kernel needs it too, and a
    # convolution rounds it to half precision before its terms cancel.
    is_exact = layer.product.is_pointwise or z.dtype.itemsize > 2
    spares_z = (
        _spares_z_in_inference(plan, inputs._replace(x=z), layer)
        and moving[1].kernel is not None
        and (is_exact or moving[0].params.get("scale") is None)
    )
    on_cpu = elsewhere = _infer_without_z if spares_z else _infer_through_z
    if layer.product.is_pointwise and math.prod(z.shape[:-1]) % cost.EVEN_ROWS:
        elsewhere = _infer_through_z
    return sparse_jvp(functools.partial(_by_platform, on_cpu, elsewhere, plan), arguments, moving)


def _spares_z_in_inference(plan: step.Plan, inputs: step.Inputs, layer: Linear) -> bool:
    return (
        inputs.mask is None
        and plan.pool is None
        and plan.y_dtype == layer.x.dtype
        and not reads_its_input(plan.activation)
        and cost.FEWEST_INPUTS * inputs.x.shape[-1] <= layer.kernel.size <= inputs.x.size
    )
