import functools
import json
import os
import runpy
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from experiments import data
from tests.helpers import assert_close, assert_finite

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """1,003 training digits, so that the last batch is partial and leaves a device empty."""
    train, test, _ = data.sample()
    file = tmp_path_factory.mktemp("digits") / "mnist.npz"
    np.savez(
        file,
        x_train=train.images[:1003],
        y_train=train.labels[:1003],
        x_test=test.images[:300],
        y_test=test.labels[:300],
    )
    return file


def start(digits, out, *flags, devices=1, program=("-m", "experiments.train_mnist")):
    command = [sys.executable, *program, "--data", digits, "--out", out, *flags]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def finish(*processes, status=0):
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs[0]


def summary(out):
    return json.loads((out / "summary.json").read_text())


def test_trains_and_resumes_after_a_kill(digits, tmp_path):
    finish(start(digits, tmp_path / "whole", "--epochs", "8"))
    whole = summary(tmp_path / "whole")
    assert_finite(whole["curves"])
    assert whole["test_accuracy"] > 0.85
    assert whole["test_examples"] == 300
    assert whole["single_digits_agreeing"] == whole["single_digits"] > 0
    assert (tmp_path / "whole" / "curves.png").stat().st_size > 0

    process = start(digits, tmp_path / "cut", "--epochs", "8")
    while process.poll() is None and not (tmp_path / "cut" / "checkpoints" / "2").exists():
        time.sleep(0.01)
    process.kill()
    finish(process, status=-9)
    assert "Resuming after epoch" in finish(start(digits, tmp_path / "cut", "--epochs", "8"))
    assert summary(tmp_path / "cut") == whole
    assert "another --out" in finish(start(digits, tmp_path / "cut", "--epochs", "9"), status=1)


FEW_STEPS = ("--epochs", "1", "--batch-size", "402")
# Rounding can put a ReLU on its other side, which moves a gradient by a part in 1,000.
WITHOUT_KINKS = (
    "-c",
    "import jax; from experiments import models, train_mnist; "
    "models.ACTIVATION = jax.nn.silu; train_mnist.main()",
)


def outcome(out):
    with ocp.PyTreeCheckpointer() as checkpointer:
        folder = out / "checkpoints" / "1" / "state"
        as_numpy = jax.tree.map(
            lambda _: ocp.RestoreArgs(np.ndarray), checkpointer.metadata(folder).item_metadata.tree
        )
        state = checkpointer.restore(folder, restore_args=as_numpy)
    return np.array(summary(out)["curves"]["loss"]), state["batch_stats"]


@pytest.fixture(scope="module")
def on_one_device(digits, tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    finish(start(digits, out, *FEW_STEPS, program=WITHOUT_KINKS))
    return outcome(out)


@pytest.mark.parametrize("engine", ["jit", "pmap"])
def test_two_processes_get_the_losses_and_statistics_of_one(
    engine, digits, on_one_device, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = (*FEW_STEPS, "--parallel", engine, "--coordinator", address, "--processes", "2")
    launch = functools.partial(start, digits, tmp_path, *flags, devices=2, program=WITHOUT_KINKS)
    finish(launch("--process-id", "0"), launch("--process-id", "1"))
    assert len(on_one_device[0]) == 3
    losses, statistics = outcome(tmp_path)
    assert_close(losses[0], on_one_device[0][0], 1e-6)
    assert_close((losses, statistics), on_one_device, 1e-5)


STUDIES = (
    "rates",
    "gradients",
    "regularization",
    "inference",
    "small_batches",
    "shift",
    "recurrent",
)


QUANTIZE = pytest.param("quantize", marks=[pytest.mark.peers, pytest.mark.nnx])


@pytest.mark.parametrize("name", ["paper", QUANTIZE, *(f"studies.{study}" for study in STUDIES)])
def test_quick_study(name, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", [name, "--quick", "--data", str(digits), "--out", str(tmp_path)]
    )
    monkeypatch.delitem(sys.modules, f"experiments.{name}", raising=False)
    runpy.run_module(f"experiments.{name}", run_name="__main__")
    numbers = [leaf for leaf in jax.tree.leaves(summary(tmp_path)) if isinstance(leaf, float)]
    if name == "quantize":  # whose steps mostly agree
        *frameworks, lora = (
            summary(tmp_path)[k] for k in ("linen", "NNX", "LoRA on mirrored digits")
        )
        assert all(each["int8"] > each["float32"] - 2 > 80 for each in frameworks)
        assert all(abs(each["folded"] - each["float32"]) < 0.5 for each in frameworks)
        assert lora["after"] > lora["before"]
    else:
        assert len(set(numbers)) > 4
    assert np.isfinite(numbers).all()
    assert (tmp_path / f"{name.split('.')[-1]}.png").stat().st_size > 0
    if name == "paper":
        assert summary(tmp_path)["accuracy_with_bn"] > summary(tmp_path)["accuracy_without_bn"]
