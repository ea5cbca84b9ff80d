import functools
import socket
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from jaxbn._tools.measure import batches as loader
from tests.accuracy import normal
from tests.helpers import assert_close, assert_same, column, compilations
from tests.tools.nets import Net, both_layers, build, scrambled, two_layers


def moments(variables, name="bn"):
    return tuple(variables["batch_stats"][name][key] for key in ("mean", "var"))


def lone(norm=jaxbn.BatchNorm, stored=True, example=None, **fields):
    return build(
        lambda _, x: norm(stored, name="bn", **fields)(x),
        column([0, 1]) if example is None else example,
    )


@both_layers
@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(("method", "var"), [("average", 2), ("pooled", 104 / 3)])
def test_both_methods(norm, stored, method, var):
    forward, variables = lone(norm, stored)
    before = jax.tree.map(np.array, variables)
    result = jaxbn.recalibrate(
        forward, variables, iter([column([0, 2]), column([10, 12])]), method=method
    )
    assert_close(moments(result), (np.array([6.0]), np.array([var])))
    assert_same(variables, before)
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, variables)


def test_batches_weigh_by_their_size():
    result = jaxbn.recalibrate(*lone(), [column([0] * 6), column([8, 8]), column([2]), column([])])
    assert_close(jnp.concatenate(moments(result)), [2, 0])


@both_layers
def test_later_layers_see_normalized_input_and_training_goes_on(norm):
    x = normal((64, 3)) + 2
    forward, variables = build(two_layers(norm, stored=True), x)
    result = jaxbn.recalibrate(forward, flax.core.freeze(scrambled(variables)), [x])
    training = Net(two_layers(norm))
    _, seen = Net(two_layers(nn.BatchNorm)).apply(
        result, x, mutable=True, capture_intermediates=True
    )
    second = seen["intermediates"]["b"]["__call__"][0]
    assert_close(moments(result, "second"), (second.mean(0), second.var(0, ddof=1)))
    _, updated = training.apply(result, x + 1, mutable=["batch_stats"])
    change = result["params"]["a"]["kernel"]
    assert_close(moments(updated, "first")[0], moments(result, "first")[0] + 0.01 * change.sum(0))


@both_layers
def test_masks_axes_offsets_and_a_layer_called_twice(norm):
    def body(_, batch):
        layer = norm(True, axis=1, name="bn")
        return layer(batch["x"], mask=batch["mask"]) + layer(batch["x"] + 8, mask=batch["mask"])

    x, mask = normal((3, 8, 2, 5)) + np.float32(1e5), normal((3, 8, 1, 5), 1) > 0
    mask[1] = False
    batches = [{"x": np.where(m, part, np.nan), "mask": m} for part, m in zip(x, mask, strict=True)]
    result = jaxbn.recalibrate(*build(body, batches[0]), batches, method="pooled")
    values = np.moveaxis(x, 2, -1)[mask[:, :, 0]].astype(np.float64)
    values = np.concatenate([values, values + 8])
    assert_close(moments(result), (values.mean(0), values.var(0, ddof=1)))


@pytest.mark.parametrize("lift", [nn.remat, nn.jit, "scan", "vmap"])
def test_lifted_layers(lift):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            return carry, nn.BatchNorm(True, name="bn")(x)

    x, stacked = normal((3, 16, 2)), isinstance(lift, str)
    axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
    lifted = getattr(nn, lift)(Step, **axes) if stacked else lift(Step)
    result = jaxbn.recalibrate(*build(lambda _, x: lifted(name="step")(None, x)[1], x), [x])
    over = 1 if stacked else (0, 1)
    assert_close(
        result["batch_stats"]["step"]["bn"], {"mean": x.mean(over), "var": x.var(over, ddof=1)}
    )


@pytest.mark.parametrize("way", ["sharded", "pmap", "unbound"])
@pytest.mark.devices
def test_several_devices(way):
    x = normal((16, 2))
    forward, variables = lone(example=x, axis_name=None if way == "sharded" else "i")
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    batch = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))
    if way == "pmap":
        forward, batch = jax.pmap(forward, "i", in_axes=(None, 0)), x.reshape(4, 4, 2)
    result = jaxbn.recalibrate(forward, variables, [batch], method="pooled")
    assert_close(moments(result), (x.mean(0), x.var(0, ddof=1)))


def test_one_trace_a_shape_even_through_a_used_jit(capsys, monkeypatch):
    monkeypatch.setattr(loader, "_PROGRESS_SECONDS", 0)
    (inner, variables), traces = lone(), []
    forward = jax.jit(lambda v, x: (traces.append(x.shape), inner(v, x))[1])
    before = forward(variables, column([1, 3]))
    assert_close(before, [1, 3])
    result = jaxbn.recalibrate(forward, variables, [column([1, 3])] * 5 + [column([1, 2, 3])] * 2)
    assert traces == [(2, 1), (2, 1), (3, 1)]
    assert_close(moments(result)[0], 2)
    assert_same(forward(variables, column([1, 3])), before)
    assert capsys.readouterr().err.endswith("measured 7 batches\n")


def test_frozen_layers_keep_their_statistics():
    x = normal((8, 3))
    forward, variables = build(two_layers(jaxbn.BatchNorm), x)
    result = jaxbn.recalibrate(
        jaxbn.freeze(forward, lambda path: path == ("first",)), variables, [x]
    )
    assert_same(moments(result, "first"), moments(variables, "first"))
    a, b = (variables["params"][name]["kernel"] for name in "ab")
    z = np.tanh(x @ a / np.sqrt(1 + 1e-5)) @ b
    assert_close(moments(result, "second"), (z.mean(0), z.var(0, ddof=1)))


def test_a_bad_batch_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="NaN.* in bn"):
        result = jaxbn.recalibrate(*lone(), [column([1, 3]), column([1, np.inf])])
    assert_close(jnp.concatenate(moments(result)), [2, 2])


def test_errors():
    forward, variables = lone()
    for arguments, message in [
        ((forward, variables, []), "batches is empty"),
        ((forward, variables, [column([1])]), "two finite, valid values"),
        ((forward, {"params": {}}, [column([1, 2])]), "no batch-norm layer"),
        ((lambda v, x: x, variables, [column([1, 2])]), "no batch-norm layer"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxbn.recalibrate(*arguments)
    with pytest.raises(ValueError, match="method='median'"):
        jaxbn.recalibrate(forward, variables, [], method="median")


@pytest.mark.devices
def test_every_replica_of_the_state_takes_the_batch():
    x = normal((16, 2))
    forward, variables = lone(example=x, axis_name="i")
    replicas = jax.tree.map(lambda leaf: np.stack([leaf] * 4), variables)
    result = jaxbn.recalibrate(jax.pmap(forward, "i"), replicas, [x.reshape(4, 4, 2)])
    assert_close(moments(result)[1], np.stack([x.var(0, ddof=1)] * 4))
    with pytest.raises(ValueError, match="give that vmap the name"):
        jaxbn.recalibrate(jax.vmap(forward, (None, 0)), variables, [x.reshape(4, 4, 2)])


def test_a_last_batch_that_ghost_size_does_not_divide_and_torch_s_count():
    forward, variables = lone(ghost_size=2, convention="torch")
    variables["batch_stats"]["bn"]["count"] += 5000
    state = jaxbn.recalibrate(forward, variables, [column([1, 3]), column([1, 2, 3])])[
        "batch_stats"
    ]["bn"]
    assert_close(jnp.concatenate([state["mean"], state["count"]]), [2, 5000])


def test_a_vmap_over_examples_needs_a_name():
    x = normal((6, 8, 2))
    forward, variables = lone(example=x)
    ensemble = jax.vmap(forward, (0, None)), jax.tree.map(lambda a: np.stack([a] * 2), variables)
    for inner, given in ((forward, variables), ensemble):
        mapped = jax.vmap(inner, (None, 0))
        with pytest.raises(ValueError, match="each example would be a batch"):
            jaxbn.recalibrate(mapped, given, [x])
    named = jax.vmap(jaxbn.swap(forward, axis_name="i"), (None, 0), axis_name="i")
    assert_close(moments(jaxbn.recalibrate(named, variables, [x]))[1], x.var((0, 1), ddof=1))


def test_a_convolution_shows_that_an_array_is_one_batch():
    x = normal((16, 8, 2))
    with pytest.raises(ValueError, match="one array"):
        jaxbn.recalibrate(*build(lambda _, x: nn.BatchNorm(True)(nn.Conv(2, (3,))(x)), x), x)


def test_a_sharding_for_each_leaf_and_a_cast():
    x, mesh = normal((16, 300)), jax.sharding.Mesh(jax.devices(), "i")
    inner, variables = lone(example=x)
    shardings = jax.tree.map(lambda _: jax.NamedSharding(mesh, jax.P("i")), variables)
    forward = jax.jit(
        lambda v, x: inner(jax.tree.map(jnp.bfloat16, v), x), in_shardings=(shardings, None)
    )
    result = jaxbn.recalibrate(forward, jax.device_put(variables, shardings), [x])
    assert_close(moments(result), (x.mean(0), x.var(0, ddof=1)))
    assert jax.tree.map(lambda leaf: leaf.sharding, result) == shardings


def test_a_trace_is_reused_by_identity_as_under_jit():
    (forward, variables), config = lone(), types.SimpleNamespace()

    def prepare(x):
        return x + config.offset

    def mean(function):
        return float(moments(jaxbn.recalibrate(function, variables, [column([-1, 1])]))[0][0])

    for config.offset in (0, 5, 10):
        function = lambda v, x: forward(v, prepare(x))  # noqa: E731
        assert mean(function) == config.offset
    with compilations() as seen:
        assert mean(function) == 10
    assert not seen


def test_text_in_a_batch_costs_no_compilation_unless_it_is_read():
    forward, variables = lone()
    batches = [
        {"x": column([1, 3]), "files": np.array([f"{i}.png"] * 2), "sign": "+-+"[i]}
        for i in range(3)
    ]

    def run(forward, batches):
        return moments(jaxbn.recalibrate(forward, variables, batches))[0]

    def ignoring(v, batch):
        return forward(v, batch["x"])

    run(ignoring, batches[:2])
    with compilations() as seen:
        run(ignoring, batches)
    assert not seen
    assert_close(
        run(lambda v, b: forward(v, b["x"] * (1 if b["sign"] == "+" else -1)), batches), 2 / 3
    )


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pytorch_loader(dtype):
    import torch

    rows = [
        (torch.tensor([float(i)], dtype=getattr(torch, dtype)), i, f"{i}.png") for i in range(8)
    ]
    forward, variables = lone()
    result = jaxbn.recalibrate(
        lambda v, batch: forward(v, batch[0]), variables, torch.utils.data.DataLoader(rows, 4)
    )
    assert_close(moments(result)[0], 3.5)


@pytest.mark.peers
def test_an_unused_sparse_tensor():
    import torch

    forward, variables = lone()
    batch = {"x": torch.tensor([[1.0], [3.0]]), "graph": torch.eye(2).to_sparse()}
    result = jaxbn.recalibrate(lambda v, b: forward(v, b["x"]), variables, [batch])
    assert_close(moments(result)[0], 2)


def test_a_long_stream_far_from_zero_loses_no_digits():
    x = normal((3000, 4, 1)) + np.float32(1e5)
    result = jaxbn.recalibrate(*lone(), iter(x), method="pooled")
    assert abs(moments(result)[0] - np.float64(x).mean()) <= np.spacing(np.float32(1e5))
    assert_close(moments(result)[1], [np.float64(x).var(ddof=1)], 1e-6)


def until(steps, body, x):
    return jax.lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, body(c[0])), (0, x))[1]


AROUND = {  # each runs the layer on x and on x + 1
    "grad": lambda f, x: [jax.grad(lambda x: f(x).sum())(x + i) for i in (0, 1)],
    "jacfwd": lambda f, x: [jax.jacfwd(f)(x + i) for i in (0, 1)],
    "grad of remat": lambda f, x: jax.grad(lambda x: (jax.checkpoint(f)(x) * f(x + 1)).sum())(x),
    "grad of scan": lambda f, x: jax.grad(lambda x: jax.lax.map(f, x).sum())(jnp.stack([x, x + 1])),
    "while": lambda f, x: until(2, lambda i: f(x + i), x),
    "cond": lambda f, x: jax.lax.map(
        lambda i: jax.lax.cond(i < 2, lambda: f(x + i), lambda: x), jnp.arange(4)
    ),
    "unused": lambda f, x: [f(x), f(x + 1), None][2],
}


@pytest.mark.parametrize("name", AROUND)
def test_transformations_inside_forward(name):
    x = normal((5, 2))
    inner, variables = lone(nn.BatchNorm, example=x)

    def forward(v, x):
        return AROUND[name](functools.partial(inner, v), x)

    both = np.concatenate([x, x + 1])
    result = jaxbn.recalibrate(forward, variables, [x], method="pooled")
    assert_close(moments(result), (both.mean(0), both.var(0, ddof=1)))


@pytest.mark.parametrize("pick", ["index", "where", "cond"])
def test_statistics_that_forward_picks_from_a_stack(pick):
    x = normal((2, 6, 3))
    inner, one = lone(example=x[0])
    variables = one | jax.tree.map(lambda a: jnp.stack([a, a]), {"batch_stats": one["batch_stats"]})
    choose = {
        "index": lambda i, a: a[i],
        "where": lambda i, a: jnp.where(i, a[1], a[0]),
        "cond": lambda i, a: jax.lax.cond(i, lambda: a[1], lambda: a[0]),
    }[pick]

    def forward(v, batch):
        stats = jax.tree.map(functools.partial(choose, batch[0]), v["batch_stats"])
        return inner(v | {"batch_stats": stats}, batch[1])

    assert_close(moments(jaxbn.recalibrate(forward, variables, enumerate(x)))[0], x.mean(1))


@pytest.mark.devices
@pytest.mark.parametrize("way", ["explicit", "manual", "repeated"])
def test_meshes(way):
    x = normal((16, 4))
    inner, variables = lone(example=x, axis_name=None if way == "explicit" else "i")
    mesh = jax.make_mesh((2, 2), ("i", "j"))
    specs = (jax.P(), jax.P("i")) if way == "repeated" else (jax.P("j"), jax.P("i", "j"))
    given = [jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in zip((variables, x), specs)]  # noqa: B905
    forward = (
        inner if way == "explicit" else jax.shard_map(inner, in_specs=specs, out_specs=specs[1])
    )
    recalibrate = functools.partial(jaxbn.recalibrate, forward, method="pooled")
    with jax.set_mesh(mesh):
        for run in (recalibrate, jax.jit(recalibrate)):
            result = run(given[0], given[1:])
            assert_close(moments(result), (x.mean(0), x.var(0, ddof=1)))
            assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, given[0])


def test_another_library_s_layer_is_named():
    class Foreign(nn.Module):
        @nn.compact
        def __call__(self, x):
            mean, var = (
                self.variable("batch_stats", n, jnp.ones, 1).value for n in ("mean", "var")
            )
            return (x - mean) / var

    x = column(range(16))
    forward, variables = build(lambda _, x: nn.BatchNorm(True)(Foreign()(x)), x)
    with pytest.warns(UserWarning, match="recalibrate left Foreign_0 alone"):
        variables = jaxbn.recalibrate(forward, variables, [x])
    report = jaxbn.diagnose(forward, variables, [x])
    assert not report.healthy
    assert list(report.to_dict()["Foreign_0"]["problems"]) == ["not measured"]
    for tool in (jaxbn.freeze, jaxbn.swap):
        with pytest.warns(UserWarning, match="left Foreign_0 alone"):
            tool(forward)(variables, x)


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = sys.executable, "-m", "tests.tools.two_processes", address
    run = functools.partial(subprocess.run, cwd=Path(__file__).parents[2], timeout=200, check=True)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, [[*command, index] for index in "01"]))


@pytest.mark.usefixtures("strict")
def test_merge():
    parts = [normal((size, 3), size) + np.float32(1e4 + size) for size in (5, 20)]
    states = [{"bn": {"mean": p.mean(0), "var": p.var(0), "count": np.ones(3, "f")}} for p in parts]
    whole = np.concatenate(parts).astype(float)
    expected = {"mean": whole.mean(0), "var": whole.var(0), "count": np.full(3, 2)}
    assert_close(jax.jit(jaxbn.merge)(states, [5, 20])["bn"], expected, 1e-3)
    broken = jax.tree.map(lambda leaf: leaf * np.nan, states[0])
    assert_same(jaxbn.merge([broken, states[1]], [0, 1]), jax.tree.map(jnp.asarray, states[1]))
    for arguments, message in [
        ((states, [1]), "weights must be 2"),
        ((states, [1, -1]), "weights must be 2"),
        (([states[0], states[1]["bn"]],), "differ"),
        (([{"params": {"w": np.ones(1)}, "batch_stats": states[0]}],), "pass the batch_stats"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxbn.merge(*arguments)


@both_layers
def test_a_model_outside_the_variables_keeps_using_its_statistics(norm):
    x = normal((32, 2)) + 3
    (backbone, fixed), (head, variables) = lone(norm, example=x), lone(norm, example=x)
    result = jaxbn.recalibrate(lambda v, x: head(v, backbone(fixed, x)), variables, [x])
    assert_close(moments(result)[0], x.mean(0))


def test_inside_a_synchronized_map_each_member_gets_the_whole_batch():
    x = normal((4, 8, 2)) + 3
    forward, variables = lone(example=x[0], axis_name="i")
    adapt = jax.vmap(lambda x: jaxbn.recalibrate(forward, variables, [x]), axis_name="i")
    assert_close(moments(adapt(x))[1], np.stack([x.var((0, 1), ddof=1)] * 4))


def test_a_vmap_over_the_stored_statistics_alone():
    forward, variables = lone()

    def adapt(mean):
        stats = {"bn": variables["batch_stats"]["bn"] | {"mean": mean}}
        given = variables | {"batch_stats": stats}
        return moments(jaxbn.recalibrate(forward, given, [column([1, 3])], prior=0.5))[0]

    assert_close(jax.vmap(adapt)(column([0, 4])), [1, 3])


def test_mistakes_are_errors_under_jit_too():
    (forward, variables), x = lone(), column([1, 3])
    for function, as_batches, message in [
        (forward, lambda x: x, r"pass \[batch\]"),
        (lambda v, x: forward(variables, x), lambda x: [x], "from variables"),
        (jaxbn.freeze(forward), lambda x: [x], "not all of them frozen"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.jit(functools.partial(jaxbn.recalibrate, function))(variables, as_batches(x))
