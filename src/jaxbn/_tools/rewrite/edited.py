"""The function that `swap` and `freeze` return."""

import contextlib
import functools
import sys
import warnings
import weakref
from types import CellType
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from jaxbn._core.call import Edit, Tagged, edits
from jaxbn._core.context import setting
from jaxbn._core.edits import AsWritten, CacheKey, FilteredEdit, Swap
from jaxbn._passes.types import is_staged, is_traced
from jaxbn._tools.rewrite import census, containers, intercept
from jaxbn._tools.rewrite.fuse import fuse
from jaxbn._tools.variables import trees

# Functions that are known to run a layer. A `jit` among them would hide it the second time.
_with_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_MOST_ROUTES = 64
_APART = FilteredEdit(
    AsWritten(), frozenset(), True, lambda path: False
)  # no two layers share a trace


class _Choice(NamedTuple):
    edit: Edit
    states: list[trees.Path]  # in the arguments
    is_under_a_rule: bool


class Edited:
    """`forward`, with `edit` applied to each call of the chosen layers. There must be some."""

    def __init__(self, forward: Any, edit: Edit, where: trees.Where, fuses: bool = False) -> None:
        check_forward(forward)
        trees.check_where(where)
        self._forward, self._edit, self._where = forward, edit, where
        self._run = fuse(forward) if fuses else forward
        self._choices: dict[CacheKey, _Choice] = {}
        self._is_checked = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        refuse_nnx(*args, *kwargs.values())
        changes_results = self._edit != Swap({})
        if self._where or (changes_results and is_staged()):
            return self._on_chosen(args, kwargs)
        seen, edit = census.blank(), census.Counted(self._edit)
        with setting(census.live, (*census.live.get(), seen)), intercept.editing(edit):
            result = self._run(*args, **kwargs)
        if not self._is_checked:
            if not seen["ran"] and not any(known is self._forward for known in _with_layers):
                seen = self._census(args, kwargs)
            self._warn(seen, [] if None in seen["ran"] else seen["entered"])
            self._is_checked = True
            with contextlib.suppress(TypeError):  # it has no hash or no weak reference
                _with_layers.add(self._forward)
        return result

    def _on_chosen(self, args: Any, kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        route = CacheKey(
            (tree, [x for x in leaves if not isinstance(x, float | Array | np.ndarray)])
        )
        if route not in self._choices:
            self._choices = dict(list(self._choices.items())[-_MOST_ROUTES:])
            self._choices[route] = self._choose(args, kwargs)
        edit, states, is_under_a_rule = self._choices[route]
        if states:
            given = trees.flat((args, kwargs))
            tags = {(*path, "mean"): Tagged(given[*path, "mean"], self._edit) for path in states}
            args, kwargs = trees.edited((args, kwargs), tags)
        with intercept.editing(edit):
            result = self._run(*args, **kwargs)
            if is_under_a_rule:
                arrays = containers.found(result, is_traced)
                result = containers.replaced(result, is_traced, _only_inside(edit, arrays))
        tagged = [tag.value for tag in containers.found(result, self._is_own_tag)] if states else []
        return containers.replaced(result, self._is_own_tag, tagged) if tagged else result

    def _choose(self, args: Any, kwargs: Any) -> "_Choice":
        """Linen's layers by their paths, and the function's by where the arguments hold a state."""
        seen = first = self._census(args, kwargs)
        if not (where := self._where):
            self._warn(seen, [] if None in seen["ran"] else seen["entered"])
            return _Choice(self._edit, [], bool(seen["under a rule"]))
        if seen["held"].keys() - seen["entered"] - seen["ran"].keys():
            with intercept.editing(_APART):
                seen = self._census(args, kwargs)
        states = {}
        places = [
            *(((0, i), a) for i, a in enumerate(args)),
            *(((1, k), a) for k, a in kwargs.items()),
        ]
        for place, argument in places if None in seen["ran"] else ():
            for path, state in trees.states(argument).items():
                if trees.is_ours(state) and trees.within(path) not in seen["ran"]:
                    states[*place, *path] = trees.within(path)
        paths = [*(path for path in seen["ran"] if path is not None), *states.values()]
        chosen = trees.choose(paths, where) if seen["ran"] else []
        # In an `apply` inside the model, a layer's path is not the one at which it is held.
        nested = seen["held"] if seen["ran"].keys() - seen["held"] - {None} else {}
        self._warn(seen, [p for p in seen["entered"] | nested if p not in paths and where(p)])
        answers = frozenset((path, path in chosen) for path in paths)
        return _Choice(
            FilteredEdit(self._edit, answers, seen["ran"] != first["ran"], where),
            [place for place, path in states.items() if path in chosen],
            any(path in chosen for path in seen["under a rule"]),
        )

    def _census(self, args: Any, kwargs: Any) -> census.Census:
        with intercept.editing(census.label):
            seen = census.read(jax.make_jaxpr(lambda: [self._forward(*args, **kwargs)][:0])())
        if not intercept.is_flax_patched():
            if not seen["ran"]:
                raise ValueError(trees.NO_LAYER)
        # An exporter takes Flax's layer itself, in inference mode and with the layer's own options.
        elif seen["held"].keys() - seen["ran"] and _alters_inference(self._edit):
            raise ValueError(
                "An exporter has replaced Flax's BatchNorm, so swap cannot give it epsilon, axis "
                "or activation; export the result of fold, or set them in the model."
            )
        return seen

    def _warn(self, seen: census.Census, chosen: Any) -> None:
        if left := [path for path in chosen if path not in seen["ran"]]:
            warnings.warn(trees.not_reached(type(self._edit).__name__.lower(), left), stacklevel=3)

    def _is_own_tag(self, value: Any) -> bool:
        return isinstance(value, Tagged) and value.edit == self._edit


def _alters_inference(edit: Edit) -> bool:
    return isinstance(edit, Swap) and bool(edit.changes.keys() & {"epsilon", "axis", "activation"})


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _only_inside(edit: Edit, arrays: list[Array]) -> list[Array]:
    """JAX traces a custom derivative when it first needs it, which may be after the tool's call."""
    return arrays


@_only_inside.defjvp
def _only_inside_tangent(edit: Edit, arrays: Any, tangents: Any) -> Any:
    if edit not in edits.value:
        raise ValueError(
            "A batch-norm layer runs inside custom_vjp or custom_jvp, and a jit, checkpoint or "
            "swap lies between grad and this tool; put the tool directly inside grad, or around it."
        )
    return arrays[0], tangents[0]


def check_forward(forward: Any) -> None:
    cells = getattr(forward, "__closure__", None) or ()
    refuse_nnx(forward, *(cell.cell_contents for cell in cells if cell != CellType()))
    if not callable(forward) or isinstance(forward, nn.Module):
        raise TypeError(
            "forward must be a function (variables, batch) around model.apply, "
            f"got {type(forward).__name__}."
        )


def refuse_nnx(*values: Any) -> None:
    if nnx := sys.modules.get("flax.nnx"):
        models = containers.found(
            values, lambda v: isinstance(v, nnx.Module | nnx.State | nn.Module)
        )
        if models and not any(isinstance(model, nn.Module) for model in models):
            raise TypeError(
                "This tool is for linen; for NNX, use the one of this name in jaxbn.nnx."
            )
