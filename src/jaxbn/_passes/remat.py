"""What a checkpointed block keeps for its backward pass."""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

_NAME = "jaxbn_kept"
_is_named = jax.checkpoint_policies.save_only_these_names(_NAME)


def kept(tree: Any) -> Any:
    """Marks arrays that `remat_policy` keeps."""
    return checkpoint_name(tree, _NAME)


def remat_policy(primitive: Any, *operands: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint`, `nn.remat` and `nnx.remat` that recomputes only cheap work.

    It keeps products, convolutions, batch statistics, and the output of a layer with a `residual`
    or a `linear`, which the next layer keeps anyway. It does recompute a Dense or 1×1
    convolution that doubles the channels or more.

    >>> import jax, jax.numpy as jnp, jaxbn
    >>> params, state = jaxbn.init(2)
    >>> def loss(kernel, x):
    ...     return jaxbn.batch_norm(params, state, x @ kernel, True)[0].max()
    >>> checkpointed = jax.checkpoint(loss, policy=jaxbn.remat_policy)
    >>> jax.grad(checkpointed)(jnp.ones((3, 2)), jnp.eye(3)).shape
    (3, 2)

    Args:
      primitive: the operation that JAX asks about.
      *operands: the types of its inputs.
      **params: its parameters.
    """
    return bool(
        jax.checkpoint_policies.dots_saveable(primitive, *operands, **params)
        or _is_named(primitive, *operands, **params)
        or getattr(params.get("spec"), "keeps_output", False)
    )
