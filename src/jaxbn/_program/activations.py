"""Tells an activation by its steps and by the rules for its derivatives, never by its name."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxbn._passes.epilogue import IDENTITY, TABLE, Epilogue
from jaxbn._passes.types import is_traced
from jaxbn._program import replay
from jaxbn._program.graph import Node

# What a program computes from its arguments, as nested tuples, whatever their shape.
Formula = Hashable

_MOST_STEPS = 12
_KEEP_A_CONSTANT = ("broadcast_in_dim", "convert_element_type", "pvary", "reshard", "copy")


def after(y: Node) -> tuple[Epilogue, Node] | None:
    """The activation that is all that reads y, and its result."""
    formulas: dict[Node, Formula] = {y: 0}
    found, numbers = None, set()
    for _ in range(_MOST_STEPS):
        readers = {reader for node in formulas for reader in node.readers} - formulas.keys()
        node = min(readers, key=lambda n: n.step.position if n.step else np.inf, default=None)
        if not node or not node.step or node.shape != y.shape:
            break
        formulas[node] = formula = _formula(node, formulas, rules=2)
        if formula is None:
            break
        numbers |= {_constant(operand) for operand in node.operands} - {None}
        if all(set(inner.readers) <= formulas.keys() for inner in formulas if inner is not node):
            matches = (e for e in _candidates(numbers) if _known(e, y.aval.dtype) == formula)
            found = next(((epilogue, node) for epilogue in matches), found)
    return found


def _candidates(numbers: set[Any]) -> Iterator[Epilogue]:
    for name, entry in TABLE.items():
        if name != IDENTITY.name:
            parameters = filter(np.isfinite, numbers) if entry.parameter else [0.0]
            yield from (Epilogue(name, parameter) for parameter in parameters)


@functools.lru_cache(maxsize=256)
def _known(epilogue: Epilogue, dtype: np.dtype, rules: int = 2) -> Formula:
    program = jax.make_jaxpr(lambda y: epilogue.as_written(y))(jax.ShapeDtypeStruct((2,), dtype))
    return _formulas(program, rules)[0]


def _formulas(program: Any, rules: int) -> tuple[Formula, ...]:
    arguments = [Node("argument", aval=variable.aval) for variable in program.jaxpr.invars]
    steps = replay.Replay(program, arguments)
    formulas: dict[Node, Formula] = {node: index for index, node in enumerate(arguments)}
    for step in steps.steps:
        if step.equation.effects:
            return (None,)
        for node in step.results:
            formulas[node] = _formula(node, formulas, rules)
    return tuple(formulas.get(node) for node in steps.results)


def _formula(node: Node, formulas: dict[Node, Formula], rules: int) -> Formula:
    """None if it is not known. Custom derivatives count up to the order `rules`."""
    operands = [_operand(operand, formulas) for operand in node.operands]
    if None in operands or len(node.step.results) != 1:
        return None
    if node.op == "copy":
        return operands[0]
    if node.op == "custom_jvp_call":
        rule = _custom(node, rules) if len(operands) == 1 else None
        return rule and (rule, *operands)
    if any(core.jaxprs_in_params(node.params)):
        return None
    ordered = frozenset(operands) if node.op in ("add", "mul") else tuple(operands)
    return node.op, repr(sorted(node.params.items())), node.aval.dtype, ordered


def _custom(node: Node, rules: int) -> Formula:
    value, aval = _formulas(node.params["call_jaxpr"], 0), node.operands[0].aval
    if not rules:
        return value
    # A rule is the user's code, so it runs only where it could matter.
    if (value, 0) not in [_known(e, aval.dtype, 0) for e in _candidates(set())]:
        return None

    def call(y: Any) -> Sequence[Any]:
        return replay.bind(node.step.equation, [y], node.params)

    try:
        rule = jax.make_jaxpr(lambda y, dy: jax.jvp(call, (y,), (dy,)))(aval, aval)
    except Exception:  # the user meets it on taking a derivative, and not before
        return None
    return value, _formulas(rule, rules - 1)


def _operand(node: Node, formulas: dict[Node, Formula]) -> Formula:
    number = _constant(node)
    return formulas.get(node) if number is None else ("number", number)


def _constant(node: Node) -> float | None:
    """The value of every element, if the program fixes it."""
    if node.op in _KEEP_A_CONSTANT:
        value = _constant(node.operands[0])
    elif node.op == "constant" and not node.shape and not is_traced(node.array):
        value = node.array
    else:
        return None
    is_real = jax.numpy.issubdtype(node.aval.dtype, np.integer) or jax.numpy.issubdtype(
        node.aval.dtype, np.floating
    )
    return float(np.array(value).astype(node.aval.dtype)) if is_real and value is not None else None
