"""Validation. Each error names the argument, what was received and the fix."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core.merge import Devices
from jaxbn._core.options import Options, Renorm
from jaxbn._passes.backends import BACKENDS
from jaxbn._passes.types import Arrays, is_complex, is_traced

PARAM_KEYS = ("scale", "bias")
STATE_KEYS = ("mean", "var", "count")


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def array(name: str, value: Any) -> Array:
    if isinstance(value, Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a numeric array, got {type(value).__name__}.") from error


def channel_shape(num_features: Any) -> tuple[int, ...]:
    shape = tuple(num_features) if isinstance(num_features, tuple | list) else (num_features,)
    if not all(is_integer(size) and size > 0 for size in shape):
        raise ValueError(
            f"num_features must be a positive integer or a tuple of them, got {num_features!r}."
        )
    return shape


def channel_axes(axis: Any, x: Array) -> tuple[int, ...]:
    axes = tuple(axis) if isinstance(axis, Iterable) else (axis,)
    if not all(map(is_integer, axes)):
        raise TypeError(
            f"axis must be an integer or a tuple of them, and static under jit; got {axis!r}."
        )
    if not all(-x.ndim <= index < x.ndim for index in axes):
        fix = f"use {-x.ndim} to {x.ndim - 1}" if x.ndim else "give x a feature axis"
        raise ValueError(f"axis={axis} is out of range for x of shape {x.shape}; {fix}.")
    channels = sorted({int(index) % x.ndim for index in axes})
    if len(channels) < len(axes):
        raise ValueError(f"axis={axis} names an axis twice; name each feature axis once.")
    return tuple(channels)


def keys(params: Any, state: Any) -> None:
    for name, tree in (("params", params), ("state", state)):
        if not isinstance(tree, Mapping):
            raise TypeError(
                f"{name} must be a dict as made by jaxbn.init, got {type(tree).__name__}."
            )
    if "mean" in params and "mean" not in state:
        raise ValueError(
            f"params has the keys {list(params)}: params and state look swapped; pass params first."
        )
    for name, tree, known in (("params", params, PARAM_KEYS), ("state", state, STATE_KEYS)):
        if unknown := [key for key in tree if key not in known]:
            raise ValueError(f"{name} has the unknown key {unknown[0]!r}; its keys are {known}.")
    if missing := [key for key in ("mean", "var") if key not in state]:
        raise ValueError(f"state lacks {missing[0]!r}; make the state with jaxbn.init.")


def variables(params: Any, state: Any) -> tuple[dict[str, Array], dict[str, Array]]:
    """Checks the keys, and returns plain dicts of arrays."""
    keys(params, state)
    return (
        {key: array(f"params[{key!r}]", value) for key, value in params.items()},
        {key: array(f"state[{key!r}]", value) for key, value in state.items()},
    )


def match_channels(name: str, tree: Arrays, x: Array, channels: tuple[int, ...]) -> None:
    shape = tuple(x.shape[axis] for axis in channels)
    for key, value in tree.items():
        if value.shape != shape:
            fix = f"set axis to the feature axis, or make {name} with jaxbn.init({shape})"
            if value.shape[1:] == shape:
                fix = f"if it is still replicated, use jax.tree.map(lambda a: a[0], {name})"
            if (
                name == "params"
                and value.size > math.prod(shape)
                and value.shape[:1] == x.shape[:1]
            ):
                each = f"for a {key} of each example, leave it out and apply it to the output"
                fix = f"{each}; {fix}" if x.shape[0] == jax.local_device_count() else each
            raise ValueError(
                f"{name}[{key!r}] has shape {value.shape}, but x of shape {x.shape} has the "
                f"feature shape {shape} on axis {channels}; {fix}."
            )
        if is_complex(value.dtype) and not is_complex(x.dtype):
            raise TypeError(
                f"{name}[{key!r}] is {value.dtype} but x is {x.dtype}; cast x to complex."
            )


def updatable(state: Arrays, x: Array, cumulative: bool) -> None:
    for key, value in state.items():
        if not jnp.issubdtype(value.dtype, jnp.inexact) or value.dtype.itemsize < 4:
            raise TypeError(
                f"state[{key!r}] is {value.dtype}, in which a running average stalls; "
                "keep the state in float32."
            )
    if is_complex(x.dtype) and not is_complex(state["mean"].dtype):
        raise TypeError(
            f"x is {x.dtype} but state['mean'] is {state['mean'].dtype}; "
            f"make the state with jaxbn.init(..., dtype=jnp.{x.dtype})."
        )
    if cumulative and "count" not in state:
        raise ValueError(
            "momentum='cumulative' needs state['count'], the number of batches averaged so far; "
            "add it, for example as jnp.zeros_like(state['var'])."
        )


def flag(name: str, value: Any) -> bool | Array:
    """A Python bool, unless the value is traced."""
    if isinstance(value, bool):
        return value
    dtype = np.dtype(int) if is_integer(value) else getattr(value, "dtype", np.dtype(object))
    if dtype.kind not in "biu" or np.shape(value) != ():
        raise TypeError(f"{name} must be True, False or a boolean scalar, got {value!r}.")
    return value.astype(bool) if is_traced(value) else bool(value)


def scalar(name: str, value: Any, low: float, high: float = math.inf, hint: str = "") -> Any:
    """A Python float in [low, high], unless the value is traced."""
    dtype = getattr(value, "dtype", None)
    is_real = isinstance(value, numbers.Real) if dtype is None else dtype.kind in "fiuV"
    if not is_real or isinstance(value, bool) or np.shape(value) != ():
        raise TypeError(f"{name} must be a real scalar, got {value!r}.{hint}")
    if is_traced(value):
        return jax.lax.stop_gradient(value)
    if not low <= float(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"in [{low}, {high}]"
        raise ValueError(f"{name} must be {limits}, got {value}.{hint}")
    return float(value)


def choices(options: Options, x: Array) -> None:
    implementation, activation, ghost = (
        options.implementation,
        options.activation,
        options.ghost_size,
    )
    names = ["auto", *BACKENDS]
    if implementation not in names:
        raise ValueError(f"implementation={implementation!r} is unknown; use one of {names}.")
    if activation is not None and not callable(activation):
        raise TypeError(f"activation must be a function such as jax.nn.relu, got {activation!r}.")
    if ghost is not None and not (is_integer(ghost) and ghost > 0):
        raise ValueError(f"ghost_size must be a positive, static integer or None, got {ghost!r}.")
    if implementation in BACKENDS and (reason := BACKENDS[implementation].refuses_type(x.dtype)):
        raise ValueError(f"implementation={implementation!r} cannot serve: {reason}; use 'auto'.")
    if is_complex(x.dtype) and options.renorm is not None:
        raise ValueError(f"renorm cannot clip the mean of {x.dtype} data; leave it out.")


def renorm(value: Any) -> Renorm | None:
    if value is None:
        return None
    if not isinstance(value, Renorm):
        raise TypeError(f"renorm must be None or jaxbn.Renorm(r_max, d_max), got {value!r}.")
    return Renorm(scalar("renorm.r_max", value.r_max, 1), scalar("renorm.d_max", value.d_max, 0))


def mask(value: Any, x: Array, channels: tuple[int, ...]) -> Array | None:
    if value is None:
        return None
    given = array("mask", value)
    if is_complex(given.dtype):
        raise TypeError(f"mask must be boolean or 0/1 numbers, got {given.dtype}; pass mask != 0.")
    if given.ndim != x.ndim:
        raise ValueError(
            f"mask has shape {given.shape}, but must have the rank of x, of shape {x.shape}; "
            f"{_reshaping(given.shape, x.shape, channels)}."
        )
    if not broadcasts(given.shape, x.shape):
        raise ValueError(
            f"mask of shape {given.shape} does not broadcast to x of shape {x.shape}; "
            "each of its sizes must be 1 or that of x."
        )
    if given.dtype != bool and not is_traced(given) and not np.isin(given, (0, 1)).all():
        raise ValueError("mask holds values other than 0 and 1; pass a condition, as mask != 0.")
    return given.astype(bool)


def kernel(value: Any, x: Array) -> Array:
    given = array("kernel", value)
    if given.ndim != 2 or given.shape[:1] != x.shape[-1:]:
        raise ValueError(
            f"kernel has shape {given.shape}, but x of shape {x.shape} needs a matrix of shape "
            "(in, out), where in is the size of its last axis; for a convolution, pass a Flax "
            "layer as linear= to jaxbn.BatchNorm."
        )
    return given


def residual(value: Any, x: Array) -> Array | None:
    if value is None:
        return None
    given = array("residual", value)
    if not broadcasts(given.shape, x.shape):
        raise ValueError(
            f"residual has shape {given.shape}, which does not broadcast to the output's, "
            f"{x.shape}; project or pool it to that shape first."
        )
    return given


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def _reshaping(given: tuple[int, ...], full: tuple[int, ...], channels: tuple[int, ...]) -> str:
    """Advice for a mask of the wrong rank. It prefers shapes that mask positions, not channels."""
    sizes = [size for size in given if size != 1]
    order = sorted(range(len(full)), key=lambda axis: axis in channels)
    for axes in itertools.combinations(order, len(sizes)):
        placed = dict(zip(sorted(axes), sizes, strict=True))
        shape = tuple(placed.get(axis, 1) for axis in range(len(full)))
        if broadcasts(shape, full):
            return f"to mask along the axes {sorted(axes)}, pass mask.reshape({shape})"
    return "each of its sizes must then be 1 or that of x"


def devices(axis_name: Any, axis_index_groups: Any) -> Devices:
    if axis_name is None:
        if axis_index_groups is not None:
            raise ValueError(
                f"axis_index_groups={axis_index_groups} needs the axis_name that it divides."
            )
        return Devices()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    try:
        size = jax.lax.axis_size(names)
    except NameError as error:
        raise ValueError(
            f"axis_name={axis_name!r} is not bound; train under a pmap, vmap or shard_map of that "
            "name, or leave it out: a sharded jit needs none."
        ) from error
    if axis_index_groups is None:
        return Devices(names)
    try:
        groups = tuple(tuple(map(int, group)) for group in axis_index_groups)
    except (TypeError, ValueError):
        groups = ()
    if not all(groups) or sorted(sum(groups, ())) != list(range(size)):
        raise ValueError(
            f"axis_index_groups must be lists that hold each of 0 to {size - 1} once, "
            f"got {axis_index_groups}."
        )
    return Devices(names, groups)


def ghost_size(value: Any, x: Array, channels: tuple[int, ...], train: bool | Array) -> int:
    if 0 in channels:
        raise ValueError(
            f"ghost_size={value} splits axis 0, which is a feature axis of x of shape {x.shape}; "
            "put the batch axis first."
        )
    if x.shape[0] % value:
        raise ValueError(
            f"ghost_size={value} does not divide the batch of {x.shape[0]} (on this device); "
            "choose a divisor, or pad the batch and pass a mask."
            + (" For inference, make train static." if is_traced(train) else "")
        )
    return int(value)


def several_values(count: int, x: Array, convention: str, ghost: int | None) -> None:
    if count == 1:
        batch = "ghost_size" if ghost else "batch"
        raise ValueError(
            f"x of shape {x.shape} has one value per feature{' and ghost batch' if ghost else ''}, "
            f"so convention={convention!r} has no variance to estimate. Use a larger {batch}, "
            "pass the axis_name of the vmap or pmap that splits the batch, or use train=False."
        )
