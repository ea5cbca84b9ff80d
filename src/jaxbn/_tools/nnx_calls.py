"""Carries the NNX objects among a call's arguments into a trace, and their changes back out.

`nnx.jit` writes every variable back, which fails for a model that the caller may only read.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxbn._tools import containers

_TAG = "jaxbn.fuse"


def is_nnx(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # some pairs of jax and flax cannot import it
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def models_in(value: Any) -> list[Any]:
    return containers.found(value, is_nnx) if "flax.nnx" in sys.modules else []


def through(run: Callable[[Callable[[], Any]], Any], call: Any) -> Any:
    """`run(call)`, where `run` calls its argument in a trace of its own. `call` is a partial."""
    nnx, models = sys.modules["flax.nnx"], models_in(call)

    def nodes(root: Any) -> list[Any]:
        return [node for _, node in nnx.iter_graph(root) if is_nnx(node)]

    def inside() -> tuple[Any, Any, Any]:
        with nnx.merge_context(_TAG, True) as context:
            copies = context.merge(graph, jax.tree.map(lambda array: array, state))
        structure, before = nnx.graphdef(copies), _values(nnx, copies)
        given = nodes(copies)  # holding them keeps their ids unique
        places = {id(node): index for index, node in enumerate(given)}
        result = containers.replaced(call, is_nnx, copies)()

        returned = models_in(result)
        new = [node for node in returned if id(node) not in places]
        holes = (_Hole(places.get(id(node))) for node in returned)
        result = containers.replaced(result, is_nnx, holes)
        if nnx.graphdef(copies) != structure or any(id(node) in places for node in nodes(new)):
            with nnx.split_context(_TAG) as context:
                return result, None, context.split((copies, new))
        now = dict(nnx.to_flat_state(nnx.state(copies)))
        changed = [
            path for path, value in _values(nnx, copies).items() if value is not before[path]
        ]
        return result, nnx.from_flat_state({path: now[path] for path in changed}), nnx.split(new)

    originals = nodes(models)
    with nnx.update_context(_TAG):
        with nnx.split_context(_TAG) as context:
            graph, state = context.split(models)
        result, changes, parts = run(inside)
        if changes is None:  # a model has other attributes now, or is a part of a new one
            with nnx.merge_context(_TAG, False) as context:
                new = iter(context.merge(*parts)[1])
        else:
            nnx.update(models, changes)
            new = iter(nnx.merge(*parts))
    places = [hole.place for hole in containers.found(result, _is_hole)]
    returned = (next(new) if place is None else originals[place] for place in places)
    return containers.replaced(result, _is_hole, returned)


@dataclasses.dataclass
class _Hole:
    """Stands in a result for one of the objects that were given, or for a new one."""

    place: int | None


def _is_hole(value: Any) -> bool:
    return isinstance(value, _Hole)


def _values(nnx: Any, models: Any) -> dict[Any, Any]:
    return {
        path: leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf
        for path, leaf in nnx.to_flat_state(nnx.state(models))
    }
