"""One optax step on all devices of all processes, by sharded `jit` or by `pmap`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from experiments.models import ConvNet

Tree = Any


class Batch(NamedTuple):
    images: Any
    labels: Any
    valid: Any


class Engine(NamedTuple):
    replicate: Callable[[Tree], Tree]
    step: Callable[[Tree, Batch], tuple[Tree, Array]]  # takes this process's part of the batch
    to_host: Callable[[Tree], Tree]


def local_batch(images: np.ndarray, labels: np.ndarray, batch_size: int) -> Batch:
    """Pads a batch to one size that all devices divide, and returns this process's part."""
    size = -(-batch_size // jax.device_count()) * jax.device_count()
    index = np.split(np.arange(size), jax.process_count())[jax.process_index()]
    valid = index < len(labels)
    index = np.where(valid, index, 0)
    return Batch(images[index], labels[index], valid)


def by_jit(optimizer: optax.GradientTransformation) -> Engine:
    mesh = Mesh(np.array(jax.devices()), "batch")
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    step = jax.jit(_step(optimizer, None), out_shardings=whole)
    return Engine(
        lambda tree: jax.make_array_from_process_local_data(whole, tree),
        lambda state, batch: step(state, jax.make_array_from_process_local_data(split, batch)),
        jax.device_get,
    )


def by_pmap(optimizer: optax.GradientTransformation) -> Engine:
    devices = jax.local_device_count()
    step = jax.pmap(_step(optimizer, "batch"), "batch")
    return Engine(
        lambda tree: jax.tree.map(lambda leaf: np.stack([leaf] * devices), tree),
        lambda state, batch: step(
            state, jax.tree.map(lambda leaf: leaf.reshape(devices, -1, *leaf.shape[1:]), batch)
        ),
        lambda tree: jax.tree.map(lambda leaf: np.asarray(leaf)[0, ...], tree),
    )


ENGINES = {"jit": by_jit, "pmap": by_pmap}


def _step(optimizer: optax.GradientTransformation, axis_name: str | None) -> Callable[..., Any]:
    model = ConvNet(axis_name)

    def total(tree: Tree) -> Tree:
        return jax.lax.psum(tree, axis_name) if axis_name else tree

    def step(state: Tree, batch: Batch) -> tuple[Tree, Array]:
        count = total(batch.valid.sum(dtype=np.float32))

        def local_loss(params: Tree) -> tuple[Array, Tree]:
            variables = {"params": params, "batch_stats": state["batch_stats"]}
            logits, updated = model.apply(
                variables, batch.images, True, batch.valid, mutable=["batch_stats"]
            )
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
            return losses.sum(where=batch.valid) / count, updated

        (loss, updated), grads = jax.value_and_grad(local_loss, has_aux=True)(state["params"])
        loss, grads = total((loss, grads))
        updates, optimizer_state = optimizer.update(grads, state["optimizer"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "optimizer": optimizer_state, **updated}, loss

    return step
