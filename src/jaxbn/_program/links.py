"""Finds the linear layer before or after a norm, with only casts and moves in between."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbn._program import graph, patterns
from jaxbn._program.graph import Node

MARK = "jaxbn_norm"  # starts the name of a norm's output


class UnprovedError(Exception):
    """Its message is the reason."""


class Link(NamedTuple):
    """One call of a norm, and the linear layer next to it."""

    norm: Node  # its operands are a constant, x and the vectors
    side: int  # the product's operand that is the kernel
    product: Node  # the rest is an `Affine`
    biased: Node | None
    unbiased: Any
    bias: Any


def moved_from(node: Node, masks: bool = False) -> list[Node]:
    """A value and those that it is moved from. A kernel may also be multiplied by a mask."""

    def is_masked(node: Node) -> bool:
        return masks and node.op == "mul" and node.operands[0].shape == node.shape

    return patterns.way_back(node, lambda node: _moves(node) or is_masked(node))


def is_mark(node: Node) -> bool:
    return node.op == "name" and node.params["name"].startswith(MARK)


def _moves(node: Node) -> bool:
    if node.op not in graph.MOVES or is_mark(node):
        return False
    return jnp.issubdtype(node.aval.dtype, jnp.inexact) and node.aval.dtype.itemsize > 1


def _way_on(node: Node) -> tuple[list[Node], Node | None]:
    """A value and its moves, the last first, and the one reader after them."""
    way = [node]
    while len(way[0].readers) == 1 and _moves(way[0].readers[0]):
        way.insert(0, way[0].readers[0])
    return way, way[0].readers[0] if len(way[0].readers) == 1 else None


def _is_variable(node: Node, masks: bool = False) -> bool:
    return moved_from(node, masks)[-1].op == "variable"


def variable(node: Node, reason: str) -> tuple[Any, ...]:
    if not _is_variable(node):
        raise UnprovedError(reason)
    return tuple(moved_from(node)[-1].params["path"])


def edges(reads: Iterable[tuple[Node, Node]], masks: bool = True) -> list[tuple[Node, Node]]:
    """Each reader and value on the ways back from these."""
    found: list[tuple[Node, Node]] = []
    for reader, value in reads:
        way = moved_from(value, masks)
        found += zip([reader, *way], way, strict=False)
    return found


def _kernel_side(product: Node, sides: Iterable[int], masks: bool) -> int:
    sides = [side for side in sides if side or product.op == "dot_general"]
    side = next((s for s in sides if _is_variable(product.operands[s], masks)), None)
    if side is None or product.params.get("batch_group_count", 1) != 1:
        raise UnprovedError("the linear layer alters its weights, so merging changes the output")
    return side


def link_before(mark: Node) -> tuple[Link, list[tuple[Node, Node]]]:
    call = mark.operands[0]
    found = patterns.affine_behind(call.operands[1], _moves, _is_variable)
    if not found:
        raise UnprovedError("its input does not come straight from a linear layer")
    reads: Any = [(call, call.operands[1]), *[(found.biased, found.unbiased)] * bool(found.biased)]
    return Link(call, _kernel_side(found.product, (1, 0), True), *found), edges(reads, False)


def link_after(mark: Node, ends_here: bool) -> tuple[Link, list[tuple[Node, Node]]]:
    way, product = _way_on(mark)
    if not ends_here or product is None or product.op not in patterns.PRODUCTS:
        raise UnprovedError("its output does not go straight to one linear layer")
    params: Mapping[str, Any] = product.params
    if any(jax.tree.leaves(params.get("padding"))) or set(params.get("lhs_dilation", ())) - {1}:
        raise UnprovedError("the convolution after it pads its output")
    side = _kernel_side(product, [1 - list(product.operands).index(way[0])], False)
    reader = _way_on(product)[1]
    found = reader and patterns.affine_behind(reader, _moves, _is_variable)
    if not found or found.product is not product:
        found = patterns.Affine(product)
    return Link(mark.operands[0], side, *found), []
