"""Replaces the steps of one primitive, at any depth of `jit`, `remat`, `scan` and the like.

An inner program is traced again with the same signature, so what holds it needs no rule of its own.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxbn._program import graph, replay
from jaxbn._program.graph import Node
from jaxbn._program.recording import StandIn
from jaxbn._program.replay import Step

# Runs a step, and any others that it takes over. It gets the way to run a step as written.
Replace = Callable[[Step, Callable[[Step], None]], None]


class Splicer:
    """`replacer()` is called once for each program. Unless `reuses`, none is remembered."""

    def __init__(
        self, primitive: core.Primitive, replacer: Callable[[], Replace], reuses: bool = True
    ) -> None:
        self._primitive, self._replacer, self._reuses = primitive, replacer, reuses
        self._holding: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._spliced: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def applied(self) -> Any:
        """A context in which each program that is called is spliced first. All else is as ever."""
        return _Splicing(self).current()

    def params(self, params: Any, operands: Sequence[Node]) -> Any:
        """The parameters of a step, with their programs spliced."""

        def spliced(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(spliced, value))
            if not self._holds(value):
                return value
            if not self._reuses or value not in self._spliced:
                self._spliced[value] = self._traced(value, operands)
            return self._spliced[value]

        return {name: spliced(value) for name, value in params.items()}

    def _holds(self, program: Any) -> bool:
        if not isinstance(program, graph.PROGRAMS):
            return False
        if program not in self._holding:
            self._holding[program] = any(
                equation.primitive is self._primitive
                or any(map(self._holds, core.jaxprs_in_params(equation.params)))
                for equation in program.eqns
            )
        return self._holding[program]

    def _traced(self, program: Any, operands: Sequence[Node]) -> Any:
        jaxpr = getattr(program, "jaxpr", program)
        run: Any = functools.partial(self._run, program, operands)
        avals = [variable.aval for variable in jaxpr.invars]
        traced = jax.make_jaxpr(run)(*avals)
        # Not every step can hold a program with constants.
        if traced.consts and not jaxpr.constvars:
            traced = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(traced)))(*avals)
        inner = traced.jaxpr.replace(debug_info=jaxpr.debug_info)
        return inner if isinstance(program, core.Jaxpr) else core.ClosedJaxpr(inner, traced.consts)

    def _run(self, program: Any, operands: Sequence[Node], *arrays: Any) -> list[Any]:
        # Counted from the end, a step's operands are its program's arguments.
        outer: list[Any] = [*[None] * len(arrays), *operands][len(operands) :]
        arguments = [
            Node("argument", [source] if source else [], aval=jax.typeof(array), array=array)
            for source, array in zip(outer, arrays, strict=True)
        ]
        steps, replace = replay.Replay(program, arguments), self._replacer()
        for step in steps.steps:
            if step.equation.primitive is self._primitive:
                with step.equation.ctx.manager:
                    replace(step, self._as_written)
            elif not step.done:
                self._as_written(step)
        return [node.array for node in steps.results]

    def _as_written(self, step: Step) -> None:
        equation, params = step.equation, step.equation.params
        with step.context():
            if equation.primitive.name == "shard_map" and self._holds(params["jaxpr"]):
                params = {**params, "jaxpr": self._on_entry(params["jaxpr"], step.operands)}
            else:
                params = self.params(params, step.operands)
            step.finish(replay.bind(equation, [node.array for node in step.operands], params))

    def _on_entry(self, jaxpr: Any, operands: Sequence[Node]) -> Any:
        """Only `shard_map` can set up its axes. It evaluates its program, and so splices this."""
        run, results = functools.partial(self._run, jaxpr, operands), jaxpr.outvars
        results = [core.Var(result.aval) for result in results]
        call = core.new_jaxpr_eqn(jaxpr.invars, results, _CALL, {"run": run}, core.no_effects)
        return jaxpr.replace(eqns=[call], outvars=results, effects=core.no_effects)


class _Splicing(StandIn):
    def __init__(self, splicer: Splicer) -> None:
        self._splicer = splicer

    def process_primitive(self, primitive: Any, arguments: Any, params: Any, /) -> Any:
        if any(core.jaxprs_in_params(params)):
            with core.set_current_trace(self.trace):
                params = self._splicer.params(params, [Node("opaque", array=a) for a in arguments])
        return self.trace.process_primitive(primitive, arguments, params)


class _Call(core.Primitive):
    multiple_results = True

    def bind(self, *arrays: Any, **params: Any) -> Any:
        return params["run"](*arrays)


_CALL = _Call("call")
