"""Measures the input of every batch-norm layer over a data set."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbn._layers import shared
from jaxbn._program import graph
from jaxbn._tools.measure import batches as loader
from jaxbn._tools.measure import probe
from jaxbn._tools.measure.tally import Tally
from jaxbn._tools.rewrite import keys
from jaxbn._tools.variables import trees


class Survey(NamedTuple):
    slots: dict[trees.Path, np.ndarray]  # of the layers that were measured
    unmeasured: list[trees.Path]
    tally: Tally


def survey(forward: trees.Forward, variables: trees.Variables, batches: Iterable[Any]) -> Survey:
    """Runs `forward`, whose layers have the edit `probe.measure`, on each batch."""
    slots, visit = _slots(variables), _compiled(keys.Keyed.of(forward))
    tally = Tally(sum(numbers.size for numbers in slots.values()))
    variables, count, shared_by_processes = jax.tree.map(jnp.asarray, variables), 0, False
    one_array, needs_text = loader.is_array(batches), False
    if one_array and loader.look_like_images(batches):
        raise ValueError(loader.ONE_ARRAY)
    for count, batch in enumerate(loader.with_progress(batches), 1):
        layout, arrays = loader.split(batch)
        if count == 1 and one_array and _lacks_batch_axis(visit, layout, variables, arrays):
            raise ValueError(loader.ONE_ARRAY)
        shared_by_processes |= not all(
            getattr(leaf, "is_fully_addressable", True)
            for leaf in jax.tree.leaves((variables, arrays))
        )
        with probe.recording(tally):
            try:
                visit(layout if needs_text else layout.without_text(), variables, arrays)
            except loader.NeedsTextError:
                needs_text = True
                visit(layout, variables, arrays)
        if not shared_by_processes and not tally.calls.any():
            break
    if not count:
        raise ValueError("batches is empty; give at least one batch (an iterator works only once).")
    tally = tally.of_all_processes() if shared_by_processes else tally
    slots = {path: numbers for path, numbers in slots.items() if tally.calls[numbers].any()}
    if not slots:
        raise ValueError(trees.NO_LAYER)
    return Survey(slots, [p for p in trees.all_layer_paths(variables) if p not in slots], tally)


def _slots(variables: trees.Variables, xp: Any = np) -> dict[trees.Path, Any]:
    slots, total = {}, 0
    for path in trees.layer_paths(variables):
        mean = trees.entries(variables, "batch_stats", path)["mean"]
        slots[path] = total + xp.arange(mean.size, dtype=np.int32).reshape(mean.shape)
        total += mean.size
    return slots


@functools.lru_cache(maxsize=8)
def _compiled(forward: keys.Keyed) -> Any:
    @functools.partial(jax.jit, static_argnums=0)
    def visit(layout: loader.Layout, variables: trees.Variables, arrays: Any) -> None:
        leaves, batch = trees.flat(variables), layout.guarded().filled(arrays)
        tags = {
            ("batch_stats", *path, "mean"): probe.tag_for(slots[None])
            for path, slots in _slots(variables, jnp).items()
        }

        def run(own_tags: list[Any]) -> None:
            tagged = {p: shared.Tagged(leaves[p], t) for p, t in zip(tags, own_tags, strict=True)}
            with probe.together():
                forward.value(trees.edited(variables, tagged), batch)

        jax.vmap(run)(list(tags.values()))  # over one item; see `probe`

    return visit


def _lacks_batch_axis(visit: Any, layout: loader.Layout, variables: Any, arrays: Any) -> bool:
    """Flax's convolutions take an example without a batch axis, as a batch of one."""
    nodes = graph.nodes(visit.trace(layout, variables, arrays).jaxpr.jaxpr)
    sizes = [
        node.operands[0].shape[node.params["dimension_numbers"].lhs_spec[0]]
        for node in nodes
        if node.op == "conv_general_dilated"
    ]
    return bool(sizes) and set(sizes) == {1} and arrays[0].shape[:1] != (1,)
