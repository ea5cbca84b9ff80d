import contextlib
import functools

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxbn
from tests.accuracy import normal
from tests.helpers import assert_close, assert_finite, assert_same, column
from tests.tools.nets import Net, both_layers, build, jitted_siblings, scrambled, two_layers

X = normal((8, 3))


def is_first(path):
    return path == ("first",)


@both_layers
def test_a_frozen_layer_uses_and_keeps_its_statistics(norm):
    layer, x = norm(False), column([1, 3])
    variables = layer.init(jax.random.key(0), x)
    forward = jax.jit(functools.partial(layer.apply, mutable=["batch_stats"]))
    forward(variables, x)
    y, updates = jaxbn.freeze(forward)(variables, x)
    assert_close(y, [1, 3])
    assert_same(updates["batch_stats"], variables["batch_stats"])
    assert_close(forward(variables, x)[0], [-1, 1])


@both_layers
@pytest.mark.parametrize("lift", [lambda cls: cls, nn.remat])
@pytest.mark.usefixtures("x64")  # the gradient of a bias before a norm is nothing but rounding
def test_only_chosen_layers_stand_still_under_weight_decay(norm, lift):
    model = Net(two_layers(lift(norm)))
    variables = scrambled(model.init(jax.random.key(0), X))
    variables = jax.tree.map(lambda leaf: leaf.astype("float64"), variables)
    forward = jaxbn.freeze(functools.partial(model.apply, mutable=["batch_stats"]), is_first)

    def gradients(forward):
        def loss(params):
            y, updates = forward({**variables, "params": params}, X)
            return jnp.sum(y**3), updates

        return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    grads, updates = gradients(forward)
    by_hand = Net(two_layers(lambda _, name: nn.BatchNorm(name == "first", name=name)))
    expected, _ = gradients(functools.partial(by_hand.apply, mutable=["batch_stats"]))
    assert_close(grads, expected | {"first": jax.tree.map(jnp.zeros_like, grads["first"])}, 1e-4)
    assert_finite(updates)
    frozen = jaxbn.param_mask(variables, is_first)
    optimizer = optax.adamw(0.1, weight_decay=0.1, mask=jax.tree.map(lambda flag: not flag, frozen))
    steps, _ = optimizer.update(grads, optimizer.init(variables["params"]), variables["params"])
    assert jax.tree.map(lambda step: not step.any(), steps) == frozen
    assert grads["a"]["kernel"].all()
    assert_same(updates["batch_stats"]["first"], variables["batch_stats"]["first"])
    assert (
        updates["batch_stats"]["second"]["mean"] != variables["batch_stats"]["second"]["mean"]
    ).all()


def test_a_subclass_keeps_its_own_code():
    class Doubled(nn.BatchNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    forward, variables = build(lambda _, x: Doubled(False, epsilon=3.0)(x), X)
    assert_close(jaxbn.freeze(forward)(variables, X), X)


def test_the_mask_passes_over_layer_norm_and_keeps_boxes():
    boxed = functools.partial(
        nn.BatchNorm, scale_init=nn.with_partitioning(nn.initializers.ones, (None,))
    )
    _, variables = build(two_layers(boxed), X)
    mask = jaxbn.param_mask(variables)
    assert jax.tree.structure(mask) == jax.tree.structure(variables["params"])
    assert {name for name in mask if any(jax.tree.leaves(mask[name]))} == {"first", "second"}
    assert sum(jax.tree.leaves(mask)) == 4


def test_penalty_and_constraint():
    variables = scrambled(build(two_layers(jaxbn.BatchNorm), X)[1])
    params = variables["params"]
    total = jaxbn.penalty(variables, scale=jnp.square, bias=lambda b: abs(b).sum(), where=is_first)
    assert_close(total, (params["first"]["scale"] ** 2 + abs(params["first"]["bias"])).sum())

    optimizer = optax.chain(optax.sgd(1.0), jaxbn.constrain(variables, scale=jax.nn.relu))
    steps, _ = optimizer.update(
        jax.tree.map(lambda p: 2 * p, params), optimizer.init(params), params
    )
    expected = jax.tree.map(jnp.negative, params)
    for name in ("first", "second"):
        expected[name]["scale"] = jax.nn.relu(expected[name]["scale"])
    assert_same(optax.apply_updates(params, steps), expected)
    with pytest.raises(ValueError, match="needs params"):
        optimizer.update(params, optimizer.init(params))


def test_finding_no_layer_is_an_error():
    plain, plain_variables = build(lambda _, x: nn.LayerNorm()(x), X)
    forward, variables = build(two_layers(jaxbn.BatchNorm), X)
    for call in [
        lambda: jaxbn.freeze(plain)(plain_variables, X),
        lambda: jaxbn.freeze(forward, lambda path: False)(variables, X),
        lambda: jaxbn.fold(plain, plain_variables, X),
        lambda: jaxbn.diagnose(plain, plain_variables, [X]),
        lambda: jaxbn.param_mask(variables["params"]),
        lambda: jaxbn.penalty(plain_variables, scale=jnp.sum),
        lambda: jaxbn.constrain(variables, where=lambda path: False),
    ]:
        with pytest.raises(ValueError, match="no batch-norm layer"):
            call()


@pytest.mark.parametrize("name", ["stem", "head"])
def test_like_blocks_under_nn_jit_are_told_apart(name):
    model = Net(jitted_siblings(nn.BatchNorm, stored=False))
    variables = model.init(jax.random.key(0), X)
    forward = jaxbn.freeze(
        functools.partial(model.apply, mutable=["batch_stats"]), lambda path: path[0] == name
    )
    for call in (forward, forward, jax.jit(forward)):
        stats = call(variables, X)[1]["batch_stats"]
        assert_finite(stats)
        assert [block for block in stats if (stats[block]["bn"]["var"] == 1).all()] == [name]


def test_a_constraint_on_one_partition():
    _, variables = build(two_layers(jaxbn.BatchNorm), X)
    params = variables["params"]
    optimizer = optax.masked(
        jaxbn.constrain(variables, scale=jnp.zeros_like), jaxbn.param_mask(variables, is_first)
    )
    steps, _ = optimizer.update(params, optimizer.init(params), params)
    assert_close(jnp.stack([steps[name]["scale"][0] for name in ("first", "second")]), [-1, 1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_bound_holds_in_any_type(dtype):
    variables = nn.BatchNorm(False, param_dtype=dtype).init(jax.random.key(0), np.ones((2, 512)))
    params = jax.tree.map(lambda p: abs(normal(512, 1, dtype)) * p, variables["params"])
    constraint = jaxbn.constrain(variables, scale=lambda s: jnp.maximum(s, 1e-3))
    steps, _ = constraint.update(jax.tree.map(lambda p: -2 * p, params), optax.EmptyState(), params)
    scale = optax.apply_updates(params, steps)["scale"]
    assert scale.dtype == dtype
    assert ((scale >= 1e-3) & (scale < 1.01e-3)).all()


def test_swap_after_a_cast_and_with_flax_s_masks():
    layer, x = nn.BatchNorm(False), normal((2, 8, 3))
    variables = jax.tree.map(jnp.bfloat16, layer.init(jax.random.key(0), x))
    forward = functools.partial(layer.apply, mutable=["batch_stats"], mask=X[:, :1] > 0)
    ours, theirs = jaxbn.swap(forward)(variables, x), forward(variables, x)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    assert_close(ours, theirs, 1e-2)


def test_a_subclass_that_never_reaches_the_layer_s_call_is_named():
    class Own(nn.BatchNorm):
        @nn.compact
        def __call__(self, x):
            return x - self.variable("batch_stats", "mean", jnp.ones, 3).value

    forward, variables = build(lambda _, x: nn.BatchNorm(True)(Own(False)(x)), X)
    with pytest.warns(UserWarning, match="swap left Own_0 alone"):
        assert_close(jaxbn.swap(forward)(variables, X), forward(variables, X))


def moved(updates):
    return [name for name, state in updates["batch_stats"].items() if state["mean"].any()]


def test_a_layer_thaws_when_where_changes_its_answer():
    model, frozen = Net(two_layers(nn.BatchNorm)), ["first", "second"]
    variables = model.init(jax.random.key(0), X)
    jitted = jax.jit(functools.partial(model.apply, mutable=["batch_stats"]))

    def where(path):
        return path[0] in frozen

    assert moved(jaxbn.freeze(jitted, where)(variables, X)[1]) == []
    frozen.pop()
    assert moved(jaxbn.freeze(jitted, where)(variables, X)[1]) == ["second"]


@pytest.mark.parametrize("tool", [jaxbn.swap, jaxbn.freeze])
@pytest.mark.parametrize("chooses", [False, True])
def test_a_new_wrapper_in_a_loop_traces_nothing_again(tool, chooses):
    (inner, variables), traces = build(two_layers(nn.BatchNorm), X), []
    jitted = jax.jit(lambda v, x: (traces.append(1), inner(v, x))[1])
    for _ in range(3):
        tool(jitted, (lambda path: is_first(path)) if chooses else None)(variables, X)
    assert len(traces) == 1 + chooses  # one lists the layers


@pytest.mark.parametrize("lift", [lambda kind: kind, nn.jit])
def test_where_with_frozen_dicts_and_variables_in_a_closure(lift):
    model = Net(two_layers(lift(nn.BatchNorm)))
    with flax.config.temp_flip_flag("return_frozendict", True):
        variables = model.init(jax.random.key(0), X)
        forward = functools.partial(model.apply, variables, mutable=["batch_stats"])
        updates = jaxbn.freeze(forward, is_first)(X)[1]
        assert jax.tree.structure(updates) == jax.tree.structure(forward(X)[1])
    assert moved(updates) == ["second"]


@both_layers
@pytest.mark.parametrize("place", ["forward", "model"])
def test_the_user_s_interceptors_are_kept(norm, place):
    def tripled(method, args, kwargs, context):
        is_norm = isinstance(context.module, norm) and context.method_name == "__call__"
        return 3 * method(*args, **kwargs) + 1 if is_norm else method(*args, **kwargs)

    def at(name):
        return nn.intercept_methods(tripled) if name == place else contextlib.nullcontext()

    def body(_, x):
        with at("model"):
            return two_layers(norm, stored=True)(_, x)

    inner, variables = build(body, X)

    def forward(variables, x):
        with at("forward"):
            return inner(variables, x)

    variables = jaxbn.recalibrate(forward, variables, [X])
    z = X @ variables["params"]["a"]["kernel"]
    z = (
        np.tanh(3 * (z - z.mean(0)) / np.sqrt(z.var(0) + 1e-5) + 1)
        @ variables["params"]["b"]["kernel"]
    )
    assert_close(variables["batch_stats"]["second"]["var"], z.var(0, ddof=1))
    folded, new = jaxbn.fold(forward, variables, X)
    assert "batch_stats" not in new
    for y in (
        folded(new, X),
        *(tool(forward)(variables, X) for tool in (jaxbn.swap, jaxbn.freeze)),
    ):
        assert_close(y, forward(variables, X), 1e-4)


def test_where_follows_a_number_that_picks_the_model():
    models = [Net(lambda _, x, name=name: nn.BatchNorm(False, name=name)(x)) for name in "ab"]
    variables = [model.init(jax.random.key(0), X) for model in models]
    forward = jaxbn.freeze(lambda i: models[i].apply(variables[i], X, mutable=True), bool)
    assert [moved(forward(i)[1]) for i in (0, 1)] == [[], []]


def test_where_cannot_choose_by_a_path_that_no_call_has():
    inner = Net(two_layers(nn.BatchNorm))

    def body(module, x):
        own = {name: tree["inner"] for name, tree in module.variables.items()}
        return inner.apply(own, x, mutable=True)[0]

    variables = {name: {"inner": tree} for name, tree in inner.init(jax.random.key(0), X).items()}
    with pytest.raises(ValueError, match="chooses no"):
        jaxbn.freeze(Net(body).apply, lambda path: path[0] == "inner")(variables, X)


def test_a_forward_that_returns_only_its_updates():
    model = Net(two_layers(nn.BatchNorm))
    swapped = jaxbn.swap(lambda v: model.apply(v, X, mutable=["batch_stats"])[1])
    assert moved(jaxbn.freeze(swapped, is_first)(model.init(jax.random.key(0), X))) == ["second"]


def test_a_custom_derivative_that_would_be_traced_without_the_tool_is_refused():
    inner, variables = build(lambda _, x: nn.BatchNorm(False)(x), X)
    layer = jax.custom_vjp(functools.partial(inner, variables))
    layer.defvjp(lambda x: jax.vjp(layer.fun, x), lambda backward, dy: backward(dy))
    loss = jaxbn.freeze(lambda x: layer(x).sum())
    assert_close(jax.jit(jax.grad(loss))(X), 1)
    assert_close(jax.jit(loss)(X), [X.sum()], 1e-4)
    with pytest.raises(ValueError, match="directly inside grad"):
        jax.grad(jax.jit(loss))(X)


def test_a_penalty_adds_half_precision_in_single():
    variables = nn.BatchNorm(False, param_dtype="bfloat16").init(
        jax.random.key(0), np.ones((2, 257))
    )
    assert float(jaxbn.penalty(variables, scale=abs)) == 257
