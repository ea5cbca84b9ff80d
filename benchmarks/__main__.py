"""jaxbn's benchmarks. Each prints Markdown tables; docs/performance.md gives the method."""

import argparse
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import accelerator, blocks, cpu, plans, plot, timer, variants


class Command(NamedTuple):
    run: Callable[..., None]
    names: Any = ()  # among which its arguments choose
    needs: str | None = None  # a module beyond jaxbn's own dependencies
    takes: str | None = None  # its one optional argument


_CUDA = "jax_plugins.xla_cuda13"
_HOW_TO_GET = {
    _CUDA: "XLA's CUDA compiler; benchmarks/plans.py says how to set that up",
    "torch": "PyTorch; run make install EXTRAS=experiments,test,peers",
    "matplotlib": "matplotlib; run make install",
}
COMMANDS = {
    "networks": Command(cpu.networks, dict(cpu.NETWORKS)),
    "layer": Command(cpu.layer, needs="torch", takes="seed"),
    "options": Command(cpu.options, cpu.OPTIONS),
    "compile": Command(cpu.compiling),
    "tools": Command(cpu.tools),
    "accelerator": Command(accelerator.main),
    "plan": Command(plans.networks, plans.NETWORKS, _CUDA),
    "plan-layer": Command(plans.layer, needs=_CUDA),
    "plot": Command(plot.draw, needs="matplotlib"),
    "blocks": Command(blocks.main),
    "variants": Command(variants.main, needs=_CUDA),
}
_WITH_OWN_OPTIONS = ("accelerator", "blocks")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, command in COMMANDS.items():
        text, is_plain = command.run.__doc__, name not in _WITH_OWN_OPTIONS
        add = commands.add_parser(name, help=text, description=text, add_help=is_plain).add_argument
        if command.names:
            add("--only", nargs="+", choices=list(command.names), dest="arguments")
        if command.takes:
            add(f"--{command.takes}", nargs=1, type=timer.positive_integer, dest="arguments")
        if command.run.__module__ == cpu.__name__:
            add(
                "--runs", type=timer.positive_integer, help="repeat it, and give medians and ranges"
            )
            add("--default-allocator", action="store_true", help="let malloc give memory back")
    parser.set_defaults(arguments=None, runs=1, default_allocator=False)
    return parser


def _is_installed(module: str) -> bool:
    return all(map(importlib.util.find_spec, (module.partition(".")[0], module)))


def main() -> None:
    if sys.argv[1:2] and sys.argv[1] in _WITH_OWN_OPTIONS:
        return COMMANDS[sys.argv[1]].run(*sys.argv[2:])
    given = _parser().parse_args()
    command = COMMANDS[given.command]
    if command.needs and not _is_installed(command.needs):
        sys.exit(f"error: {given.command} needs {_HOW_TO_GET[command.needs]}.")
    if given.default_allocator:
        os.environ[timer.DEFAULT_ALLOCATOR] = "1"
    if (given.runs or 1) == 1:
        return command.run(*given.arguments or ())
    once = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--runs", "1"]
    runs = [subprocess.check_output(once, text=True).splitlines() for _ in range(given.runs)]
    for alike in zip(*runs, strict=True):
        print(timer.merged(alike))


if __name__ == "__main__":
    main()
