"""Does batch norm tolerate high learning rates and poor initialization?"""

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from experiments import loop, paper, plots, study

RATES = (0.01, 0.1, 1.0, 10.0, 100.0)
WEIGHT_SDS = (0.001, 0.01, 0.1, 1.0, 10.0)


def measure(setting: study.Study) -> study.Results:
    rates, sds = setting.options(RATES), setting.options(WEIGHT_SDS)

    def seeds(recipe: loop.Recipe, rate: float, sd: float) -> list[float]:
        fits = (loop.fit(recipe, setting.train, rate, seed, sd) for seed in setting.seeds)
        return [loop.accuracy(recipe.model, variables, setting.test) for variables in fits]

    accuracy = {}
    for name, net in paper.NETS.items():
        recipe = loop.Recipe(net, setting.steps(2000))
        accuracy[name] = [[seeds(recipe, rate, sd) for rate in rates] for sd in tqdm(sds, name)]
    return {"rates": rates, "weight_sds": sds, "accuracy": accuracy}


def draw(results: study.Results) -> Figure:
    figure, row = plots.panels(2)
    figure.suptitle("test accuracy, %: mean ± half the range of the seeds")
    for axes, (name, grid) in zip(row, results["accuracy"].items(), strict=True):
        mean, spread = np.mean(grid, -1), np.ptp(grid, -1) / 2
        axes.imshow(mean, cmap="Blues", vmin=10, vmax=100, aspect="auto", origin="lower")
        for (y, x), value in np.ndenumerate(mean):
            color = "white" if value > 60 else "black"
            axes.text(
                x, y, f"{value:.0f} ± {spread[y, x]:.1f}", ha="center", va="center", color=color
            )
        axes.set_xticks(range(mean.shape[1]), [f"{rate:g}" for rate in results["rates"]])
        axes.set_yticks(range(mean.shape[0]), [f"{sd:g}" for sd in results["weight_sds"]])
        axes.set(
            title=f"{name} batch norm", xlabel="learning rate", ylabel="initial weights' deviation"
        )
        axes.grid(False)
    return figure


if __name__ == "__main__":
    study.run("rates", __doc__, measure, draw)
