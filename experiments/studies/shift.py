"""Does recalibrating on unlabelled, shifted images win back the accuracy that the shift costs?"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxbn
from experiments import loop, models, plots, study
from experiments.formats import Split

RATES = (0.003, 0.01, 0.03, 0.1)
LEVELS = {
    "contrast factor": (1.0, 0.5, 0.25, 0.1),
    "added brightness": (0.0, 0.2, 0.4, 0.6),
    "deviation of noise": (0.0, 0.2, 0.4, 0.6),
}


def shifted(images: Array, kind: str, level: float, seed: int) -> Array:
    if kind == "contrast factor":
        mean = images.mean((1, 2), keepdims=True)
        return mean + level * (images - mean)
    change = (
        1 if kind == "added brightness" else jax.random.normal(jax.random.key(seed), images.shape)
    )
    return jnp.clip(images + level * change, 0, 1)


def measure(setting: study.Study) -> study.Results:
    net = models.ConvNet()
    recipe = loop.Recipe(net, setting.steps(800), adam=True)
    _, rate, fits = setting.tuned_fits([recipe], RATES)
    forward = functools.partial(net.apply, train=False)

    def accuracy(fit: loop.Variables, kind: str, level: float, recalibrated: bool) -> float:
        if recalibrated:  # on other images than those of the test
            unlabelled = shifted(setting.validation.images[:1000], kind, level, seed=1)
            fit = jaxbn.recalibrate(forward, fit, jnp.array_split(unlabelled, 2))
        images = shifted(setting.test.images, kind, level, seed=2)
        return loop.accuracy(net, fit, Split(images, setting.test.labels))

    levels = {kind: setting.options(values) for kind, values in LEVELS.items()}
    curves = {
        kind: {
            name: [[accuracy(fit, kind, level, again) for level in levels[kind]] for fit in fits]
            for name, again in (("as trained", False), ("recalibrated", True))
        }
        for kind in tqdm(levels)
    }
    return {"rate": rate, "levels": levels, "accuracy": curves}


def draw(results: study.Results) -> Figure:
    figure, row = plots.panels(3, share_y=True)
    for axes, (kind, series) in zip(row, results["accuracy"].items(), strict=True):
        plots.curves(axes, results["levels"][kind], series, xlabel=kind)
    row[0].invert_xaxis()
    row[0].set_ylabel("test accuracy, %")
    return figure


if __name__ == "__main__":
    study.run("shift", __doc__, measure, draw)
