"""Takes the MNIST net to int8 with `fold` and Qwix, in linen and NNX, and adapts it with LoRA."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from jax import Array
from matplotlib.figure import Figure

import jaxbn
from experiments import loop, plots, study
from experiments.formats import Split
from experiments.models import ConvNet

BATCH_SIZE = 128
INT8 = [qwix.QtRule(weight_qtype="int8", act_qtype="int8")]
SEED = 0


def accuracy(model: Callable[[Array], Array], test: Split) -> float:
    parts = np.split(np.asarray(test.images), range(500, len(test.images), 500))
    answers = np.concatenate([*map(jax.jit(lambda images: model(images).argmax(-1)), parts)])
    return 100 * float(np.mean(answers == test.labels))


def fine_tuned(
    forward: Callable[[Any, Array], Array], params: Any, train: Split, steps: int, rate: float
) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    @jax.jit
    def step(params: Any, state: Any, batch: Split) -> Any:
        def loss(params: Any) -> Array:
            logits = forward(params, batch.images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for rows in np.random.default_rng(0).integers(len(train.labels), size=(steps, BATCH_SIZE)):
        params, state = step(params, state, train.take(rows))
    return params


def in_linen(variables: Any, data: study.Study) -> dict[str, float]:
    example = data.train.images[:2]
    folded, weights = jaxbn.fold(ConvNet(), variables, example, train=False)
    small = qwix.quantize_model(folded, qwix.PtqProvider(INT8))
    shapes = jax.eval_shape(lambda: small.init(jax.random.key(SEED), example, train=False))

    def in_int8(weights: Any) -> Any:
        return {"params": qwix.quantize_params(weights["params"], shapes["params"])}

    def bound(model: Any, variables: Any) -> Any:
        return lambda images: model.apply(variables, images, train=False)

    training = qwix.quantize_model(folded, qwix.QtProvider(INT8))
    trained = fine_tuned(
        lambda weights, x: bound(training, weights)(x), weights, data.train, data.steps(200), 1e-4
    )
    steps = {
        "float32": bound(ConvNet(), variables),
        "folded": bound(folded, weights),
        "int8": bound(small, in_int8(weights)),
        "int8 after quantized training": bound(small, in_int8(trained)),
    }
    return {name: accuracy(model, data.test) for name, model in steps.items()}


def as_nnx(variables: Any) -> Any:
    """`ConvNet` with the same variables."""
    params, rngs = variables["params"], nnx.Rngs(SEED)
    layers: list[Any] = [lambda images: images[..., None]]
    for index, name in enumerate(("Conv_0", "Conv_1", "Conv_2", "Dense_0")):
        *window, inputs, width = params[name]["kernel"].shape
        linear: Any = nnx.Linear(inputs, width, use_bias=False, rngs=rngs)
        if window:
            stride = 1 if index == 1 else 2
            linear = nnx.Conv(inputs, width, window, stride, use_bias=False, rngs=rngs)
        else:
            layers.append(lambda x: x.reshape(len(x), -1))
        norm, path = jaxbn.nnx.BatchNorm(width, use_running_average=True), f"BatchNorm_{index}"
        nnx.update(linear, params[name])
        nnx.update(norm, params[path] | variables["batch_stats"][path])
        layers += [linear, norm, jax.nn.relu]
    head = nnx.Linear(*params["Dense_1"]["kernel"].shape, rngs=rngs)
    nnx.update(head, params["Dense_1"])
    return nnx.Sequential(*layers, head)


def in_nnx(model: Any, data: study.Study) -> dict[str, float]:
    example = data.train.images[:2]
    folded = jaxbn.nnx.fold(model, example)
    graph, params = nnx.split(qwix.quantize_model(folded, qwix.QtProvider(INT8), example))
    params = fine_tuned(
        lambda params, x: nnx.merge(graph, params)(x), params, data.train, data.steps(200), 1e-4
    )
    steps = {"float32": model, "folded": folded}
    for name, source in (
        ("int8", folded),
        ("int8 after quantized training", nnx.merge(graph, params)),
    ):
        steps[name] = qwix.quantize_model(source, qwix.PtqProvider(INT8), example)
    return {name: accuracy(model, data.test) for name, model in steps.items()}


def with_lora(variables: Any, data: study.Study) -> dict[str, float]:
    """The new task is the same digits, mirrored."""
    train, test = (Split(images[..., ::-1], labels) for images, labels in (data.train, data.test))
    provider = qwix.LoraProvider([qwix.LoraRule(rank=4, alpha=4.0)])
    model = qwix.apply_lora_to_model(ConvNet(), provider)
    fresh = model.init(jax.random.key(SEED), train.images[:2], False)["params"]
    base, frozen = variables["params"], jaxbn.freeze(model.apply)
    adapters = {name: {k: v for k, v in own.items() if "lora" in k} for name, own in fresh.items()}

    def forward(adapters: Any, images: Array) -> Any:
        params = {name: base[name] | adapters[name] for name in base}
        return frozen(variables | {"params": params}, images, True)

    trained = fine_tuned(forward, adapters, train, data.steps(400), 3e-3)
    return {
        "before": accuracy(lambda images: forward(adapters, images), test),
        "after": accuracy(lambda images: forward(trained, images), test),
    }


def measure(data: study.Study) -> study.Results:
    recipe = loop.Recipe(ConvNet(), data.steps(1200), BATCH_SIZE, adam=True)
    variables = loop.fit(recipe, data.train, rate=3e-3, seed=SEED)
    results = {
        "linen": in_linen(variables, data),
        "NNX": in_nnx(as_nnx(variables), data),
        "LoRA on mirrored digits": with_lora(variables, data),
    }
    for name, steps in results.items():
        print(f"{name}:", ", ".join(f"{step} {percent:.2f}%" for step, percent in steps.items()))
    return results


def draw(results: study.Results) -> Figure:
    figure, panels = plots.panels(2)
    for panel, name in zip(panels, ("linen", "NNX"), strict=True):
        errors = {step: [100 - percent] for step, percent in results[name].items()}
        plots.bars(panel, errors, digits=2, title=name, xlabel="test error, %")
    return figure


if __name__ == "__main__":
    study.run("quantize", __doc__, measure, draw)
