"""Some pairs of jax and flax cannot import NNX."""

import importlib
import sys
from unittest import mock

import pytest


@pytest.mark.parametrize("load_error", [ImportError, AttributeError])
def test_the_error_gives_versions_that_work(load_error, monkeypatch):
    def find_spec(name, *_):
        if name == "flax.nnx":
            raise load_error("no _registry\nin jax")

    monkeypatch.setattr(sys, "meta_path", [mock.Mock(find_spec=find_spec), *sys.meta_path])
    for name in ("flax.nnx", "jaxbn.nnx"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match=r"^.*_registry.*pip install jax==\S+ flax==\S+$"):
        importlib.import_module("jaxbn.nnx")
