"""A traced program as one graph of values, through `jit`, `remat`, `scan` and `cond`."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend import core

# Each gives the results of its inner program, and so do its derivatives.
CALLS = ("jit", "closed_call", "checkpoint", "remat2")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
# Each leaves the values of its first operand as they are, but for rounding and their places.
MOVES = (
    "broadcast_in_dim", "convert_element_type", "copy", "iteration", "name", "pvary", "reshape",
    "reshard", "rev", "sharding_constraint", "squeeze", "stop_gradient", "transpose",
)  # fmt: skip
PROGRAMS = (core.Jaxpr, core.ClosedJaxpr)


@dataclasses.dataclass(eq=False)
class Node:
    """A value. `op` is a primitive's name, "variable", "iteration" or "opaque"."""

    op: str
    operands: Sequence["Node"] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    aval: Any = None
    primitive: Any = None
    # Those that a result depends on, once for each time that they read it.
    readers: list["Node"] = dataclasses.field(default_factory=list)
    array: Any = None  # in a program that is running, the value itself
    step: Any = None  # in a `Replay`, what makes it

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)


@dataclasses.dataclass(eq=False)
class Loop:
    length: int


@dataclasses.dataclass
class Graph:
    """Grows by one step of a program at a time. It sees through the primitives in `calls`."""

    calls: Sequence[str]
    found: list[Node] = dataclasses.field(default_factory=list)  # operands first
    roots: list[Node] = dataclasses.field(default_factory=list)  # what must be computed

    def add(self, *fields: Any) -> Node:
        self.found.append(Node(*fields))
        return self.found[-1]

    def opaque(self, operands: Sequence[Node], aval: Any = None) -> Node:
        return self.add("opaque", operands, {}, aval)

    def walk(self, jaxpr: Any, arguments: Sequence[Node]) -> list[Node]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Node:
            is_known = not isinstance(atom, core.Literal) and atom in values
            return values[atom] if is_known else self.opaque((), atom.aval)

        for step in jaxpr.eqns:
            operands, avals = [*map(read, step.invars)], [v.aval for v in step.outvars]
            results = self.follow(step.primitive, step.params, operands, avals)
            if step.effects and step.primitive.name not in (*self.calls, "cond", "scan"):
                self.roots.append(self.opaque(operands))
            values.update(zip(step.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def follow(
        self, primitive: Any, params: Any, operands: list[Node], avals: Sequence[Any]
    ) -> list[Node]:
        """The results of one step, which have these types."""
        op, inner = primitive.name, list(core.jaxprs_in_params(params))
        if op in self.calls and inner and len(inner[0].invars) == len(operands):
            return self.walk(inner[0], operands)
        if op == "cond":
            ends = zip(*(self.walk(branch, operands[1:]) for branch in inner), strict=True)
            return [self.opaque((operands[0], *e), a) for e, a in zip(ends, avals, strict=True)]
        if op == "scan":
            return self._follow_scan(Loop(params["length"]), inner[0], operands, avals)
        return [self.add(op, operands, params, aval, primitive) for aval in avals]

    def _follow_scan(
        self, loop: Loop, body: Any, operands: list[Node], avals: Sequence[Any]
    ) -> list[Node]:
        first, whole = carry_of(body, [node.aval for node in operands], avals)
        arguments, carried = operands[:first], whole - first
        for index, variable in list(enumerate(body.invars))[len(arguments) :]:
            op = "opaque" if index < whole else "iteration"
            arguments.append(self.add(op, [operands[index]], {"loop": loop}, variable.aval))
        ends = self.walk(body, arguments)
        self.roots.append(self.opaque([*arguments[first:whole], *ends[:carried]]))
        return [self.opaque([end], aval) for end, aval in zip(ends, avals, strict=True)]


def carry_of(body: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[int, int]:
    """Where the carry starts and ends among the operands of a `scan`, from their types.

    The operands are constants, the carry and stacks; the results the carry and stacks.
    """
    carried = sum(a.shape == v.aval.shape for a, v in zip(results, body.outvars, strict=True))
    whole = sum(a.shape == v.aval.shape for a, v in zip(operands, body.invars, strict=True))
    return whole - carried, whole


def equations(program: Any) -> Iterator[Any]:
    """At any depth."""
    for equation in program.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def nodes(program: core.Jaxpr, paths: Iterable[Any] = (), keep: str | None = None) -> list[Node]:
    """Every value that the results or the effects depend on, operands first.

    Only values count here, not derivatives. `paths` name the first arguments. A value whose name
    starts with `keep` counts as a result.
    """
    graph, names = Graph(CALLS + CUSTOM_CALLS), iter(paths)
    inputs = [
        graph.add("variable", (), {"path": next(names, None)}, v.aval) for v in program.invars
    ]
    results = graph.opaque(graph.walk(program, inputs))
    named = [n for n in graph.found if keep and str(n.params.get("name")).startswith(keep)]
    live = {results, *graph.roots, *named}
    for node in reversed(graph.found):
        if node in live:
            live.update(node.operands)
            for operand in node.operands:
                operand.readers.append(node)
    return [node for node in graph.found if node in live]
