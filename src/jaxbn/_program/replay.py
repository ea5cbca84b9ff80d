"""Runs a traced program again, step by step, so that some steps can be replaced."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from jaxbn._program.graph import Node


@dataclasses.dataclass(eq=False)
class Step:
    equation: Any
    operands: list[Node]
    results: list[Node]
    position: int
    scope: Any  # the names of the modules and scopes around it
    done: bool = False

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """That in which it was traced, so that profiles and errors point at the user's code."""
        scope = source_info_util.current_name_stack() + self.scope
        with (
            source_info_util.user_context(self.equation.source_info.traceback, name_stack=scope),
            self.equation.ctx.manager,
        ):
            yield

    def finish(self, arrays: Sequence[Any]) -> None:
        for node, array in zip(self.results, arrays, strict=True):
            node.array = array
        self.done = True


class Replay:
    """The steps that the results or the effects need, in order, with each plain `jit` opened.

    A node's readers are nodes: the result of the reading step, or an opaque one if it has several.
    """

    def __init__(self, program: Any, arguments: Sequence[Node]) -> None:
        self.steps: list[Step] = []
        self.results = self._open(program, arguments, source_info_util.new_name_stack())
        for node in self.results:
            node.readers.append(Node("opaque"))
        for step in reversed(self.steps):
            # One without results is there for what a transformation makes of it.
            is_unread = step.results and not any(node.readers for node in step.results)
            step.done = bool(is_unread and not step.equation.effects)
            reader = step.results[0] if len(step.results) == 1 else Node("opaque")
            for operand in () if step.done else step.operands:
                operand.readers.append(reader)
        self.steps = [step for step in self.steps if not step.done]

    def _open(self, program: Any, arguments: Sequence[Node], scope: Any) -> list[Node]:
        jaxpr = getattr(program, "jaxpr", program)
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            nodes[variable] = Node("constant", aval=variable.aval, array=value)

        def read(atom: Any) -> Node:
            is_literal = isinstance(atom, core.Literal)
            return Node("constant", aval=atom.aval, array=atom.val) if is_literal else nodes[atom]

        for equation in jaxpr.eqns:
            primitive, params = equation.primitive, equation.params
            operands, inner = [*map(read, equation.invars)], scope + equation.source_info.name_stack
            if primitive.name == "jit" and _is_plain(params):
                results = self._open(params["jaxpr"], operands, inner)
            else:
                step = Step(equation, operands, [], len(self.steps), inner)
                step.results = results = [
                    Node(primitive.name, operands, params, variable.aval, primitive, step=step)
                    for variable in equation.outvars
                ]
                self.steps.append(step)
            nodes.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]


def bind(equation: Any, arrays: Sequence[Any], params: Any) -> list[Any]:
    primitive = equation.primitive
    result = primitive.bind(*arrays, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def needed_for(node: Node, may_move: Callable[[Step], bool]) -> list[Step] | None:
    """The steps still to be run for this value, in order, if all may be run ahead of their turn."""
    found: set[Step] = set()
    waiting = [node]
    while waiting:
        step = waiting.pop().step
        if step and not step.done and step not in found:
            if step.equation.effects or not may_move(step):
                return None
            found.add(step)
            waiting += step.operands
    return sorted(found, key=lambda step: step.position)


def _is_plain(params: Any) -> bool:
    """Whether a `jit` does nothing but call its program."""
    placed = (*params["in_shardings"], *params["out_shardings"])
    return not (
        any(isinstance(sharding, jax.sharding.Sharding) for sharding in placed)
        or any((*params["in_layouts"], *params["out_layouts"]))
        or params["compiler_options_kvs"]
    )
