import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import __main__ as command
from benchmarks import plot, timer


def accelerator(out, *arguments):
    command = [sys.executable, "-m", "benchmarks", "accelerator", "--out", out, *arguments]
    root = Path(__file__).parents[1]
    ended = subprocess.run(command, cwd=root, capture_output=True, encoding="utf-8", timeout=400)
    assert ended.stdout == out.read_text("utf-8")
    return ended


@pytest.mark.slow
@pytest.mark.peers
def test_the_accelerator_benchmark_runs_to_its_end(tmp_path):
    ended = accelerator(tmp_path / "new" / "results.md", "--small")
    assert ended.returncode == 0, ended.stderr
    marks = "relative error", "a block", "ResNet", "compiled", "one layer", "compiling", "is done"
    places = [ended.stdout.index(mark) for mark in marks]
    assert places == sorted(places)


@pytest.mark.slow
def test_the_accelerator_benchmark_keeps_its_budget(tmp_path):
    ended = accelerator(tmp_path / "results.md", "--budget", "0.02")
    assert "is spent" in ended.stdout
    assert ended.returncode == 1  # since the accuracy suite did not end


def test_runs_merge_into_a_median_and_a_range():
    figures = ("9.5", "2.00"), ("10", "10.50"), ("1e+03", "1.25")
    lines = [f"| (60, 100), 3×3 | {time} | {ratio}× |" for time, ratio in figures]
    assert timer.merged(lines) == "| (60, 100), 3×3 | 10 | 2.00× (1.25–10.50) |"


def test_the_plot_finds_its_tables(tmp_path):
    assert all(len(plot.column(*panel[1:])) > 5 for panel in plot.PANELS)
    plot.draw(str(tmp_path / "networks.png"))
    assert (tmp_path / "networks.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments", ["networks --only resnet50", "layer --runs 0", "plot x.png", "blocks -1", "steps"]
)
def test_a_bad_argument_gets_the_usage(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert capsys.readouterr().err.startswith("usage: python -m benchmarks")
