"""Takes batches as data loaders give them."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

_PROGRESS_SECONDS = 3.0
# How many times more the entries of an array may differ than batches of one data set do.
_MOST_SPREAD = 6

ONE_ARRAY = (
    "batches is one array, and its entries look like examples, not batches; pass [array] for one "
    "batch, np.array_split(array, n) for several, or list(array) if each entry is a batch."
)


class NeedsTextError(Exception):
    """The model reads a part of the batch that is no array."""


class Layout(NamedTuple):
    """A batch without its arrays."""

    tree: Any
    others: tuple[Any, ...]  # None in the place of an array

    def filled(self, arrays: Iterable[Any]) -> Any:
        each = iter(arrays)
        return self.tree.unflatten(next(each) if o is None else o for o in self.others)

    def without_text(self) -> "Layout":
        """File names differ in every batch, and would each need a compilation."""
        return self._replace(others=tuple(o if o is None else _Withheld for o in self.others))

    def guarded(self) -> "Layout":
        return self._replace(others=tuple(o() if o is _Withheld else o for o in self.others))


class _Withheld:
    def _refuse(self, *_: Any) -> NoReturn:
        raise NeedsTextError

    __eq__ = __hash__ = __bool__ = __str__ = __len__ = __getitem__ = __contains__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError(name) if name.startswith("_") else NeedsTextError)


def split(batch: Any) -> tuple[Layout, list[Any]]:
    tree: Any
    leaves, tree = jax.tree.flatten(converted(batch))
    arrays = [leaf for leaf in leaves if _is_numeric(leaf)]
    return Layout(tree, tuple(None if _is_numeric(leaf) else leaf for leaf in leaves)), arrays


def converted(batch: Any) -> Any:
    """With NumPy arrays for another framework's tensors."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return converted(dict(leaf))
        if hasattr(leaf, "detach"):  # PyTorch's, which may need a gradient or be bfloat16
            return np.asarray(jnp.from_dlpack(leaf.detach().cpu().contiguous()))
        if isinstance(leaf, jax.Array) or not hasattr(leaf, "__array__"):
            return leaf
        array = np.asarray(leaf)
        return array.tolist() if array.dtype.kind in "OSU" else array

    return jax.tree.map(convert, batch)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | int | float | complex)


def is_array(batches: Any) -> bool:
    return hasattr(batches, "ndim") and hasattr(batches, "shape")


def look_like_images(array: Any) -> bool:
    """Whether the entries differ far more than those one axis further in."""
    if array.ndim != 4 or min(array.shape[:2]) < 2:
        return False
    means = np.asarray(converted(array[:256]), np.float64).mean(2)
    between, within = means.mean(1).var(0, ddof=1).sum(), means.var(1, ddof=1).mean(0).sum()
    return bool(array.shape[1] * between > _MOST_SPREAD * within)


def with_progress(batches: Iterable[Any]) -> Iterator[Any]:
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
