"""Decides which batch norms to merge, and what becomes of the variables."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxbn._passes.types import promoted
from jaxbn._program.links import UnprovedError
from jaxbn._tools.fold import pairs, weights
from jaxbn._tools.fold.remainder import Merge
from jaxbn._tools.rewrite import intercept
from jaxbn._tools.variables import trees
from jaxbn._tools.variables.trees import Path


class Merged(NamedTuple):
    pair: pairs.Pair
    shift: Array | None  # what the norm's place still adds, for lack of a bias
    keeps_params: bool  # whether the statistics went into the norm's own scale and bias
    dtype: str | None  # of its output, where that would no longer follow from its operands
    record: Merge


def plan(
    forward: Callable[[Any], Any],
    variables: Any,
    veto: Callable[[pairs.Pair, pairs.Program], None] = lambda pair, program: None,
) -> tuple[list[Merged], dict[Path, Array]]:
    """What merges, and the new weights. It warns of the rest. `veto` may raise `UnprovedError`."""
    trees.layers(variables)
    with intercept.editing(pairs.stand_in):
        program, leaves = pairs.Program(forward, variables), trees.flat(variables)
    if not program.has_layers:
        raise ValueError(trees.NO_LAYER)
    arrays = {path: trees.to_host(leaves[path]) for path in program.read}
    done, changed, reasons = dict[Path, Merged](), set[Path](), dict[Path, list[str]]()
    for norm_first in (False, True):
        for norm in [norm for norm in program.norms if norm not in done]:
            try:
                pair, links = program.prove(norm, norm_first)
                veto(pair, program)
                with np.errstate(all="ignore"):
                    new, shift = weights.merged(pair, links, arrays)
            except UnprovedError as error:
                reasons.setdefault(norm, []).append(str(error))
                continue
            arrays, changed = {**arrays, **new}, changed | set(new)
            mean = leaves[*norm, "mean"]
            placed = None if shift is None else trees.placed_like(shift, mean, shift.dtype)
            kept, site = [new[path] for _, path in pair.vectors if path in new], pair.site
            dtype = None if promoted(site.x_dtype, *kept).name == site.y_dtype else site.y_dtype
            record = Merge(
                trees.name_of(trees.within(norm)), norm_first, pair.kernel, pair.bias,
                tuple(path for name, path in pair.vectors if name in ("scale", "bias")),
            )  # fmt: skip
            done[norm] = Merged(pair, placed, bool(kept), dtype, record)
    unseen = ["the example does not run it as stored, as jaxbn's or Flax's BatchNorm"]
    if left := [path for path in trees.states(variables) if path not in done]:
        lines = "".join(
            f"\n  {trees.name_of(trees.within(path))}: {', and '.join(reasons.get(path, unseen))}"
            for path in left
        )
        if any(getattr(leaf, "itemsize", 0) == 1 for leaf in leaves.values()):
            lines += "\nSome variables have 8 bits or fewer; fold before quantizing."
        warnings.warn(f"fold left these batch-norm layers alone:{lines}", stacklevel=3)
    merged = {p: trees.placed_like(arrays[p], leaves[p], arrays[p].dtype) for p in changed}
    return list(done.values()), merged
