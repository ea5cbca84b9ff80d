"""Does batch norm narrow the gap between training and test results on 1,000 examples?"""

import optax
from matplotlib.figure import Figure
from tqdm import tqdm

from experiments import loop, models, plots, study
from experiments.formats import Split

RATES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_PLAIN = models.MLP(widths=(200, 200))
# Dropout's rate and the ghost size are tuned with the learning rate.
NETS = {
    "none": [_PLAIN],
    "dropout": [_PLAIN.clone(dropout=share) for share in (0.1, 0.2, 0.5)],
    "batch norm": [_PLAIN.clone(norm=models.batch_norm())],
    "ghost batches": [_PLAIN.clone(norm=models.batch_norm(ghost_size=k)) for k in (10, 25, 50)],
}


def measure(setting: study.Study) -> study.Results:
    setting = setting._replace(train=setting.train.take(slice(1000)))

    def scores(recipe: loop.Recipe, fit: loop.Variables, split: Split) -> dict[str, float]:
        logits = loop.logits(recipe.model, fit, split.images)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, split.labels).mean()
        return {"accuracy": loop.accuracy(recipe.model, fit, split), "loss": float(loss)}

    methods = {}
    for name, nets in tqdm(NETS.items()):
        recipes = [loop.Recipe(net, setting.steps(2000), batch_size=100) for net in nets]
        recipe, rate, fits = setting.tuned_fits(recipes, RATES)
        methods[name] = {
            "rate": rate,
            "variant": recipes.index(recipe),
            "train": [scores(recipe, fit, setting.train) for fit in fits],
            "test": [scores(recipe, fit, setting.test) for fit in fits],
        }
    return {"methods": methods}


def draw(results: study.Results) -> Figure:
    def gaps(score: str, high: str, low: str) -> dict[str, list[float]]:
        return {
            name: [a[score] - b[score] for a, b in zip(runs[high], runs[low], strict=True)]
            for name, runs in results["methods"].items()
        }

    figure, (left, right) = plots.panels(2)
    plots.bars(
        left, gaps("accuracy", "train", "test"), xlabel="training minus test accuracy, points"
    )
    plots.bars(right, gaps("loss", "test", "train"), 2, xlabel="test minus training loss")
    return figure


if __name__ == "__main__":
    study.run("regularization", __doc__, measure, draw)
