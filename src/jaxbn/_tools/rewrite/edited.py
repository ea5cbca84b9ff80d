"""The function that `swap` and `freeze` return."""

import contextlib
import sys
import warnings
import weakref
from types import CellType
from typing import Any

import flax.linen as nn
import jax

from jaxbn._core.call import Edit, Tagged
from jaxbn._core.context import setting
from jaxbn._core.edits import Only
from jaxbn._tools.rewrite import census, containers, intercept
from jaxbn._tools.rewrite.fuse import fuse
from jaxbn._tools.variables import trees

# Functions that are known to run a layer. A `jit` among them would hide it the second time.
_with_layers: weakref.WeakSet[Any] = weakref.WeakSet()


class Edited:
    """`forward`, with `edit` applied to each call of the chosen layers. There must be some."""

    def __init__(self, forward: Any, edit: Edit, where: trees.Where, fuses: bool = False) -> None:
        check_forward(forward)
        trees.check_where(where)
        self._forward, self._edit, self._where = forward, edit, where
        self._run = fuse(forward) if fuses else forward
        self._choices: dict[Any, tuple[Only, list[trees.Path]]] = {}
        self._is_checked = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        refuse_nnx(*args, *kwargs.values())
        return self._on_chosen(args, kwargs) if self._where else self._on_all(args, kwargs)

    def _on_all(self, args: Any, kwargs: Any) -> Any:
        seen = census.blank()
        with (
            setting(census.live, (*census.live.get(), seen)),
            intercept.editing(census.Counted(self._edit)),
        ):
            result = self._run(*args, **kwargs)
        if not self._is_checked:
            if not seen["ran"] and not any(known is self._forward for known in _with_layers):
                seen = self._census(args, kwargs)
            self._warn(seen, seen["entered"])
            self._is_checked = True
            with contextlib.suppress(TypeError):  # it has no hash or no weak reference
                _with_layers.add(self._forward)
        return result

    def _on_chosen(self, args: Any, kwargs: Any) -> Any:
        """Traces are kept by the layers that `where` chose, so it is asked only once."""
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs))
        route = tree, *(leaf for leaf in leaves if isinstance(leaf, bool | str))
        if route not in self._choices:
            self._choices[route] = self._choose(args, kwargs)
        only, states = self._choices[route]
        if states:
            given = trees.flat((args, kwargs))
            tags = {(*path, "mean"): Tagged(given[*path, "mean"], self._edit) for path in states}
            args, kwargs = trees.edited((args, kwargs), tags)
        with intercept.editing(only):
            result = self._run(*args, **kwargs)
        tagged = containers.found(result, self._is_own_tag) if states else []
        return (
            containers.replaced(result, self._is_own_tag, (t.value for t in tagged))
            if tagged
            else result
        )

    def _choose(self, args: Any, kwargs: Any) -> tuple[Only, list[trees.Path]]:
        """Linen's layers by their paths, and the function's by where the arguments hold a state."""
        seen = self._census(args, kwargs)
        unseen = [path for path in seen["held"] if path not in seen["entered"] | seen["ran"]]
        modules = [*(path for path in seen["ran"] if path is not None), *unseen]
        states = {}
        places = [((0, i), a) for i, a in enumerate(args)] + [
            ((1, k), a) for k, a in kwargs.items()
        ]
        for place, argument in places if None in seen["ran"] else ():
            for path, state in trees.states(argument).items():
                if trees.is_ours(state) and trees.within(path) not in seen["ran"]:
                    states[*place, *path] = trees.within(path)
        chosen = trees.choose([*modules, *states.values()], self._where)
        others = [path for path in seen["entered"] if path not in states.values()]
        self._warn(seen, [path for path in others if self._where and self._where(path)])
        only = Only(self._edit, frozenset(chosen), bool(unseen))
        return only, [place for place, path in states.items() if path in chosen]

    def _census(self, args: Any, kwargs: Any) -> census.Census:
        with intercept.editing(census.label):
            seen = census.read(jax.make_jaxpr(lambda: [self._forward(*args, **kwargs)][:0])())
        if not seen["ran"]:
            raise ValueError(trees.NO_LAYER)
        return seen

    def _warn(self, seen: census.Census, chosen: Any) -> None:
        left = [path for path in chosen if path not in seen["ran"]]
        if left and (self._where or None not in seen["ran"]):
            warnings.warn(trees.not_reached(type(self._edit).__name__.lower(), left), stacklevel=4)

    def _is_own_tag(self, value: Any) -> bool:
        return isinstance(value, Tagged) and value.edit == self._edit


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
                "This tool is for linen; give an NNX model to its namesake in jaxbn.nnx."
            )
