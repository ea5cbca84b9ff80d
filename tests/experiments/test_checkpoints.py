import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from experiments import checkpoints

STATE = {"weights": np.random.default_rng(0).random(20000, np.float32)}


@pytest.fixture(scope="module")
def three_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "checkpoints"
    for epoch in (1, 2, 3):
        checkpoints.save(folder, epoch, STATE, {"epoch": [epoch]})
    assert sorted(path.name for path in folder.iterdir()) == ["2", "3"]
    return folder


def change(folder, pattern, edit):
    files = [file for file in folder.glob(pattern) if file.is_file()]
    assert files
    for file in files:
        content = edit(file.read_bytes())
        file.unlink() if content is None else file.write_bytes(content)


def truncate(content):
    return content[: len(content) // 2]


def flip(content):
    """Only in the file that holds the array's values, as is `blank`."""
    return content[:9000] + bytes(byte ^ 1 for byte in content[9000:9001]) + content[9001:]


def blank(content):
    return content[:8192] + bytes(len(content[8192:12288])) + content[12288:]


@pytest.mark.parametrize(
    ("pattern", "edit"),
    [
        *((name, truncate) for name in ("**/*", "curves/*", "state/**/d/*", "state/_METADATA")),
        ("state/**/d/*", flip),
        ("state/**/d/*", blank),
        ("curves/*", lambda content: content.replace(b"3", b"7")),
        ("checksum/*", truncate),
        ("checksum/*", lambda content: None),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    pattern, edit, three_epochs, tmp_path, capsys
):
    folder = shutil.copytree(three_epochs, tmp_path / "checkpoints")
    change(folder / "3", pattern, edit)
    assert checkpoints.newest(folder, STATE)[1] == {"epoch": [2]}
    assert "epoch 3 is damaged" in capsys.readouterr().out
    assert len(list(tmp_path.glob("damaged-*/state"))) == 1
    checkpoints.save(folder, 3, STATE, {"epoch": [3]})
    assert checkpoints.newest(folder, STATE)[1] == {"epoch": [3]}


@pytest.mark.parametrize("edit", [bytes, truncate, lambda content: None])
def test_a_lost_checksum_does_not_pass_for_an_earlier_release(edit, three_epochs, tmp_path):
    folder = shutil.copytree(three_epochs, tmp_path / "checkpoints")
    shutil.rmtree(folder / "3" / "checksum", ignore_errors=True)
    change(folder / "3", "_CHECKPOINT_METADATA", edit)
    assert checkpoints.newest(folder, STATE)[1] == {"epoch": [2]}


def test_with_no_whole_checkpoint_nothing_is_touched(three_epochs, tmp_path):
    folder = shutil.copytree(three_epochs, tmp_path / "checkpoints")
    change(folder, "**/*", truncate)
    with pytest.raises(SystemExit, match=r"^error: no checkpoint .*$"):
        checkpoints.newest(folder, STATE)
    assert len(list(folder.iterdir())) == 2


@pytest.mark.slow
def test_a_full_disk_gets_one_line(tmp_path):
    program = (
        "import resource; from experiments import train_mnist; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10000, 10000)); train_mnist.main()"
    )
    command = [sys.executable, "-c", program, "--epochs", "1", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    lines = [line for line in result.stderr.splitlines() if line and "%|" not in line]
    assert result.returncode == 1
    assert len(lines) == 1, lines
    assert lines[0].startswith("error: cannot write")
