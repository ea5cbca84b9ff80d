"""The steps next to a normalization, other than linear layers and activations."""

from jaxbn._passes.pooling import Maximum, Slide, Window
from jaxbn._program.graph import Node

_FLOATS = ("bfloat16", "float16", "float32", "float64")


def only_reader(node: Node) -> Node | None:
    return node.readers[0] if len(node.readers) == 1 and node.readers[0].step else None


def before_widening(x: Node) -> Node:
    """The half-precision value that x is a single-precision copy of, or x."""
    widens = _is_cast(x) and (x.operands[0].aval.dtype.itemsize, x.aval.dtype.itemsize) == (2, 4)
    return x.operands[0] if widens and only_reader(x.operands[0]) else x


def after_narrowing(y: Node) -> Node:
    """Past any casts to fewer digits. A cast back would show a rounding that was meant."""
    reader = only_reader(y)
    if reader and _is_cast(reader):
        old, new = y.aval.dtype, reader.aval.dtype
        if new == old or new.itemsize < old.itemsize:
            return after_narrowing(reader)
    return y


def addend(y: Node) -> Node | None:
    """What is added to y, if that is all that reads it and both are alike."""
    total = only_reader(y)
    if not total or total.op != "add":
        return None
    other = total.operands[total.operands[0] is y]
    return other if other.aval.update(weak_type=False) == y.aval == total.aval else None


def max_pool(y: Node, reduced: tuple[int, ...]) -> Window | Maximum | None:
    """The pool that is all that reads y, if it keeps to the axes that the statistics reduce."""
    reader, rank = only_reader(y), len(y.shape)
    pool: Window | Maximum | None = None
    if reader and reader.op == "reduce_max":
        pool = Maximum(tuple(axis - rank for axis in reader.params["axes"]))
    elif reader and reader.op == "reduce_window_max":
        pool = _window(reader)
    fits = pool and all(
        axis + rank in reduced and isinstance(y.shape[axis], int) and not y.aval.sharding.spec[axis]
        for axis in pool.axes
    )
    return pool if reader and pool and pool.axes and fits and reader.aval.size != 0 else None


def added_bias(x: Node, reduced: tuple[int, ...]) -> tuple[Node, Node] | None:
    """x without a value for each channel that was just added, and that value."""
    if x.op != "add" or len(x.readers) > 1:
        return None
    shape = tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape))
    for rest, bias in (x.operands, x.operands[::-1]):
        if rest.aval == x.aval and bias.shape == shape != x.shape:
            return rest, bias
    return None


def joined_along(x: Node, axis: int) -> list[Node]:
    """The parts of a concatenation along this axis, or none."""
    is_joined = x.op == "concatenate" and x.params["dimension"] == axis
    return [part for part in x.operands if part.shape[axis]] if is_joined else []


def _window(node: Node) -> Window | None:
    params, rank = node.params, len(node.shape)
    geometry = params["window_dimensions"], params["window_strides"], params["padding"]
    slides = [
        Slide(axis, size, stride, tuple(padding))
        for axis, size, stride, padding in zip(range(-rank, 0), *geometry, strict=True)
        if (size, stride, *padding) != (1, 1, 0, 0)
    ]
    is_dense = {*params["base_dilation"], *params["window_dilation"]} == {1}
    # A window of nothing but padding gives -Inf, which is no value of y.
    meets_y = all(
        isinstance(end, int) and isinstance(slide.size, int) and 0 <= end < slide.size
        for slide in slides
        for end in slide.padding
    )
    return Window(tuple(slides)) if is_dense and meets_y else None


def _is_cast(node: Node) -> bool:
    if node.op != "convert_element_type":
        return False
    old, new = node.operands[0].aval, node.aval
    return {old.dtype.name, new.dtype.name} <= set(_FLOATS) and old.update(dtype=new.dtype) == new
