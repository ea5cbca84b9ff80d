"""What only NNX models have: objects, sharing, metadata and optimizers."""

import copy
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxbn
from tests.helpers import assert_close, assert_same, through_onnx
from tests.tools.frameworks import Nnx, X
from tests.tools.nets import scrambled

pytestmark = [pytest.mark.nnx, pytest.mark.usefixtures("nnx")]


@pytest.mark.parametrize("tool", ["swap", "freeze", "recalibrate", "fold"])
def test_sharing_and_metadata_are_kept(nnx, tool):
    rngs = nnx.Rngs(0)
    init = nnx.with_metadata(nnx.initializers.normal(), role="kernel")
    dense = nnx.Linear(4, 4, kernel_init=init, rngs=rngs)
    norm = nnx.BatchNorm(4, use_running_average=True, scale_metadata={"role": "scale"}, rngs=rngs)
    model = nnx.Sequential(dense, norm, jnp.tanh, dense, norm)
    new = getattr(jaxbn.nnx, tool)(model, *{"recalibrate": [[X]], "fold": [X]}.get(tool, []))
    assert new.layers[1] is new.layers[4] is not norm
    assert new.layers[0] is new.layers[3] is not dense
    assert new.layers[0].kernel.role == "kernel"
    assert tool == "fold" or new.layers[1].scale.role == "scale"
    assert type(norm) is nnx.BatchNorm
    assert tool == "recalibrate" or jnp.allclose(new(X), model(X), atol=1e-6)


def test_a_copy_stays_frozen(nnx):
    layer = jaxbn.nnx.freeze(nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    for twin in (copy.deepcopy(layer), nnx.merge(*nnx.split(layer)), jaxbn.nnx.swap(layer)):
        twin.train()
        assert_close(twin(X), X, 1e-4)


def test_a_subclass_keeps_its_own_call_and_attributes(nnx):
    class Activated(nnx.BatchNorm):
        def __call__(self, x):
            return self.activation(self.normalize(x))

        def normalize(self, x):
            return super().__call__(x)

    layer, x = Activated(2, rngs=nnx.Rngs(0)), np.float32([[-1, -2], [1, 2]])
    layer.activation, layer.convention = nnx.relu, "mine"
    layer.count = nnx.BatchStat(jnp.int32(7))
    recalibrated = jaxbn.nnx.recalibrate(layer, [x])
    assert_same(recalibrated.count[...], jnp.int32(7))
    assert type(recalibrated) is Activated
    assert_close(recalibrated.var[...], [2, 8])
    assert_close(jaxbn.nnx.swap(layer, epsilon=3.0)(x), [0, 0, 0.5, 2 / 7**0.5])
    frozen = jaxbn.nnx.freeze(layer)
    for twin in (frozen, cloudpickle.loads(cloudpickle.dumps(frozen))):
        assert_close(twin(x), [0, 0, 1, 2])
        assert twin.convention == "mine"


def test_a_subclass_that_never_reaches_flax_s_call_is_named(nnx):
    class Own(nnx.BatchNorm):
        def __call__(self, x):
            return x - self.mean[...]

    with pytest.warns(UserWarning, match="left a Own alone"):
        jaxbn.nnx.freeze(Own(4, rngs=nnx.Rngs(0)))(X)


def test_pickles(nnx):
    from tests.tools.importable import Doubled

    rngs = nnx.Rngs(0)
    plain = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    plain.eval()
    for model in (jaxbn.nnx.swap(Doubled(4, rngs=rngs), ghost_size=8), jaxbn.nnx.fold(plain, X)):
        assert_same(pickle.loads(pickle.dumps(model))(X), model(X))


def test_each_batch_gets_a_new_dropout_mask(nnx):
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), jaxbn.nnx.BatchNorm(4))
    batches = np.ones((500, 8, 4), "f")
    for tool in (jaxbn.nnx.recalibrate, nnx.jit(jaxbn.nnx.recalibrate)):
        assert_close(tool(model, batches).layers[1].mean[...], 1, 0.03)
    assert model.layers[0].rngs.count[...] == 0


def test_array_references_are_copied(nnx):
    with nnx.var_defaults(ref=True):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
        swapped, z = jaxbn.nnx.swap(model), model.layers[0](X)
        swapped(X)
        new = jaxbn.nnx.recalibrate(model, [X])
        new.eval()
        assert_close(jaxbn.nnx.fold(new, X)(X), (z - z.mean(0)) / z.std(0, ddof=1), 1e-4)
    assert swapped.layers[1].mean[...].all()
    assert not model.layers[1].mean[...].any()
    assert_same(model.layers[0](X), z)


def test_a_model_of_plain_arrays(nnx):
    layer = jaxbn.nnx.BatchNorm(4)
    with pytest.raises(TypeError, match="as_pure"):
        nnx.as_pure(layer)(X)
    layer.eval()
    assert_close(nnx.as_pure(layer)(X), X)


def test_a_folded_model_refuses_a_route_that_reads_between_a_pair(nnx):
    class Unit(nnx.Module):
        def __init__(self):
            self.dense = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            self.norm, self.early = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), False

        def features(self, x):
            return self.dense(x)

        def __call__(self, x, features=False, skip=None):
            z = self.features(x)
            return z if features or self.early else self.norm(z if skip is None else z + skip)

        def predict(self, x, **flags):
            return np.asarray(self(x, **flags).block_until_ready())

        def _embed(self, x):
            return np.asarray(self.dense(x))

    model = nnx.Sequential(Unit())
    nnx.update(model, scrambled(nnx.as_pure(nnx.state(model))))
    model.eval()
    folded = jaxbn.nnx.fold(model, X)
    unit = folded.layers[0]
    assert_close(unit.predict(X[:3]), model(X[:3]), 1e-4)
    for call in [
        lambda: folded(X, features=True),
        lambda: nnx.jit(lambda m: m(X, features=True))(unit),
        lambda: unit(X, skip=X),
        lambda: unit.features(X),
        lambda: unit._embed(X),
        lambda: unit.predict(X, features=True),
        lambda: (setattr(unit, "early", True), folded(X)),
    ]:
        with pytest.raises(ValueError, match="not folded for"):
            call()
    with pytest.warns(UserWarning, match="a method that forward calls"):
        apart = jaxbn.nnx.fold(model.layers[0], X, forward=lambda m, x: m.norm(m.features(x)))
    assert_same(apart.features(X), model.layers[0].features(X))


@pytest.mark.parametrize("kind", ["Intermediate", "BatchStat"])
def test_a_tensor_that_the_model_stores_has_a_reader(nnx, kind):
    class Keeping(nnx.Sequential):
        def __call__(self, x):
            self.kept[...] = z = self.layers[0](x)
            return self.layers[1](z)

    model = Keeping(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jaxbn.nnx.BatchNorm(4))
    model.kept = getattr(nnx, kind)(jnp.zeros_like(X))
    model.eval()
    with pytest.warns(UserWarning, match="second reader"):
        jaxbn.nnx.fold(model, X)


def test_swap_keeps_flax_s_types_and_masks(nnx):
    layer = nnx.BatchNorm(4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x, mask = X.reshape(2, 8, 4).astype(jnp.bfloat16), X[:8, :1] > 1
    ours, theirs = jaxbn.nnx.swap(layer)(x, mask=mask), layer(x, mask=mask)
    assert ours.dtype == theirs.dtype
    assert_close(ours, theirs, 1e-4)


def test_a_layer_on_another_route_stops_the_fold(nnx):
    rngs = nnx.Rngs(0)
    model = nnx.List([nnx.Linear(4, 3, rngs=rngs), *(nnx.BatchNorm(3, rngs=rngs) for _ in "ab")])
    model.eval()
    with pytest.warns(UserWarning, match="another route"):
        new = jaxbn.nnx.fold(model, X, forward=lambda model, x: model[1](model[0](x)))
    assert_same(nnx.state(new), nnx.state(model))


def test_a_folded_model_splits_saves_and_exports(nnx, tmp_path):
    model = Nnx().model
    graph, state = nnx.split(jaxbn.nnx.fold(model, X))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "folded", state)
        checkpointer.wait_until_finished()
        loaded = nnx.merge(graph, checkpointer.restore(tmp_path / "folded", state))
    assert_close(jax.export.export(jax.jit(lambda x: loaded(x)))(X).call(X), model(X), 1e-4)
    loaded.train()
    with pytest.raises(ValueError, match="cannot train"):
        loaded(X)


@pytest.mark.peers
def test_a_folded_model_runs_in_onnxruntime():
    model = Nnx().model
    assert_close(through_onnx(jaxbn.nnx.fold(model, X), X), model(X), 1e-4)


def test_an_optimizer_takes_the_mask_and_the_constraint(nnx):
    model = Nnx().model
    before = nnx.clone(model)
    steps = optax.chain(
        optax.add_decayed_weights(-1.0, jaxbn.nnx.param_mask(model)),
        jaxbn.nnx.constrain(model, scale=jnp.ones_like),
    )
    optimizer = nnx.Optimizer(model, steps, wrt=nnx.Param)
    nnx.jit(lambda o, m: o.update(m, nnx.grad(lambda _: 0.0)(m)))(optimizer, model)
    assert_close(model.first.bn.scale[...], 1)
    assert not model.first.bn.bias[...].any()
    assert_same(model.first.dense.kernel[...], before.first.dense.kernel[...])


def test_each_framework_s_tools_refuse_the_other_s_models(nnx):
    model = Nnx().model
    model.train()
    before = jax.tree.map(jnp.copy, nnx.state(model))
    for call in [
        lambda: jaxbn.freeze(model)(X),
        lambda: jaxbn.swap(lambda x: model(x))(X),
        lambda: jaxbn.swap(lambda m, x: m(x))(model, X),
        lambda: jaxbn.recalibrate(lambda m, x: m(x), model, [X]),
        lambda: jaxbn.fold(model, nnx.state(model), X),
        lambda: jaxbn.param_mask(nnx.state(model)),
    ]:
        with pytest.raises(TypeError, match=r"jaxbn\.nnx"):
            call()
    assert_same(nnx.state(model), before)
    with pytest.raises(TypeError, match="for linen"):
        jaxbn.nnx.freeze({"params": {}})
