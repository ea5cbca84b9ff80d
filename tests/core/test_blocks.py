import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxbn
from jaxbn._passes import native
from tests import blocks, oracle
from tests.accuracy import TOLERANCE, normal
from tests.blocks import apart, fused, results
from tests.helpers import assert_close, assert_same, exhaustive, saved_shapes

pytestmark = pytest.mark.usefixtures("strict")

WIDE = (16, 8, 12)
MASK = normal((16, 8, 1), 5) > -0.5


def problem(kernel=True, dtype="float32"):
    if kernel:
        return blocks.problem(normal((16, 8, 8), 0, dtype), normal((8, 12), 7, dtype))
    return blocks.problem(normal(WIDE, 0, dtype))


@pytest.fixture(params=["through z", "as on a GPU", *exhaustive("without z")])
def form(request):
    return request.param


either = pytest.mark.parametrize("kernel", [True, False], ids=["kernel", "residual alone"])


@pytest.mark.parametrize("kernel", [True, *exhaustive(False)])
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_dtypes(dtype, kernel, implementation):
    case = problem(kernel, dtype)
    assert not blocks.failures(*case, activation="tanh", implementation=implementation)


@pytest.mark.parametrize(
    "activation", ["relu", "silu", *exhaustive("relu6", "leaky_relu", "sigmoid")]
)
def test_activations(activation, form):
    assert not blocks.failures(*problem(), activation=activation, form=form)


def test_an_activation_of_one_s_own(form):
    operands, dy = problem()

    def own(operands, state, mask):
        params = {name: operands[name] for name in ("scale", "bias")}
        rest = {name: operands[name] for name in ("kernel", "residual")}
        return jaxbn.batch_norm(params, state, operands["x"], True, activation=squash, **rest)

    def squash(y):
        return jnp.tanh(y)

    expected = results(apart, operands, dy, activation="tanh")
    assert_close(results(own, operands, dy, form=form), expected, 1e-4)


def test_integers_and_complex_data():
    operands, _ = problem()
    whole = {name: np.int32(3 * operands[name]) for name in ("x", "kernel")}
    state = blocks.fresh(operands)
    expected, _ = apart(operands | jax.tree.map(np.float32, whole), state)
    assert_close(jax.jit(fused)(operands | whole, state)[0], expected)
    operands = jax.tree.map(lambda a: a * np.complex64(1 + 2j), operands)
    state["mean"] = np.complex64(state["mean"])
    assert_close(jax.jit(fused)(operands, state)[0], apart(operands, state)[0], 1e-4)


@either
@pytest.mark.parametrize(
    "options",
    [{"mask": MASK}, {"mask": normal(WIDE, 5) > 0}, {"ghost_size": 4}],
    ids=["mask of rows", "mask of values", "ghost batches"],
)
def test_options(options, kernel):
    operands, dy = problem(kernel)
    found = results(fused, operands, dy, activation="relu", **options)
    expected = blocks.expected(operands, dy, activation="relu", **options)
    assert_close(found, {name: expected[name] for name in found}, 1e-4)


def test_a_mask_with_stored_statistics():
    assert not blocks.failures(*problem(), train=False, mask=MASK)


def test_renorm(form):
    operands, dy = problem()
    state = {"mean": normal(12, 8), "var": np.exp(normal(12, 9))}
    z = np.float64(operands["x"]) @ operands["kernel"]
    running_std, std = np.sqrt(state["var"] + 1e-5), np.sqrt(z.var((0, 1)) + 1e-5)
    r = np.clip(std / running_std, 1 / 1.5, 1.5)
    d = np.clip((z.mean((0, 1)) - state["mean"]) / running_std, -0.5, 0.5)
    scale, bias = operands["scale"], operands["bias"]
    expected = blocks.expected(operands | {"scale": scale * r, "bias": scale * d + bias}, dy)
    expected["dscale"] = expected["dscale"] * r + expected["dbias"] * d
    options = {"renorm": jaxbn.Renorm(1.5, 0.5), "convention": "flax", "form": form}
    found = results(fused, operands, dy, state, **options)
    names = found.keys() - {"mean", "var"}
    assert_close(*({name: side[name] for name in names} for side in (found, expected)), 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_batch_that_is_all_padding(dtype, form):
    operands, dy = problem(dtype=dtype)
    mask, state = np.zeros_like(MASK), blocks.fresh(operands)
    found = results(fused, operands, dy, mask=mask, form=form)
    # Without valid values the batch has a mean of 0 and a variance of 1.
    expected = blocks.expected(operands, dy, stored=(state["mean"], state["var"]))
    expected |= state
    limit = 2 * TOLERANCE[dtype]
    assert all(oracle.distance(found[name], expected[name]) <= limit for name in found)


@pytest.mark.parametrize("activation", ["relu", *exhaustive("gelu")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_padding_reaches_nothing(activation, dtype, form):
    operands, dy = problem(dtype=dtype)
    dy = np.where(MASK, dy, 0).astype(dtype)
    expected = blocks.expected(operands, dy, mask=MASK, activation=activation)
    for padding in (np.nan, np.inf, 1e20, 1e33, -3e38):
        padded = {k: np.where(MASK, operands[k], padding).astype(dtype) for k in ("x", "residual")}
        found = results(fused, operands | padded, dy, mask=MASK, activation=activation, form=form)
        assert np.isfinite(padding) or jnp.isfinite(found["y"]).all()
        found["y"], expected["y"] = (np.where(MASK, side["y"], 0) for side in (found, expected))
        limit = 1e-5 if dtype == "float32" else 0.1  # a rounding may tip a ReLU
        assert all(oracle.distance(found[name], expected[name]) <= limit for name in found)


def test_huge_padding_is_normalized_like_any_value(form):
    operands, dy = problem()
    operands["x"] = np.where(MASK, operands["x"], 1e33 * operands["x"])
    assert not blocks.failures(operands, dy * MASK, mask=MASK, form=form)


@pytest.mark.parametrize("where", ["x", "kernel"])
def test_nan_shows_where_it_does_in_plain_layers(where, form):
    for bad in (np.nan, np.inf):
        operands, dy = problem()
        operands[where].flat[5] = bad
        ours, theirs = (results(way, operands, dy, form=form) for way in (fused, apart))
        spoiled = np.isnan(theirs["y"])
        assert spoiled.any()
        assert_same(np.isnan(ours["y"]), spoiled)
        assert_close(ours["y"][~spoiled], theirs["y"][~spoiled])
        assert_close(ours["var"], np.where(spoiled[0, 0], 1, theirs["var"]))


def test_an_empty_batch():
    operands, dy = blocks.problem(normal((0, 4)), normal((4, 12)))
    found = results(fused, operands, dy)
    assert found["y"].shape == (0, 12)
    assert_close((found["dkernel"], found["var"]), (np.zeros((4, 12)), np.ones(12)))


def loss_of(way, **options):
    def loss(operands):
        return jnp.sum(jnp.sin(way(operands, blocks.fresh(operands), **options)[0]))

    return loss


def twice(tree):
    return jax.tree.map(lambda a: jnp.stack([a, a[::-1] * 2]), tree)


def norm(tree):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))


TRANSFORMATIONS = {
    "jvp": lambda f, a: jax.jvp(f, (a,), (a,)),
    "jvp of grad": lambda f, a: jax.jvp(jax.grad(f), (a,), (a,)),
    "grad of grad": lambda f, a: jax.grad(lambda a: norm(jax.grad(f)(a)))(a),
    "vmap": lambda f, a: jax.vmap(jax.grad(f))(twice(a)),
    "vmap of the residual": lambda f, a: jax.vmap(jax.grad(lambda r: f(a | {"residual": r})))(
        twice(a["residual"])
    ),
    "grad of vmap": lambda f, a: jax.grad(lambda a: jax.vmap(f)(a).sum())(twice(a)),
    "grad of vmap over kernels": lambda f, a: jax.grad(
        lambda a, w: jax.vmap(lambda w: f(a | {"kernel": w}))(w).sum(), (0, 1)
    )(a, twice(a["kernel"])),
    "only the scale moves": lambda f, a: jax.grad(lambda s: f(a | {"scale": s}))(a["scale"]),
    "only x moves": lambda f, a: jax.grad(lambda x: f(a | {"x": x}))(a["x"]),
    "scan": lambda f, a: jax.grad(lambda a: jax.lax.map(f, a).sum())(twice(a)),
    "remat": lambda f, a: jax.grad(jax.checkpoint(f, policy=jaxbn.remat_policy))(a),
}


QUICK = ("jvp", "grad of grad", "grad of vmap", "only the scale moves", "remat")


def check_transformation(name, kernel=True, dtype="float64", **options):
    operands, _ = problem(kernel, dtype)
    ours, theirs = (
        jax.jit(functools.partial(TRANSFORMATIONS[name], loss_of(way, **options)))(operands)
        for way in (fused, apart)
    )
    assert_close(ours, theirs, 1e-9 if dtype == "float64" else 1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("train", "activation", "form"),
    [
        (True, "tanh", "without z"),
        (False, "relu", "without z"),
        pytest.param(True, "tanh", "through z", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize(
    "name", [*QUICK, *exhaustive(*(n for n in TRANSFORMATIONS if n not in QUICK))]
)
def test_transformations(name, train, activation, form):
    with blocks.in_form(form):
        check_transformation(name, train=train, activation=activation)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("train", "activation"),
    [(True, "tanh"), pytest.param(True, "silu", marks=pytest.mark.exhaustive), (False, "relu")],
)
@pytest.mark.parametrize(
    "name", ["jvp of grad", "remat", *exhaustive("jvp", "grad of grad", "vmap", "scan")]
)
def test_transformations_of_a_residual_alone(name, train, activation):
    check_transformation(name, kernel=False, train=train, activation=activation)


@pytest.mark.parametrize("train", [True, *exhaustive(False)])
def test_the_newer_checkpoint(train):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        with blocks.in_form("without z"):
            check_transformation("only x moves", dtype="float32", train=train, activation="tanh")
            check_transformation("scan", dtype="float32", train=train, activation="silu")
    finally:
        jax.config.update("jax_remat3", before)


@pytest.mark.parametrize("train", [True, False])
def test_the_gradient_of_a_vmap_over_masks(train):
    def loss(way, operands):
        masked = jax.vmap(lambda mask: loss_of(way, train=train, mask=mask)(operands))
        return masked(np.stack([MASK, ~MASK])).sum()

    found, expected = (
        jax.jit(jax.grad(functools.partial(loss, way)))(problem()[0]) for way in (fused, apart)
    )
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("mapped", ["kernel", *exhaustive("x")])
@pytest.mark.parametrize(("train", "form"), [(True, None), (True, "as on a GPU"), (False, None)])
@pytest.mark.devices
def test_a_vmap_over_an_explicit_mesh(train, form, mapped):
    operands, _ = problem()
    many = np.stack([operands[mapped] + np.float32(step) for step in range(4)])

    def gradients(way, operands, many):
        loss = loss_of(way, train=train)
        return jax.vmap(lambda one: jax.grad(loss)(operands | {mapped: one}))(many)

    expected = jax.jit(functools.partial(gradients, apart))(operands, many)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,))), blocks.in_form(form):
        placed = jax.device_put(operands, P()), jax.device_put(many, P("i"))
        found = jax.jit(functools.partial(gradients, fused))(*placed)
    assert_close(found, expected, 1e-3)


def test_a_vmap_takes_one_branch_for_all():
    operands, _ = problem()
    operands = twice(operands)
    operands["x"] = operands["x"].at[1].set(operands["x"][1, ..., :1])  # duplicates, which cancel
    ours, theirs = (jax.jit(jax.vmap(jax.grad(loss_of(way)))) for way in (fused, apart))
    with blocks.in_form("without z"):
        assert ours.lower(operands).compile().as_text().count(" conditional(") == 3
        found, expected = ours(operands), theirs(operands)
    assert all(oracle.distance(found[name], expected[name]) < 1e-4 for name in ("x", "kernel"))


@pytest.mark.parametrize("train", [True, False])
def test_a_traced_train(train):
    operands, _ = problem()
    state = blocks.fresh(operands)
    assert_close(jax.jit(fused)(operands, state, train)[0], apart(operands, state, train)[0])


def across(way, operands, dy, mask=None, form="without z", kernel_spec=None, **options):
    """The results with the rows of x, or the kernel as given, on four devices."""
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto if isinstance(way, str) else way,))
    rows = P() if kernel_spec else P("i")
    specs = dict.fromkeys(operands, P()) | {
        "x": rows,
        "residual": rows,
        "kernel": kernel_spec or P(),
    }

    def local(operands, state, mask):
        return fused(operands, state, mask=mask, axis_name="i", **options)

    def spread(operands, state, mask):
        if way == "shard_map":
            in_specs = specs, P(), P("i")
            return jax.shard_map(local, mesh=mesh, in_specs=in_specs, out_specs=(P("i"), P()))(
                operands, state, mask
            )
        if way == "vmap":
            axes = {name: 0 if spec else None for name, spec in specs.items()}
            return jax.vmap(local, (axes, None, 0), (0, None), "i")(operands, state, mask)
        return fused(operands, state, mask=mask, **options)

    if way != "vmap":
        operands = {
            k: jax.device_put(v, NamedSharding(mesh, specs[k])) for k, v in operands.items()
        }
        dy = jax.device_put(dy, NamedSharding(mesh, P(None, None, "i") if kernel_spec else rows))
    with jax.set_mesh(mesh) if kernel_spec else contextlib.nullcontext():
        return results(spread, operands, dy, mask=mask, form=form)


@pytest.mark.parametrize(
    ("kernel", "form"),
    [
        (True, "without z"),
        pytest.param(False, "through z", marks=pytest.mark.exhaustive),
        pytest.param(True, "through z", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize(
    "mask", [*exhaustive(None), MASK & (np.arange(16) > 3)[:, None, None]], ids=type
)
@pytest.mark.parametrize("way", ["vmap", "shard_map", AxisType.Auto, AxisType.Explicit])
@pytest.mark.devices
def test_devices(way, mask, kernel, form):
    operands, dy = (
        blocks.problem(normal((16, 32, 4)), normal((4, 12), 7)) if kernel else problem(False)
    )
    mask = None if mask is None else np.repeat(mask, dy.shape[1] // 8, 1)
    operands["x"] += np.arange(16, dtype=np.float32)[:, None, None]
    expected = results(apart, operands, dy, activation="tanh", mask=mask)
    assert_close(across(way, operands, dy, mask, form, activation="tanh"), expected, 1e-4)


@pytest.mark.parametrize(("dtype", "form"), [("float32", "without z"), ("bfloat16", "as on a GPU")])
@pytest.mark.parametrize("way", ["shard_map", *exhaustive(AxisType.Explicit)])
@pytest.mark.devices
def test_devices_agree_to_make_z_if_one_needs_it(way, dtype, form):
    x, kernel = (array.astype(dtype) for array in blocks.collinear(300))
    x = x.reshape(16, 128, 8)
    x[4:] = (normal((12, 128, 8)) / 300).astype(dtype)
    operands, dy = blocks.problem(x, kernel)
    found, plain = across(way, operands, dy, form=form), results(apart, operands, dy)
    for name, right in blocks.expected(operands, dy).items():
        limit = max(TOLERANCE[dtype], 4 * oracle.distance(plain[name], right))
        assert oracle.distance(found[name], right) <= limit < np.inf, name


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.devices
def test_a_kernel_whose_type_is_sharded(train):
    operands, dy = problem()
    operands["residual"] = None
    found = across(AxisType.Explicit, operands, dy, kernel_spec=P(None, "i"), train=train)
    assert_close(found, results(apart, operands, dy, train=train), 1e-4)


@pytest.mark.parametrize(("activation", "saved"), [("identity", 1), ("relu", 2), ("silu", 2)])
def test_z_is_not_saved(activation, saved):
    operands, _ = problem()
    operands["residual"] = None

    def forward(operands):  # as the next layer would, this keeps a wide array
        return fused(operands, blocks.fresh(operands), activation=activation)[0] ** 2

    with blocks.in_form("without z"):
        assert saved_shapes(forward, operands).count(WIDE) == saved


def test_a_platform_gets_the_form_that_is_faster_there():
    def has_covariance(rows, narrow, wide, platform):
        operands, _ = blocks.problem(normal((1, narrow)), normal((narrow, wide)))
        operands |= {"x": jax.ShapeDtypeStruct((rows, narrow), "float32"), "residual": None}
        function = jax.jit(lambda operands: fused(operands, jaxbn.init(wide)[1])[0])
        module = jax.export.export(function, platforms=[platform])(operands).mlir_module()
        return f"-> tensor<{narrow}x{narrow}xf32>" in module

    assert has_covariance(10_000, 16, 512, "cpu")
    assert not has_covariance(10_000, 16, 512, "cuda")
    assert has_covariance(400_000, 256, 1024, "cuda")
    assert not has_covariance(400_000, 256, 1024, "cpu")


def test_where_platforms_differ_the_results_do_not():
    operands, dy = blocks.problem(normal((10_000, 16)), normal((16, 512), 7))
    assert not blocks.failures(operands, dy, form=None)


def test_tracing_neither_loads_the_kernel_nor_depends_on_the_processor(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: pytest.fail("the kernel was loaded"))
    operands, _ = blocks.problem(normal((999, 8), 0, "bfloat16"), normal((8, 16), 7, "bfloat16"))
    with blocks.in_form("without z"):
        for train in (True, False):
            jax.make_jaxpr(jax.grad(loss_of(fused, train=train)))(operands)
            jax.jit(jax.grad(loss_of(fused, train=train, implementation="xla"))).lower(operands)


@pytest.mark.kernel
def test_a_processor_that_multiplies_in_bfloat16(monkeypatch):
    monkeypatch.setattr(native, "load_kernel", lambda: "avx512bf16")
    operands, dy = blocks.problem(*(a[:2000].astype("bfloat16") for a in blocks.DATA["mean 30"]()))
    assert not blocks.failures(operands, dy, activation="tanh")


def test_a_residual_broadcasts_and_promotes():
    operands, dy = problem(kernel=False)
    operands |= {"x": operands["x"].astype(jnp.bfloat16), "residual": normal(12)}
    found = results(fused, operands, dy)
    assert found["y"].dtype == jnp.float32
    assert_close(found["dresidual"], dy.sum((0, 1)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("kernel", (5, 12)),
        ("kernel", (1, 1, 8, 12)),
        ("residual", (16, 8, 4)),
        ("residual", (2, *WIDE)),
    ],
)
def test_a_wrong_shape_is_named(name, shape):
    operands, _ = problem()
    with pytest.raises(ValueError, match=f"{name} has shape"):
        fused(operands | {name: normal(shape)}, blocks.fresh(operands))
