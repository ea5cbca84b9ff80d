"""Reads from a layer's own steps whether a block can take it over, and on which operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._passes import sharding
from jaxbn._passes.products import Linear, Product
from jaxbn._program import patterns, recording
from jaxbn._program.graph import Node

# Steps that cost little to take again, where a `jit` hides their result.
_REPEATABLE = ("broadcast_in_dim", "convert_element_type", "reshape", "rev", "squeeze", "transpose")


def call(layer: Callable[[Any], Any], x: Any) -> tuple[Any, Linear | None]:
    """`layer(x)`, and what it is made of, if that is known.

    The call always happens, once, so variables, errors and intermediates are the layer's own. If a
    block takes over and nothing else reads the result, the compiler drops it.
    """
    z, node = recording.record(layer, x)
    # A jit may give its result another sharding.
    return z, describe(node) if node and node.aval == jax.typeof(z) else None


def describe(z: Node, mapped: int = 0) -> Linear | None:
    """The layer that makes z, if nothing else reads its steps.

    x has the `mapped` leading axes of z. The kernel and the bias each have all of them, or none.
    """

    def is_bias(node: Node) -> bool:
        shape = _bias_source(node, mapped).shape
        return shape[-1:] == z.shape[-1:] and set(shape[mapped:-1]) <= {1}

    found = patterns.affine_behind(z, _only_moves, is_bias) if z.shape else None
    if not found:
        return None
    way = patterns.way_back(z, _only_moves)
    way += patterns.way_back(found.unbiased, _only_moves) if found.unbiased else []
    operands: list[Any] = [*map(_array, found.product.operands)]
    bias = _array(_bias_source(found.bias, mapped)) if found.bias else None
    if (
        any(len(node.readers) > 1 for node in way)
        or any(operand is None or operand.dtype != z.aval.dtype for operand in operands)
        or (found.bias and bias is None)
        or not _keeps_digits(found.product)
    ):
        return None
    moves = [node for node in way[:-1] if node.op != "convert_element_type"]
    order = range(len(found.product.shape))
    if moves and moves[-1].op == "transpose" and found.product.op == "dot_general":
        order = moves.pop().params["permutation"]
    if any(node.op == "transpose" for node in moves):
        return None
    if found.product.op == "dot_general":
        layer = _dense(operands, found.product.params, order, mapped)
    else:
        layer = _convolution(operands[0], operands[1], found.product.params)
    if layer and (mapped or any(node.op == "reshape" for node in moves)):
        layer = _with_rows(layer, z, moves)
    if layer and bias is not None:
        leading = z.shape[:mapped] if bias.size > z.shape[-1] else ()
        rows = (1,) * (bias.ndim - len(leading) - 1)
        bias = jnp.broadcast_to(bias, (*leading, *rows, z.shape[-1])).reshape(*leading, -1)
    return layer and layer._replace(bias=bias)


def _dense(operands: list[Array], params: Any, order: Sequence[int], mapped: int) -> Linear | None:
    """`order` is how the product's axes are transposed. Either operand may be the kernel."""
    summed, (shared, also_shared) = params["dimension_numbers"]
    count = len(shared)
    axes = [(None, axis) for axis in shared] + [
        (side, axis)
        for side, operand in enumerate(operands)
        for axis in range(count, operand.ndim)
        if axis not in summed[side]
    ]
    if count not in (0, mapped) or not tuple(shared) == tuple(also_shared) == (*range(count),):
        return None
    *rows, (side, channels) = (axes[axis] for axis in order)
    if side is None:
        return None
    x, kernel, precision = operands[1 - side], operands[side], params["precision"]
    if (
        kernel.ndim != count + 2
        or tuple(summed[1 - side]) != (x.ndim - 1,)
        or rows != [(None if axis < count else 1 - side, axis) for axis in range(x.ndim - 1)]
    ):
        return None
    product = Product(precision if side or not precision else precision[::-1])
    return Linear(x, kernel.mT if channels == count else kernel, None, product)


def _with_rows(layer: Linear, z: Node, moves: list[Node]) -> Linear | None:
    """With the rows of x grouped as those of z. `vmap` and Flax regroup them for a convolution."""
    if not layer.product.is_pointwise:
        return None
    layer = layer.as_dense()
    if all(node.op != "reshape" for node in moves):
        return layer
    if layer.kernel.ndim > 2 or sharding.is_explicit(layer.x):
        return None
    return layer._replace(x=layer.x.reshape(*z.shape[:-1], layer.x.shape[-1]))


def _convolution(x: Array, kernel: Array, params: Any) -> Linear | None:
    numbers, last = params["dimension_numbers"], x.ndim - 1
    if numbers.out_spec[1] != last or params["batch_group_count"] != 1:
        return None
    outputs, inputs, *places = numbers.rhs_spec
    kernel = kernel.transpose(*places, inputs, outputs)
    numbers = numbers._replace(rhs_spec=(last, last - 1, *range(last - 1)))
    is_pointwise = (
        numbers.lhs_spec == numbers.out_spec == (0, last, *range(1, last))
        and set(kernel.shape[:-2]) | set(params["lhs_dilation"]) <= {1}
        and params["feature_group_count"] == 1
        and not any(jax.tree.leaves(params["padding"]))
    )
    strides = (1, *map(int, params["window_strides"]), 1) if is_pointwise else None
    convolution = tuple({**params, "dimension_numbers": numbers}.items())
    return Linear(x, kernel, None, Product(params["precision"], convolution, strides))


def _keeps_digits(product: Node) -> bool:
    """An algorithm such as `F16_F16_F16` was chosen for this product, and may not suit others."""
    precision = product.params["precision"]
    return not isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset)


def _only_moves(node: Node) -> bool:
    """Whether a step changes no value or derivative. A cast may only settle a weak type."""
    if node.op == "reshape":
        return not node.params["dimensions"] and node.shape[-1:] == node.operands[0].shape[-1:]
    if node.op == "convert_element_type":
        return bool(node.aval == node.operands[0].aval.update(weak_type=node.aval.weak_type))
    return node.op == "transpose"


def _bias_source(node: Node, mapped: int) -> Node:
    return node if mapped else patterns.way_back(node, _spreads_rows)[-1]


def _spreads_rows(node: Node) -> bool:
    return node.op == "broadcast_in_dim" and node.params["broadcast_dimensions"][-1:] == (
        len(node.shape) - 1,
    )


def _array(node: Node) -> Array | None:
    if node.array is not None:
        return jnp.asarray(node.array)
    if node.op not in _REPEATABLE or len(node.operands) != 1:
        return None
    operand = _array(node.operands[0])
    return None if operand is None else node.primitive.bind(operand, **node.params)
