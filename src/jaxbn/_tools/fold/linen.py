"""The `forward` of a folded model, and the same as a linen module."""

import dataclasses
import functools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxbn._core.call import Call, Tagged
from jaxbn._core.context import setting
from jaxbn._core.edits import AsWritten
from jaxbn._tools.fold import pairs, plan, remainder
from jaxbn._tools.rewrite import containers, intercept
from jaxbn._tools.variables import trees
from jaxbn._tools.variables.trees import REMOVE, Path

_FOLDED = AsWritten()
_skipped: ContextVar[list["_Skip"]] = ContextVar("skipped")


@dataclasses.dataclass(frozen=True)
class _Skip:
    """The edit in the tag of a merged layer's mean. The tag's value is the shift, if it has one."""

    label: str
    shifts: bool
    place_in_state: bool  # of the shift
    keeps_params: bool
    dtype: str | None

    def __call__(self, call: Call) -> Call:
        return call._replace(instead=self._run)

    def _run(self, call: Call) -> jax.Array:
        _skipped.get([]).append(self)
        params = call.params if self.keeps_params else {}
        call = call._replace(params=params, dtype=call.dtype or self.dtype)
        return remainder.in_its_place(call, self.label, call.state["mean"] if self.shifts else None)


class Folded:
    """Takes the folded variables, and gives `forward` a tree like the one that it expects."""

    def __init__(
        self, forward: trees.Forward, variables: Any, merged: list[plan.Merged], example: Any
    ) -> None:
        self._folded_for = [_route(*example).flags]
        self._forward, leaves = forward, trees.flat(variables)
        self._merges = tuple(each.record for each in merged if not each.keeps_params)
        self._skips: dict[Path, tuple[_Skip, Path | None]] = {}  # and the shift's place
        self._removed: dict[Path, Any] = {}  # with what stands in for each
        self._zeros: dict[Path, np.ndarray] = {}
        for pair, shift, keeps_params, dtype, record in merged:
            place = None if shift is None else _shift_path(pair, variables)
            skip = _Skip(
                record.label, shift is not None, place == (*pair.norm, "shift"), keeps_params, dtype
            )
            self._skips[*pair.norm, "mean"] = skip, place
            if place and shift is not None:
                self._zeros[place] = np.zeros(shift.shape, shift.dtype)
            params = [] if keeps_params else [path for _, path in pair.vectors]
            for path in {*params, *(path for path in leaves if path[:-1] == pair.norm)}:
                if path in params or path[-1] in ("mean", "var", "count"):
                    self._removed[path] = jax.tree.map(
                        np.zeros_like, trees.node_at(variables, path)
                    )
            if pair.site.in_linen:  # an exporter that replaces Flax's layer then leaves it to us
                self._removed[*pair.norm, "var"] = None

    def folded(self, variables: Any, changes: Mapping[Path, Any]) -> Any:
        """From variables of the unfolded model. Shifts that are not among the changes are 0."""
        shifts = {place: jnp.asarray(zeros) for place, zeros in self._zeros.items()}
        return trees.edited(variables, dict.fromkeys(self._removed, REMOVE) | shifts | {**changes})

    def shifts(self, merged: list[plan.Merged]) -> dict[Path, Any]:
        places = (self._skips[*each.pair.norm, "mean"][1] for each in merged)
        return {place: each.shift for place, each in zip(places, merged, strict=True) if place}

    def __call__(self, variables: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves = trees.flat(variables)
        if wrong := [*(self._removed.keys() & leaves), *(self._zeros.keys() - leaves)]:
            raise ValueError(
                f"variables are not the folded ones, as {trees.name_of(wrong[0])} shows; pass "
                "those that fold returned with this forward."
            )
        shifts = {place: leaves[place] for place in self._zeros}
        whole = trees.edited(variables, self._removed | dict.fromkeys(shifts, REMOVE))
        tags = {
            path: Tagged(shifts[place] if place else None, skip)
            for path, (skip, place) in self._skips.items()
        }

        def run(whole: Any) -> Any:
            with intercept.editing(_FOLDED):
                return self._forward(trees.edited(whole, tags), *args, **kwargs)

        skipped: list[_Skip] = []
        with setting(_skipped, skipped):
            result = run(whole)
        # A proof holds again only where a trace was reused: Python may meet a new interceptor.
        remainder.check(
            functools.partial(pairs.Program, run, whole), self._merges, _route(args, kwargs),
            (self, jax.tree.structure(whole)), self._folded_for, afresh=bool(skipped),
        )  # fmt: skip
        parts = (self._as_folded(part, shifts) for part in containers.found(result, _is_state))
        return containers.replaced(result, _is_state, parts)

    def _as_folded(self, part: Any, shifts: dict[Path, Any]) -> Any:
        """Variables or a layer's state that `forward` returns, without what stood in."""
        if "batch_stats" not in part:
            tag = part["mean"]
            return type(part)({"shift": tag.value} if tag.edit.place_in_state else {})
        changes = dict.fromkeys(self._removed, REMOVE) | shifts
        left = trees.edited(part, {path: new for path, new in changes.items() if path[0] in part})
        return type(left)({"batch_stats": {}, **left})


class FoldedModule(nn.Module):
    """Calls the folded model. It runs the user's own modules, so Qwix finds each at its path."""

    forward: Folded
    init_unfolded: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scope: Any = self.scope
        rngs = {name: self.make_rng(name) for name in scope.rngs}
        if self.is_initializing():
            y, made = self.init_unfolded(rngs, *args, **kwargs)
            made = self.forward.folded(made, {})
        else:
            mutable = scope.mutable or ()
            y, made = self.forward(self.variables, *args, rngs=rngs, mutable=mutable, **kwargs)
        for collection, tree in made.items():
            for name, value in tree.items():
                self.put_variable(collection, name, value)
        return y


def _route(args: Any, kwargs: Any) -> remainder.Route:
    """Keys and mutable collections are `apply`'s own, and Qwix adds to them."""
    own = {name: value for name, value in kwargs.items() if name not in ("rngs", "mutable")}
    route = remainder.Route.of("", (args, own))
    return route._replace(shapes=f"{route.shapes}{kwargs.get('mutable')}")


def _shift_path(pair: Any, variables: Any) -> Path:
    *layer, kernel = pair.kernel
    module, name = trees.node_at(variables, (*layer,)), "input_bias" if pair.norm_first else "bias"
    if not isinstance(module, Mapping):
        return *pair.norm, "shift"
    return *layer, name if kernel == "kernel" and name not in module else f"{kernel}_{name}"


def _is_state(node: Any) -> bool:
    if not isinstance(node, Mapping):
        return False
    return "batch_stats" in node or isinstance(getattr(node.get("mean"), "edit", None), _Skip)
