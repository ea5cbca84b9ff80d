"""Measures the input of every batch-norm layer over a data set."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn._core.edits import CacheKey
from jaxbn._passes.types import is_traced
from jaxbn._program import graph
from jaxbn._program.harvest import harvest
from jaxbn._tools.measure import batches as loader
from jaxbn._tools.measure import observer, tally
from jaxbn._tools.measure.tally import Tally
from jaxbn._tools.rewrite import intercept
from jaxbn._tools.variables import trees


class WithUpdates(NamedTuple):
    """A result of `forward` with new values of some variables, which the next batch then gets."""

    changes: dict[trees.Path, Array]


def survey(
    forward: Any, variables: Any, batches: Iterable[Any]
) -> tuple[dict[trees.Path, Tally], set[observer.CallInfo]]:
    """The tally of each layer in its channel shape, and the notes of their calls.

    Unless they are traced, the tallies are in float64 on the host, without layers that never ran.
    """
    means = {path: state["mean"] for path, state in trees.layers(variables).items()}
    notes: set[observer.CallInfo] = set()
    table: Any = _table(_compiled(CacheKey(forward)), variables, batches, notes)
    if not is_traced(table):
        table = trees.to_host(table).astype(np.promote_types(table.dtype, np.float64))
    tallies, start = {}, 0
    for path, mean in means.items():
        seen = Tally.of(table[start : start + mean.size].reshape(*mean.shape, -1))
        start += mean.size
        if is_traced(table) or seen.calls.any():
            tallies[path] = seen
    if not (tallies and notes):
        raise ValueError(
            "No batch-norm layer reads its running mean from variables; forward must pass them on "
            "as they are, or only cast, slice or reshape them."
        )
    return tallies, notes


def _table(visit: Any, variables: Any, batches: Any, notes: set[observer.CallInfo]) -> Array:
    model, arrays = loader.Structure.of(variables, jax.Array | np.ndarray)
    arrays, needs_text = [*map(jnp.asarray, arrays)], False

    def step(arrays: list[Array], batch: Any) -> tuple[list[Array], Array]:
        nonlocal needs_text
        structure, data = loader.split(batch)
        try:
            found = visit(
                model, structure if needs_text else structure.without_text(), arrays, data
            )
        except loader.NeedsTextError:
            needs_text, found = True, visit(model, structure, arrays, data)
        new, table, seen = found
        notes.update(seen)
        return [new.get(index, array) for index, array in enumerate(arrays)], table

    if loader.is_array(batches) and len(batches):
        structure, data = loader.split(batches[0])
        if _lacks_batch_axis(visit.trace(model, structure, arrays, data).jaxpr, data[0]):
            raise ValueError(loader.ONE_ARRAY)
        if is_traced(batches):  # or the program would grow with their number
            return tally.joined(jax.lax.scan(step, arrays, batches)[1])
    # Only tables of equally many batches are joined, so rounding does not grow with their number.
    waiting: list[Array] = []
    for count, batch in enumerate(loader.with_progress(batches), 1):
        arrays, table = step(arrays, batch)
        jax.block_until_ready(waiting[-1:])  # or batches would pile up before the device
        for _ in range((count & -count).bit_length() - 1):
            table = tally.joined([waiting.pop(), table])
        waiting.append(table)
    if not waiting:
        raise ValueError("batches is empty; give at least one batch (an iterator works only once).")
    return functools.reduce(lambda *both: tally.joined([*both]), waiting)


@functools.lru_cache(maxsize=8)
def _compiled(key: Any) -> Any:
    forward = key.value

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def visit(model: loader.Structure, structure: loader.Structure, arrays: Any, data: Any) -> Any:
        variables, batch = model.filled(arrays), structure.guarded().filled(data)
        means = {(*path, "mean"): state["mean"] for path, state in trees.layers(variables).items()}
        leaves, indices = trees.flat(variables), {id(a): index for index, a in enumerate(arrays)}

        def run(edit: observer.Measure, *own: Array) -> dict[int, Array]:
            with intercept.editing(edit):
                result = forward(trees.edited(variables, dict(zip(means, own, strict=True))), batch)
            changes = result.changes if isinstance(result, WithUpdates) else {}
            return {indices[id(leaves[path])]: array for path, array in changes.items()}

        def measured(edit: observer.Measure) -> Any:
            return harvest(functools.partial(run, edit), list(means.values()), tally.merged)

        advanced, table, notes = measured(observer.Measure())
        if table is None:
            raise ValueError(trees.NO_LAYER)
        if outer := {name for note in notes for name in note.axis_names if observer.is_bound(name)}:
            advanced, table, notes = measured(observer.Measure(frozenset(outer)))
        return advanced, table, list(notes)

    return visit


def _lacks_batch_axis(program: Any, entry: Array) -> bool:
    """Flax's convolutions take an example without a batch axis, as a batch of one."""
    sizes = {
        step.invars[0].aval.shape[step.params["dimension_numbers"].lhs_spec[0]]
        for step in graph.equations(program)
        if step.primitive.name == "conv_general_dilated"
    }
    return sizes == {1} and np.shape(entry)[:1] != (1,)
