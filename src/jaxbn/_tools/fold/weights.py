"""Computes the merged weights of a proved pair, and checks that pair by itself.

To find which channel of the norm each weight belongs to, arrays of indices take the same moves as
the values do.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbn._passes.types import working_dtype
from jaxbn._program.links import Link, UnprovedError, moved_from
from jaxbn._program.tracking import Turn, at, channels, indices, turns, wide
from jaxbn._tools.fold.pairs import Pair
from jaxbn._tools.variables.trees import Path

Arrays = Mapping[Path, np.ndarray]

_LOSES_DIGITS = "merging changes the output: a value is not finite, or digits are lost"


def merged(pair: Pair, links: list[Link], arrays: Arrays) -> tuple[Arrays, np.ndarray | None]:
    """The new variables. Without a bias, also the shift that stays in the norm's place."""
    own = {name: wide(arrays[path]) for name, path in pair.vectors}
    gain = own.get("scale", 1) / np.sqrt(own["var"] + pair.site.epsilon)
    gain = np.where(np.isfinite(own["var"]), gain, np.nan)
    mean, beta = own["mean"], own.get("bias", np.zeros_like(gain))
    offset = beta - mean * gain
    if any(map(_rounds_to_half, links)):
        return _scale_and_bias(pair, links, arrays, gain, offset), None
    calls = [(link, turn) for link in links for turn in turns(link)]
    kernel_ids, bias_ids = _channel_of_each(pair, calls, arrays)
    new = {pair.kernel: wide(arrays[pair.kernel]) * gain.ravel()[kernel_ids]}
    shift: Any = None
    if pair.bias is None:
        shift = np.where(beta == 0, 0, beta / gain) - mean if pair.norm_first else offset
        shift = shift.astype(working_dtype(arrays[pair.vectors[0][1]].dtype))
    elif pair.norm_first:
        new[pair.bias] = _bias_with(offset, calls, arrays, pair.bias)
    else:
        new[pair.bias] = (arrays[pair.bias] * gain.ravel()[bias_ids]) + offset.ravel()[bias_ids]
    new = {path: value.astype(arrays[path].dtype) for path, value in new.items()}
    for link, turn in calls:
        _check(pair, link, turn, arrays, {**arrays, **new}, (mean, own["var"], gain, beta), shift)
    return new, shift


def _rounds_to_half(link: Link) -> bool:
    nodes = link.product, *moved_from(link.product.operands[link.side], True)
    return any(node.aval.dtype.itemsize < 4 for node in nodes)


def _scale_and_bias(
    pair: Pair, links: list[Link], arrays: Arrays, gain: np.ndarray, offset: np.ndarray
) -> Arrays:
    """The statistics, merged into the norm's own variables and not into a half-precision kernel.

    Times the gain, that kernel would round to other values. Where the terms of the product cancel,
    as on grey images, their roundings can outweigh the result, and only the data could tell.
    """
    paths, new = dict(pair.vectors), {}
    if not {"scale", "bias"} <= paths.keys():
        raise UnprovedError(
            "the product is in half precision, and it has no scale and bias to keep"
        )
    scale, beta = (wide(arrays[paths[name]]) for name in ("scale", "bias"))
    for name, value, size in ("scale", gain, abs(gain)), ("bias", offset, abs(scale) + abs(beta)):
        new[paths[name]] = kept = value.astype(arrays[paths[name]].dtype)
        for link in links:
            for node in moved_from(link.norm.operands[2 + list(paths).index(name)]):
                kept = kept.astype(node.aval.dtype)
        if not np.all(abs(wide(kept) - value) <= size / 128):
            raise UnprovedError(_LOSES_DIGITS)
    return new


def _assign(table: np.ndarray, keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Sets `table[keys] = ids`, where -1 is a free place. No key may get two."""
    keys, ids = np.broadcast_arrays(keys, ids)
    varying = tuple(
        slice(None if any(pair) else 1) for pair in zip(keys.strides, ids.strides, strict=True)
    )
    keys, ids = keys[varying], ids[varying]
    before = table[keys]
    table[keys] = ids
    if (table[keys] != ids).any() or ((before >= 0) & (before != ids)).any():
        raise UnprovedError(
            "one weight serves several of its features: its feature axis is not the linear "
            "layer's, or it is stacked otherwise"
        )
    return table


def _to_norm(link: Link, output: np.ndarray, turn: Turn, bias: Any = 0) -> np.ndarray:
    """From the product's output to the norm's input."""
    if link.biased:
        output = at(link.unbiased, output, turn)
        output = np.broadcast_to(output + bias if np.ndim(bias) else output, link.biased.shape)
    return at(link.norm.operands[1], output, turn)


def _channel_of_each(pair: Pair, calls: list[tuple[Link, Turn]], arrays: Arrays) -> list[Any]:
    """The norm's channel for each value of the kernel and of the bias."""
    tables = {path: np.full(arrays[path].size, -1) for path in (pair.kernel, pair.bias) if path}
    for link, turn in calls:
        ids, *others = (indices(vector, turn) for vector in link.norm.operands[2:])
        for other in others:
            _assign(np.arange(arrays[pair.vectors[0][1]].size), other, ids)
        of_weights, of_values = channels(link, of_input=pair.norm_first)
        if pair.norm_first:
            found = of_values, at(link.product.operands[1 - link.side], ids, turn)
        else:
            found = _to_norm(link, of_values, turn), ids
        by_channel = _assign(np.full(of_weights.max() + 1, -1), *found)
        kernel = indices(link.product.operands[link.side], turn)
        _assign(tables[pair.kernel], kernel, by_channel[of_weights])
        if link.biased and pair.bias and not pair.norm_first:
            bias = np.broadcast_to(indices(link.bias, turn), link.biased.shape)
            _assign(tables[pair.bias], at(link.norm.operands[1], bias, turn), ids)
    return [path and tables[path].reshape(arrays[path].shape) for path in (pair.kernel, pair.bias)]


def _product(link: Link, x: np.ndarray, arrays: Arrays, turn: Turn) -> np.ndarray:
    """The model's own product, in single precision or better. A kernel's mask is left out."""
    node = link.product.operands[link.side]
    kernel = at(node, wide(arrays[moved_from(node, True)[-1].params["path"]]), turn, True)
    dtype = jax.dtypes.canonicalize_dtype(working_dtype(link.product.aval.dtype))
    operands = [np.ascontiguousarray(a, dtype) for a in ((x, kernel) if link.side else (kernel, x))]
    exact = {"precision": (jax.lax.Precision.HIGHEST,) * 2, "preferred_element_type": dtype}
    params = {**link.product.params, **exact, "out_sharding": None}
    return np.asarray(link.product.primitive.bind(*map(jnp.asarray, operands), **params))


def _bias_with(
    offset: np.ndarray, calls: list[tuple[Link, Turn]], arrays: Arrays, path: Path
) -> np.ndarray:
    """The bias, with the product of the constant that the norm before it adds."""
    added = np.zeros(arrays[path].size, offset.dtype)
    for link, turn in calls:
        x = offset.ravel()[indices(link.norm.operands[2], turn)]
        z = _product(link, at(link.product.operands[1 - link.side], x, turn), arrays, turn)
        places, z = np.broadcast_arrays(indices(link.bias, turn), at(link.unbiased, z, turn))
        added[places] = z
    return wide(arrays[path]) + added.reshape(arrays[path].shape)


def _check(
    pair: Pair, link: Link, turn: Turn, old: Arrays, new: Arrays, vectors: Any, shift: Any
) -> None:
    """Runs the pair before and after, on random values. NaN, overflow and lost digits show here."""
    mean, var, gain, beta = (at(link.norm.operands[2], vector, turn) for vector in vectors)
    shift = 0 if shift is None else at(link.norm.operands[2], wide(shift), turn)
    data, draw = link.product.operands[1 - link.side], np.random.default_rng(0).standard_normal

    def output(x: np.ndarray, arrays: Arrays) -> np.ndarray:
        bias: Any = link.biased and at(link.bias, wide(arrays[pair.bias or ()]), turn)
        z = _product(link, x, arrays, turn)
        if not pair.norm_first:
            return _to_norm(link, z, turn, bias)
        return at(link.unbiased, z, turn) + bias if link.biased else z

    if pair.norm_first:
        x = mean + np.sqrt(var) * draw(mean.shape)
        before = output(at(data, (x - mean) * gain + beta, turn), old)
        after, size = output(at(data, x + shift, turn), new), _rms(before)
    else:
        x = draw(data.shape, np.float32)
        z = output(x, old)
        before, after = (z - mean) * gain + beta, output(x, new) + shift
        size = abs(gain) * (_rms(z) + abs(mean)) + abs(beta)
    kernel = link.product.operands[link.side]
    nodes = (
        *moved_from(kernel, True),
        *moved_from(data if pair.norm_first else link.norm.operands[1]),
    )
    nodes += tuple(moved_from(link.bias)) if link.biased else ()
    rounding = max(float(jnp.finfo(node.aval.dtype).eps) for node in nodes)
    if not _rms((after - before) / np.where(size == 0, 1, size)) <= max(2 * rounding, 1e-5):
        raise UnprovedError(_LOSES_DIGITS)


def _rms(values: np.ndarray) -> Any:
    return np.sqrt(np.mean(np.abs(values) ** 2))
