"""The table of backends: who can run the four passes over x, and when each is chosen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxbn._passes import native, xla
from jaxbn._passes.types import Primals, Spec


class Backend(NamedTuple):
    """One way to run the passes. `tests/passes/test_backends.py` is the contract."""

    passes: Any  # has `moments`, `normalize`, `gradient_sums` and `input_gradient`, as `xla` does
    # Each of these two gives the reason why it cannot serve a call, or None.
    refuses_type: Callable[[np.dtype], str | None] = lambda dtype: None
    refuses_target: Callable[[Spec], str | None] = lambda spec: None
    is_faster: Callable[[Spec, Array, Array | None], bool] = lambda spec, x, mask: True
    load_error: Callable[[], str | None] = lambda: None  # why it is missing from this installation
    multiplies_half: Callable[[], bool] = lambda: False  # whether it sees bfloat16 instructions


# "auto" takes the first that can serve a call and is faster than those after it.
BACKENDS = {
    "native": Backend(
        native, native.refuses_type, native.refuses_target, native.is_faster, native.load_error,
        native.multiplies_bfloat16,
    ),
    "xla": Backend(xla),
}  # fmt: skip


def chosen(name: str) -> Callable[..., Any]:
    """The pass of this name in the backend that a call gets. Only lowering can tell which."""

    def run(spec: Spec, *arguments: Any) -> Any:
        x, mask = arguments[0][:2] if isinstance(arguments[0], Primals) else arguments
        return getattr(_choose(spec, x, mask).passes, name)(spec, *arguments)

    return run


def excludes_xla(implementation: str) -> bool:
    return implementation not in ("auto", "xla")


def multiplies_half(spec: Spec) -> bool:
    """Whether the device has instructions for bfloat16 products.

    The CPU compiler would emulate them, at half the speed of float32, and does not tell.
    """
    if not spec.on_cpu:
        return True
    allowed = (b for name, b in BACKENDS.items() if spec.implementation in ("auto", name))
    return not spec.exported and any(backend.multiplies_half() for backend in allowed)


def _choose(spec: Spec, x: Array, mask: Array | None) -> Backend:
    def obstacle(backend: Backend) -> str | None:
        return backend.refuses_target(spec) or backend.refuses_type(x.dtype)

    if spec.implementation == "auto":
        return next(b for b in BACKENDS.values() if not obstacle(b) and b.is_faster(spec, x, mask))
    backend = BACKENDS[spec.implementation]
    if reason := obstacle(backend) or backend.load_error():
        raise ValueError(
            f'implementation="{spec.implementation}" cannot serve this call: {reason}. '
            'Use "auto" or "xla".'
        )
    return backend
