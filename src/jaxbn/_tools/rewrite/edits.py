"""What `swap` and `freeze` do to the call of a layer. They are values, so traces can be reused."""

import dataclasses
from typing import Any

import jax

from jaxbn._core import conventions
from jaxbn._core.options import Options
from jaxbn._layers.shared import Call


@dataclasses.dataclass(frozen=True)
class Freeze:
    statistics_only: bool

    def __call__(self, call: Call) -> Call:
        params = call.params if self.statistics_only else jax.lax.stop_gradient(call.params)
        return call._replace(params=params, train=False, frozen=True)


@dataclasses.dataclass(frozen=True)
class Swap:
    changes: dict[str, Any]

    def __post_init__(self) -> None:
        if unknown := [name for name in self.changes if name not in Options._fields]:
            raise TypeError(f"swap has no option {unknown[0]!r}; it takes {Options._fields}.")
        conventions.lookup(self.changes.get("convention", "flax"))

    def jaxbn_parts(self) -> tuple[Any, ...]:
        return tuple(self.changes.items())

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
