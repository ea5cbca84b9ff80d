"""New running statistics from a data set."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxbn._core import checks
from jaxbn._passes import sharding
from jaxbn._passes.types import is_complex, is_traced, working_dtype
from jaxbn._tools.measure.survey import survey
from jaxbn._tools.measure.tally import Tally
from jaxbn._tools.variables import trees

Method = Literal["average", "pooled"]

_TOO_FEW = (
    "batches hold no feature with two finite, valid values to take a variance of; check the data "
    "and the masks, or use larger batches. For one batch, pass [batch]."
)


def recalibrated(
    forward: trees.Forward, variables: Any, batches: Iterable[Any], method: Method, prior: Any
) -> dict[trees.Path, Any]:
    """The new statistics, by their full paths."""
    if method not in ("average", "pooled"):
        raise ValueError(f"method={method!r} is unknown; use 'average' or 'pooled'.")
    prior = checks.scalar("prior", prior, 0, 1)
    (tallies, notes), states = survey(forward, variables, batches), trees.states(variables)
    if all(note.frozen for note in notes):
        raise ValueError(trees.NO_LAYER)
    if method == "average" and not any(note.has_variance for note in notes):
        raise ValueError(_TOO_FEW)
    traced = any(is_traced(seen.size) for seen in tallies.values())
    if not traced:
        unmeasured = [trees.within(path) for path in states if path not in tallies]
        tallies = {path: seen for path, seen in tallies.items() if not seen.frozen.all()}
        _check(tallies, unmeasured, method)
    xp: Any = (
        jnp if traced or any(map(is_traced, jax.tree.leaves([prior, [*states.values()]]))) else np
    )
    changes = {}
    for path, seen in tallies.items():
        var, measured = _variance(seen, method)
        # A full count keeps the next training batch from outweighing the result.
        new = {"mean": seen.mean, "var": var, "count": xp.maximum(seen.batches, seen.warm_count)}
        for name in new.keys() & states[path].keys():
            old = states[path][name]
            if old.shape != var.shape or not jnp.issubdtype(old.dtype, jnp.inexact):
                continue  # a subclass's own count
            dtype = working_dtype(old.dtype)
            stored = (
                sharding.replicated(jnp.asarray(old)) if xp is jnp else trees.to_host(old)
            ).astype(dtype)
            value = (new[name] if is_complex(dtype) else new[name].real).astype(dtype)
            if name != "count":
                value = prior * xp.where(prior > 0, stored, 0) + (1 - prior) * value
            value = xp.where(measured, value, stored)
            changes[*path, name] = (
                sharding.shard_like(value.astype(dtype), old)
                if xp is jnp
                else trees.placed_like(value, old, dtype)
            )
    return changes


def _variance(seen: Tally, method: Method) -> tuple[Any, Any]:
    """And where there is one to store."""
    if method == "average":
        return seen.average_var, (seen.average_size > 0) & (seen.frozen == 0)
    return seen.pooled_var, (seen.size > 1) & (seen.frozen == 0)


def _check(tallies: dict[trees.Path, Tally], unmeasured: list[trees.Path], method: Method) -> None:
    measured = {path: _variance(seen, method)[1] for path, seen in tallies.items()}
    if not any(flags.any() for flags in measured.values()):
        raise ValueError(_TOO_FEW)
    if unmeasured:
        warnings.warn(trees.not_reached("recalibrate", unmeasured), stacklevel=4)
    if bad := [p for p, seen in tallies.items() if seen.spoiled.any() or not measured[p].all()]:
        names = ", ".join(trees.name_of(trees.within(path)) for path in bad)
        warnings.warn(
            f"recalibrate met NaN, Inf or too few valid values in {names}. "
            "Those features leave such batches out, and keep their statistics if none is left.",
            stacklevel=4,
        )
