import functools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import jaxbn
from experiments import networks
from tests import blocks, oracle
from tests.accuracy import TOLERANCE, normal
from tests.core.test_block_accuracy import hard_inputs
from tests.helpers import assert_close, assert_same, exhaustive, through_onnx
from tests.tools.nets import Net, both_layers, build, jitted_siblings, scrambled, two_layers

X = normal((4, 4, 4, 4))
NORM = functools.partial(jaxbn.BatchNorm, True)


def by_formula(method, args, kwargs, context):
    """Runs jaxbn's layer in plain JAX, as a baseline."""
    layer = context.module
    if not isinstance(layer, jaxbn.BatchNorm) or context.method_name != "__call__":
        return method(*args, **kwargs)
    z = (kwargs.get("linear") or jnp.asarray)(*args)
    others = sorted(set(range(z.ndim)) - set(np.atleast_1d(layer.axis) % z.ndim))
    own = {**layer.variables["batch_stats"], **layer.variables.get("params", {})}
    own = {name: jnp.expand_dims(value, others) for name, value in own.items()}
    epsilon = layer.epsilon or (1e-3 if layer.convention == "keras" else 1e-5)
    y = (z - own["mean"]) / jnp.sqrt(own["var"] + epsilon) * own.get("scale", 1) + own["bias"]
    return (layer.activation or jnp.asarray)(y + kwargs.get("residual", 0))


def folded(body, tolerance=1e-4):
    """Folds the model, checks it on new data, and returns the new variables."""
    forward, variables = build(body, X)
    variables = scrambled(variables)
    before = jax.tree.map(np.array, variables)
    new_forward, new_variables = jaxbn.fold(forward, variables, X)
    other = normal((3, 4, 4, 4), 1)[[0, 1, 2, 0]]
    actual, expected = jax.jit(new_forward)(new_variables, other), forward(variables, other)
    with nn.intercept_methods(by_formula):
        assert_close(actual, forward(variables, other), tolerance)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, tolerance)
    assert_same(variables, before)
    return new_variables


@both_layers
@pytest.mark.parametrize("use_bias", [True, *exhaustive(False)])
@pytest.mark.parametrize(
    "linear",
    [
        nn.Dense,
        functools.partial(nn.Conv, kernel_size=(3, 3)),
        functools.partial(nn.Conv, kernel_size=(3, 3), feature_group_count=2, strides=2),
        functools.partial(nn.Conv, kernel_size=(3,), feature_group_count=4),
        functools.partial(nn.ConvTranspose, kernel_size=(3, 3), strides=(2, 2)),
        functools.partial(nn.ConvTranspose, kernel_size=(3, 3), transpose_kernel=True),
    ],
)
def test_each_kind_of_linear_layer(linear, use_bias, norm):
    variables = folded(
        lambda _, x: norm(True, epsilon=0.1)(linear(4, use_bias=use_bias, name="a")(x))
    )
    assert jax.tree.structure(variables) == jax.tree.structure(
        {"params": {"a": {"kernel": 0, "bias": 0}}}
    )


def siamese(_, x):
    dense, norm = nn.Dense(4), NORM()
    return norm(dense(x)) * norm(dense(x + 1))


def scanned(_, x):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return jnp.tanh(NORM()(nn.Dense(4, use_bias=False)(x))), None

    axes = {"params": 0, "batch_stats": 0}
    return nn.scan(Block, variable_axes=axes, split_rngs={"params": True}, length=3)()(x, None)[0]


@pytest.mark.parametrize(
    "body",
    [
        siamese,
        scanned,
        jitted_siblings(jaxbn.BatchNorm, stored=True),
        lambda _, x: nn.remat(Net)(two_layers(nn.BatchNorm, True))(x),
        lambda _, x: nn.jit(Net)(two_layers(nn.BatchNorm, True))(x),
        lambda _, x: NORM(convention="keras", use_scale=False, activation=jax.nn.relu)(
            nn.Dense(4)(x)
        ),
        lambda _, x: NORM()(
            nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "a")))(x)
        ),
    ],
)
def test_models_that_fold_whole(body):
    assert "batch_stats" not in folded(body)


def test_half_precision():
    assert "batch_stats" not in folded(lambda _, x: NORM()(nn.Dense(4, dtype=jnp.bfloat16)(x)), 0.1)


def trained(variables, z):
    """With the statistics of z, as training would leave them."""
    variables, z = scrambled(variables), np.float64(z).reshape(-1, z.shape[-1])
    (state,) = variables["batch_stats"].values()
    state.update(mean=np.float32(z.mean(0)), var=np.float32(z.var(0)))
    return variables


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", *exhaustive("float16")])
@settings(max_examples=20)
@given(hard_inputs())
def test_any_input_is_as_accurate_as_unfolded(dtype, case):
    x, kernel = (np.float32(array.astype(dtype).clip(-250, 250)) for array in case)
    dense = functools.partial(nn.Dense, 48, False, dtype, name="a")
    forward, variables = build(lambda _, x: nn.BatchNorm(True, dtype=dtype)(dense()(x)), x)
    z = np.float64(x) @ kernel
    variables = trained(variables, z)
    variables["params"]["a"]["kernel"] = kernel
    stored = [variables["batch_stats"]["BatchNorm_0"][name] for name in ("mean", "var")]
    right = oracle.batch_norm(z, z, **variables["params"]["BatchNorm_0"], stored=stored).y
    new_forward, new = jaxbn.fold(forward, variables, x)
    assert "batch_stats" not in new
    error, plain = (oracle.distance(y, right) for y in (new_forward(new, x), forward(variables, x)))
    assert error <= max(TOLERANCE[dtype], 4 * plain) < np.inf


@pytest.mark.nnx
def test_half_precision_in_nnx(nnx):
    x, _ = blocks.DATA["grey images"]()
    rngs, half = nnx.Rngs(0), jnp.bfloat16
    model = nnx.Sequential(
        nnx.Linear(3, 640, dtype=half, rngs=rngs), nnx.BatchNorm(640, momentum=0, rngs=rngs)
    )
    model(x)
    model.eval()
    new = jaxbn.nnx.fold(model, x)
    assert not nnx.state(new, nnx.BatchStat)
    assert_close(new(x), model(x), 1e-3)


@pytest.mark.parametrize("fields", [{"use_scale": False}, {"param_dtype": jnp.bfloat16}], ids=str)
def test_half_precision_needs_a_scale_and_bias_that_can_hold_the_statistics(fields):
    forward, variables = build(lambda _, x: NORM(**fields)(nn.Dense(4, dtype=jnp.bfloat16)(x)), X)
    with pytest.warns(UserWarning, match="no scale and bias|digits are lost"):
        jaxbn.fold(forward, trained(variables, X + 77), X)


def second_reader(_, x):
    y = nn.Dense(4)(x)
    return NORM()(y) + y


def shared_linear(_, x):
    dense = nn.Dense(4)
    return dense(NORM()(dense(x)))


def shared_norm(_, x):
    norm = NORM()
    return norm(nn.Dense(4)(x)) + norm(nn.Dense(4)(x))


def tied_weights(_, x):
    dense = nn.Dense(4)
    return NORM()(dense(x)) @ dense.variables["params"]["kernel"].T


def squashed_weights(_, x):
    def dot(x, kernel, *args, **kwargs):
        return jax.lax.dot_general(x, jnp.tanh(kernel), *args, **kwargs)

    return NORM()(nn.Dense(4, use_bias=False, dot_general=dot)(x))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (second_reader, "second reader"),
        (shared_linear, "shared"),
        (shared_norm, "shared"),
        (tied_weights, "shared"),
        (squashed_weights, "changes the output"),
        (lambda _, x: NORM(axis=1)(nn.Dense(4)(x)), "feature axis"),
        (lambda _, x: NORM()(jax.nn.relu(nn.Dense(4)(x))), "not come straight"),
        (lambda _, x: NORM()(nn.Dense(4)(x), mask=x > 0), "mask"),
    ],
)
def test_leaves_a_layer_alone_and_says_why(body, reason):
    with pytest.warns(UserWarning, match=f"BatchNorm_0: .*{reason}"):
        variables = folded(
            lambda module, x: NORM(name="last")(nn.Dense(4, name="z")(jnp.sin(body(module, x))))
        )
    assert list(variables["batch_stats"]) == ["BatchNorm_0"]


def test_a_model_in_training_mode_is_refused():
    with pytest.raises(ValueError, match="use_running_average=True"):
        jaxbn.fold(*build(two_layers(jaxbn.BatchNorm), X), X)


def test_one_pair():
    dense, params = {"kernel": normal((4, 3))}, {"scale": np.float32([2, -1, 0])}
    state = {"mean": normal(3, 1), "var": np.float32([1, 1e-44, 4])}
    merged = jaxbn.fold_linear(dense, params, state, epsilon=1e-3)
    expected = (
        (X @ dense["kernel"] - state["mean"]) / np.sqrt(state["var"] + 1e-3) * params["scale"]
    )
    assert_close(X @ merged["kernel"] + merged["bias"], expected, 1e-4)
    with pytest.raises(ValueError, match="has 4 outputs"):
        jaxbn.fold_linear({"kernel": normal((3, 4))}, params, state, epsilon=1e-3)


def test_one_pair_that_its_type_cannot_hold():
    arguments = {"kernel": np.float16([[4]])}, {"scale": np.float32([60])}, jaxbn.init(1)[1]
    arguments[2]["var"] *= 0
    merge = functools.partial(jaxbn.fold_linear, epsilon=1e-5)
    with pytest.raises(ValueError, match="kernel is not finite in float16"):
        merge(*arguments)
    assert np.isnan(jax.jit(merge)(*arguments)["kernel"]).all()


def test_the_example_s_values_do_not_matter():
    forward, variables = build(squashed_weights, X)
    with pytest.warns(UserWarning, match="changes the output"):
        jaxbn.fold(forward, scrambled(variables), np.zeros_like(X))


def test_a_forward_that_casts_its_params_and_returns_odd_outputs():
    inner, variables = build(two_layers(nn.BatchNorm, True), X)

    def forward(variables, x):
        y = inner({**variables, "params": jax.tree.map(jnp.bfloat16, variables["params"])}, x)
        return y.at[0].set(-jnp.inf), jax.random.key(0)

    assert "batch_stats" not in jaxbn.fold(forward, scrambled(variables), X)[1]


def mapped(_, x):
    axes = {"params": 0, "batch_stats": 0}
    body = nn.vmap(Net, variable_axes=axes, split_rngs={"params": True}, in_axes=1, out_axes=1)
    return body(lambda _, x: NORM()(nn.Conv(6, (3,))(x)))(x)


MORE = {
    "general": lambda b, x: NORM(axis=(-2, -1))(nn.DenseGeneral((2, 3), (1, 3), use_bias=b)(x)),
    "general, heads": lambda b, x: NORM()(nn.DenseGeneral((2, 3), use_bias=b)(x)),
    "einsum": lambda b, x: NORM(axis=1)(nn.Einsum((4, 5), "bhwc,cd->bdhw", use_bias=b)(x)),
    "local": lambda b, x: NORM()(nn.ConvLocal(3, (2, 2), use_bias=b)(x)),
    "masked": lambda b, x: NORM()(nn.Conv(3, (2, 2), use_bias=b, mask=normal((2, 2, 4, 3)) > 0)(x)),
    "reshaped": lambda b, x: NORM()(nn.Dense(12, b)(x).reshape(4, -1, 3)),
    "transposed": lambda b, x: NORM(axis=1)(nn.Dense(5, b)(x).transpose(0, 3, 1, 2)),
    "across a jit": lambda b, x: NORM()(nn.jit(nn.Dense)(5, b)(x)),
    "block": lambda b, x: NORM(activation=nn.relu)(
        x, linear=nn.Conv(4, (3, 3), use_bias=b), residual=x
    ),
    "before": lambda b, x: nn.Dense(5, b)(NORM()(x)),
    "before, flattened": lambda b, x: nn.Dense(5, b)(NORM()(x).reshape(4, -1)),
    "before, grouped": lambda b, x: nn.Conv(
        6, (2, 2), 2, "VALID", feature_group_count=2, use_bias=b
    )(NORM()(x)),
    "on both sides": lambda b, x: NORM()(nn.Dense(5, b)(NORM()(x))),
    "mapped": mapped,
}


@pytest.mark.parametrize("use_bias", [*exhaustive(True), False])
@pytest.mark.parametrize("name", MORE)
def test_more_that_folds(name, use_bias):
    assert "batch_stats" not in folded(lambda _, x: MORE[name](use_bias, x))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda _, x: nn.Conv(4, (3, 3))(NORM()(x)), "pads"),
        (lambda _, x: nn.Dense(4)(NORM(activation=nn.relu)(x)), "not go straight"),
        (lambda _, x: NORM()(nn.Conv(2, (3, 3))(x).reshape(4, -1)), "feature axis"),
        (lambda _, x: NORM()(nn.WeightNorm(nn.Dense(4))(x)), "weights of Dense_0"),
        (lambda _, x: NORM()(jax.lax.map(jnp.sin, nn.Dense(4)(x))), "not come straight"),
    ],
)
def test_near_misses(body, reason):
    with pytest.warns(UserWarning, match=reason):
        assert "batch_stats" in folded(body)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("leaf", [("params", "a", "kernel"), ("batch_stats", "first", "var")])
def test_weights_that_forward_changes_are_left_alone(leaf, dtype):
    def body(_, x):
        return NORM(name="first")(nn.Dense(4, name="a", dtype=dtype)(x)).at[..., 0].set(-1e9)

    inner, variables = build(body, X)

    def forward(variables, x):
        variables = jax.tree.map(lambda a: a, variables)
        variables[leaf[0]][leaf[1]][leaf[2]] += 1e-3
        return inner(variables, x)

    with pytest.warns(UserWarning, match="first: "):
        assert_same(jaxbn.fold(forward, variables, X)[1], variables)


@pytest.mark.parametrize(
    ("var", "dtype"),
    [(np.nan, "float32"), (np.inf, "float32"), (np.inf, "float16"), (1e-12, "float16")],
)
def test_values_that_the_weights_cannot_hold(var, dtype):
    forward, variables = build(
        lambda _, x: NORM(epsilon=0.0, param_dtype=dtype)(nn.Dense(4, param_dtype=dtype)(x)), X
    )
    variables["batch_stats"]["BatchNorm_0"]["var"] *= var
    with pytest.warns(UserWarning, match="not finite"):
        jaxbn.fold(forward, variables, X)


class Routes(nn.Module):
    @nn.compact
    def __call__(self, x, route):
        z, norms = nn.Dense(4)(x), [NORM(name="one"), NORM(name="other")]
        if self.is_initializing():
            return [norm(z) for norm in norms]
        return {
            "one": lambda: norms[0](z),
            "other": lambda: norms[1](z),
            "both": lambda: norms[0](z) + z,
        }[route]()


def test_another_route_and_other_variables_are_refused():
    variables = scrambled(Routes().init(jax.random.key(0), X, None))

    def original(variables, x, route="one"):
        return Routes().apply(variables, x, route)

    with pytest.warns(UserWarning, match="other: the example does not run it"):
        forward, new = jaxbn.fold(original, variables, X)
    assert_close(forward(new, X[:2], "one"), original(variables, X[:2]), 1e-4)
    for route in ("other", "both"):
        with pytest.raises(ValueError, match="not folded for"):
            forward(new, X, route)
    with pytest.raises(ValueError, match="not the folded ones"):
        forward(variables, X)


def resnet(norm):
    style = networks.Style(norm, blocks=norm is jaxbn.BatchNorm)
    model, x = (
        networks.ResNet(style, depths=(1, 1), width=4, classes=3, pool_padding="SAME"),
        normal((2, 16, 16, 3)),
    )
    forward = functools.partial(model.apply, train=False)
    init = functools.partial(model.init, train=False)
    variables = scrambled(jax.eval_shape(init, jax.random.key(0), x))
    new_forward, new = jaxbn.fold(forward, variables, x)
    return functools.partial(new_forward, new), x, jax.jit(forward)(variables, x)


@both_layers
def test_a_folded_resnet_exports(norm):
    forward, x, expected = resnet(norm)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16, 16, 3"), x.dtype)
    exported = jax.export.export(jax.jit(forward))(shape)
    assert "rsqrt" not in exported.mlir_module()
    assert oracle.distance(exported.call(x), expected) < 1e-5


@pytest.mark.peers
@both_layers
def test_a_folded_resnet_runs_in_onnxruntime(norm):
    forward, x, expected = resnet(norm)
    assert oracle.distance(through_onnx(forward, x), expected) < 1e-5


class Switchable(nn.Module):
    @nn.compact
    def __call__(self, x, config):
        dense, norm = nn.Dense(4), nn.BatchNorm(True)
        z = (
            dense(x) + x @ self.param("extra", nn.initializers.ones, (4, 4))
            if config.extra
            else dense(x)
        )
        return norm(z) * (norm.variables["params"]["scale"] if config.scale else 1)


@pytest.mark.parametrize("flag", ["extra", "scale"])
def test_a_changed_flag_in_an_object_is_another_route(flag):
    config = types.SimpleNamespace(extra=True, scale=False)
    variables, config.extra = Switchable().init(jax.random.key(0), X, config), False
    forward, new = jaxbn.fold(Switchable().apply, variables, X, config=config)
    forward(new, X, config=config)
    setattr(config, flag, True)
    with pytest.raises(ValueError, match="not folded for"):
        forward(new, X, config=config)


def test_a_new_interceptor_is_another_route():
    def squash(method, args, kwargs, context):
        y = method(*args, **kwargs)
        return jnp.tanh(y) if isinstance(context.module, nn.Dense) else y

    forward, new = jaxbn.fold(*build(two_layers(nn.BatchNorm, True), X), X)
    forward(new, X)
    with nn.intercept_methods(squash), pytest.raises(ValueError, match="not folded for"):
        forward(new, X)
