"""Loads the C++ passes for CPU, and calls them."""

import ctypes
import functools
import importlib.resources
import itertools
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._passes.types import (
    DxTerms,
    Estimate,
    Primals,
    Spec,
    Sums,
    values_per_channel,
    vector_shape,
    working_dtype,
)

_PASSES = ("moments", "normalize", "gradient_sums", "input_gradient")
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_USUAL_CACHE_BYTES = 2**15, 2**25
_LARGEST_KEPT_BLOCK = 2**25 - 2**16


class Layout(NamedTuple):
    """Which axes of x make up each of the kernel's four. A mask is the same for all channels."""

    groups: tuple[int, ...]
    outer: tuple[int, ...]
    channels: tuple[int, ...]
    inner: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(itertools.chain(*self))

    @property
    def in_order(self) -> bool:
        return list(self.order) == sorted(self.order)

    def sizes(self, x: Array) -> tuple[int, ...]:
        return tuple(math.prod(x.shape[axis] for axis in axes) for axes in self)


@functools.cache
def library() -> ctypes.CDLL | str:
    """The registered kernels, or the reason why there are none."""
    path = importlib.resources.files("jaxbn") / "lib" / "kernels.so"
    if not path.is_file():
        return "the kernel was not built; install jaxbn with pip where a C++17 compiler works"
    try:
        kernels = ctypes.CDLL(str(path))
        # A registration that is refused before the backend starts would break the backend.
        jax.local_devices(backend="cpu")
        for name in _PASSES:
            handler = jax.ffi.pycapsule(getattr(kernels, f"jaxbn_{name}"))
            jax.ffi.register_ffi_target(f"jaxbn_{name}", handler, platform="cpu")
    except (OSError, RuntimeError) as error:
        return f"the kernel did not load ({error}); reinstall jaxbn"
    kernels.jaxbn_instruction_set.restype = ctypes.c_char_p
    kernels.jaxbn_select_instruction_set.restype = ctypes.c_bool
    wanted = os.environ.get("JAXBN_ISA", "")
    if not kernels.jaxbn_select_instruction_set(wanted.encode()):
        raise ValueError(
            f"JAXBN_ISA={wanted!r} is not an instruction set of this processor; "
            "use avx512bf16, avx512, avx2, neon or portable, or unset it."
        )
    kernels.jaxbn_set_cache_bytes(*map(ctypes.c_int64, cache_bytes()))
    # glibc's malloc keeps twice the largest block that it has freed (mallopt(3)). Without this one,
    # which is never touched, it may return y and dx to the system after each step.
    np.empty(_LARGEST_KEPT_BLOCK, np.uint8)
    return kernels


def cache_bytes(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> tuple[int, int]:
    """A core's first and last caches. `sysconf` would add up all last ones of the processor."""
    sizes = [1024 * int(file.read_text().strip("K\n")) for file in sorted(folder.glob("*/size"))]
    return (sizes[0], sizes[-1]) if sizes else _USUAL_CACHE_BYTES


def load_kernel() -> str:
    """Loads the CPU kernel now, and returns the name of its instruction set.

    Compiling a call does this by itself. A process that runs only executables that another one
    compiled, as with `jax.experimental.serialize_executable`, must call it first.

    >>> import jaxbn
    >>> jaxbn.load_kernel() in ("avx512bf16", "avx512", "avx2", "neon", "portable")
    True

    Raises:
      RuntimeError: if the kernel was not built or does not load.
    """
    kernels = library()
    if isinstance(kernels, str):
        raise RuntimeError(f"jaxbn has no CPU kernel: {kernels}.")
    return str(kernels.jaxbn_instruction_set().decode())


def load_error() -> str | None:
    kernels = library()
    return kernels if isinstance(kernels, str) else None


def multiplies_bfloat16() -> bool:
    """Whether this processor is known to have instructions for that."""
    return not load_error() and load_kernel() == "avx512bf16"


def _available_or_warn() -> bool:
    """For a call that would be faster with the kernel. The first to miss it says so."""
    if reason := load_error():
        _warn_once(reason)
    return not reason


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jaxbn is several times slower on CPU than it could be: {reason}. "
        'To go without the kernel and this notice, pass implementation="xla".',
        stacklevel=1,
    )


def refuses_type(dtype: np.dtype) -> str | None:
    if dtype.name not in _DTYPES:
        return f"the kernel takes {', '.join(_DTYPES)}, and x is {dtype}"
    return None


def refuses_target(spec: Spec) -> str | None:
    if not spec.on_cpu:
        return "the kernel runs on CPU only"
    if spec.exported:
        return "an exported program must run without jaxbn's kernel"
    if spec.partitioned:
        return "a sharded jit would gather x for the kernel (shard_map and pmap do not)"
    return None


def is_faster(spec: Spec, x: Array, mask: Array | None) -> bool:
    """Whether the kernel beats XLA, as `python -m benchmarks options` shows."""
    if not spec.batch_stats and x.dtype.itemsize > 2:
        return False  # a lone map, which XLA fuses with its neighbours
    layout = _layout(spec, x, mask)
    # With ghost or vmapped batches of 2 most work is on per-channel vectors, which XLA fuses.
    has_rows = values_per_channel(x, spec.axes) > (2 if layout.groups else 1)
    return layout.in_order and has_rows and _available_or_warn()


def moments(spec: Spec, x: Array, mask: Array | None) -> Estimate:
    return Estimate(*_call("moments", spec, x, mask, [], [_vector(spec, x)] * 3))


def normalize(spec: Spec, at: Primals) -> Array:
    y = jax.ShapeDtypeStruct(at.x.shape, spec.y_dtype)
    absent = jnp.zeros_like(at.x, y.dtype, shape=(0,) * y.ndim)
    residual = absent if at.residual is None else at.residual.astype(y.dtype)
    return _call("normalize", spec, at.x, at.mask, [*at.coeffs, residual], [y])[0]


def gradient_sums(spec: Spec, at: Primals, dy: Array) -> Sums:
    sums = [_vector(spec, at.x)] * 3
    return Sums(*_call("gradient_sums", spec, at.x, at.mask, [*at.coeffs, dy], sums))


def input_gradient(spec: Spec, at: Primals, dx_terms: DxTerms) -> Array:
    return _call("input_gradient", spec, at.x, at.mask, [*at.coeffs, *dx_terms], [at.x])[0]


def _vector(spec: Spec, x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(vector_shape(x, spec.axes), working_dtype(x.dtype))


def _call(
    name: str, spec: Spec, x: Array, mask: Array | None, more: Sequence[Array], results: list[Any]
) -> list[Array]:
    """Calls the handler of this name in `csrc/ffi.cc`, whose operands are x, mask and `more`."""
    layout = _layout(spec, x, mask)
    order = tuple(range(x.ndim))
    if not layout.in_order:
        order = (*layout.order, *(axis for axis in order if axis not in layout.order))
    if mask is None:
        mask = jnp.zeros_like(x, bool, shape=(0,))
    else:
        mask = jnp.broadcast_to(mask, vector_shape(x, layout.channels)).transpose(order)
    call = jax.ffi.ffi_call(
        f"jaxbn_{name}",
        [jax.ShapeDtypeStruct([r.shape[axis] for axis in order], r.dtype) for r in results],
    )
    outputs = call(
        x.transpose(order),
        mask,
        *(operand.transpose(order) for operand in more),
        layout=np.array(layout.sizes(x), np.int64),
        activation=spec.epilogue.name,
        parameter=np.float64(spec.epilogue.parameter),
        batch_stats=spec.batch_stats,
    )
    return [output.transpose(np.argsort(order).tolist()) for output in outputs]


def _layout(spec: Spec, x: Array, mask: Array | None) -> Layout:
    axes = [axis for axis in range(x.ndim) if x.shape[axis] != 1]
    reduced = [axis for axis in axes if axis in spec.axes]
    kept = [axis for axis in axes if axis not in spec.axes]
    shared = [axis for axis in kept if mask is None or mask.shape[axis] == 1]
    # The channels are the last unbroken run of axes that share a mask.
    channels = shared[-1:]
    while channels and (before := [a for a in axes if a < channels[0]]) and before[-1] in shared:
        channels.insert(0, before[-1])
    groups = [axis for axis in kept if axis not in channels]
    inner = [axis for axis in reduced if channels and axis > channels[-1]]
    outer = [axis for axis in reduced if axis not in inner]
    return Layout(tuple(groups), tuple(outer), tuple(channels), tuple(inner))
