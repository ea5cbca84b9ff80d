"""Takes NumPy arrays through the moves of a link, to tell which value goes where."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbn._program.graph import Node
from jaxbn._program.links import Link, UnprovedError, moved_from

Turn = Mapping[Any, int]  # the iteration of each loop


def wide(array: np.ndarray) -> np.ndarray:
    return array.astype(complex if np.iscomplexobj(array) else float)


def turns(link: Link) -> list[Turn]:
    ends = *link.norm.operands[2:], link.product.operands[link.side]
    ends += (link.bias,) if link.biased else ()
    loops = {n.params["loop"] for end in ends for n in moved_from(end, True) if n.op == "iteration"}
    return [
        dict(zip(loops, turn, strict=True))
        for turn in itertools.product(*(range(loop.length) for loop in loops))
    ]


def _moved(array: np.ndarray, way: Sequence[Node], turn: Turn) -> np.ndarray:
    """Takes an array from the last node of a way to its first."""
    for node in reversed(way[:-1]):
        params = node.params
        if node.op == "iteration":
            if params["loop"] not in turn:
                raise UnprovedError("a loop lies between it and the linear layer")
            array = array[turn[params["loop"]]]
        elif node.op == "transpose":
            array = array.transpose(params["permutation"])
        elif node.op == "rev":
            array = np.flip(array, params["dimensions"])
        elif node.op in ("reshape", "squeeze"):
            order = params["dimensions"] if node.op == "reshape" else None
            array = (array.transpose(order) if order else array).reshape(node.shape)
        elif node.op == "broadcast_in_dim":
            others = set(range(len(node.shape))) - set(params["broadcast_dimensions"])
            array = np.broadcast_to(np.expand_dims(array, tuple(others)), node.shape)
        elif node.op == "convert_element_type" and array.dtype.kind != "i":
            array = wide(array.astype(node.aval.dtype))
    return array


def at(node: Node, array: np.ndarray, turn: Turn, masks: bool = False) -> np.ndarray:
    """What this array becomes if it stands for the source of the node."""
    return _moved(array, moved_from(node, masks), turn)


def indices(node: Node, turn: Turn) -> np.ndarray:
    """Where in its variable each value of the node comes from."""
    shape = moved_from(node, True)[-1].shape
    return at(node, np.arange(math.prod(shape)).reshape(shape), turn, True)


def _numbered(shape: tuple[int, ...], axes: Sequence[int]) -> np.ndarray:
    """An array that counts along these axes, the last fastest, and is constant along the others."""
    sizes = [shape[axis] for axis in axes]
    numbers = np.arange(math.prod(sizes)).reshape(sizes + [1] * (len(shape) - len(axes)))
    return np.broadcast_to(np.moveaxis(numbers, range(len(axes)), axes), shape)


def channels(link: Link, of_input: bool) -> tuple[np.ndarray, np.ndarray]:
    """The input or output channel of each weight, and of each value on that side of the product."""
    product, numbers = link.product, link.product.params["dimension_numbers"]
    kernel, x = product.operands[link.side].shape, product.operands[1 - link.side].shape
    if product.op == "conv_general_dilated":
        outputs, inputs = (_numbered(kernel, [axis]) for axis in numbers.rhs_spec[:2])
        if not of_input:
            return outputs, _numbered(product.shape, numbers.out_spec[1:2])
        group = outputs // (kernel[numbers.rhs_spec[0]] // product.params["feature_group_count"])
        return group * kernel[numbers.rhs_spec[1]] + inputs, _numbered(x, numbers.lhs_spec[1:2])
    summed, mapped = numbers
    if of_input:
        ours, theirs = ((*mapped[side], *summed[side]) for side in (link.side, 1 - link.side))
        return _numbered(kernel, ours), _numbered(x, theirs)
    free = [a for a in range(len(kernel)) if a not in (*summed[link.side], *mapped[link.side])]
    first = len(product.shape) - len(free) if link.side else len(mapped[0])
    places = *range(len(mapped[0])), *range(first, first + len(free))
    return _numbered(kernel, (*mapped[link.side], *free)), _numbered(product.shape, places)
