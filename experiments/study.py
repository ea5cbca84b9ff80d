"""The command line that the paper's experiment and the studies share."""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
from matplotlib.figure import Figure

from experiments import data, loop, plots
from experiments.formats import Split

Results = dict[str, Any]
T = TypeVar("T")


class Study(NamedTuple):
    train: Split
    validation: Split
    test: Split
    quick: bool

    @property
    def seeds(self) -> range:
        return range(2 if self.quick else 3)

    def steps(self, full: int) -> int:
        return max(full // 50, 20) if self.quick else full

    def options(self, full: Sequence[T]) -> Sequence[T]:
        """All of them, or in a quick run the middle one."""
        return [full[len(full) // 2]] if self.quick else full

    def tuned_fits(
        self, recipes: Sequence[loop.Recipe], rates: Sequence[float]
    ) -> tuple[loop.Recipe, float, list[loop.Variables]]:
        """The best recipe and rate on the validation set, and what each seed learns with them."""
        recipe, rate = loop.tune(
            self.options(recipes), self.options(rates), self.train, self.validation
        )
        return recipe, rate, [loop.fit(recipe, self.train, rate, seed) for seed in self.seeds]


def run(
    name: str,
    description: str | None,
    measure: Callable[[Study], Results],
    draw: Callable[[Results], Figure],
) -> None:
    """Writes `summary.json` and `<name>.png`."""
    parser = argparse.ArgumentParser(description=description)
    data.add_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"default: runs/{name}")
    parser.add_argument("--quick", action="store_true", help="a smoke test: few steps, no tuning")
    arguments = parser.parse_args()
    dataset = data.load(arguments)
    out = arguments.out or Path("runs") / (f"{name}-quick" if arguments.quick else name)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out: {error}")

    splits = (*data.hold_out(dataset.train), dataset.test)
    train, validation, test = (
        jax.device_put(Split(data.to_unit(images), labels)) for images, labels in splits
    )
    start = time.monotonic()
    results = measure(Study(train, validation, test, arguments.quick))
    results |= {"data": dataset.source, "seconds": round(time.monotonic() - start)}
    (out / "summary.json").write_text(json.dumps(results, indent=1))
    plots.save(draw(results), out / f"{name}.png")
