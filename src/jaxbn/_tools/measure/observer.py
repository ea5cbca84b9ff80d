"""Makes a layer sow the moments of its input, for `harvest` to gather."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbn._core import checks, step
from jaxbn._core.call import Call
from jaxbn._passes import sharding
from jaxbn._passes.types import Moments, values_per_channel, working_dtype
from jaxbn._program import harvest
from jaxbn._tools.measure.tally import Tally


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CallInfo:
    """What a call's trace shows."""

    frozen: bool
    has_variance: bool  # whether a channel has two values or more
    axis_names: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Measure:
    """The edit: a layer normalizes by its batch, unless it is frozen, and reports the moments."""

    outer_axes: frozenset[Any] = frozenset()  # those that are mapped around the whole tool
    only_looks = True

    def __call__(self, call: Call) -> Call:
        return call if call.instead else call._replace(instead=self._run)

    def _run(self, call: Call) -> Array:
        # Renormalization would lean on the running statistics, which are in question.
        options = call.options._replace(renorm=None)
        if not is_bound(options.axis_name):
            options = options._replace(axis_name=None, axis_index_groups=None)
        plan, inputs, _ = call._replace(options=options, train=True, updating=False).prepare()
        y, batch, table = step.traced_once(_normalized, plan)(inputs, call.frozen)
        devices, places = plan.devices, sharding.replicated(harvest.places(inputs.state["mean"]))
        y, train = y.astype(call.y_dtype), checks.flag("train", call.train)
        if call.frozen:
            y = call.evaluate()[0]
        elif train is not True:
            # A layer whose statistics are not among the variables will keep them, so it uses them.
            by_batch = (places.max() != harvest.NOWHERE) | train
            state = {name: jnp.where(by_batch, 1, vector) for name, vector in inputs.state.items()}
            y = jnp.where(by_batch, y, call._replace(state=state, train=False).evaluate()[0])
        if devices.names and self.outer_axes.isdisjoint(devices.names):
            # They all have the same batch, which each copy of the state takes once.
            first, place = devices.is_first(), places.min()
            is_new = first | (place != devices.sum(jnp.where(first, place, 0))[0])
            table = jnp.where(is_new, table, 0)
        count = values_per_channel(inputs.x, plan.axes) * devices.size
        whole = batch.var if batch and not devices.groups else places
        note = CallInfo(call.frozen, count > 1, devices.names)
        return harvest.sow(y, harvest.Rows(places, table), whole, note)


def _normalized(plan: step.Plan, inputs: step.Inputs, frozen: Any) -> tuple[Array, Any, Array]:
    """y, the batch's moments, and their tally."""
    y, batch = step.normalize_by_batch(plan, inputs)
    zero = jnp.zeros(inputs.state["mean"].shape, working_dtype(inputs.x.dtype))
    moments, params = jax.tree.map(sharding.replicated, (batch, inputs.params))
    moments = moments or Moments(zero.real, zero, zero, zero.real)
    finite = jnp.isfinite(moments.mean) & jnp.isfinite(moments.var)
    usable = finite & (moments.size > 0)
    size, shift, remainder, var = (jnp.where(usable, vector, 0) for vector in moments)
    tally = Tally(
        calls=1,
        spoiled=~finite,
        batches=usable,
        size=size,
        average_size=jnp.where(size > 1, size, 0),
        shift=shift,
        remainder=remainder,
        var=var,
        average_var=var * (size / jnp.maximum(size - 1, 1)),
        frozen=frozen,
        epsilon=inputs.epsilon,
        warm_count=_warm_count(plan, inputs),
        ghosts=len(inputs.x) // plan.ghost_size * plan.devices.size if plan.ghost_size else 1,
        zero_scale=params.get("scale", 1) == 0,
        bad_params=sum(~jnp.isfinite(vector) for vector in params.values()),
    )
    return y, batch, Tally(*(jnp.broadcast_to(column, zero.shape) for column in tally)).table


def _warm_count(plan: step.Plan, inputs: step.Inputs) -> Any:
    """The least count with which training goes on as from a long run."""
    if inputs.rate is None:
        return 0.0
    if not plan.convention.corrected_start:
        return sharding.replicated(jnp.asarray(inputs.state.get("count", 0.0)))
    return jnp.where(inputs.rate > 0, 1 / jnp.asarray(inputs.rate), 0)


def is_bound(axis_name: Any) -> bool:
    """A model that trains under pmap can be surveyed without it."""
    try:
        return axis_name is not None and jax.lax.axis_size(axis_name) > 0
    except NameError:
        return False
