"""Records the graph of a call while it runs.

`jax.make_jaxpr` cannot serve: a layer may draw keys, sow or update its variables, which must happen
once and in the caller's trace. So each primitive goes to that trace as always, and is noted.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxbn._passes.types import is_transformed
from jaxbn._program import graph
from jaxbn._program.graph import Node


class StandIn:
    """Stands in for the current trace, to see each primitive on its way there."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trace, name)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with core.take_current_trace() as trace:
            self.trace = trace
        with core.set_current_trace(self):
            yield


class _Recorder(StandIn):
    """What has a custom derivative goes by unnoted, and so stays opaque."""

    def __init__(self) -> None:
        self._graph = graph.Graph(graph.CALLS)
        self._nodes: dict[int, tuple[Any, Node]] = {}  # holding each array keeps its id unique

    def process_primitive(self, primitive: Any, arguments: Any, params: Any, /) -> Any:
        operands, params_given = [*map(self.node_of, arguments)], dict(params)
        result = self.trace.process_primitive(primitive, arguments, params)
        arrays = result if primitive.multiple_results else [result]
        nodes = self._graph.follow(primitive, params_given, operands, [*map(jax.typeof, arrays)])
        for array, node in zip(arrays, nodes, strict=True):
            self._nodes.setdefault(id(array), (array, node))
            node.array = array if node.array is None else node.array
        return result

    def node_of(self, array: Any) -> Node:
        if id(array) not in self._nodes:
            self._nodes[id(array)] = array, Node("opaque", aval=jax.typeof(array), array=array)
        return self._nodes[id(array)][1]


def record(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Node | None]:
    """The function's result, and its node if it is a traced array."""
    if not is_transformed():
        return function(*arguments), None
    recorder = _Recorder()
    with recorder.current():
        result = function(*arguments)
    return result, recorder.node_of(result) if isinstance(result, jax.core.Tracer) else None
