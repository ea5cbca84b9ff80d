"""Batch normalization for JAX and Flax."""

from jaxbn._batch_norm import batch_norm, init
from jaxbn._linen import BatchNorm
from jaxbn._types import Renorm

__version__ = "0.1.0"

__all__ = ["BatchNorm", "Renorm", "batch_norm", "init"]
