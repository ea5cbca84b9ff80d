"""`norm(x, linear=layer)` is Flax's `norm(layer(x))`, whatever the layer does."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from experiments import networks
from tests import blocks, oracle
from tests.accuracy import normal
from tests.helpers import assert_close, assert_same, compilations, exhaustive, saved_shapes
from tests.tools.nets import Net, scrambled

X, KEY = normal((4, 6, 6, 8)), jax.random.key(0)


def drawn(key, shape, dtype):
    """An initializer. Flax's takes seconds to compile for a window."""
    return jnp.asarray(normal(shape) / 4, dtype)


@pytest.fixture(autouse=True)
def without_z():
    with blocks.in_form("without z"):
        yield


class Squashed(nn.Dense):
    def __call__(self, x):
        return jnp.tanh(super().__call__(x))


class Standardized(nn.Conv):
    def param(self, name, *args, **kwargs):
        value = super().param(name, *args, **kwargs)
        return jax.nn.standardize(value, (0, 1, 2)) if name == "kernel" else value


class Noisy(nn.Module):
    """It draws a key, sows, and counts its calls."""

    @nn.compact
    def __call__(self, x):
        calls = self.variable("batch_stats", "calls", jnp.zeros, ())
        calls.value += 1
        z = nn.Dense(12)(nn.Dropout(0.5, deterministic=False)(x))
        self.sow("intermediates", "z", z)
        return z


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, dy: (-dy,))


def squashed_product(x, kernel, *args, **kwargs):
    return jax.lax.dot_general(x, jnp.tanh(kernel), *args, **kwargs)


def then(after, width=12, use_bias=True):
    return lambda: nn.Sequential([nn.Dense(width, use_bias), after])


FUSED = {
    "dense": lambda: nn.Dense(12),
    "strided 1x1": lambda: nn.Conv(12, (1, 1), (2, 3), use_bias=False),
    "standardized": lambda: Standardized(12, (1, 1)),
    "own product": lambda: nn.Dense(12, dot_general=squashed_product),
    "stateful": Noisy,
    "strides in an array": lambda: nn.Conv(12, (1, 1), np.array([2, 1])),
    "function": lambda: lambda x: normal(12, 1) + jnp.einsum("...i,oi", x, normal((12, 8))),
    "jitted": lambda: nn.jit(nn.Dense)(12),
    "boxed": lambda: nn.Dense(
        12, False, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "a"))
    ),
    "masked 1x1": lambda: nn.Conv(12, (1, 1), mask=normal((1, 1, 8, 12)) > -1),
    "circular 1x1": lambda: nn.Conv(12, (1, 1), 2, "CIRCULAR"),
    "weight norm": lambda: nn.WeightNorm(nn.Dense(12)),
    "remat": lambda: nn.remat(nn.Dense)(12),
    "two batch axes": lambda: nn.Conv(12, (1,), 2),
}
OTHERS = {
    "3x3": lambda: nn.Conv(12, (3, 3), kernel_init=drawn),
    "transposed": lambda: nn.ConvTranspose(
        4, (2, 2), (2, 2), transpose_kernel=True, kernel_init=drawn
    ),
    "stopped gradient": then(jax.lax.stop_gradient),
    "custom gradient": then(reversed_gradient),
    "a bias for each row": then(lambda z: z + normal((6, 1)), 6, False),
    "rounded": then(lambda z: z.astype(jnp.bfloat16).astype(jnp.float32)),
    "subclass": lambda: Squashed(12),
    "grouped 1x1": lambda: nn.Conv(12, (1, 1), feature_group_count=2),
    "padded 1x1": lambda: nn.Conv(12, (1, 1), padding=1),
    "dilated 1x1": lambda: nn.Conv(12, (1, 1), padding=0, input_dilation=2),
    "local": lambda: nn.ConvLocal(12, (1, 1), kernel_init=drawn),
    "two biases": then(lambda z: z + normal(12)),
    "along another axis": lambda: nn.DenseGeneral(12, 2),
    "no product": lambda: jnp.sin,
}
LAYERS = FUSED | OTHERS
QUICK = (
    "dense", "strided 1x1", "standardized", "function", "3x3", "transposed", "stopped gradient",
)  # fmt: skip


def both_ways(linear, train, **fields):
    ours = functools.partial(
        jaxbn.BatchNorm, not train, convention="flax", activation=jnp.tanh, **fields
    )
    flax = functools.partial(nn.BatchNorm, not train, use_fast_variance=False, **fields)
    return (
        Net(lambda _, x: ours()(x, linear=linear())),
        Net(lambda _, x: jnp.tanh(flax()(linear()(x)))),
    )


def step(model, variables, x=X):
    def loss(params, x):
        y, state = model.apply(
            variables | {"params": params}, x, rngs=KEY, mutable=["batch_stats", "intermediates"]
        )
        return jnp.sin(y).mean(), (y, state)

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables["params"], x)


@pytest.mark.parametrize(
    "name", [*QUICK, *exhaustive(*(name for name in LAYERS if name not in QUICK))]
)
def test_the_same_variables_and_results(name):
    training, inference = (both_ways(LAYERS[name], train) for train in (True, False))
    variables, *others = jax.jit(lambda key: [m.init(key, X) for m in (*training, *inference)])(KEY)
    assert_same(others, [variables] * 3)
    for block, apart in (training, inference):
        assert_close(step(block, scrambled(variables)), step(apart, scrambled(variables)), 1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_a_product_is_fused_and_nothing_else(name):
    block, _ = both_ways(LAYERS[name], True)
    forward = functools.partial(block.apply, rngs=KEY, mutable=["batch_stats"])
    program = str(jax.make_jaxpr(forward)(jax.eval_shape(block.init, KEY, X), X))
    assert ("jaxbn_block_summary" in program) == (name in FUSED)


@pytest.mark.parametrize("change", ["output", "kernel"])
def test_an_interceptor_still_changes_the_layer(change):
    def intercept(method, args, kwargs, context):
        if not isinstance(context.module, nn.Dense):
            return method(*args, **kwargs)
        if change == "output":
            return method(*args, **kwargs) ** 2
        kernel = context.module.get_variable("params", "kernel")
        return args[0] @ kernel[::-1]

    block, apart = both_ways(FUSED["dense"], True)
    variables = apart.init(KEY, X)
    with nn.intercept_methods(intercept):
        assert_close(step(block, variables), step(apart, variables))


def test_a_product_with_an_algorithm_of_its_own():
    layer = functools.partial(nn.Dense, 12, precision=jax.lax.DotAlgorithmPreset.F16_F16_F16)
    block, apart = both_ways(layer, True)
    variables = apart.init(KEY, X)
    assert_close(step(block, variables, 100 * X), step(apart, variables, 100 * X), 1e-3)


def test_half_precision_before_a_norm_in_single():
    x, layer = X.astype(jnp.bfloat16), nn.Dense(32, False, jnp.bfloat16, jnp.bfloat16)
    dense = layer.init(KEY, x)
    params = {"scale": np.full(32, 0.01, "f4"), "bias": np.ones(32, "f4")}
    right = oracle.block(x, dense["params"]["kernel"], 0, np.zeros((4, 6, 6, 32)), **params)["y"]
    variables = {"params": params, "batch_stats": jaxbn.init(32)[1]}
    linear = functools.partial(layer.apply, dense)
    apply = functools.partial(jaxbn.BatchNorm(False).apply, linear=linear, mutable=["batch_stats"])
    assert oracle.distance(jax.jit(apply)(variables, x)[0], right) < 1e-4


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("size", [1, 3])
def test_fine_tuning_in_half_precision_on_grey_images(size, frozen):
    x = np.repeat(np.round(normal((8, 8, 8, 1)) * 40 + 128), 8, -1)
    layer = functools.partial(
        nn.Conv, 24, (size, size), padding="CIRCULAR", name="conv", kernel_init=drawn
    )
    block, plain = both_ways(functools.partial(layer, dtype="bfloat16"), False, dtype="bfloat16")
    _, exact = both_ways(layer, False)
    variables = jax.tree.map(lambda a: np.float32(a.astype("bfloat16")), exact.init(KEY, x))
    z = layer().apply({"params": variables["params"]["conv"]}, x)
    variables["batch_stats"]["BatchNorm_0"] = {"mean": z.mean((0, 1, 2)), "var": z.var((0, 1, 2))}

    def results(model):
        def loss(conv, norm, dy):
            y = model.apply(variables | {"params": {"conv": conv, "BatchNorm_0": norm}}, x)
            return (y * dy).sum(), y

        # Plain layers round their results, though XLA might skip that.
        options = {"xla_allow_excess_precision": model is not plain}
        gradient = jax.grad(loss, (0,) if frozen else (0, 1), has_aux=True)
        # One channel has by far the largest gain, so one cotangent would be a single draw.
        each = jax.jit(jax.vmap(gradient, (None, None, 0)), compiler_options=options)
        params = variables["params"]
        return jax.tree.leaves(each(params["conv"], params["BatchNorm_0"], normal((16, *z.shape))))

    for ours, theirs, right in zip(*map(results, (block, plain, exact)), strict=True):
        assert oracle.distance(ours, right) <= max(2**-8, 4 * oracle.distance(theirs, right)) < 1


def test_a_batch_that_is_all_padding_keeps_the_layer_s_bias():
    fields = {"use_scale": False, "use_bias": False, "epsilon": 0.0}
    norm, mask = functools.partial(jaxbn.BatchNorm, False, **fields), np.zeros((4, 6, 6, 1), bool)
    block = Net(lambda _, x: norm()(x, linear=nn.Dense(12), mask=mask))
    variables = scrambled(block.init(KEY, X))
    # Without valid values the batch has a mean of 0 and a variance of 1.
    (found, (y, _)), (expected, (z, _)) = (
        step(model, variables) for model in (block, Net(lambda _, x: nn.Dense(12)(x)))
    )
    assert_close((found, y), (expected, z), 1e-4)


def test_an_error_in_the_layer_stays_its_own():
    def broken(x):
        raise KeyError("of the layer")

    with pytest.raises(KeyError, match="of the layer"):
        jax.jit(functools.partial(jaxbn.BatchNorm(False).init, linear=broken))(KEY, X)
    assert_close(jax.jit(jnp.sin)(X), np.sin(X))


@pytest.mark.parametrize("train", [True, False])
def test_a_gradient_without_jit_compiles_once(train):
    block, _ = both_ways(OTHERS["3x3"], train)
    variables = block.init(KEY, X)

    def loss(params):
        return block.apply(variables | {"params": params}, X, mutable=["batch_stats"])[0].sum()

    jax.grad(loss)(variables["params"])
    with compilations() as seen:
        jax.grad(loss)(variables["params"])
    assert not seen


def test_fine_tuning_saves_one_activation_a_layer():
    def count(depth):
        model = networks.Stack(widths=(8,) * depth, convolutional=True)
        init, forward = (functools.partial(f, train=False) for f in (model.init, model.apply))
        return saved_shapes(forward, jax.eval_shape(init, KEY, X), X).count(X.shape)

    assert count(3) - count(2) == 1


@pytest.mark.parametrize("form", ["without z", "through z"])
def test_the_policy_recomputes_no_product(form):
    block, _ = both_ways(lambda: nn.Conv(12, (1, 1), use_bias=False), True)
    variables = jax.eval_shape(block.init, KEY, X)

    def loss(variables):
        return jnp.sum(block.apply(variables, X, mutable=["batch_stats"])[0] ** 2)

    with blocks.in_form(form):
        programs = [
            jax.jit(jax.value_and_grad(function)).lower(variables).compile().cost_analysis()
            for function in (loss, jax.checkpoint(loss, policy=jaxbn.remat_policy))
        ]
    assert programs[1]["flops"] - programs[0]["flops"] < 2 * 12 * X.size


@pytest.mark.exhaustive
def test_the_policy_keeps_less_and_gives_flax_s_gradient():
    x, found = normal((8, 32, 32, 3)), []
    flax = networks.Style(functools.partial(nn.BatchNorm, use_fast_variance=False), blocks=False)
    for style in (flax, networks.Style(), networks.Style(remat=True)):
        model = networks.ResNet(style, depths=(2,), bottleneck=True, width=4)
        variables = jax.eval_shape(functools.partial(model.init, train=False), KEY, x)
        variables = jax.tree.map(lambda leaf: drawn(None, leaf.shape, leaf.dtype) + 0.1, variables)
        params = jax.tree.leaves(variables["params"])

        def loss(params, model=model, variables=variables):
            given = variables | {
                "params": jax.tree.structure(variables["params"]).unflatten(params)
            }
            return jnp.mean(model.apply(given, x, True, mutable=["batch_stats"])[0] ** 2)

        gradient = jax.jit(jax.grad(loss)).lower(params).compile()
        large = [s for s in saved_shapes(loss, params) if s[:3] == (8, 8, 8)]
        found.append((gradient(params), gradient.cost_analysis()["flops"], len(large)))
    (right, _, _), (plain, plain_flops, plain_saved), (lean, lean_flops, lean_saved) = found
    assert_close((plain, lean), (right, right), 1e-4)
    assert lean_saved < plain_saved
    assert lean_flops < 1.05 * plain_flops


def nnx_layer(nnx, name):
    rngs = nnx.Rngs(0)
    if name == "with dropout":
        return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 12, rngs=rngs))
    if name in ("linear", "references", "plain array", "own getitem"):
        layer = nnx.Linear(8, 12, rngs=rngs)
    else:
        size = (3, 3) if name == "3x3" else (1, 1)
        layer = nnx.Conv(8, 12, size, kernel_init=drawn, bias_init=drawn, rngs=rngs)

    class Squared(nnx.Param):
        def __getitem__(self, key):
            return super().__getitem__(key) ** 2

    if name == "plain array":
        layer.kernel = nnx.data(jnp.asarray(normal((8, 12))))
    if name == "own getitem":
        layer.kernel = Squared(layer.kernel[...])
    layer.use_bias = name != "bias switched off"
    return layer


@pytest.mark.nnx
@pytest.mark.parametrize("train", [True, *exhaustive(False)])
@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "3x3",
        "with dropout",
        "own getitem",
        "bias switched off",
        "plain array",
        "references",
    ],
)
def test_nnx(nnx, name, train):
    residual = normal((4, 6, 6, 12), 1)

    def run(kind, forward):
        has_references = name == "references" and kind is not nnx.BatchNorm  # which cannot train so
        with nnx.var_defaults(ref=has_references):
            norm = kind(12, use_running_average=not train, rngs=nnx.Rngs(0))
            model = nnx.List([nnx_layer(nnx, name), norm])
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        @jax.jit
        def run(x):
            def loss(x, params):
                model = nnx.merge(graph, params, rest, copy=not has_references)
                y = forward(*model, x)
                state = nnx.state(model, (nnx.BatchStat, nnx.RngCount))
                return jnp.sin(y).mean(), (y, [leaf[...] for leaf in jax.tree.leaves(state)])

            moving = (0,) if name == "references" else (0, 1)
            return jax.tree.leaves(jax.grad(loss, moving, has_aux=True)(x, params))

        return tuple(run(X))

    assert_close(
        run(
            functools.partial(jaxbn.nnx.BatchNorm, convention="flax"),
            lambda linear, norm, x: norm(x, linear=linear, residual=residual),
        ),
        run(nnx.BatchNorm, lambda linear, norm, x: norm(linear(x)) + residual),
        1e-4,
    )


def test_a_matrix_as_linear_is_refused():
    with pytest.raises(TypeError, match="kernel="):
        jaxbn.BatchNorm(False).init(KEY, X, linear=normal((8, 12)))
