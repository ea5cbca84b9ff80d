"""Models made of `jaxbn.batch_norm`, with their variables in any tree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests.accuracy import normal
from tests.helpers import assert_close, assert_same
from tests.tools.nets import scrambled

X = normal((16, 4)) + 1


def unit(kernel, params, state, x, train):
    y, state = jaxbn.batch_norm(params, state, x @ kernel, train)
    return jnp.tanh(y), state


def like_linen(v, x, train=False):
    params, states = v["params"], {}
    for name in "ab":
        z = x @ params[f"dense_{name}"]["kernel"]
        y, states[name] = jaxbn.batch_norm(params[name], v["batch_stats"][name], z, train)
        x = jnp.tanh(y)
    return x, states


def as_a_list(layers, x, train=False):
    states, run = {}, jax.jit(unit, static_argnums=4)
    for name, layer in zip("ab", layers, strict=True):
        x, states[name] = run(*layer, x, train)
    return x, states


LAYERS = scrambled([(np.ones((4, 4), "f"), *jaxbn.init(4)) for _ in "ab"])
(A, B) = LAYERS
MODELS = {
    "like linen": (
        like_linen,
        {
            "params": {
                "dense_a": {"kernel": A[0]},
                "dense_b": {"kernel": B[0]},
                "a": A[1],
                "b": B[1],
            },
            "batch_stats": {"a": A[2], "b": B[2]},
        },
        ("a",),
    ),
    "a list": (as_a_list, LAYERS, (0, 2)),
}
each_model = pytest.mark.parametrize(("forward", "variables", "first"), MODELS.values(), ids=MODELS)


def by_numpy(training, epsilon=1e-5):
    """y, and each layer's input."""
    x, inputs = np.float64(X), []
    for name, (kernel, params, state) in zip("ab", jax.device_get(LAYERS), strict=True):
        inputs.append(z := x @ kernel)
        mean, var = (z.mean(0), z.var(0)) if name in training else (state["mean"], state["var"])
        x = np.tanh((z - mean) / np.sqrt(var + epsilon) * params["scale"] + params["bias"])
    return x, inputs


@each_model
def test_recalibrate_and_diagnose(forward, variables, first):
    new = jaxbn.recalibrate(forward, variables, [X])
    assert jax.tree.structure(new) == jax.tree.structure(variables)
    assert_close(forward(new, X)[1]["b"]["var"], by_numpy("ab")[1][1].var(0, ddof=1))
    report = jaxbn.diagnose(forward, variables, [X] * 4)
    assert (report.layers[0].path, report.healthy) == (first, False)
    assert jaxbn.diagnose(forward, new, [X] * 4).healthy


@each_model
@pytest.mark.parametrize("around", [lambda f: f, lambda f: jax.jit(f, static_argnums=2)])
def test_freeze_and_swap(forward, variables, first, around):
    forward = around(forward)
    frozen = jaxbn.freeze(forward, lambda path: path == first)
    y, states = frozen(variables, X, True)
    assert_close(y, by_numpy("b")[0], 1e-4)
    assert_same(states["a"], A[2])
    gradients = jax.tree.leaves(jax.grad(lambda v: frozen(v, X, True)[0].sum())(variables))
    assert sum(bool(leaf.any()) for leaf in gradients) == 4  # the kernels and b's parameters
    assert_close(jaxbn.freeze(forward)(variables, X, True)[0], by_numpy("")[0], 1e-4)
    assert_close(
        jaxbn.swap(forward, epsilon=0.5)(variables, X, True)[0], by_numpy("ab", 0.5)[0], 1e-4
    )


@each_model
def test_fold(forward, variables, first):
    folded, new = jaxbn.fold(forward, variables, X)
    assert len(jax.tree.leaves(new)) == 4
    y, states = jax.jit(folded)(new, X)
    assert_close(y, by_numpy("")[0], 1e-4)
    assert states["a"].keys() <= {"shift"}
    with pytest.raises(ValueError, match="cannot train"):
        folded(new, X, True)


def test_a_state_that_a_scan_carries():
    params, state = jaxbn.init(4)

    def forward(state, steps):
        return jax.lax.scan(lambda s, x: jaxbn.batch_norm(params, s, x, True)[::-1], state, steps)

    steps = X.reshape(2, 8, 4)
    new = jaxbn.recalibrate(forward, state, [steps], method="pooled")
    assert_close((new["mean"], new["var"]), (X.mean(0), X.var(0, ddof=1)))
    assert_same(jaxbn.freeze(forward, lambda path: True)(state, steps)[0], state)
