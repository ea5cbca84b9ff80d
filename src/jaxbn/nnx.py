"""jaxbn for Flax NNX. `import jaxbn` leaves it out until it is used, and so leaves out NNX."""

from jaxbn._layers.nnx import BatchNorm
from jaxbn._tools.nnx import (
    constrain,
    diagnose,
    fold,
    freeze,
    param_mask,
    penalty,
    recalibrate,
    swap,
)
from jaxbn._tools.rewrite.fuse import fuse

__all__ = [
    "BatchNorm",
    "constrain",
    "diagnose",
    "fold",
    "freeze",
    "fuse",
    "param_mask",
    "penalty",
    "recalibrate",
    "swap",
]
