"""What does the H100 compiler plan for the gradient of a whole network? A plan is not a timing.

The last column is an estimate from the plan: see `h100.Plan.seconds`.
It needs the environment that `benchmarks.gpu_plan` describes. Arguments choose networks by name.
"""

import sys

from benchmarks import h100, jax_work, shapes, timer
from benchmarks.jax_work import Case

IMAGES, FOR_U_NET = (128, 224, 224, 3), (32, 256, 256, 3)
CONTENDERS = (
    "Flax", "Flax, remat", "Flax, remat of all but products", "swap", "swap, remat_policy", "jaxbn",
    "no batch norm",
)  # fmt: skip


def main() -> None:
    for name in sys.argv[1:] or (*shapes.NETWORKS, *shapes.PLAIN_NETWORKS):
        timer.header(name, "GB moved", "temporary GB", "kernels", "conditionals", "ms saved")
        flax, case = None, Case(FOR_U_NET if name == "U-Net" else IMAGES, "bfloat16")
        for contender in CONTENDERS:
            if "remat" in contender and name in shapes.PLAIN_NETWORKS:
                continue
            plan = h100.plan(*jax_work.model(contender, name, case))
            flax = flax or plan
            timer.row(
                contender,
                f"{plan.bytes_moved / 1e9:.1f} ({plan.bytes_moved / flax.bytes_moved:.3f})",
                f"{plan.temp_bytes / 1e9:.2f} ({plan.temp_bytes / flax.temp_bytes:.3f})",
                f"{plan.kernels} ({plan.kernels / flax.kernels:.2f})",
                plan.conditionals,
                f"{(flax.seconds - plan.seconds) * 1e3:.1f}",
            )


if __name__ == "__main__":
    main()
