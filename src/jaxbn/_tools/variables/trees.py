"""Finds and edits the batch-norm layers in a model's variables."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax
import flax.linen as nn
import jax
import numpy as np
from jax.experimental import multihost_utils

Path = tuple[Any, ...]
Variables = Mapping[str, Any]
Forward = Callable[..., Any]
Where = Callable[[Path], bool] | None

NO_LAYER = (
    "The model calls no batch-norm layer; it needs layers of jaxbn or Flax, not all of them frozen."
)


def name_of(path: Path) -> str:
    return "/".join(map(str, path)) or "(root)"


def not_reached(tool: str, paths: list[Path]) -> str:
    return (
        f"{tool} left {', '.join(map(name_of, paths))} alone: they have statistics, but do not run "
        "the call of jaxbn's or Flax's BatchNorm here."
    )


def flat(variables: Variables) -> dict[Path, Any]:
    """Each array by its full path, without partitioning metadata."""
    if not isinstance(variables, Mapping):
        raise TypeError(f"variables must be the model's dict, got {type(variables).__name__}.")
    return dict(nn.meta.unbox(flax.traverse_util.flatten_dict(variables)))


def looks_like_a_layer(node: Mapping[Any, Any]) -> bool:
    """Whether this part of `batch_stats` is a norm's of any library, whatever its names."""
    return any("mean" in str(k).lower() and not isinstance(v, Mapping) for k, v in node.items())


def all_layer_paths(variables: Variables) -> list[Path]:
    paths = dict.fromkeys(path[1:-1] for path in flat(variables) if path[0] == "batch_stats")
    return [path for path in paths if looks_like_a_layer(node_at(variables["batch_stats"], path))]


def layer_paths(variables: Variables, where: Where = None) -> list[Path]:
    """The layers that keep a mean and a variance in `batch_stats`. Finding none is an error."""
    paths = [
        path
        for path in all_layer_paths(variables)
        if {"mean", "var"} <= set(node_at(variables["batch_stats"], path))
    ]
    if not paths:
        raise ValueError(
            f"variables, with the keys {list(variables)}, hold no batch-norm layer; "
            "pass all of a model's variables, 'batch_stats' included."
        )
    return choose(paths, where)


def node_at(tree: Any, path: Path) -> Any:
    return functools.reduce(lambda node, name: node.get(name, {}), path, tree)


def to_host(array: Any) -> np.ndarray:
    """The whole array, even if other processes hold parts of it."""
    if not getattr(array, "is_fully_addressable", True):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def placed_like(value: np.ndarray, old: Any, dtype: Any) -> jax.Array:
    array = np.asarray(value, jax.dtypes.canonicalize_dtype(dtype))
    if not getattr(old, "committed", False):
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, old.sharding, array.__getitem__)


def map_states(edit: Callable[[dict[str, Any]], dict[str, Any]], variables: Any) -> Any:
    """A copy with each layer's state edited: in `batch_stats` if there is one, or else anywhere."""
    found = False

    def visit(node: Any) -> Any:
        nonlocal found
        if not isinstance(node, Mapping):
            return node
        container: Any = type(node)
        if all(name in node and not isinstance(node[name], Mapping) for name in ("mean", "var")):
            found = True
            return container(edit(dict(node)))
        inside = ["batch_stats"] if "batch_stats" in node else node
        return container({key: visit(node[key]) if key in inside else node[key] for key in node})

    edited = visit(variables)
    if not found:
        raise ValueError(
            f"variables, a {type(variables).__name__}, hold no 'mean' and 'var'; pass a model's "
            "variables with its 'batch_stats', or the nnx.state of an NNX model."
        )
    return edited


def choose(paths: list[Path], where: Where) -> list[Path]:
    check_where(where)
    chosen = [path for path in paths if where is None or where(path)]
    if not chosen:
        raise ValueError(
            f"where chooses no batch-norm layer; it is given paths such as {paths[:3]}."
        )
    return chosen


def check_where(where: Any) -> None:
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a layer's path, or None; got {where!r}.")


def entries(variables: Variables, collection: str, path: Path) -> dict[str, Any]:
    """A layer's arrays in one collection, without partitioning metadata."""
    return dict(nn.meta.unbox(node_at(variables, (collection, *path))))


def edited(variables: Variables, changes: Mapping[Path, Any]) -> Any:
    """A copy with the leaves at these full paths set, or removed where the change is None."""
    plain: Any = flax.core.unfreeze(variables)  # type: ignore[arg-type]
    leaves = flax.traverse_util.flatten_dict(plain, keep_empty_nodes=True)
    for path, value in changes.items():
        old = leaves.get(path)
        if value is None:
            del leaves[path]
        else:
            leaves[path] = (
                nn.meta.replace_boxed(old, value)
                if isinstance(old, nn.meta.AxisMetadata)
                else value
            )
    tree = flax.traverse_util.unflatten_dict(leaves)
    return flax.core.freeze(tree) if isinstance(variables, flax.core.FrozenDict) else tree


def names(keys: Any) -> Path:
    """The dict keys in a path from `jax.tree`, which leaves out partitioning boxes."""
    return tuple(key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
