"""The training loop of the paper's experiment and the studies, compiled once a recipe."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from experiments.formats import Split

Variables = dict[str, Any]
DEVICES = "devices"


class Recipe(NamedTuple):
    model: nn.Module
    steps: int
    batch_size: int = 60
    adam: bool = False  # with clipping and cosine decay; otherwise plain SGD
    devices: int = 1  # shards of each batch, on the vmap axis named DEVICES


def initial(model: nn.Module, seed: int, gain: float = 1.0) -> Variables:
    """Fresh variables, with every kernel multiplied by `gain`."""
    return jax.tree.map_with_path(
        lambda path, leaf: leaf * gain if path[-1].key == "kernel" else leaf,
        {"batch_stats": {}, **_init(model, jax.random.key(seed))},
    )


def history(
    recipe: Recipe, train: Split, rate: float, seed: int, marks: Iterable[int], gain: float = 1.0
) -> Iterator[Variables]:
    """Trains, and yields the variables after each number of steps in `marks`."""
    rng, size = np.random.default_rng(seed), len(train.labels)
    needed = recipe.steps * recipe.batch_size
    order = np.concatenate([rng.permutation(size) for _ in range(-(-needed // size))])
    batches = jnp.asarray(order[:needed].reshape(recipe.steps, -1))
    variables = initial(recipe.model, seed, gain)
    carry = jnp.int32(0), variables, _optimizer(recipe, rate).init(variables["params"])
    constants = train, batches, jnp.float32(rate), jax.random.key(seed)
    for mark in marks:
        for _ in range(int(carry[0]), mark):
            carry = _step(recipe, carry, *constants)
        yield carry[1]


def fit(recipe: Recipe, train: Split, rate: float, seed: int, gain: float = 1.0) -> Variables:
    return next(history(recipe, train, rate, seed, [recipe.steps], gain))


def tune(
    recipes: Sequence[Recipe], rates: Sequence[float], train: Split, validation: Split
) -> tuple[Recipe, float]:
    """The recipe and rate that do best on held-out data, with a seed that no result uses."""

    def score(choice: tuple[Recipe, float]) -> float:
        recipe, rate = choice
        return accuracy(recipe.model, fit(recipe, train, rate, seed=1000), validation)

    choices = [(recipe, rate) for recipe in recipes for rate in rates]
    return max(choices, key=score) if len(choices) > 1 else choices[0]


def training_loss(
    params: Any, model: nn.Module, batch_stats: Any, batch: Split, key: Array
) -> tuple[Array, Any]:
    logits, updated = model.apply(
        {"params": params, "batch_stats": batch_stats}, batch.images, True,
        mutable=["batch_stats"], rngs={"dropout": key},
    )  # fmt: skip
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    return losses.mean(), updated["batch_stats"]


@functools.partial(jax.jit, static_argnums=0)
def logits(model: nn.Module, variables: Variables, images: Array) -> Any:
    return model.apply(variables, images, False)


def accuracy(model: nn.Module, variables: Variables, split: Split) -> float:
    """In percent, in inference mode."""
    return 100 * float(
        np.mean(np.argmax(logits(model, variables, split.images), -1) == split.labels)
    )


@functools.partial(jax.jit, static_argnums=0)
def _init(model: nn.Module, key: Array) -> Any:
    return model.init(key, jnp.zeros((2, 28, 28)), False, mutable=["params", "batch_stats"])


def _optimizer(recipe: Recipe, rate: Any) -> optax.GradientTransformation:
    if not recipe.adam:
        return optax.sgd(rate)
    adam = optax.adam(optax.cosine_decay_schedule(rate, recipe.steps))
    return optax.chain(optax.clip_by_global_norm(1.0), adam)


# Not inside a scan, where XLA's CPU compiler makes the gradients of convolutions very slow.
@functools.partial(jax.jit, static_argnums=0)
def _step(recipe: Recipe, carry: Any, train: Split, batches: Array, rate: Array, key: Array) -> Any:
    index, variables, optimizer_state = carry

    def shard_loss(params: Any, examples: Array) -> tuple[Array, Any]:
        batch, step_key = train.take(examples), jax.random.fold_in(key, index)
        return training_loss(params, recipe.model, variables["batch_stats"], batch, step_key)

    def loss(params: Any) -> tuple[Array, Any]:
        if recipe.devices == 1:
            return shard_loss(params, batches[index])
        shards = batches[index].reshape(recipe.devices, -1)
        results = jax.vmap(shard_loss, (None, 0), axis_name=DEVICES)(params, shards)
        return jax.tree.map(lambda leaf: leaf.mean(0), results)

    grads, batch_stats = jax.grad(loss, has_aux=True)(variables["params"])
    updates, optimizer_state = _optimizer(recipe, rate).update(grads, optimizer_state)
    params = optax.apply_updates(variables["params"], updates)
    return index + 1, {"params": params, "batch_stats": batch_stats}, optimizer_state
