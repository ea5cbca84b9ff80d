"""Steps into the layers of an unedited linen model."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jax import Array

from jaxbn import _checks, _layer
from jaxbn._linen import BatchNorm
from jaxbn._tools.trees import Variables

Forward = Callable[[Variables, Any], Any]

NO_LAYER = (
    "forward calls no batch-norm layer; it must apply a linen model that has jaxbn.BatchNorm or "
    "flax.linen.BatchNorm layers."
)


class Call(NamedTuple):
    """A call of a layer of one of the `_KINDS`."""

    layer: Any
    kind: type
    arguments: dict[str, Any]

    @property
    def is_batch_norm(self) -> bool:
        return self.kind in (BatchNorm, nn.BatchNorm)

    @property
    def train(self) -> bool | Array:
        name = "use_running_average"
        return _layer.is_training(
            nn.merge_param(name, getattr(self.layer, name), self.arguments.get(name))
        )

    def stored(self, collection: str, *names: str) -> dict[str, Array]:
        present = [name for name in names if self.layer.has_variable(collection, name)]
        return {name: nn.meta.unbox(self.layer.get_variable(collection, name)) for name in present}

    @property
    def params(self) -> dict[str, Array]:
        used = [name for name in _checks.PARAM_KEYS if getattr(self.layer, f"use_{name}")]
        return self._required("params", used)

    @property
    def state(self) -> dict[str, Array]:
        return self._required("batch_stats", ["mean", "var"]) | self.stored("batch_stats", "count")

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords of `batch_norm` that do what this call does."""
        mask = self.arguments.get("mask")
        if self.kind is nn.BatchNorm and mask is not None:  # Flax takes any mask that broadcasts
            mask = jax.lax.broadcast_to_rank(_checks.array("mask", mask), self.arguments["x"].ndim)
            mask = mask.astype(bool)
        return _layer.settings(self.layer, own=self.kind is BatchNorm) | {"mask": mask}

    def _required(self, collection: str, names: list[str]) -> dict[str, Array]:
        found = self.stored(collection, *names)
        if len(found) < len(names):
            raise ValueError(
                f"variables[{collection!r}] lacks the {' and '.join(names)} of the layer "
                f"at {self.layer.path}; pass all of the model's variables."
            )
        return found


# Gets a call, and a function that runs it as it would have run.
Handler = Callable[[Call, Callable[[], Array]], Array]

_KINDS = (BatchNorm, nn.BatchNorm, nn.Dense, nn.Conv, nn.ConvTranspose)
_handlers: contextvars.ContextVar[tuple[Handler, ...]] = contextvars.ContextVar(
    "handlers", default=()
)


@functools.cache
def _trace_key() -> Any:
    return jax.make_user_context(())


def intercepted(forward: Forward, handler: Handler) -> Callable[..., Any]:
    """`forward`, with its layers' calls handed to `handler`. The innermost tool comes first."""
    if not callable(forward) or isinstance(forward, nn.Module):
        raise TypeError(
            "forward must be a function (variables, batch) around model.apply, "
            f"got {type(forward).__name__}."
        )
    trace_key, token = _trace_key(), object()

    @contextlib.contextmanager
    def installed() -> Iterator[None]:
        outer = _handlers.get()
        reset = _handlers.set((*outer, handler))
        try:
            # A jit inside forward must not share its traces with plain calls.
            with (
                trace_key((*trace_key.value, token)),
                contextlib.nullcontext() if outer else nn.intercept_methods(_dispatch),
            ):
                yield
        finally:
            _handlers.reset(reset)

    def run(*args: Any, **kwargs: Any) -> Any:
        with installed():
            return forward(*args, **kwargs)

    return run


def _dispatch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer, function = context.module, inspect.unwrap(context.orig_method.func)
    proceed = functools.partial(method, *args, **kwargs)
    for kind in _KINDS:
        # Comparing functions passes over a subclass's own __call__, and catches its super call.
        if isinstance(layer, kind) and function is inspect.unwrap(kind.__call__):
            if not layer.is_initializing():
                call = Call(
                    layer, kind, inspect.signature(function).bind(layer, *args, **kwargs).arguments
                )
                for handler in _handlers.get():
                    proceed = functools.partial(handler, call, proceed)
            break
    return proceed()
