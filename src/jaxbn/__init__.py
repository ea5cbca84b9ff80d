"""Batch normalization for JAX and Flax."""

import importlib
from typing import Any

from jaxbn._core.function import batch_norm, init
from jaxbn._core.options import Renorm
from jaxbn._layers.linen import BatchNorm
from jaxbn._passes.native import load_kernel
from jaxbn._passes.remat import remat_policy
from jaxbn._tools.fold.linear import fold_linear
from jaxbn._tools.linen import (
    constrain,
    diagnose,
    fold,
    freeze,
    param_mask,
    penalty,
    recalibrate,
    swap,
)
from jaxbn._tools.measure.diagnose import LayerReport, Report
from jaxbn._tools.rewrite.explain import explain
from jaxbn._tools.rewrite.fuse import fuse
from jaxbn._tools.variables.convert import (
    from_flax,
    from_keras,
    from_torch,
    to_flax,
    to_keras,
    to_torch,
)
from jaxbn._tools.variables.merge import merge

__version__ = "0.1.0"

__all__ = [
    "BatchNorm",
    "LayerReport",
    "Renorm",
    "Report",
    "batch_norm",
    "constrain",
    "diagnose",
    "explain",
    "fold",
    "fold_linear",
    "freeze",
    "from_flax",
    "from_keras",
    "from_torch",
    "fuse",
    "init",
    "load_kernel",
    "merge",
    "param_mask",
    "penalty",
    "recalibrate",
    "remat_policy",
    "swap",
    "to_flax",
    "to_keras",
    "to_torch",
]


def __getattr__(name: str) -> Any:
    if name == "nnx":  # on demand: some pairs of jax and flax cannot import NNX
        return importlib.import_module("jaxbn.nnx")
    raise AttributeError(f"module 'jaxbn' has no attribute {name!r}")
