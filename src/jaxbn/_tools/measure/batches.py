"""Takes batches as data loaders give them."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

_PROGRESS_SECONDS = 3.0

ONE_ARRAY = (
    "batches is one array, and its entries look like examples, not batches; pass [array] for one "
    "batch, np.array_split(array, n) for several, or list(array) if each entry is a batch."
)


class NeedsTextError(Exception):
    """The model reads a part of the batch that is no array."""


class Structure(NamedTuple):
    """A pytree without its arrays."""

    tree: Any
    others: tuple[Any, ...]  # None in the place of an array

    @classmethod
    def of(cls, value: Any, kinds: Any) -> tuple["Structure", list[Any]]:
        """And the leaves of these kinds."""
        leaves, tree = jax.tree.flatten(value)
        others = tuple(None if isinstance(leaf, kinds) else leaf for leaf in leaves)
        return cls(tree, others), [leaf for leaf in leaves if isinstance(leaf, kinds)]

    def filled(self, arrays: Iterable[Any]) -> Any:
        each = iter(arrays)
        return self.tree.unflatten(next(each) if o is None else o for o in self.others)

    def without_text(self) -> "Structure":
        """File names differ in every batch, and would each need a compilation."""
        return self._replace(others=tuple(o if o is None else _Withheld for o in self.others))

    def guarded(self) -> "Structure":
        return self._replace(others=tuple(o() if o is _Withheld else o for o in self.others))


class _Withheld:
    def _refuse(self, *_: Any) -> NoReturn:
        raise NeedsTextError

    __eq__ = __hash__ = __bool__ = __str__ = __len__ = __getitem__ = __contains__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError(name) if name.startswith("_") else NeedsTextError)


def split(batch: Any) -> tuple[Structure, list[Any]]:
    return Structure.of(converted(batch), jax.Array | np.ndarray | int | float | complex)


def converted(batch: Any) -> Any:
    """With NumPy arrays for another framework's tensors."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return converted(dict(leaf))
        if hasattr(leaf, "detach"):  # PyTorch's, which may need a gradient or be bfloat16
            if str(leaf.layout) != "torch.strided" or leaf.is_nested or leaf.is_quantized:
                return leaf  # like text, it does no harm unless it is read
            return np.asarray(jnp.from_dlpack(leaf.detach().cpu().contiguous()))
        if isinstance(leaf, jax.Array) or not hasattr(leaf, "__array__"):
            return leaf
        array = np.asarray(leaf)
        return array.tolist() if array.dtype.kind in "OSU" else array

    return jax.tree.map(convert, batch)


def is_array(batches: Any) -> bool:
    return hasattr(batches, "ndim") and hasattr(batches, "shape")


def with_progress(batches: Iterable[Any]) -> Iterator[Any]:
    if isinstance(batches, Mapping):
        raise TypeError(
            "batches must be an iterable of batches, got a dict; for one, pass [batch]."
        )
    start = last = time.monotonic()
    for done, batch in enumerate(batches, 1):
        yield batch
        if time.monotonic() - last > _PROGRESS_SECONDS and done > 1:  # the first one compiles
            print(f"jaxbn: measured {done:,} batches so far", file=sys.stderr, flush=True)
            last = time.monotonic()
    if last != start:
        print(f"jaxbn: measured {done:,} batches", file=sys.stderr, flush=True)
