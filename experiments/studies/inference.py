"""Which running statistics serve inference best, early and late in training?"""

import jax.numpy as jnp
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxbn
from experiments import loop, models, plots, study

RATES = (0.03, 0.1, 0.3, 1.0, 3.0)
MARKS = (3, 10, 30, 100, 300, 1000, 3000, 10_000)
# Training reads no running statistics, so with one seed all of these learn the same weights.
NETS = {
    "Flax's average": models.MLP(models.batch_norm(convention="flax")),
    "jaxbn's average": models.MLP(models.batch_norm()),
    "cumulative": models.MLP(models.batch_norm(momentum="cumulative")),
    "recalibrate": models.MLP(models.batch_norm()),
}


def measure(setting: study.Study) -> study.Results:
    steps = setting.steps(MARKS[-1])
    marks = [mark for mark in MARKS if mark <= steps][: 2 if setting.quick else None]
    recipe = loop.Recipe(NETS["Flax's average"], steps)
    _, rate = loop.tune([recipe], setting.options(RATES), setting.train, setting.validation)
    images = setting.train.images[:3000]
    batches = jnp.split(images[: len(images) // 50 * 50], 50)

    def accuracy(name: str, variables: loop.Variables) -> float:
        net = NETS[name]
        if name == "recalibrate":
            variables = jaxbn.recalibrate(lambda v, x: net.apply(v, x, False), variables, batches)
        return loop.accuracy(net, variables, setting.test)

    def curve(name: str, seed: int) -> list[float]:
        history = loop.history(recipe._replace(model=NETS[name]), setting.train, rate, seed, marks)
        return [accuracy(name, variables) for variables in history]

    curves = {name: [curve(name, seed) for seed in setting.seeds] for name in tqdm(NETS)}
    return {"steps": marks, "rate": rate, "accuracy": curves}


def draw(results: study.Results) -> Figure:
    figure, row = plots.panels(2)
    half = len(results["steps"]) // 2
    for axes, title, part in zip(
        row, ("early", "late"), (slice(half + 1), slice(half, None)), strict=True
    ):
        series = {name: [run[part] for run in runs] for name, runs in results["accuracy"].items()}
        plots.curves(
            axes, results["steps"][part], series,
            title=title, xlabel="step", ylabel="test accuracy, %", xscale="log",
        )  # fmt: skip
    return figure


if __name__ == "__main__":
    study.run("inference", __doc__, measure, draw)
