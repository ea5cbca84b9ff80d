"""The contract of the table of backends: each pass by itself, against its formula in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbn._passes import backends
from jaxbn._passes.epilogue import Epilogue
from jaxbn._passes.types import Coefficients, DxTerms, Primals, Spec
from tests import oracle
from tests.accuracy import TOLERANCE, normal
from tests.helpers import step

SHAPE = (12, 20, 14)


def served(name, platform):
    return not backends.BACKENDS[name].refuses_target(spec_for(name, platform))


def spec_for(name, platform, axes=(0, 1), dtype="float32"):
    return Spec(axes, jnp.dtype(dtype), name, True, Epilogue("relu"), platform=platform, devices=1)


@pytest.mark.parametrize(
    ("dtype", "axes", "masked"),
    [("float32", (0, 1), False), ("float32", (0, 2), True), ("bfloat16", (0, 1), True)],
)
@pytest.mark.parametrize(
    ("implementation", "platform"),
    [
        pytest.param(name, platform, marks=[pytest.mark.kernel] * (name != "xla"))
        for name, platform in itertools.product(backends.BACKENDS, ["cpu", "cuda", None])
        if served(name, platform)
    ],
)
def test_each_pass(implementation, platform, dtype, axes, masked):
    spec, passes = (
        spec_for(implementation, platform, axes, dtype),
        backends.BACKENDS[implementation],
    )
    x, dy = (normal(SHAPE) + 100).astype(spec.y_dtype), normal(SHAPE, 1, dtype)
    mask = normal(SHAPE, 2).take([0], 3 - sum(axes)) > -1 if masked else None
    shape = [1 if axis in axes else size for axis, size in enumerate(SHAPE)]
    remainder, inv_std, scale, bias, constant, slope = normal((6, *shape), 3)
    at = Primals(x, mask, Coefficients(np.full_like(bias, 100), remainder, inv_std, scale, bias))

    @jax.jit
    def run(at, dx_terms, passes=passes.passes):
        *_, shift, rest, var = passes.moments(spec, at.x, at.mask)
        sums = passes.gradient_sums(spec, at, dx_terms.dy)
        maps = passes.normalize(spec, at), passes.input_gradient(spec, at, dx_terms)
        return (shift - 100) + rest, var, *sums, *maps

    steps, valid = np.float64(x) - 100, True if mask is None else mask
    standard = (steps - remainder) * inv_std
    y = np.maximum(standard * scale + bias, 0)
    d_input = np.float64(dy) * (y > 0)
    expected = (
        *(moment(steps, axes, where=valid, keepdims=True) for moment in (np.mean, np.var)),
        *(terms.sum(axes, keepdims=True) for terms in (d_input, d_input * standard, d_input)),
        y, d_input * inv_std * scale + valid * (standard * slope + constant),
    )  # fmt: skip
    found = run(at, DxTerms(dy, constant, slope))
    assert [result.dtype for result in found] == [np.float32] * 5 + [x.dtype] * 2
    for result, right in zip(found, expected, strict=True):
        assert result.shape == right.shape
        assert oracle.distance(result, right) <= TOLERANCE[result.dtype.name]


def test_a_new_backend_is_one_row(monkeypatch):
    slower = backends.Backend(None, is_faster=lambda *_: False, load_error=lambda: "it is missing")
    monkeypatch.setitem(backends.BACKENDS, "other", slower)
    with pytest.raises(ValueError, match=r'"other" cannot serve this call: it is missing'):
        step(normal((7, 5)), implementation="other")
