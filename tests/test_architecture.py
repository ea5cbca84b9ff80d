"""The shape of the source."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxbn
from jaxbn._core.options import Options

SOURCE = Path(jaxbn.__file__).parent
LAYERS = ("_passes", "_program", "_core", "_layers", "_tools")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    text = "".join(file.read_text() for file in (SOURCE / layer).rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) jaxbn\.?(\w*)", text, re.M))
    assert text
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])
    assert not re.search(r"\b(jax|flax)(\.\w+)*\._[a-z]", text)


def files_with(pattern):
    texts = {file.relative_to(SOURCE).as_posix(): file.read_text() for file in SOURCE.rglob("*.py")}
    return {name for name, text in texts.items() if re.search(pattern, text, re.M)}


ONLY_IN = {
    "JAX's lowering context": (r"module_context|lowering_parameters", {"_passes/primitive.py"}),
    "the devices of this process": (
        r"jax\.(local_)?devices\(|default_backend",
        {"_passes/primitive.py", "_passes/native.py"},
    ),
    "the CPU kernel": (r"ctypes|jax\.ffi", {"_passes/native.py"}),
    "the table's backends": (
        r"_passes import .*\bnative\b|_passes\.native",
        {"_passes/backends.py", "__init__.py"},
    ),
    "environment variables": (r"os\.environ", {"_passes/native.py"}),
    "new primitives": (
        r"Primitive\(f?\"",
        {"_passes/primitive.py", "_core/marker.py", "_program/harvest.py"},
    ),
    "linen's interceptors": (r"intercept_methods\(", {"_tools/rewrite/intercept.py"}),
    "bytecode": (r"__code__|co_names|__globals__", {"_tools/rewrite/intercept.py"}),
    "global settings": (r"config\.update", set()),
    "host callbacks and locks": (r"(debug\.|io_|pure_)callback|threading", set()),
    "changes of class": (r"__class__", set()),
    "PyTorch and Keras": (r"^\s*(import|from) (torch|keras|tensorflow)", set()),
}


@pytest.mark.parametrize("what", ONLY_IN)
def test_only_these_files_touch(what):
    pattern, files = ONLY_IN[what]
    assert files_with(pattern) == files


def test_below_the_layers_nothing_imports_flax():
    folders = {name.split("/")[0] for name in files_with(r"^\s*(import|from) flax")}
    assert folders == {"_layers", "_tools", "nnx.py"}


def test_the_import_starts_no_backend_changes_no_setting_and_leaves_out_nnx():
    program = (
        "import sys, jax, flax.linen, optax; before = dict(jax.config.values); import jaxbn; "
        "assert before.items() <= jax.config.values.items(); assert 'flax.nnx' not in sys.modules; "
        "jax.config.update('jax_num_cpu_devices', 7); assert jax.device_count('cpu') == 7"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_design_page_names_every_file():
    page = (Path(__file__).parents[1] / "docs/internals.md").read_text()
    parts = {part for folder in LAYERS for part in (SOURCE / folder).iterdir()}
    names = {part.stem for part in parts if part.stem[0] != "_"}
    assert names <= set(re.findall(r"`(\w+)/?`", page))


def defaults(function):
    parameters = inspect.signature(function).parameters
    return {name: p.default for name, p in parameters.items() if p.kind == p.KEYWORD_ONLY}


def test_the_function_and_the_linen_layer_have_the_same_options():
    data = defaults(jaxbn.BatchNorm.__call__)
    fields = {field.name: field.default for field in dataclasses.fields(jaxbn.BatchNorm)}
    data["kernel"] = data.pop("linear")
    assert defaults(jaxbn.batch_norm) == Options()._asdict() | data
    assert Options.among(fields) == Options()


@pytest.mark.nnx
@pytest.mark.usefixtures("nnx")
def test_the_nnx_layer_has_the_fields_of_the_linen_one():
    ours = defaults(jaxbn.nnx.BatchNorm.__init__)
    fields = {field.name for field in dataclasses.fields(jaxbn.BatchNorm)}
    assert Options.among(ours) == Options()
    assert fields - set(ours) == {"parent", "name", "force_float32_reductions"}
    assert defaults(jaxbn.nnx.BatchNorm.__call__) == defaults(jaxbn.BatchNorm.__call__)
