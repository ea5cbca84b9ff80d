"""How fast is a whole gradient step on CPU, and how much temporary memory does it need?"""

from functools import partial

from benchmarks import jax_work, timer
from benchmarks.jax_work import Case

STEPS = (
    ("per-point", Case((32, 1024, 3))),
    ("per-point", Case((32, 1024, 3), "bfloat16")),
    ("convolutional", Case((64, 28, 28, 1))),
    ("per-point", Case((32, 1024, 3), train=False)),
    ("per-point", Case((32, 1024, 3), "bfloat16", train=False)),
    ("convolutional", Case((64, 28, 28, 1), train=False)),
)
CONTENDERS = ("jaxbn", "jaxbn, no activation=", "Flax")


def main() -> None:
    timer.header(
        "model", "jaxbn, ms", "Flax, ms", "against Flax", "without `activation=`",
        "temporary MB: jaxbn, without `activation=`, Flax",
    )  # fmt: skip
    with timer.racing(rounds=9, seconds=0.3) as race:
        for name, case in STEPS:
            ours, unfused, flax = race(
                {
                    who: partial(jax_work.jitted, jax_work.model, who, name, case)
                    for who in CONTENDERS
                }
            ).values()
            memory = (
                jax_work.temporary_bytes(jax_work.model(who, name, case)) for who in CONTENDERS
            )
            timer.row(
                f"{name}, {case.dtype}, {'gradient' if case.train else 'inference'}",
                *timer.milliseconds((ours, flax)),
                f"{flax / ours:.2f}×",
                f"{flax / unfused:.2f}×",
                ", ".join(f"{size / 1e6:.1f}" for size in memory),
            )


if __name__ == "__main__":
    main()
