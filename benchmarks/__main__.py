"""jaxbn's benchmarks. Each prints Markdown tables; docs/performance.md gives the method."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable

from benchmarks import accelerator, blocks, cpu, plans, plot, timer, variants

COMMANDS: dict[str, Callable[..., None]] = {
    "networks": cpu.networks,
    "layer": cpu.layer,
    "options": cpu.options,
    "compile": cpu.compiling,
    "tools": cpu.tools,
    "accelerator": accelerator.main,
    "plan": plans.networks,
    "plan-layer": plans.layer,
    "plot": plot.draw,
    "blocks": blocks.main,
    "variants": variants.main,
}


def main() -> None:
    lines = (f"  {name:13}{command.__doc__}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["commands:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--runs", type=int, default=1, help="repeat it, and give medians and ranges")
    add("--default-allocator", action="store_true", help="let malloc give freed memory back")
    add("command", choices=COMMANDS, metavar="command")
    add("arguments", nargs=argparse.REMAINDER, help="those of the command")
    given = parser.parse_args()
    if given.default_allocator:
        os.environ[timer.DEFAULT_ALLOCATOR] = "1"
    if given.runs <= 1:
        return COMMANDS[given.command](*given.arguments)
    once = [sys.executable, "-m", "benchmarks", given.command, *given.arguments]
    runs = [subprocess.check_output(once, text=True).splitlines() for _ in range(given.runs)]
    for alike in zip(*runs, strict=True):
        print(timer.merged(alike))


if __name__ == "__main__":
    main()
