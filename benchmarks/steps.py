"""How fast is a whole gradient step on CPU, and how much temporary memory does it need?

Arguments choose networks by name.
"""

import sys
from functools import partial

from benchmarks import jax_work, timer
from benchmarks.jax_work import Case

POINTS, IMAGES, FEW_IMAGES = (16, 1024, 3), (8, 128, 128, 3), (4, 96, 96, 3)
STEPS = (
    ("per-point", Case(POINTS)),
    ("per-point", Case(POINTS, "bfloat16")),
    ("ResNet-50", Case(IMAGES)),
    ("MobileNetV2", Case(IMAGES)),
    ("EfficientNet-B0", Case(FEW_IMAGES)),
    ("VGG-11", Case(FEW_IMAGES)),
    ("DenseNet-121", Case(FEW_IMAGES)),
    ("U-Net", Case(FEW_IMAGES)),
    ("per-point", Case(POINTS, train=False)),
    ("per-point", Case(POINTS, "bfloat16", train=False)),
    ("ResNet-50", Case(IMAGES, train=False)),
)
CONTENDERS = ("swap", "Flax", "jaxbn", "jaxbn, layers apart")


def main() -> None:
    timer.header(
        "model", "swap, ms", "against Flax", "against blocks by hand", "against unfused jaxbn",
        "temporary MB: swap, Flax",
    )  # fmt: skip
    with timer.racing(rounds=3, seconds=0.3) as race:
        for name, case in STEPS:
            if sys.argv[1:] and name not in sys.argv[1:]:
                continue
            ours, *others = race(
                {
                    who: partial(jax_work.jitted, jax_work.model, who, name, case)
                    for who in CONTENDERS
                }
            ).values()
            memory = (
                jax_work.temporary_bytes(jax_work.model(who, name, case)) for who in CONTENDERS[:2]
            )
            timer.row(
                f"{name}, {case.dtype}, {'gradient' if case.train else 'inference'}",
                *timer.milliseconds([ours]),
                *timer.ratios(time / ours for time in others),
                ", ".join(f"{size / 1e6:.1f}" for size in memory),
            )


if __name__ == "__main__":
    main()
