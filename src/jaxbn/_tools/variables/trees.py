"""Finds and edits the batch-norm layers in a model's variables, which may be any pytree."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

Path = tuple[Any, ...]
Variables = Mapping[str, Any]
Forward = Callable[..., Any]
Where = Callable[[Path], bool] | None

REMOVE = object()
NO_LAYER = (
    "The model calls no batch-norm layer; it needs jaxbn.batch_norm, or layers of jaxbn or Flax, "
    "not all of them frozen."
)


def name_of(path: Path) -> str:
    return "/".join(map(str, path)) or "(root)"


def not_reached(tool: str, paths: Iterable[Path]) -> str:
    return (
        f"{tool} left {', '.join(map(name_of, paths))} alone: they have statistics, but do not run "
        "the call of jaxbn's or Flax's BatchNorm here."
    )


def names(keys: Any) -> Path:
    """A path from `jax.tree` in plain names, without the boxes that hold metadata."""
    while keys[-1:] == (jax.tree_util.GetAttrKey("value"),):
        keys = keys[:-1]
    return tuple(getattr(key, key.__match_args__[0]) for key in keys)


def flat(tree: Any) -> dict[Path, Any]:
    """Each leaf by its full path."""
    return {names(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def within(path: Path) -> Path:
    """A layer's path as users see it: without the collection, and what holds that."""
    return path[path.index("batch_stats") + 1 :] if "batch_stats" in path else path


def is_mean(name: Any) -> bool:
    """In a norm of any library."""
    return "mean" in str(name).lower()


def states(variables: Any) -> dict[Path, dict[str, Any]]:
    """What holds a running mean, by its full path: in `batch_stats`, or else anywhere."""
    parents: dict[Path, dict[str, Any]] = {}
    for path, leaf in flat(variables).items():
        parents.setdefault(path[:-1], {})[path[-1] if path else ""] = leaf
    if any("batch_stats" in path for path in parents):
        return {p: s for p, s in parents.items() if "batch_stats" in p and any(map(is_mean, s))}
    return {path: state for path, state in parents.items() if is_ours(state)}


def is_ours(state: Mapping[str, Any]) -> bool:
    return "mean" in state and "var" in state


def layers(variables: Any) -> dict[Path, dict[str, Any]]:
    """Those of `states` that keep a mean and a variance. Finding none is an error."""
    found = {path: state for path, state in states(variables).items() if is_ours(state)}
    if not found:
        held = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
        raise ValueError(
            f"variables ({held}) hold no batch-norm layer; pass all of a model's variables, "
            "'batch_stats' included."
        )
    return found


def node_at(tree: Any, path: Path) -> Any:
    """None where there is nothing."""
    return functools.reduce(lambda node, name: _children(node)[0].get(name), path, tree)


def edited(tree: Any, changes: Mapping[Path, Any]) -> Any:
    """A copy with the leaves at these full paths set, or removed where the change is REMOVE."""
    if () in changes:
        new = changes[()]
        return new if new is REMOVE or tree is None else jax.tree.map(lambda _: new, tree)
    if not changes and not isinstance(tree, Mapping):
        return tree
    inner: dict[Any, dict[Path, Any]] = {}
    for (name, *rest), value in changes.items():
        inner.setdefault(name, {})[tuple(rest)] = value
    old, rebuild = _children(tree)
    new = {name: edited(old.get(name), inner.get(name, {})) for name in {**old, **inner}}
    if rebuild:
        return rebuild(None if child is REMOVE else child for child in new.values())
    gone = [n for n in inner if new[n] is REMOVE or (isinstance(new[n], Mapping) and not new[n])]
    return (dict if tree is None else type(tree))({n: new[n] for n in new if n not in gone})


def _children(node: Any) -> tuple[Mapping[Any, Any], Any]:
    """By name, and the way to a node like it, unless it is a mapping."""
    if node is None or isinstance(node, Mapping):
        return node or {}, None
    tree: Any
    children, tree = jax.tree.flatten_with_path(node, lambda part: part is not node)
    return {getattr(k[0], k[0].__match_args__[0]): c for k, c in children if k}, tree.unflatten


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
