"""A block is as accurate as plain layers in every type, whatever its input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbn._passes import block_derivatives as passes
from tests import blocks, oracle
from tests.accuracy import normal
from tests.blocks import fused, results
from tests.helpers import assert_close, exhaustive

pytestmark = pytest.mark.usefixtures("strict")

WAYS = [("float32", "without z"), ("bfloat16", "as on a GPU")]
every_way = pytest.mark.parametrize(("dtype", "form"), WAYS)
in_tf32_too = pytest.mark.parametrize(("dtype", "form"), [*WAYS, ("float32", "in TF32")])
COSTLY = ("after a ReLU", "features of one coordinate")


@in_tf32_too
@pytest.mark.parametrize(
    "name", [*(n for n in blocks.DATA if n not in COSTLY), *exhaustive(*COSTLY)]
)
def test_training(name, dtype, form):
    assert not blocks.failures(*blocks.named_problem(name, dtype), activation="tanh", form=form)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "name", [*(n for n in blocks.DATA if n not in COSTLY), *exhaustive(*COSTLY)]
)
def test_stored_statistics(name, dtype):
    assert not blocks.failures(*blocks.named_problem(name, dtype), train=False, activation="tanh")


@in_tf32_too
@pytest.mark.parametrize("name", ["mean 30", "mean 1e4", "collinear, κ = 300"])
def test_with_a_mask(name, dtype, form):
    mask = normal((2048, 1), 6) > 0
    assert not blocks.failures(*blocks.named_problem(name, dtype), mask=mask, form=form)


@pytest.mark.parametrize("size", [100, 1e3, 1e4])
def test_the_kernel_s_gradient_on_collinear_inputs(size):
    for seed in range(10):
        assert not blocks.failures(
            *blocks.problem(*blocks.collinear(size, seed)), activation="tanh"
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cotangent_with_a_mean(dtype):
    operands, dy = blocks.named_problem("mean 30", dtype)
    assert not blocks.failures(operands, (np.float32(dy) + 20).astype(dy.dtype))


@in_tf32_too
@pytest.mark.parametrize("name", ["unit normal", "collinear, κ = 300"])
def test_a_cotangent_that_follows_the_output(name, dtype, form):
    operands, dy = blocks.named_problem(name, dtype)
    y = blocks.expected(operands, dy)["y"]
    assert not blocks.failures(operands, np.maximum(y, 0).astype(dy.dtype), form=form)


@pytest.mark.parametrize("form", ["without z", "through z"])
def test_the_gradient_of_a_relu_is_that_of_the_output_s_own_signs(form):
    """A rounding may tip a value that is next to zero, in the block and in plain layers alike."""
    x = (0.3 * normal((2048, 16)) + normal((2048, 1), 1)).astype(jnp.bfloat16)
    operands, dy = blocks.problem(x, normal((16, 64), 13, "bfloat16"))
    operands["residual"] = None
    found = results(fused, operands, dy, activation="relu", form=form)
    is_open = np.float32(found["y"]) > 0
    right = blocks.expected(operands, np.float64(dy) * is_open)
    assert abs(right["y"][is_open != (right["y"] > 0)]).max(initial=0) < 0.05
    for name in ("dx", "dkernel", "dscale", "dbias"):
        assert oracle.distance(found[name], right[name]) < 2**-8


@pytest.mark.slow
@every_way
def test_a_million_rows(dtype, form):
    x = np.maximum(normal((1 << 20, 8)) - 1, 0) + np.float32(0.7)
    case = blocks.problem(x.astype(dtype), normal((8, 16), 7, dtype))
    assert not blocks.failures(*case, form=form)


@st.composite
def hard_inputs(draw, shapes=((1024, 1), (1024, 3), (1024, 24))):
    """x and a kernel for 48 channels. Each feature is noise, or is made from the first."""
    rows, narrow = draw(st.sampled_from(shapes))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    first, noise = rng.standard_normal((rows, 1)), rng.standard_normal((rows, narrow))
    kinds = {
        "noise": noise,
        "constant": np.ones_like(noise),
        "dead": np.zeros_like(noise),
        "sparse": np.maximum(noise - 2, 0),
        "duplicate": first + 0 * noise,
        "collinear": first + noise / draw(st.sampled_from([5, 50, 500, 5000])),
        "hinge": np.maximum(first * rng.standard_normal(narrow) + rng.standard_normal(narrow), 0),
    }
    chosen = draw(st.lists(st.sampled_from(list(kinds)), min_size=1, max_size=3))
    x = np.stack([kinds[rng.choice(chosen)][:, i] for i in range(narrow)], 1)
    x = (x + draw(st.sampled_from([0, 1, 3, 10, 30, 1000]))) * draw(st.sampled_from([0.01, 1, 75]))
    kernel = rng.standard_normal((narrow, 48)) / np.sqrt(narrow)
    return x, kernel - kernel.mean(0) * draw(st.sampled_from([0, 0, 0.9, 1] if narrow > 1 else [0]))


def assert_normalized(y, dtype):
    y = np.float64(y).reshape(-1, y.shape[-1])
    assert abs(y.mean(0)).max() <= (0.02 if dtype == "bfloat16" else 1e-3)
    assert y.std(0).max() <= 1.02


@pytest.mark.parametrize(
    ("dtype", "form"), [*WAYS, pytest.param("float32", "as on a GPU", marks=pytest.mark.exhaustive)]
)
@settings(max_examples=60)
@given(hard_inputs())
def test_any_input_in_training(dtype, form, case):
    operands, dy = blocks.problem(*(array.astype(dtype) for array in case))
    operands["residual"] = None
    assert not blocks.failures(operands, dy, form=form)
    plain = {"scale": np.ones(48, np.float32), "bias": np.zeros(48, np.float32)}
    with jax.default_matmul_precision("highest"):
        found = results(fused, operands | plain, dy, train=True, activation="identity", form=form)
    assert_normalized(found["y"], dtype)


@settings(max_examples=60)
@given(hard_inputs(((1024, 8), (1024, 24))))
def test_any_input_in_tf32(case):
    operands, dy = blocks.problem(*(array.astype("float32") for array in case))
    assert not blocks.failures(operands | {"residual": None}, dy, form="in TF32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@settings(max_examples=40)
@given(hard_inputs())
def test_any_input_with_stored_statistics(dtype, case):
    operands, dy = blocks.problem(*(array.astype(dtype) for array in case))
    assert not blocks.failures(operands, dy, train=False)


@in_tf32_too
def test_a_constant_input_gives_the_bias(dtype, form):
    for value in (0, 1, 255, 1234.567, -3e30):
        operands, dy = blocks.problem(np.full((256, 8), value, dtype), normal((8, 16), 7, dtype))
        found = results(fused, operands | {"residual": None}, dy, form=form)
        assert (np.float32(found["y"]) == np.float32(operands["bias"].astype(dtype))[None]).all()
        assert_close((found["var"], found["dscale"]), (np.zeros(16),) * 2, 0)


def test_an_accelerator_needs_no_z_for_the_means_of_a_trained_network(monkeypatch):
    """Those reach ten deviations. The way through z is spoiled here, so it would show."""
    x = np.maximum(normal((4, 16, 16, 64)) + 1.2, 0).astype(jnp.bfloat16)
    kernel = (normal((64, 256), 7) + np.linspace(0, 4, 256)[None]) / 8
    operands, dy = blocks.problem(x, kernel.astype(jnp.bfloat16))
    operands |= {"residual": None, "scale": np.ones(256, "f4"), "bias": np.zeros(256, "f4")}
    right = blocks.expected(operands, dy)
    assert (abs(right["mean"]) / np.sqrt(right["var"])).max() > 9
    product = passes.product._faster
    monkeypatch.setattr(passes.product, "_faster", lambda *given: product(*given) * jnp.nan)
    assert not blocks.failures(operands, dy, form="as on a GPU")
    assert_normalized(results(fused, operands, dy, form="as on a GPU")["y"], "bfloat16")
