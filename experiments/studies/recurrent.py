"""How should an LSTM that reads the rows of a digit be normalized?"""

from matplotlib.figure import Figure
from tqdm import tqdm

from experiments import loop, plots, study
from experiments.recurrent_models import NORMS, RowLSTM

RATES = (0.001, 0.003, 0.01, 0.03, 0.1)


def measure(setting: study.Study) -> study.Results:
    results: study.Results = {"error": {}, "rate": {}}
    for norm in tqdm(NORMS):
        net = RowLSTM(norm)
        recipe = loop.Recipe(net, setting.steps(800), adam=True)
        _, results["rate"][norm], fits = setting.tuned_fits([recipe], RATES)
        results["error"][norm] = [100 - loop.accuracy(net, fit, setting.test) for fit in fits]
    return results


def draw(results: study.Results) -> Figure:
    figure, (axes,) = plots.panels()
    plots.bars(axes, results["error"], xlabel="test error, %")
    return figure


if __name__ == "__main__":
    study.run("recurrent", __doc__, measure, draw)
