import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.accuracy import normal
from tests.helpers import (
    assert_close,
    assert_finite,
    assert_same,
    compilations,
    compiled,
    exhaustive,
    kernel_calls,
)
from tests.tools.frameworks import Linen, Nnx, X, by_the_oracle

LIFTS = pytest.mark.parametrize("lift", [None, "jit", "remat", "scan", "vmap"])


@pytest.fixture(params=[Linen, pytest.param(Nnx, marks=pytest.mark.nnx)])
def make(request):
    if request.param is Nnx:
        request.getfixturevalue("nnx")
    return request.param


def is_first(path):
    return path[0] in ("first", "both")


@pytest.mark.parametrize("lift", [None, "jit", "scan", *exhaustive("remat", "vmap")])
def test_swap_keeps_flax_s_results(make, lift):
    model = make(lift=lift, momentum=0.8, epsilon=0.1)
    swapped = model.wrapped("swap")
    assert_same(swapped.arrays(), model.arrays())
    assert_close(jax.jit(swapped.step)(X), jax.jit(model.step)(X), 1e-4)
    assert_close(swapped.infer(X), model.infer(X))


@pytest.mark.kernel
def test_under_jit_a_swapped_model_is_the_model_written_with_jaxbn(make):
    swapped, ours = make().wrapped("swap"), make(ours=True, convention="flax")
    ours = ours.wrapped("fuse") if make is Linen else ours
    programs = [compiled(model.step, X) for model in (swapped, ours, make())]
    assert kernel_calls(programs[0]) == kernel_calls(programs[1]) != kernel_calls(programs[2])
    assert programs[0].count("fusion(") == programs[1].count("fusion(")


@pytest.mark.parametrize("ours", [False, True])
def test_swap_gives_options(make, ours):
    model = make(ours, momentum=0.5)
    y, results = jax.jit(model.step)(X)
    assert_close(y, by_the_oracle(model, X, training=("first", "second")), 1e-4)
    synchronized = jax.vmap(model.wrapped("swap", axis_name="i").step, axis_name="i")
    pieces = jax.jit(synchronized)(X.reshape(4, 4, 4))
    assert_close(pieces[0].reshape(y.shape), y, 1e-4)
    assert_close(pieces[1]["first", "bn", "var"][0], results["first", "bn", "var"])
    ghosts = jax.jit(model.wrapped("swap", ghost_size=8).step)(X)[0]
    assert_close(ghosts[:8], by_the_oracle(model, X[:8], training=("first", "second")), 1e-4)
    with pytest.raises(TypeError, match="no option 'ghost'"):
        model.wrapped("swap", ghost=8)


def test_another_convention_keeps_the_meaning_of_momentum(make):
    model, path = make(momentum=0.8), ("first", "bn", "mean")
    assert_close(model.wrapped("swap", convention="torch").step(X)[1][path], model.step(X)[1][path])


@LIFTS
@pytest.mark.parametrize("statistics_only", [False, True])
def test_freeze(make, lift, statistics_only):
    model = make(lift=lift)
    frozen = model.wrapped("freeze", is_first, statistics_only=statistics_only)
    y, results = jax.jit(frozen.step)(X)
    assert_close(y, by_the_oracle(model, X, lift, training=["second"]), 1e-4)
    assert_finite(results)
    for path, value in results.items():
        if path[-1] in ("mean", "var"):
            assert (value == model.arrays()[path]).all() == is_first(path)
        else:
            assert value.any() == (statistics_only or "bn" not in path or not is_first(path))


@LIFTS
def test_recalibrate_and_diagnose(make, lift):
    model = make(lift=lift)
    before = jax.tree.map(np.array, model.arrays())
    new = model.recalibrated([X])
    assert_same(model.arrays(), before)
    assert_close(model.recalibrated([np.tile(X, (4096, 1))]).infer(X), model.step(X)[0], 1e-3)
    name = "both" if lift in ("scan", "vmap") else "first"
    z = X @ before[name, "dense", "kernel"].reshape(-1, 4, 4)[0]
    assert_close(new.arrays()[name, "bn", "var"].ravel()[:4], z.var(0, ddof=1))
    assert not model.diagnose([X] * 4).healthy
    assert new.diagnose([X] * 4).healthy


def test_a_prior(make):
    model = make(ours=True)
    stored, measured, mixed = (
        m.arrays() for m in (model, model.recalibrated([X]), model.recalibrated([X], prior=0.25))
    )
    assert_close(measured["first", "bn", "mean"], (X @ stored["first", "dense", "kernel"]).mean(0))
    for path in (("first", "bn", "mean"), ("second", "bn", "var")):
        assert_close(mixed[path], 0.25 * stored[path] + 0.75 * measured[path])
    with pytest.raises(ValueError, match="prior must be in"):
        model.recalibrated([X], prior=2)


@LIFTS
@pytest.mark.parametrize("ours", [False, True])
def test_fold(make, lift, ours):
    model = make(ours, lift)
    folded = model.folded()
    assert {path[-1] for path in folded.arrays()} == {"kernel", "bias"}
    assert_close(folded.infer(X[:5]), by_the_oracle(model, X[:5], lift), 1e-4)


@pytest.mark.parametrize("lift", [None, "jit", "remat"])
def test_a_second_call_compiles_nothing(make, lift):
    model = make(lift=lift)

    def use():
        model.wrapped("freeze", is_first).infer(X)
        model.wrapped("swap", axis_name=None).infer(X)
        model.recalibrated([X]).diagnose([X])

    with compilations() as first:
        use()
    with compilations() as second:
        use()
    assert first
    assert not second


def test_the_tools_compose(make):
    model = make().wrapped("swap", epsilon=0.5).wrapped("freeze", is_first)
    new = model.recalibrated([X])
    assert_same(new.arrays()["first", "bn", "var"], model.arrays()["first", "bn", "var"])
    assert list(model.diagnose([X]).layers[0].problems) == ["stale"]
    for final in (new, new.folded()):
        assert_close(final.infer(X), by_the_oracle(new, X, epsilon=0.5), 1e-4)


def test_masks_and_penalties(make):
    model = make()
    chosen = [
        str(path)
        for path, flag in jax.tree.leaves_with_path(model.tool("param_mask", is_first))
        if flag
    ]
    assert len(chosen) == 2
    assert all("first" in path and "bn" in path for path in chosen)
    scales = [value for path, value in model.arrays().items() if path[-1] == "scale"]
    assert_close(model.tool("penalty", scale=jnp.abs), np.abs(scales).sum())


def first_moments(model):
    return tuple(model.arrays()["first", "bn", name] for name in ("mean", "var"))


def test_a_stack_of_unshuffled_batches_is_measured(make):
    model, stack = make(), normal((8, 4, 4, 4)) + 9 * normal((8, 1, 1, 1), 1)
    z = (stack @ model.arrays()["first", "dense", "kernel"]).reshape(8, -1, 4)
    assert_close(
        first_moments(model.recalibrated(stack)), (z.mean((0, 1)), z.var(1, ddof=1).mean(0))
    )
    assert "unshuffled" in model.diagnose(stack).layers[0].problems


@pytest.mark.parametrize("as_given", [list, jnp.asarray])
def test_recalibrate_under_jit_and_vmap(make, as_given):
    model, stacks = make(ours=True), normal((2, 3, 16, 4))
    old = first_moments(model)

    def adapt(stack, prior):
        return first_moments(model.recalibrated(as_given(stack), prior=prior))

    z = stacks @ model.arrays()["first", "dense", "kernel"]
    new = z.mean((1, 2)), z.var(2, ddof=1).mean(1)
    expected = tuple(0.25 * a + 0.75 * b for a, b in zip(old, new, strict=True))
    assert_close(jax.vmap(adapt, (0, None))(stacks, 0.25), expected)
    assert_close(jax.jit(adapt)(stacks[0], 0.25), tuple(each[0] for each in expected))


def test_a_folded_model_follows_a_cast(make):
    model = make()
    halves = [m.cast(jnp.bfloat16).infer(jnp.bfloat16(X)) for m in (model.folded(), model)]
    assert halves[0].dtype == halves[1].dtype == jnp.bfloat16
    assert_close(halves[0], by_the_oracle(model, X), 0.1)


@pytest.mark.parametrize("ours", [False, True])
def test_a_folded_program_holds_no_normalization(make, ours):
    program = jax.make_jaxpr(make(ours).folded().infer)(X)
    steps = {step.primitive.name for step in program.eqns}
    assert steps - {"broadcast_in_dim", "reshape"} == {"dot_general", "add", "tanh"}
