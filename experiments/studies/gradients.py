"""Does batch norm stop gradients from vanishing in a deep sigmoid net?"""

import flax.linen as nn
import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from experiments import loop, models, plots, study

DEPTH = 12
RATES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_PLAIN = models.MLP(
    None, (100,) * DEPTH, jax.nn.sigmoid, kernel_init=nn.initializers.glorot_normal()
)
NETS = {
    "none": _PLAIN,
    "before sigmoid": _PLAIN.clone(norm=models.batch_norm()),
    "after sigmoid": _PLAIN.clone(norm=models.batch_norm(), norm_after=True),
}


def measure(setting: study.Study) -> study.Results:
    gradient = jax.jit(jax.grad(loop.training_loss, has_aux=True), static_argnums=1)
    batch = setting.train.take(slice(60))

    def initial_norms(net: nn.Module, seed: int) -> list[float]:
        variables = loop.initial(net, seed)
        grads, _ = gradient(
            variables["params"], net, variables["batch_stats"], batch, jax.random.key(0)
        )
        return [float(np.linalg.norm(grads[f"Dense_{layer}"]["kernel"])) for layer in range(DEPTH)]

    results: study.Results = {"norms": {}, "accuracy": {}, "rate": {}}
    for name, net in tqdm(NETS.items()):
        results["norms"][name] = [initial_norms(net, seed) for seed in setting.seeds]
        _, results["rate"][name], fits = setting.tuned_fits(
            [loop.Recipe(net, setting.steps(3000))], RATES
        )
        results["accuracy"][name] = [loop.accuracy(net, fit, setting.test) for fit in fits]
    return results


def draw(results: study.Results) -> Figure:
    figure, (left, right) = plots.panels(2)
    plots.curves(
        left, range(1, DEPTH + 1), results["norms"],
        xlabel="layer", ylabel="norm of the weights' gradient at the start", yscale="log",
    )  # fmt: skip
    plots.bars(right, results["accuracy"], xlabel="test accuracy after training, %")
    return figure


if __name__ == "__main__":
    study.run("gradients", __doc__, measure, draw)
