"""The trainer's checkpoints: those of the last two epochs."""

import contextlib
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

Curves = dict[str, list[float]]


@contextlib.contextmanager
def writing(place: Path) -> Iterator[None]:
    """Ends the program with one line if this fails. Orbax's errors have many types."""
    # After one write fails, those still under way find Orbax's event loop closed, and say so.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        yield
    except Exception as error:
        sys.exit(f"error: cannot write to {place} ({_brief(error)}); mend that, and run again.")
    sys.unraisablehook = hook


def save(folder: Path, epoch: int, state: Any, curves: Curves) -> None:
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(state),
        curves=ocp.args.JsonSave(curves),
        checksum=ocp.args.JsonSave(_checksum(state, curves)),
    )
    options = ocp.CheckpointManagerOptions(
        preservation_policy=ocp.checkpoint_managers.LatestN(2),
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
    )
    with writing(folder), ocp.CheckpointManager(folder, options=options) as manager:
        manager.save(epoch, args=items)


def newest(folder: Path, template: Any) -> tuple[Any, Curves] | None:
    """The state and curves of the newest checkpoint that is whole. Later ones are moved aside."""
    steps = sorted((p for p in folder.glob("*") if p.name.isdecimal()), key=lambda p: -int(p.name))
    damaged = {}
    for step in steps:
        try:
            saved = _restore(step, template)
        except Exception as error:
            damaged[step] = _brief(error)
        else:
            _move_aside(damaged)
            return saved
    if damaged:
        sys.exit(
            f"error: no checkpoint in {folder} can be read ({damaged[steps[0]]}); "
            "to start anew, remove that folder or choose another --out."
        )
    return None


def _restore(step: Path, template: Any) -> tuple[Any, Curves]:
    items = {"state": ocp.args.StandardRestore(template), "curves": ocp.args.JsonRestore()}
    if _saved_with_checksum(step):
        items["checksum"] = ocp.args.JsonRestore()
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        saved = checkpointer.restore(step, args=ocp.args.Composite(**items))
    state, curves = saved["state"], saved["curves"]
    if "checksum" in items and saved["checksum"] != _checksum(state, curves):
        raise ValueError("its checksum does not match")
    return state, curves


def _saved_with_checksum(step: Path) -> bool:
    """Earlier releases saved none. Orbax's list of the items tells that from one that is lost."""
    if (step / "checksum").exists():
        return True
    return "checksum" in json.loads((step / "_CHECKPOINT_METADATA").read_text())["item_handlers"]


def _checksum(state: Any, curves: Curves) -> dict[str, str]:
    """Orbax does not notice damage to an array's values."""
    digest = hashlib.sha256(json.dumps(curves, sort_keys=True).encode())
    for leaf in jax.tree.leaves(state):
        digest.update(np.asarray(leaf).tobytes())
    return {"sha256": digest.hexdigest()}


def _move_aside(damaged: dict[Path, str]) -> None:
    multihost_utils.sync_global_devices("all have read")
    for step, reason in damaged.items() if jax.process_index() == 0 else ():
        with writing(step.parents[1]):
            place = step.rename(tempfile.mkdtemp(prefix="damaged-", dir=step.parents[1]))
        print(f"The checkpoint of epoch {step.name} is damaged ({reason}), and is now in {place}.")
    multihost_utils.sync_global_devices("moved")


def _brief(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join((str(error) or type(error).__name__).split())[:200]
