"""What helps when each device has only a few examples? Every step has 128 in all."""

from matplotlib.figure import Figure
from tqdm import tqdm

import jaxbn
from experiments import loop, models, plots, study

TOTAL = 128
SIZES = (2, 4, 8, 32, 128)
RATES = (0.001, 0.003, 0.01, 0.03, 0.1)


def net(method: str, devices: int) -> models.MLP:
    norms = {
        "plain": models.batch_norm(momentum=0.9),
        "renorm": models.batch_norm(momentum=0.9, renorm=jaxbn.Renorm()),
        "synchronized": models.batch_norm(
            momentum=0.9, axis_name=loop.DEVICES if devices > 1 else None
        ),
        "LayerNorm": models.layer_norm,
    }
    return models.MLP(norms[method])


def measure(setting: study.Study) -> study.Results:
    sizes = setting.options(SIZES)
    results: study.Results = {"sizes": sizes, "accuracy": {}, "rate": {}}
    for method in ("plain", "renorm", "synchronized", "LayerNorm"):
        by_size, rates = [], []
        for size in tqdm(sizes, method):
            devices = TOTAL // size
            recipe = loop.Recipe(net(method, devices), setting.steps(1200), TOTAL, True, devices)
            _, rate, fits = setting.tuned_fits([recipe], RATES)
            by_size.append([loop.accuracy(recipe.model, fit, setting.test) for fit in fits])
            rates.append(rate)
        results["accuracy"][method] = list(zip(*by_size, strict=True))
        results["rate"][method] = rates
    return results


def draw(results: study.Results) -> Figure:
    figure, (left, right) = plots.panels(2)
    sizes = results["sizes"]
    for axes in (left, right):
        plots.curves(
            axes, sizes, results["accuracy"],
            xlabel="examples per device", ylabel="test accuracy, %", xscale="log",
        )  # fmt: skip
        axes.set_xticks(sizes, sizes)
        axes.minorticks_off()
    best = max(max(run) for runs in results["accuracy"].values() for run in runs)
    right.set(title="the top, enlarged", ylim=(best - 2, best + 0.1))
    return figure


if __name__ == "__main__":
    study.run("small_batches", __doc__, measure, draw)
