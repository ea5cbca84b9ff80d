"""Lets a layer tell the host the moments of its input, from anywhere in a compiled program.

Each feature has a number, with which its stored mean is tagged. The tag goes wherever the mean
goes, through `scan`, `vmap` and `pmap`, so the layer knows whose moments it has found. The user's
`forward` need not return anything.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxbn._core import step
from jaxbn._core.conventions import Convention
from jaxbn._layers import shared
from jaxbn._passes import sharding
from jaxbn._passes.types import Moments, promoted, working_dtype
from jaxbn._tools.measure.tally import Sample, Tally

# A number travels as bytes, which survive a cast of the variables to half precision.
_SHIFTS = (0, 8, 16, 24)

# Compiled programs are reused, so they report to whichever tally holds the lock.
_turn, _recording = threading.Lock(), list[Tally]()


class _Report(NamedTuple):
    tag: Array
    var: Array | None  # to see which vmaps it varies over
    rows: Array  # the number's bytes and a Sample, with a column for each feature


# A trace, and the reports made in it that are still to be sent.
_waiting: ContextVar[tuple[Any, list[_Report]] | None] = ContextVar("waiting", default=None)


def tag_for(slots: Array) -> list[Array]:
    return [(slots >> shift).astype(np.uint8) for shift in _SHIFTS]


@contextlib.contextmanager
def recording(tally: Tally) -> Iterator[None]:
    with _turn:
        _recording[:] = [tally]
        yield
        jax.effects_barrier()
        _recording.clear()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Reports from this trace go in one call to the host, which costs as much as a small layer."""
    reports: list[_Report] = []
    reset = _waiting.set((get_opaque_trace_state(), reports))
    try:
        yield
    finally:
        _waiting.reset(reset)
    if reports:
        _send(reports)


def measure(call: shared.Call) -> shared.Call:
    """The edit: a layer normalizes by its batch, unless it is frozen, and reports the moments."""
    return call._replace(instead=_measure) if call.tag and not call.instead else call


def _measure(call: shared.Call) -> Array:
    # Renormalization would lean on the stored statistics, which are in question.
    options = call.options._replace(renorm=None)
    if not _is_bound(options.axis_name):
        options = options._replace(axis_name=None, axis_index_groups=None)
    plan, inputs, _ = call._replace(options=options, train=True, updating=False).prepare()
    y, batch = step.normalize_by_batch(plan, inputs)
    zero = jnp.zeros_like(inputs.state["mean"], working_dtype(inputs.x.dtype))
    digits = [digit.astype(np.int32) for digit in call.tag]
    devices, slot = plan.devices, jnp.min(sum(d << s for d, s in zip(digits, _SHIFTS, strict=True)))
    # Synchronized devices all have the same batch, which each copy of the state takes once.
    first = devices.is_first()
    is_new = first | (slot != devices.sum(jnp.where(first, slot, 0))[0])
    ghosts = plan.ghost_size and call.x.shape[0] // plan.ghost_size * devices.size
    warm_count = _warm_count(plan.convention, inputs)
    size, shift, remainder, var = batch or Moments(zero, zero, zero, zero)
    sample = Sample(
        is_new, size, shift, remainder, var, call.frozen, inputs.epsilon, warm_count, ghosts or 1
    )
    rows = jnp.stack([zero + jnp.asarray(row).astype(zero.dtype) for row in (*digits, *sample)])
    rows = sharding.replicated(rows).reshape(len(rows), -1)
    report, waiting = _Report(digits[0], None if devices.groups else var, rows), _waiting.get()
    if waiting and waiting[0] == get_opaque_trace_state():
        waiting[1].append(report)
    else:
        _send([report])
    return call.run()[0] if call.frozen else y


@jax.custom_batching.custom_vmap
def _send(reports: list[_Report]) -> tuple[()]:
    """A call to the host that turns into one only under a vmap over one item, as in a survey.

    Until then it has no effect: `nn.scan` refuses a body that has one while it first traces it.
    On the way it meets the model's own vmaps, and sees whether they map the state or only the data.
    """
    return ()


@_send.def_vmap
def _send_mapped(size: int, mapped: list[Any], reports: list[_Report]) -> Any:
    if size > 1 and any(flags.var and not flags.tag for flags in mapped[0]):
        raise ValueError(
            "forward maps a batch-norm layer over an axis that is not its axis_name, so each "
            "example would be a batch; give that vmap the name and the layer too, as jaxbn.swap "
            "does, or pass the whole batch."
        )
    if size > 1:
        return _send(reports), ()
    tables = [report.rows for report in reports]
    dtype, shapes = promoted(*tables), [table.shape for table in tables]
    packed = jnp.concatenate([table.astype(dtype).ravel() for table in tables])
    jax.debug.callback(functools.partial(_receive, shapes), packed)
    return (), ()


def _receive(shapes: list[tuple[int, ...]], packed: Any) -> None:
    values = np.asarray(packed).astype(np.promote_types(packed.dtype, np.float64))
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    for table, shape in zip(np.split(values, ends[:-1]), shapes, strict=True):
        for rows in table.reshape(-1, *shape[-2:]):
            digits, sample = rows[: len(_SHIFTS)].real.astype(int), rows[len(_SHIFTS) :]
            _recording[0].record((digits.T << _SHIFTS).sum(1), Sample(*sample))


def _warm_count(convention: Convention, inputs: step.Inputs) -> Any:
    """The least count with which training goes on as from a long run."""
    if inputs.rate is None:
        return 0.0
    if not convention.corrected_start:
        return inputs.state.get("count", 0.0)
    return jnp.where(inputs.rate > 0, 1 / jnp.asarray(inputs.rate), 0)


def _is_bound(axis_name: Any) -> bool:
    """A model that trains under pmap can be surveyed without it."""
    try:
        return axis_name is not None and jax.lax.axis_size(axis_name) > 0
    except NameError:
        return False
