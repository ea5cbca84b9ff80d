"""Running sums in float64, with one entry for each feature of each layer."""

import threading
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import multihost_utils


class Sample(NamedTuple):
    """What a layer tells of one batch, for each feature."""

    is_new: Any  # False on all but one of the devices that share the batch
    size: Any
    shift: Any
    remainder: Any
    var: Any
    # The layer's settings.
    frozen: Any
    epsilon: Any
    warm_count: Any
    ghosts: Any


_SETTINGS = Sample._fields[5:]
_SUMS = ("calls", "spoiled", "batches", "_var_sum", "_var_weight")


class Tally:
    def __init__(self, size: int) -> None:
        self.mean = np.zeros(size, complex)
        self.calls, self.spoiled, self.batches, self.values = np.zeros((4, size))
        self._squares, self._var_sum, self._var_weight = np.zeros((3, size))
        self.frozen, self.epsilon, self.warm_count, self.ghosts = np.zeros((4, size))
        self._lock = threading.Lock()

    @property
    def pooled_var(self) -> np.ndarray:
        """The unbiased variance of all values; NaN where there are fewer than two."""
        return self._squares / np.where(self.values > 1, self.values - 1, np.nan)

    @property
    def average_var(self) -> np.ndarray:
        """The weighted mean of the batches' unbiased variances; NaN where no batch has one."""
        return self._var_sum / np.where(self._var_weight > 0, self._var_weight, np.nan)

    def record(self, slots: np.ndarray, sample: Sample) -> None:
        size, var, mean = sample.size.real, sample.var.real, sample.shift + sample.remainder
        new, finite = sample.is_new != 0, np.isfinite(mean) & np.isfinite(var)
        usable = new & finite & (size > 0)
        at, size, mean, var = slots[usable], size[usable], mean[usable], var[usable]
        with self._lock:
            self.calls[slots[new]] += 1
            self.spoiled[slots[new & ~finite]] += 1
            for name in _SETTINGS:
                getattr(self, name)[slots] = getattr(sample, name).real
            self.batches[at] += 1
            self._pool(at, size, mean, size * var)
            weight = np.where(size > 1, size, 0)
            self._var_weight[at] += weight
            self._var_sum[at] += weight * var * size / np.maximum(size - 1, 1)

    def of_all_processes(self) -> "Tally":
        """The same tally on each, which holds what any of them recorded."""
        names = (*_SUMS, *_SETTINGS, "values", "mean", "_squares")
        own = np.stack([getattr(self, name) for name in names])
        whole = Tally(len(self.mean))
        # As bits, since JAX would round float64.
        for part in multihost_utils.process_allgather(own.view(np.uint32)).view(own.dtype):
            theirs = dict(zip(names, part, strict=True))
            for name in (*_SUMS, *_SETTINGS):
                join, total = np.add if name in _SUMS else np.maximum, getattr(whole, name)
                join(total, theirs[name].real, out=total)
            (at,) = theirs["values"].nonzero()
            size, squares = (theirs[name].real[at] for name in ("values", "_squares"))
            whole._pool(at, size, theirs["mean"][at], squares)
        return whole

    def _pool(self, at: Any, size: np.ndarray, mean: np.ndarray, squares: np.ndarray) -> None:
        gap, before = mean - self.mean[at], self.values[at]
        self.values[at] += size
        self.mean[at] += gap * size / self.values[at]
        self._squares[at] += squares + np.abs(gap) ** 2 * size * before / self.values[at]
