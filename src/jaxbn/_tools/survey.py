"""Measures the input of every batch-norm layer over a data set.

Each feature gets a number, which is stored beside its statistics. It travels with them through
`nn.scan` and `nn.vmap`, so the layer can tell the host which features its moments belong to.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbn import _layer, _step
from jaxbn._tools import intercept, trees
from jaxbn._types import Moments, is_complex

_SLOTS = "jaxbn_slots"
_PROGRESS_SECONDS = 3.0


class Survey:
    """Running sums in float64, with one entry for each feature of each layer."""

    def __init__(self, variables: trees.Variables) -> None:
        self.slots: dict[trees.Path, np.ndarray] = {}
        total, any_complex = 0, False
        for path in trees.layer_paths(variables):
            mean = trees.entries(variables, "batch_stats", path)["mean"]
            self.slots[path] = total + np.arange(mean.size, dtype=np.int32).reshape(mean.shape)
            total += mean.size
            any_complex |= is_complex(mean.dtype)
        self.mean = np.zeros(total, complex if any_complex else float)
        self.calls, self.spoiled, self.batches, self.values = np.zeros((4, total))
        self._squares, self._var_sum, self._var_weight = np.zeros((3, total))
        # As the layer had them when it last ran.
        self.epsilon, self.warm_count, self.ghosts, self.scale_size = np.ones((4, total))
        self._lock = threading.Lock()

    @property
    def pooled_var(self) -> np.ndarray:
        """The unbiased variance of all values; NaN where there are fewer than two."""
        return self._squares / np.where(self.values > 1, self.values - 1, np.nan)

    @property
    def average_var(self) -> np.ndarray:
        """The weighted mean of the batches' unbiased variances; NaN where no batch has one."""
        return self._var_sum / np.where(self._var_weight > 0, self._var_weight, np.nan)

    def record(self, is_first: Any, slots: Any, batch: Moments, settings: dict[str, Any]) -> None:
        if not is_first:  # synchronized devices all report the same batch
            return
        slots = np.asarray(slots)
        size, var = (np.asarray(value, np.float64) for value in (batch.size, batch.var))
        mean = np.asarray(batch.shift, self.mean.dtype) + np.asarray(batch.remainder)
        finite = np.isfinite(mean) & np.isfinite(var)
        usable = finite & (size > 0)
        at, size, mean, var = slots[usable], size[usable], mean[usable], var[usable]
        with self._lock:
            self.calls[slots] += 1
            self.spoiled[slots] += ~finite
            for name, value in settings.items():
                getattr(self, name)[slots] = value
            self.batches[at] += 1
            gap, before = mean - self.mean[at], self.values[at]
            self.values[at] += size
            self.mean[at] += gap * size / self.values[at]
            self._squares[at] += size * (var + np.abs(gap) ** 2 * before / self.values[at])
            weight = np.where(size > 1, size, 0)
            self._var_weight[at] += weight
            self._var_sum[at] += weight * var * size / np.maximum(size - 1, 1)


def survey(
    forward: intercept.Forward, variables: trees.Variables, batches: Iterable[Any]
) -> Survey:
    """Runs `forward` on each batch, with every layer normalizing by the batch's own statistics."""
    result = Survey(variables)
    numbered = trees.edited(
        variables, {("batch_stats", *path, _SLOTS): slots for path, slots in result.slots.items()}
    )
    layers = set()

    def handler(call: intercept.Call, proceed: Callable[[], Array]) -> Array:
        slots = call.stored("batch_stats", _SLOTS).get(_SLOTS) if call.is_batch_norm else None
        if slots is None:
            return proceed()
        layers.add(call.layer.path)
        return _measure(call, slots, result)

    run = intercept.intercepted(forward, handler)

    @jax.jit
    def visit(variables: trees.Variables, batch: Any) -> None:
        run(variables, batch)

    for batch in _with_progress(batches):
        if not all(
            getattr(leaf, "is_fully_addressable", True)
            for leaf in jax.tree.leaves((numbered, batch))
        ):
            raise ValueError(
                "variables or batches span several processes; give each process its own copies."
            )
        visit(numbered, batch)
        jax.effects_barrier()
        if not layers:
            raise ValueError(intercept.NO_LAYER)
    if not result.calls.any():
        raise ValueError("batches is empty; give at least one batch (an iterator works only once).")
    return result


def _measure(call: intercept.Call, slots: Array, result: Survey) -> Array:
    # Renormalization would lean on the stored statistics, which are in question.
    keywords, params, x = call.keywords | {"renorm": None}, call.params, call.arguments["x"]
    if not _is_bound(keywords["axis_name"]):
        keywords |= {"axis_name": None, "axis_index_groups": None}
    options, inputs, _ = _layer.prepare(
        call.layer.dtype, params, call.state, x, True, updating=False, **keywords
    )
    y, batch = _step.normalize_by_batch(options, inputs)
    if batch is not None:
        rate = (
            inputs.rate if options.convention.corrected_start and inputs.rate is not None else 0.0
        )
        ghosts = options.ghost_size and x.shape[0] // options.ghost_size * options.devices.size
        settings = {
            "epsilon": inputs.epsilon,
            "warm_count": jnp.where(rate > 0, 1 / jnp.asarray(rate), 0),
            "ghosts": ghosts or 1,
            "scale_size": jnp.abs(params.get("scale", 1.0)),
        }
        jax.debug.callback(result.record, options.devices.is_first(), slots, batch, settings)
    return y.astype(_layer.output_dtype(call.layer.dtype, x, params))


def _is_bound(axis_name: Any) -> bool:
    """A model that trains under pmap can be surveyed without it."""
    try:
        return axis_name is not None and jax.lax.axis_size(axis_name) > 0
    except NameError:
        return False


def _with_progress(batches: Iterable[Any]) -> Iterator[Any]:
    if isinstance(batches, Mapping):
        raise TypeError(
            "batches must be an iterable of batches, got a dict; for one, pass [batch]."
        )
    last = time.monotonic()
    for done, batch in enumerate(batches):
        if done > 1 and time.monotonic() - last > _PROGRESS_SECONDS:
            print(f"jaxbn: measured {done:,} batches", file=sys.stderr, flush=True)
            last = time.monotonic()
        yield batch
