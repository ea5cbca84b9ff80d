"""The MNIST experiment of Ioffe and Szegedy (2015), section 4.1 and figure 1."""

import collections
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from experiments import loop, models, plots, study
from experiments.formats import Split

# Their weights have a deviation of 1, which the loop's `gain` scales.
NETS = {
    name: models.MLP(norm, activation=jax.nn.sigmoid, kernel_init=nn.initializers.normal(1.0))
    for name, norm in (("without", None), ("with", models.batch_norm()))
}
WEIGHT_SD = 0.1
RATE = 0.1
TUNING_RATES = (0.3, 1.0, 3.0, 10.0)
PERCENTILES = (15, 50, 85)


@functools.partial(jax.jit, static_argnums=0)
def sigmoid_input(net: nn.Module, variables: Any, images: jax.Array) -> jax.Array:
    """That of the first unit of the last hidden layer."""
    _, seen = net.apply(variables, images, False, mutable=["intermediates"])
    return seen["intermediates"]["activation_input"][-1][:, 0]


def measure(setting: study.Study) -> study.Results:
    train, validation, test = (
        Split((images > 0.5).astype(jnp.float32), labels) for images, labels in setting[:3]
    )
    steps = setting.steps(50_000)
    marks = list(range(250, steps + 1, 250))
    whole = jax.tree.map(lambda *parts: jnp.concatenate(parts), train, validation)

    def run(net: nn.Module, rate: float, tuning: bool) -> dict[str, list[Any]]:
        curves: dict[str, list[Any]] = collections.defaultdict(list)
        recipe = loop.Recipe(net, steps)
        for variables in loop.history(
            recipe, train if tuning else whole, rate, 0, marks, WEIGHT_SD
        ):
            curves["test"].append(loop.accuracy(net, variables, test))
            if tuning:
                curves["validation"].append(loop.accuracy(net, variables, validation))
            else:
                inputs = sigmoid_input(net, variables, test.images)
                curves["percentiles"].append(np.percentile(inputs, PERCENTILES).tolist())
        return curves

    figure_runs = {name: run(net, RATE, False) for name, net in tqdm(NETS.items(), "figure")}
    rates = setting.options(TUNING_RATES)
    plain, normed = (
        {rate: run(NETS[name], rate, True) for rate in tqdm(rates, f"tuning {name}")}
        for name in ("without", "with")
    )

    def steps_to(target: float, curve: list[float]) -> int | None:
        return next(
            (mark for mark, value in zip(marks, curve, strict=True) if value >= target), None
        )

    # On validation data, the baseline takes its most accurate rate and batch norm its fastest.
    plain_rate = max(rates, key=lambda rate: max(plain[rate]["validation"]))
    goal = max(plain[plain_rate]["validation"])
    normed_rate = min(rates, key=lambda rate: steps_to(goal, normed[rate]["validation"]) or np.inf)
    best = max(plain[plain_rate]["test"])
    results = {
        "accuracy_with_bn": figure_runs["with"]["test"][-1] / 100,
        "accuracy_without_bn": figure_runs["without"]["test"][-1] / 100,
        "best_tuned_accuracy_without_bn": best / 100,
        "tuned_rate_with_bn": normed_rate,
        "tuned_rate_without_bn": plain_rate,
        "steps_to_that_with_bn": steps_to(best, normed[normed_rate]["test"]),
        "steps_to_that_without_bn": steps_to(best, plain[plain_rate]["test"]),
    }
    for name, value in results.items():
        print(f"{name}: {'not reached' if value is None else format(value, 'g')}")
    return results | {"steps": marks, "curves": figure_runs}


def draw(results: study.Results) -> Figure:
    figure, (left, *others) = plots.panels(3)
    steps, runs = np.array(results["steps"]) / 1000, results["curves"]
    series = {f"{name} batch norm": [run["test"]] for name, run in runs.items()}
    plots.curves(
        left,
        steps.tolist(),
        series,
        xlabel="thousand steps",
        ylabel="test accuracy, %",
        ylim=(80, 100),
    )
    for axes, color, (name, run) in zip(others, plots.COLORS, runs.items(), strict=False):
        axes.plot(steps, run["percentiles"], color=color)
        axes.set(title=f"{name} batch norm", xlabel="thousand steps")
    others[1].sharey(others[0])
    others[1].autoscale()
    others[0].set_ylabel("a sigmoid's input: percentiles 15, 50, 85")
    return figure


if __name__ == "__main__":
    study.run("paper", __doc__, measure, draw)
