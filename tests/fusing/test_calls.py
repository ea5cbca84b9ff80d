"""How a fused function is called: arguments, transformations, effects, errors and compilations."""

import contextlib
import dataclasses
import functools
import types

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxbn
from experiments import networks
from tests import oracle
from tests.accuracy import normal
from tests.blocks import in_form
from tests.fusing.programs import SHAPE, as_function
from tests.fusing.programs import variables as drawn
from tests.fusing.test_patterns import CASES
from tests.helpers import assert_close, compilations, exhaustive, saved_shapes
from tests.tools.nets import Net, scrambled

X = normal((8, 4, 4, 8))


def model_of(norm=nn.BatchNorm, train=True, **fields):
    def body(_, x):
        z = nn.Dense(8)(x)
        y = nn.relu(norm(not train, name="first", **fields)(z) + x)
        y = nn.max_pool(y, (2, 1), padding="SAME")
        y = nn.relu(norm(not train, name="second", **fields)(nn.Dense(8)(y)))
        return nn.max_pool(y, (2, 2), (2, 2))

    return functools.partial(Net(body).apply, mutable=["batch_stats"]), Net(body).init


FORWARD, INIT = model_of(use_fast_variance=False)


@pytest.fixture(scope="module")
def variables():
    return scrambled(jax.eval_shape(INIT, jax.random.key(0), X))


def step(forward):
    def run(variables, x):
        def loss(params):
            y, state = forward({**variables, "params": params}, x)
            return jnp.sin(y).mean(), (y, state)

        return jax.grad(loss, has_aux=True)(variables["params"])

    return run


def is_fused(function, *arguments):
    program = str(jax.make_jaxpr(function)(*arguments))
    assert "jaxbn_layer" not in program
    return "jaxbn_pool_dx_terms" in program


WAYS = {
    "in jit": lambda: jax.jit(step(jaxbn.swap(FORWARD))),
    "around jit": lambda: step(jaxbn.swap(jax.jit(FORWARD))),
    "in remat": lambda: jax.jit(step(jax.checkpoint(jaxbn.swap(FORWARD)))),
    "twice": lambda: jax.jit(step(jaxbn.fuse(jaxbn.swap(FORWARD)))),
    "eager": lambda: step(jaxbn.swap(FORWARD)),
    "around grad": lambda: jaxbn.swap(jax.jit(step(FORWARD))),
}


@pytest.mark.parametrize("way", WAYS)
def test_swap_gives_flax_s_results_and_a_second_call_compiles_nothing(variables, way):
    run = WAYS[way]()
    assert_close(run(variables, X), jax.jit(step(FORWARD))(variables, X))
    with compilations() as seen:
        run(variables, X)
    assert not seen
    assert is_fused(run, variables, X) == (way != "around grad")


def test_an_eager_call_fuses_the_programs_in_it_and_leaves_their_own_traces(variables):
    jitted = jax.jit(model_of(jaxbn.BatchNorm)[0])

    def saved(forward):
        backward = jax.vjp(lambda x: forward(variables, x)[0], X)[1]
        return [array.dtype for array in jax.tree.leaves(backward)]

    assert np.int8 in saved(jaxbn.fuse(jitted))  # the places that the pool took
    assert np.int8 not in saved(jitted)
    assert not is_fused(jitted, variables, X)


@pytest.mark.parametrize("kind", ["explicit", "pmap", *exhaustive("auto", "shard_map", "vmap")])
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.devices
def test_across_devices(variables, kind, inside):
    named = kind in ("pmap", "shard_map", "vmap")
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh, split, whole = (
        jax.make_mesh((4,), ("i",), (axis_type,)),
        PartitionSpec("i"),
        PartitionSpec(),
    )

    def spread(forward):
        if kind == "shard_map":
            return jax.shard_map(
                forward, mesh=mesh, in_specs=(whole, split), out_specs=(split, whole)
            )
        if not named:
            return jax.jit(forward, in_shardings=(None, NamedSharding(mesh, split)))
        each = getattr(jax, kind)(forward, in_axes=(None, 0), out_axes=(0, None), axis_name="i")

        def run(variables, x):
            y, state = each(variables, x.reshape(4, 2, 4, 4, 8))
            return y.reshape(8, 2, 2, 8), state

        return run

    swap = functools.partial(jaxbn.swap, axis_name="i" if named else None)
    run = step(spread(swap(FORWARD)) if inside else swap(spread(FORWARD)))
    right = jax.jit(step(FORWARD))(variables, X)
    with jax.set_mesh(mesh) if kind == "explicit" else contextlib.nullcontext():
        x = X if named else jax.device_put(X, NamedSharding(mesh, split))
        assert is_fused(run, variables, x)
        assert_close((run if kind == "pmap" else jax.jit(run))(variables, x), right)


def test_any_arguments_and_results_pass():
    params, state = jaxbn.init(8)

    @jaxbn.fuse
    def forward(x, mode, *, times, name):
        for _ in range(times):
            x = jax.nn.relu(jaxbn.batch_norm(params, state, x, mode == "train")[0])
        return {"y": x, "name": name, "nothing": None, "count": times}

    def run(x):
        result = forward(x, "train", times=1, name=len)
        assert (result["name"], result["nothing"], result["count"]) == (len, None, 1)
        return result["y"]

    right = oracle.batch_norm(X, X, np.ones(8), np.zeros(8), relu=True).y
    assert_close(jax.jit(run)(X), right)
    assert_close(run(X), right)
    with pytest.raises(TypeError, match="function must be callable"):
        jaxbn.fuse(3)


def test_containers_come_back_as_they_were_made(variables):
    @dataclasses.dataclass(frozen=True)
    class Features:
        by_stage: dict
        more: types.SimpleNamespace

    def forward(x, unsortable):
        y = FORWARD(variables, x)[0]
        return Features(
            flax.core.freeze({"stem": x, "head": y}),
            types.SimpleNamespace(y={"b": y, "a": x}, given=unsortable),
        )

    def run(forward, x):
        given = {1: 2, "a": 3}
        features = forward(x, given)
        assert features.more.given is given
        return tuple(features.by_stage.values()), tuple(features.more.y.values())

    assert_close(jax.jit(functools.partial(run, jaxbn.swap(forward)))(X), run(forward, X))


def test_a_jitted_function_may_close_over_a_reference():
    (params, state), calls = jaxbn.init(8), jax.new_ref(jnp.zeros(()))

    @jax.jit
    def forward(x):
        calls[...] += 1
        return jax.nn.relu(jaxbn.batch_norm(params, state, x, True)[0])

    right = oracle.batch_norm(X, X, np.ones(8), np.zeros(8), relu=True).y
    assert_close(jaxbn.fuse(forward)(X), right)
    assert calls[...] == 1


def test_an_eager_call_runs_once_on_real_values(variables):
    seen = []

    def forward(variables, x):
        y, _ = FORWARD(variables, x)
        seen.append(float(y.sum()))

    jaxbn.swap(forward)(variables, X)
    assert_close(np.array(seen), [float(FORWARD(variables, X)[0].sum())])


@jax.default_prng_impl("rbg")  # it compiles faster
def test_effects_keys_and_intermediates_are_those_of_the_model():
    heard = []

    def body(module, x):
        z = nn.Dense(8)(nn.Dropout(0.5, deterministic=False)(x))
        module.sow("intermediates", "z", z)
        y = nn.BatchNorm(False)(z)
        jax.debug.callback(lambda: heard.append("first"), ordered=True)
        other = nn.Dropout(0.5, deterministic=False)(x)
        jax.debug.callback(lambda v: heard.append(v.item()), other.sum(), ordered=True)
        return nn.relu(y + other)

    key = jax.random.key(0)
    variables = scrambled(jax.eval_shape(Net(body).init, key, X))
    forward = functools.partial(Net(body).apply, mutable=True, rngs={"dropout": key})
    assert_close(*(jax.jit(f)(variables, X) for f in (jaxbn.swap(forward), forward)))
    jax.effects_barrier()
    assert heard[0] == "first"
    assert heard[:2] == heard[2:]
    assert jaxbn.explain(forward, variables, X).layers[0].fused == ("residual", "relu")


@pytest.mark.parametrize("around", [jax.jit, lambda f: f])
def test_an_error_is_the_user_s_own_and_leaves_nothing_behind(variables, around):
    def forward(variables, x):
        FORWARD(variables, x)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        around(jaxbn.swap(forward))(variables, X)
    assert not is_fused(model_of(jaxbn.BatchNorm)[0], variables, X)


def test_frozen_layers_fuse_in_either_order(variables):
    def is_first(path):
        return path == ("first",)

    stored = model_of(train=False)[0]
    right = jax.jit(step(stored))(variables, X)
    for forward in (
        jaxbn.swap(jaxbn.freeze(FORWARD, statistics_only=True)),
        jaxbn.freeze(jaxbn.swap(FORWARD), statistics_only=True),
    ):
        assert is_fused(step(forward), variables, X)
        assert_close(jax.jit(step(forward))(variables, X), right)
    table = jaxbn.explain(jaxbn.swap(FORWARD, is_first), variables, X)
    assert [(row.name, bool(row.fused)) for row in table.layers] == [("first", 1), ("second", 0)]


def test_inference_is_plain_jax(variables):
    stored = model_of(train=False)[0]
    assert "jaxbn_" not in str(jax.make_jaxpr(jaxbn.swap(jax.jit(stored)))(variables, X))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 8"), X.dtype)
    exported = jax.export.export(jax.jit(lambda x: jaxbn.swap(stored)(variables, x)[0]))(shape)
    assert_close(exported.call(X), stored(variables, X)[0])


def test_jet_passes():
    model = nn.BatchNorm(True)
    forward = functools.partial(model.apply, scrambled(model.init(jax.random.key(0), X)))
    ours = jax.jit(lambda x: jet.jet(jaxbn.swap(forward), (x,), ([x, x],)))(X)
    assert_close(ours, jet.jet(forward, (X,), ([X, X],)))


@pytest.mark.parametrize("casts", ["the layer's", "the user's", "none back"])
def test_mixed_precision(casts):
    def body(dtype, _, x):
        z = nn.Dense(8, dtype=dtype)(x)
        if casts == "the layer's":
            return nn.relu(nn.BatchNorm(False, dtype=dtype)(z) + x)
        y = nn.BatchNorm(False)(z.astype(jnp.promote_types(dtype, "float32")))
        return nn.relu((y.astype(dtype) if casts == "the user's" else y) + x)

    half, single = (
        functools.partial(Net(functools.partial(body, dtype)).apply, mutable=["batch_stats"])
        for dtype in (jnp.bfloat16, jnp.float32)
    )
    x = X.astype(jnp.bfloat16)
    variables = scrambled(jax.eval_shape(half.func.__self__.init, jax.random.key(0), x))
    assert jaxbn.explain(half, variables, x).layers[0].fused == (
        "dense",
        "bias",
        "residual",
        "relu",
    )
    ours, theirs, right = (jax.jit(step(f))(variables, x) for f in (jaxbn.swap(half), half, single))
    assert jax.tree.map(lambda a: a.dtype, ours) == jax.tree.map(lambda a: a.dtype, theirs)
    for found, plain, wanted in zip(*map(jax.tree.leaves, (ours, theirs, right)), strict=True):
        found, plain, wanted = (np.append(np.float32(a), [1e-3]) for a in (found, plain, wanted))
        assert oracle.distance(found, wanted) <= max(2**-8, 4 * oracle.distance(plain, wanted))


def test_a_bias_that_is_not_finite_still_shows():
    params, state = jaxbn.init(8)
    forward = jaxbn.fuse(lambda x, bias: jaxbn.batch_norm(params, state, x + bias, True))
    y, new = jax.jit(forward)(X, np.array([np.nan, np.inf, *[1] * 6], np.float32))
    assert np.isnan(y).all((0, 1, 2)).tolist() == [True] * 2 + [False] * 6
    assert_close(new["mean"], [0, 0, *(X.mean((0, 1, 2))[2:] + 1)])


@pytest.mark.parametrize("remat", [False, True])
def test_an_unedited_network_saves_what_blocks_save(remat):
    def saved(style, wrap):
        model = networks.ResNet(
            style._replace(remat=remat), depths=(2, 1), bottleneck=True, width=8
        )
        x = normal((2, 32, 32, 3))
        variables = scrambled(jax.eval_shape(lambda: model.init(jax.random.key(0), x, False)))
        apply = functools.partial(wrap(model.apply), x=x, train=True, mutable=["batch_stats"])
        with in_form("without z"):
            shapes = saved_shapes(
                lambda p: apply({**variables, "params": p})[0], variables["params"]
            )
        return sum(np.prod(shape) for shape in shapes if len(shape) == 4 and shape[0] == 2)

    by_hand = saved(networks.Style(), lambda f: f)
    assert saved(networks.Style(nn.BatchNorm, blocks=False), jaxbn.swap) <= by_hand
    assert saved(networks.Style(blocks=False), lambda f: f) > by_hand


@pytest.mark.nnx
@pytest.mark.parametrize("way", ["in jit", *exhaustive("around jit", "eager")])
def test_nnx_models_are_updated_as_by_their_own_call(nnx, way):
    def built():
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(8, rngs=rngs)
        pool = functools.partial(nnx.max_pool, window_shape=(2, 2))
        return nnx.Sequential(
            nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 8, rngs=rngs), norm, nnx.relu, pool, norm
        )

    def loss(model, x, name):
        assert name == "static"
        return jnp.sin(model(x)).mean()

    def run(loss, model):
        gradient = nnx.grad(functools.partial(loss, name="static"))
        gradient = nnx.jit(gradient) if way == "in jit" else gradient
        gradient(model, X)
        with compilations() as seen:
            last = gradient(model, X)
        assert not seen
        return jax.tree.leaves((last, nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount))))

    inner = nnx.jit(loss, static_argnames="name") if way == "around jit" else loss
    model = jaxbn.nnx.swap(built())
    table = jaxbn.explain(inner, model, X, name="static")
    assert [(row.name, row.fused) for row in table.layers] == [
        ("layers/2", ("dense", "bias", "relu", "max pool")), ("layers/2", ()),
    ]  # fmt: skip
    assert_close(tuple(run(jaxbn.nnx.fuse(inner), model)), tuple(run(loss, built())), 1e-4)
    assert "swap it" in str(jaxbn.explain(loss, built(), X, "static"))


@pytest.mark.nnx
def test_an_nnx_model_may_be_read_only_bound_or_changed(nnx):
    class Model(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))

        def __call__(self, x, sows=False):
            y = nnx.relu(self.norm(x))
            if sows:
                self.y = nnx.Intermediate(y)
            return y

    model, fuse = jaxbn.nnx.swap(Model()), jaxbn.nnx.fuse
    assert jaxbn.explain(model, X).layers[0][::2] == ("norm", ("relu",))
    model.eval()
    for function in (model, model.__call__, functools.partial(Model.__call__, model)):
        assert_close(jax.jit(lambda x, f=function: fuse(f)(x))(X), np.maximum(X, 0), 1e-4)

    @nnx.jit
    def changing(model):
        y, same = fuse(lambda model: (model(X, sows=True), model))(model)
        assert same is model
        return y

    model.train()
    y = changing(model)
    assert_close(model.y[...], y)
    assert_close(model.norm.mean[...], 0.01 * X.mean((0, 1, 2)))

    @fuse
    def functional(state):
        inner = nnx.merge(nnx.graphdef(model), state, copy=True)
        return inner(X), nnx.state(inner, nnx.BatchStat)

    state = nnx.state(model)
    new = jax.jit(lambda: functional(state))()[1]
    assert_close(new["norm"]["mean"][...], 0.0199 * X.mean((0, 1, 2)))


@pytest.mark.nnx
def test_nnx_references_and_replaced_layers(nnx):
    def built():
        return jaxbn.nnx.swap(nnx.Sequential(nnx.BatchNorm(8, rngs=nnx.Rngs(0))))

    with nnx.var_defaults(ref=True):
        with_references = nnx.Sequential(jaxbn.nnx.BatchNorm(8))
    jax.jit(jaxbn.nnx.fuse(lambda model: model(X)))(with_references)
    assert_close(with_references.layers[0].mean[...], X.mean((0, 1, 2)))

    @nnx.jit
    def run(model):
        old = model.layers[0]
        old(X)
        jaxbn.nnx.fuse(lambda m: setattr(m, "layers", built().layers))(model)
        return old.mean[...], model.layers[0].mean[...]

    assert_close(run(built()), (0.01 * X.mean((0, 1, 2)), np.zeros(8)))


def test_the_table_gives_each_layer_once_and_computes_nothing(variables):
    shapes = jax.eval_shape(lambda: (variables, X))
    plain = FORWARD, jax.jit(FORWARD)
    for function in (*plain, jaxbn.swap(FORWARD), WAYS["in jit"]()):
        with compilations() as seen:
            lines = [line.split() for line in str(jaxbn.explain(function, *shapes)).splitlines()]
        assert not seen
        assert ("yet." in lines[0]) == (function in plain)
        assert [line[:6] for line in lines[-2:]] == [
            ["first", "float32[8,4,4,8]", "dense,", "bias,", "residual,", "relu,"],
            ["second", "float32[8,4,4,8]", "dense,", "bias,", "relu,", "max"],
        ]
    assert "put fuse inside grad" in str(jaxbn.explain(step(FORWARD), *shapes))
    assert "No batch-norm layer" in str(jaxbn.explain(jnp.sin, X))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("z is read again", "the product has a second reader"),
        ("y is read again", "the output has 2 readers"),
        ("a maximum with 0", "use jax.nn.relu"),
        ("a pool after silu", "changes the order"),
        ("the pool's input is read", "the pool's input has a second reader"),
        ("stop_gradient after", "`stop_gradient` follows"),
        ("two norms added", "a later layer takes the sum"),
    ],
)
def test_the_table_says_why(name, reason):
    forward = as_function(CASES[name][0], jaxbn.batch_norm, True)
    assert reason in str(jaxbn.explain(forward, *drawn("float32"), normal(SHAPE)))
