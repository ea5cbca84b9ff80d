"""Gets values out of a traced program, from any depth, without a change to what it returns.

Code inside asks `places(array)` where in the arguments an array comes from, and hands `sow` a row
for each place. `harvest` runs the program again. Beside each argument it moves an array of numbers
through the same slices, reshapes, loops and shards, and it makes the rows further results.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching

from jaxbn._passes import sharding
from jaxbn._passes.types import promoted
from jaxbn._program import graph, replay

NOWHERE = -1
# The operands whose values each primitive only moves.
_MOVED = {
    **dict.fromkeys((*graph.MOVES, "all_gather", "dynamic_slice", "gather", "slice"), slice(1)),
    **dict.fromkeys(("split", "unstack"), slice(1)),
    **dict.fromkeys(("concatenate", "device_put", "optimization_barrier", "stack"), slice(None)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}


class Rows(NamedTuple):
    places: Array  # (n,), with repeats
    values: Array  # (n, columns)


class _Value(NamedTuple):
    array: Any
    places: Array | None = None


def places(array: Array) -> Array:
    """For each element, its number among all elements of the arguments, or `NOWHERE`."""
    return _places.bind(jax.lax.stop_gradient(array))


def sow(y: Array, rows: Rows, whole: Array, note: Hashable) -> Array:
    """Returns y, which keeps this step alive. No `vmap` may map `whole` and not the places."""
    return _sow.bind(y, *jax.lax.stop_gradient((*rows, whole)), note=note)


def harvest(
    function: Callable[..., Any], arguments: Sequence[Array], merge: Callable[[Rows, int], Array]
) -> tuple[Any, Array | None, set[Any]]:
    """The function's result, a table with a row for each place, and the notes of what has places.

    The table is None if nothing is sown. `merge(rows, count)` makes such a table of any rows, and
    a row of zeros must count for nothing.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    starts = [0, *itertools.accumulate(array.size for array in arguments)]
    values = [
        _Value(a, sharding.shard_like(start + jnp.arange(a.size, dtype="i4").reshape(a.shape), a))
        for start, a in zip(starts, arguments, strict=False)
    ]
    sown = [step.invars[2].aval for step in graph.equations(program) if step.primitive is _sow]
    if not sown:
        return None, None, set()
    blank = jnp.zeros((starts[-1], sown[0].shape[-1]), promoted(*(aval.dtype for aval in sown)))
    harvester = _Harvester(blank, merge, set())
    results, rows = harvester.run(program, values)
    return (
        jax.tree.unflatten(jax.tree.structure(shapes), _arrays(results)),
        harvester.table(rows),
        harvester.notes,
    )


_Harvest = tuple[list[_Value], list[Rows]]


class _Harvester(NamedTuple):
    blank: Array
    merge: Callable[[Rows, int], Array]
    notes: set[Any]
    varying: frozenset[Any] = frozenset()  # the axes of checked `shard_map`s, which all rows have

    def table(self, rows: list[Rows]) -> Array:
        if not rows:
            return sharding.vary(self.blank, self.varying)
        at, values = zip(*rows, strict=True)
        joined = Rows(jnp.concatenate(at), jnp.concatenate(values, dtype=self.blank.dtype))
        return self.merge(joined, len(self.blank))

    def rows_of(self, table: Array) -> Rows:
        return Rows(sharding.vary(jnp.arange(len(table), dtype="i4"), self.varying), table)

    def run(self, program: Any, arguments: Sequence[_Value]) -> _Harvest:
        jaxpr, rows = getattr(program, "jaxpr", program), []
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(
            zip(jaxpr.constvars, map(_Value, getattr(program, "consts", ())), strict=True)
        )

        def read(atom: Any) -> _Value:
            return _Value(atom.val) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                results, sown = self._step(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
            rows += sown
        return [*map(read, jaxpr.outvars)], rows

    def _step(self, equation: Any, operands: list[_Value]) -> _Harvest:
        name, params, arrays = equation.primitive.name, equation.params, _arrays(operands)
        if equation.primitive is _places:
            return [_Value(_placed(operands[0]).places, operands[0].places)], []
        if equation.primitive is _sow:
            self.notes.update([params["note"]] * (operands[1].places is not None))
            return operands[:1], [self._once(_flat(Rows(*arrays[1:3])))]
        inner = [value for value in params.values() if isinstance(value, graph.PROGRAMS)]
        sows = any(
            step.primitive in (_places, _sow)
            for program in core.jaxprs_in_params(params)
            for step in graph.equations(program)
        )
        if sows or any(operand.places is not None for operand in operands):
            if name in graph.CALLS + graph.CUSTOM_CALLS and inner:
                results, rows = self.run(inner[0], operands)
                # A checkpoint's backward pass repeats its forward pass.
                return results, [] if params.get("differentiated") else rows
            if name in ("cond", "scan", "shard_map", "while"):
                return getattr(self, f"_{name}")(equation, operands)
            if sows:
                raise NotImplementedError(
                    f"A batch-norm layer runs inside `{name}`, where it cannot be measured; call "
                    "the model outside it."
                )
        results = replay.bind(equation, arrays, params)
        return [*map(_Value, results, _moved_places(equation, operands))], []

    def _once(self, rows: Rows) -> Rows:
        """Devices that have the same rows would each add them."""
        at = rows.places
        for axis in self.varying - sharding.varying_axes(rows):
            at = jnp.where(jax.lax.axis_index(axis) == 0, at, NOWHERE)
        return sharding.vary(rows._replace(places=at), self.varying)

    def _cond(self, equation: Any, operands: list[_Value]) -> _Harvest:
        def branch(program: Any) -> Any:
            results, rows = self.run(program, operands[1:])
            return [*map(_placed, results)], self.table(rows)

        branches = [functools.partial(branch, each) for each in equation.params["branches"]]
        if platforms := equation.params.get("branches_platforms"):
            named = zip(platforms, branches, strict=True)
            by_platform = {name: f for names, f in named for name in names or ["default"]}
            results, table = jax.lax.platform_dependent(**by_platform)
        else:
            results, table = jax.lax.switch(operands[0].array, branches)
        return results, [self.rows_of(table)]

    def _scan(self, equation: Any, operands: list[_Value]) -> _Harvest:
        params = equation.params
        types = ([v.aval for v in each] for each in (equation.invars, equation.outvars))
        first, last = graph.carry_of(params["jaxpr"].jaxpr, *types)

        def body(carry: list[_Value], sliced: list[_Value]) -> Any:
            results, rows = self.run(params["jaxpr"], [*operands[:first], *carry, *sliced])
            return [*map(_like, carry, results)], (results[len(carry) :], rows)

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, (stacks, rows) = jax.lax.scan(body, operands[first:last], operands[last:], **options)
        return [*carry, *stacks], [*map(_flat, rows)]

    def _while(self, equation: Any, operands: list[_Value]) -> _Harvest:
        params = equation.params
        first, last = itertools.accumulate((params["cond_nconsts"], params["body_nconsts"]))

        def test(carry: list[_Value]) -> _Harvest:
            return self.run(params["cond_jaxpr"], [*operands[:first], *carry])

        def body(both: Any) -> Any:
            carry, table = both
            results, rows = self.run(params["body_jaxpr"], [*operands[first:last], *carry])
            rows = [self.rows_of(table), *test(carry)[1], *rows]
            return [*map(_like, carry, results)], self.table(rows)

        start = operands[last:], self.table([])
        if equation.params["cond_jaxpr"].out_avals[0].shape:  # a `vmap` has mapped the test
            raise NotImplementedError(
                "A batch-norm layer runs in a while_loop whose length a vmap maps, where it cannot "
                "be measured; use scan with a mask."
            )
        carry, table = jax.lax.while_loop(lambda both: test(both[0])[0][0].array, body, start)
        return carry, [self.rows_of(table), *test(carry)[1]]

    def _shard_map(self, equation: Any, operands: list[_Value]) -> _Harvest:
        params = equation.params
        axes = params["newly_manual_axes"]
        inside = self._replace(varying=self.varying | axes) if params["check_vma"] else self

        def body(*values: _Value) -> Any:
            results, rows = inside.run(params["jaxpr"], values)
            return tuple(results), rows

        split = jax.P(tuple(name for name in params["mesh"].axis_names if name in axes))
        options = {name: params[name] for name in ("mesh", "in_specs", "check_vma")}
        results, rows = jax.shard_map(
            body, out_specs=(tuple(params["out_specs"]), split), axis_names=axes, **options
        )(*operands)
        return list(results), [*map(_flat, rows)]


def _arrays(values: Sequence[_Value]) -> list[Any]:
    return [value.array for value in values]


def _placed(value: _Value) -> _Value:
    if value.places is not None or not jnp.issubdtype(jax.typeof(value.array).dtype, jnp.inexact):
        return value
    return value._replace(places=jnp.full_like(value.array, NOWHERE, np.int32))


def _like(old: _Value, new: _Value) -> _Value:
    """A loop's carry keeps its tree."""
    return _Value(new.array) if old.places is None else _placed(new)


def _flat(rows: Rows) -> Rows:
    at, values = map(sharding.replicated, rows)
    return Rows(at.ravel(), values.reshape(at.size, values.shape[-1]))


def _moved_places(equation: Any, operands: list[_Value]) -> Iterator[Array | None]:
    name, params = equation.primitive.name, equation.params
    moved = _MOVED.get(name, slice(0))
    if all(operand.places is None for operand in operands[moved]):
        return itertools.repeat(None)
    if name == "convert_element_type":
        return iter([operands[0].places])
    arrays = _arrays(operands)
    arrays[moved] = [
        v.array if v.places is None else v.places for v in map(_placed, operands[moved])
    ]
    params = params | {"fill_value": NOWHERE} if name == "gather" else params
    return iter(replay.bind(equation, arrays, params))


def _sow_mapped(operands: Sequence[Array], dims: Sequence[Any], note: Any) -> tuple[Array, Any]:
    y, *rest = operands
    size = next(a.shape[dim] for a, dim in zip(operands, dims, strict=True) if dim is not None)
    if size > 1 and dims[1] is None and dims[3] is not None:
        raise ValueError(
            "forward maps a batch-norm layer over an axis that is not its axis_name, so each "
            "example would be a batch; give that vmap the name and the layer too, as jaxbn.swap "
            "does, or pass the whole batch."
        )
    if dims[1] is not None or dims[2] is not None:
        rest[:2] = (
            jax.lax.broadcast(a, [size]) if dim is None else jnp.moveaxis(a, dim, 0)
            for a, dim in zip(rest[:2], dims[1:3], strict=True)
        )
    return _sow.bind(y, *rest, note=note), dims[0]


_places = core.Primitive("jaxbn_places")
_places.def_abstract_eval(lambda array: array.update(dtype=np.dtype(np.int32), weak_type=False))
batching.defvectorized(_places)

_sow = core.Primitive("jaxbn_sow")
_sow.def_abstract_eval(lambda y, *rest, note: y)
ad.primitive_jvps[_sow] = lambda operands, tangents, **note: (
    _sow.bind(*operands, **note),
    tangents[0],
)
batching.primitive_batchers[_sow] = _sow_mapped
