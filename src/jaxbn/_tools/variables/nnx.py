"""An NNX model as variables and a function of them, which is how the tools take it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx, traverse_util

from jaxbn._tools.variables import trees
from jaxbn._tools.variables.trees import Path


class Function(NamedTuple):
    """`(variables, batch) -> (result, the variables afterwards)`."""

    graph: Any
    tree: Any
    paths: tuple[Path, ...]
    forward: Callable[[Any, Any], Any] | None

    def __call__(self, variables: Any, batch: Any, kind: Any = ...) -> tuple[Any, Any]:
        leaves = trees.flat(variables)
        model = nnx.merge(self.graph, self.tree.unflatten(leaves[path] for path in self.paths))
        result = self.forward(model, batch) if self.forward else model(batch)
        return result, traverse_util.unflatten_dict(_leaves(nnx.state(model, kind)))


def as_function(model: Any, forward: Any) -> Function:
    graph, state = nnx.split(model)
    return Function(graph, jax.tree.structure(state), tuple(_leaves(state)), forward)


def of(model: Any) -> Any:
    """Its arrays, laid out as a linen model's variables."""
    return traverse_util.unflatten_dict(_leaves(nnx.state(checked(model))))


def copy(model: Any, changes: dict[Path, Any] | None = None) -> Any:
    """It shares no variable and no array reference with the model."""
    graph, state = nnx.split(checked(model))
    tree: Any
    old, tree = jax.tree.flatten(state)
    new = zip(old, (_leaves(state) | (changes or {})).values(), strict=True)
    return nnx.merge(graph, tree.unflatten(jax.new_ref(b) if _is_ref(a) else b for a, b in new))


def layers(model: Any) -> dict[Path, Any]:
    nodes = nnx.iter_graph(checked(model))
    return {path: node for path, node in nodes if isinstance(node, nnx.BatchNorm)}


def mapped(model: Any, function: Callable[[Any], Any], paths: Any = None) -> Any:
    """A copy with `function(layer)` for each batch-norm layer, or for those at these paths."""
    paths = layers(model) if paths is None else paths
    return nnx.recursive_map(lambda path, n: function(n) if path in paths else n, copy(model))


def checked(model: Any) -> Any:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module, got {type(model).__name__}; for linen, use the tool "
            "of this name in jaxbn itself."
        )
    return model


def _leaves(state: Any) -> dict[Path, Any]:
    """The arrays in the order of the pytree, by their paths in a linen model's collections."""
    statistics = {path for path, v in nnx.to_flat_state(state) if isinstance(v, nnx.BatchStat)}
    return {
        ("batch_stats" if path in statistics else "params", *path): a[...] if _is_ref(a) else a
        for path, a in trees.flat(state).items()
    }


def _is_ref(leaf: Any) -> bool:
    return isinstance(leaf, jax.Ref)
