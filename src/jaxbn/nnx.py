"""jaxbn for Flax NNX. `import jaxbn` leaves it out until it is used, and so leaves out NNX."""

import sys

import flax
import jax

try:
    import flax.nnx
except Exception as error:  # NNX uses jax's private names, and fails in many ways when they move
    _JAX, _FLAX = ("0.11.2", "0.12.10") if sys.version_info >= (3, 12) else ("0.10.2", "0.12.8")
    _REASON = " ".join(str(error).split())
    raise ImportError(
        f"flax {flax.__version__} cannot import NNX on jax {jax.__version__} ({_REASON}). "
        f"For a pair that works, run: pip install jax=={_JAX} flax=={_FLAX}"
    ) from None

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
