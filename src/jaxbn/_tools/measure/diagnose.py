"""Explains why a model that is good in training mode is bad in inference."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxbn._passes.types import is_traced
from jaxbn._tools.measure.survey import survey
from jaxbn._tools.measure.tally import Tally
from jaxbn._tools.variables import trees

# How far a layer may be off, in deviations or as the logarithm of a ratio of them.
_TYPICAL_GAP = 0.25
_WORST_GAP = 1.0
_FEW_VALUES = 8

_ADVICE = {
    "non-finite": "NaN or Inf is in the variables or the input; remove it, then recalibrate",
    "never updated": "keep the batch_stats that apply returns in training, or recalibrate",
    "stale": "the statistics do not fit this data; recalibrate, or average over fewer batches",
    "unshuffled": "each batch has statistics of its own, which inference cannot copy; shuffle",
    "few values": "a batch's statistics are noisy; use a larger batch, axis_name or renorm",
    "dead": "constant input or zero scale; a few do no harm, and can be pruned",
    "not measured": "forward never runs it as jaxbn's or Flax's BatchNorm; check it another way",
}


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """What `diagnose` found in one layer.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=True), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> layer = jaxbn.diagnose(model.apply, variables, [x.repeat(50, 0)]).layers[0]
    >>> layer.features, layer.values_per_feature, layer.never_updated
    (1, 100.0, 1)

    Attributes:
      path: the layer's names, from the model's root.
      features: the number of channels.
      values_per_feature: how many values one normalization sees, on average.
      mean_gap: the distance from the running mean to the data's, in deviations (root mean square).
      std_ratio: the factor between the running deviation and the data's; 1 is a match.
      dead, non_finite, never_updated: numbers of channels.
      problems: the name of each finding, with its advice.
    """

    path: trees.Path
    features: int
    values_per_feature: float
    mean_gap: float
    std_ratio: float
    dead: int
    non_finite: int
    never_updated: int
    problems: dict[str, str]

    @property
    def healthy(self) -> bool:
        """Dead channels are only a remark, unless all are: good trained models have some."""
        return not self.problems.keys() - {"dead"} and self.dead < self.features


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `diagnose`. It prints as a table.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jaxbn
    >>> model, x = nn.BatchNorm(use_running_average=True), jnp.array([[1.0], [3.0]])
    >>> variables = model.init(jax.random.key(0), x)
    >>> report = jaxbn.diagnose(model.apply, variables, [x])
    >>> report.healthy, list(report.to_dict())
    (False, ['(root)'])

    Attributes:
      layers: a `LayerReport` for each batch-norm layer.
    """

    layers: tuple[LayerReport, ...]

    @property
    def healthy(self) -> bool:
        return all(layer.healthy for layer in self.layers)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Plain Python data, by layer name."""
        return {trees.name_of(layer.path): dataclasses.asdict(layer) for layer in self.layers}

    def __repr__(self) -> str:
        names = [trees.name_of(layer.path) for layer in self.layers]
        width = max(map(len, [*names, "layer"]))
        lines = [f"{'layer':{width}}  features  values/feature  mean gap  std ratio  findings"]
        advice: dict[str, str] = {}
        for name, layer in zip(names, self.layers, strict=True):
            counts = {
                "dead": layer.dead,
                "non-finite": layer.non_finite,
                "never updated": layer.never_updated,
            }
            findings = [
                f"{counts.get(problem, '')} {problem}".strip() for problem in layer.problems
            ]
            lines.append(
                f"{name:{width}}  {layer.features:8}  {layer.values_per_feature:14.0f}  "
                f"{layer.mean_gap:8.2f}  {layer.std_ratio:9.2f}  {', '.join(findings) or 'ok'}"
            )
            advice |= layer.problems
        return "\n".join(lines + [f"{problem}: {text}." for problem, text in advice.items()])

    def plot(self, file: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the gaps by layer. Needs matplotlib.

        Args:
          file: where to save it too. Its suffix gives the format.
        """
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 1.5 + 0.25 * len(self.layers)), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        rows = range(len(self.layers))
        colors = ["#0072B2" if layer.healthy else "#D55E00" for layer in self.layers]
        left.barh(rows, [layer.mean_gap for layer in self.layers], color=colors)
        right.barh(rows, [layer.std_ratio - 1 for layer in self.layers], left=1, color=colors)
        labels = [": ".join([trees.name_of(layer.path), *layer.problems]) for layer in self.layers]
        left.set_yticks(rows, labels, parse_math=False)
        left.invert_yaxis()
        left.axvline(_TYPICAL_GAP, color="gray", linestyle=":")
        right.axvline(math.exp(_TYPICAL_GAP), color="gray", linestyle=":")
        left.set_xlabel("gap of the means, in deviations")
        right.set_xlabel("ratio of the deviations")
        if file is not None:
            figure.savefig(file)
        return figure


def report(forward: trees.Forward, variables: Any, batches: Iterable[Any]) -> Report:
    tallies, states = survey(forward, variables, batches)[0], trees.states(variables)
    names = {path: trees.within(path) for path in states}
    if len(set(names.values())) < len(names):  # several models
        names = {path: tuple(name for name in path if name != "batch_stats") for path in states}
    if any(is_traced(seen.size) for seen in tallies.values()):
        raise TypeError("diagnose returns Python values; call it outside jit and vmap.")
    with np.errstate(all="ignore"):  # bad values are what it looks for
        return Report(
            tuple(
                _examine(names[path], jax.tree.map(trees.to_host, state), tallies.get(path))
                for path, state in states.items()
            )
        )


def _examine(path: trees.Path, state: dict[str, np.ndarray], seen: Tally | None) -> LayerReport:
    if seen is None:
        features, problems = (
            max(map(np.size, state.values())),
            {"not measured": _ADVICE["not measured"]},
        )
        return LayerReport(path, features, 0.0, math.nan, math.nan, 0, 0, 0, problems)
    mean, var, epsilon = state["mean"].astype(complex), state["var"].astype(float), seen.epsilon
    pooled = np.where(seen.size > 1, seen.pooled_var, np.nan)
    running_std, pooled_std = np.sqrt(var + epsilon), np.sqrt(pooled + epsilon)
    batch_std = np.where(seen.average_size > 0, np.sqrt(seen.average_var + epsilon), pooled_std)
    mean_gaps = np.abs(seen.mean - mean) / np.maximum(running_std, batch_std)
    # Either estimate is a fair thing to have stored.
    std_gaps = np.minimum(*(np.abs(np.log(running_std / std)) for std in (batch_std, pooled_std)))
    noise = 1 / np.sqrt(np.maximum(seen.size, 1))

    def is_far(gaps: np.ndarray) -> bool:
        beyond_worst = (gaps > _WORST_GAP + 4 * noise).any()
        return bool(beyond_worst or _typical(gaps) > _TYPICAL_GAP + 2 * _typical(noise))

    non_finite = (
        ~np.isfinite(mean) | ~np.isfinite(running_std) | (seen.spoiled + seen.bad_params > 0)
    )
    # One channel may well be trained to these values, and a whole layer too if the data has them.
    never_updated = (
        ((mean == 0) & (var == 1)).all(-1, keepdims=True)
        & (state["count"] == 0 if "count" in state else (mean_gaps + std_gaps > 4 * noise).any())
        & np.ones(mean.shape, bool)
    )
    # Scales that are all zero are a way to initialize.
    closed = seen.zero_scale > 0
    dead = (pooled <= epsilon / 100) | (closed & ~closed.all(-1, keepdims=True))
    values = float(seen.size.sum() / max((seen.batches * seen.ghosts).sum(), 1))
    found = {
        "non-finite": non_finite.any(),
        "never updated": never_updated.any(),
        "stale": any(
            is_far(np.where(never_updated | non_finite, np.nan, gaps))
            for gaps in (mean_gaps, std_gaps)
        ),
        "unshuffled": is_far(np.log(pooled_std / batch_std)),
        "few values": values < _FEW_VALUES and not non_finite.all(),
        "dead": dead.any(),
    }
    return LayerReport(
        path,
        mean.size,
        values,
        _typical(mean_gaps),
        float(np.exp(_typical(std_gaps))),
        int(dead.sum()),
        int(non_finite.sum()),
        int(never_updated.sum()),
        {problem: advice for problem, advice in _ADVICE.items() if found.get(problem)},
    )


def _typical(values: np.ndarray) -> float:
    """The root mean square of the finite values."""
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite**2))) if finite.size else math.nan
