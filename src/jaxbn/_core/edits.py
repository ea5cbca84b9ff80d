"""What `swap` and `freeze` do to the call of a layer. They are values, so traces can be reused."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxbn._core import conventions
from jaxbn._core.call import Call, Edit
from jaxbn._core.options import Options
from jaxbn._passes.types import is_traced


class CacheKey:
    """A cache's key: by equality as under `jit`, and by identity where there is no hash."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, _key_of(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, CacheKey) and self._key == other._key


def _key_of(value: Any) -> Any:
    if isinstance(value, jax.Array) and not (is_traced(value) or value.ndim):
        return value.dtype, value.item()
    if isinstance(value, tuple | list):
        return type(value), *map(_key_of, value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


class AsWritten:
    """It changes no call, but a `jit` keeps a trace of its own for it."""

    def __call__(self, call: Call) -> Call:
        return call


@dataclasses.dataclass(frozen=True)
class FilteredEdit:
    """An edit for the linen layers that `where` chooses. Its answers so far are its identity."""

    edit: Edit
    answers: frozenset[tuple[Any, bool]]
    may_share: bool  # whether some layer may run in the trace of another
    where: Callable[[Any], bool] = dataclasses.field(compare=False)

    def chooses(self, path: Any) -> bool:
        known = [answer for answer in (True, False) if (path, answer) in self.answers]
        return known[0] if known else path is not None and bool(self.where(path))

    def __call__(self, call: Call) -> Call:
        return self.edit(call) if self.chooses(call.path) else call


@dataclasses.dataclass(frozen=True)
class Freeze:
    statistics_only: bool

    def __call__(self, call: Call) -> Call:
        params = call.params if self.statistics_only else jax.lax.stop_gradient(call.params)
        return call._replace(params=params, train=False, frozen=True)


class Swap(CacheKey):
    def __init__(self, changes: dict[str, Any]) -> None:
        if unknown := [name for name in changes if name not in Options._fields]:
            raise TypeError(f"swap has no option {unknown[0]!r}; it takes {Options._fields}.")
        conventions.lookup(changes.get("convention", "flax"))
        super().__init__(tuple(changes.items()))
        self.changes = changes

    def __reduce__(self) -> Any:
        return Swap, (self.changes,)

    def __call__(self, call: Call) -> Call:
        return call._replace(options=self.applied_to(call.options))

    def applied_to(self, own: Options) -> Options:
        old = conventions.lookup(own.convention)
        new = conventions.lookup(self.changes.get("convention", own.convention))
        # Under another convention the layer's own momentum and epsilon keep their meaning.
        momentum = old.momentum_for(own.momentum)
        if old.momentum_weighs_new != new.momentum_weighs_new and not isinstance(momentum, str):
            momentum = 1 - momentum
        own = own._replace(momentum=momentum, epsilon=old.epsilon_for(own.epsilon))
        return own._replace(**self.changes)
