"""Whether a block trains faster without z, by an estimate of bytes, arithmetic and kernels.

`python -m benchmarks blocks` checks the choices.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxbn._passes.epilogue import IDENTITY, Epilogue, reads_its_input

# On fewer inputs, such as the colours of an image, the terms of z so often cancel that the attempt
# to do without it would be wasted.
FEWEST_INPUTS = 8
# The GPU compiler sums xᵀdy in pieces, and pads copies of both unless the rows divide evenly.
EVEN_ROWS = 512


class Work(NamedTuple):
    """A dense layer and what follows its normalization."""

    rows: int
    narrow: int  # input channels
    wide: int  # output channels
    itemsize: int
    activation: Any
    has_residual: bool
    has_mask: bool
    waits: bool = False  # whether the form would add an exchange between devices

    @property
    def ending(self) -> str:
        if reads_its_input(self.activation):
            return "smooth"
        is_relu = self.activation == Epilogue("relu")
        # With a residual, the layers too take the activation's derivative in a pass of its own.
        if self.activation == IDENTITY or (is_relu and self.has_residual):
            return "free"
        return "relu" if is_relu else "other"


class Costs(NamedTuple):
    """What the covariance form spares and adds, for one type on one kind of device."""

    spared: Mapping[str, float]  # passes over z, by the ending
    added: float  # passes over x
    per_byte: float  # seconds, as are the next
    per_flop: float
    fixed: float  # for the added kernels and conditionals
    allowed: float = 0.0  # passes over z that the memory saved is worth
    for_mask: float = 0.0
    even_rows: int = 1
    even_channels: int = 1  # other widths would be padded too, which leaves no gain


class Machine(NamedTuple):
    by_itemsize: Mapping[int, Costs]

    def gains(self, work: Work) -> bool:
        rows, narrow, wide, size = work[:4]
        costs = self.by_itemsize.get(size)
        if not costs or work.waits or narrow < FEWEST_INPUTS:
            return False
        if math.gcd(narrow, wide) % costs.even_channels:
            return False
        # A mask, or padding, takes a copy of the wide array and two of x.
        copies = work.has_mask + bool(rows % costs.even_rows)
        spared = costs.spared[work.ending] + costs.allowed - 2 * copies
        values = spared * wide - (costs.added + 4 * copies) * narrow
        # xᵀx and the line in dx; then GW and the line's matrix, which do not grow with the rows
        flops = 4 * (rows + wide) * narrow**2
        added = flops * costs.per_flop + costs.fixed + costs.for_mask * work.has_mask
        return rows * values * size * costs.per_byte > added


# Fitted on two Zen 3 cores. The native kernel leaves little to spare, and nothing in half
# precision, where XLA writes each product out in single.
_CPU = Costs(
    spared={"free": 2, "smooth": -2, "relu": -2, "other": -2},
    added=12,
    per_byte=5e-11,
    per_flop=6e-12,
    fixed=2e-4,
)
CPU = Machine({4: _CPU, 8: _CPU._replace(per_flop=12e-12)})

# Counted in the compiler's plans. By a fit to timings of whole networks, a kernel takes 5.1 µs and
# a conditional 43. The form also spares memory, for which it may lose 4% of a block's time: a
# kernel, and most of a pass over z.
_KERNEL, _CONDITIONAL = 5.1e-6, 43e-6
_HALF = Costs(
    spared={"free": 7, "relu": 5, "other": 3, "smooth": 2},
    added=5,
    per_byte=0.27e-12,
    per_flop=0,  # its products are limited by memory, and counted as passes
    fixed=8 * _KERNEL + _CONDITIONAL,
    allowed=0.6,
    for_mask=_CONDITIONAL,
    even_rows=EVEN_ROWS,
    even_channels=8,
)
H100 = Machine({2: _HALF, 4: _HALF._replace(even_channels=4)})
