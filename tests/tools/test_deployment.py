"""What onnxruntime and Qwix make of our models."""

import collections
import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests import oracle
from tests.accuracy import normal
from tests.helpers import assert_close
from tests.tools.nets import both_layers, scrambled

pytestmark = pytest.mark.peers
X = jnp.asarray(normal((4, 8, 8, 3)))


class ConvNet(nn.Module):
    norm: type

    @nn.compact
    def __call__(self, x, train=False):
        for use_bias in (False, True, False):
            x = nn.relu(self.norm(not train)(nn.Conv(16, (3, 3), use_bias=use_bias)(x)))
        return x.mean((1, 2))


def trained(norm):
    model = ConvNet(norm)
    variables = scrambled(jax.eval_shape(model.init, jax.random.key(0), X))
    return model, jaxbn.recalibrate(model.apply, variables, [X])


def exported(function, tmp_path):
    """y, and the kinds of node: as exported for any batch size, and as the runtime runs them."""
    with warnings.catch_warnings(action="ignore"):
        import jax2onnx
        import onnx
        import onnxruntime

        graph = jax2onnx.to_onnx(function, [("batch", *X.shape[1:])])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    graphs = graph, onnx.load(options.optimized_model_filepath)
    kinds = (collections.Counter(node.op_type for node in each.graph.node) for each in graphs)
    return session.run(None, {session.get_inputs()[0].name: np.asarray(X)})[0], *kinds


@pytest.mark.parametrize(
    ("norm", "folds"), [(nn.BatchNorm, True), (jaxbn.BatchNorm, True), (jaxbn.BatchNorm, False)]
)
def test_onnxruntime_runs_the_nodes_that_it_runs_for_flax(norm, folds, tmp_path):
    model, variables = trained(norm)
    flax_s = functools.partial(ConvNet(nn.BatchNorm).apply, jaxbn.to_flax(variables))
    forward, variables = (
        jaxbn.fold(model.apply, variables, X) if folds else (model.apply, variables)
    )
    y, written, run = exported(functools.partial(forward, variables), tmp_path)
    assert_close(y, flax_s(X), 1e-4)
    assert run == exported(flax_s, tmp_path)[2]
    assert not (folds and written.keys() & {"BatchNormalization", "Mul", "Sub", "Sqrt"})


def test_a_swapped_model_exports_unless_an_option_would_be_lost(tmp_path):
    model, variables = trained(nn.BatchNorm)
    y = exported(functools.partial(jaxbn.swap(model.apply), variables), tmp_path)[0]
    assert_close(y, model.apply(variables, X), 1e-4)
    changed = jaxbn.swap(model.apply, epsilon=0.5)
    with pytest.raises(ValueError, match="export the result of fold"):
        exported(functools.partial(changed, variables), tmp_path)
    y = exported(functools.partial(*jaxbn.fold(changed, variables, X)), tmp_path)[0]
    assert_close(y, changed(variables, X), 1e-4)


@pytest.fixture
def qwix():
    with warnings.catch_warnings(action="ignore"):
        yield pytest.importorskip("qwix")


def int8_kernels(tree):
    return sum(leaf.dtype == np.int8 for leaf in jax.tree.leaves(tree))


def after_training(qwix, model, variables):
    rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")
    model = qwix.quantize_model(model, qwix.PtqProvider([rule]))
    shapes = jax.eval_shape(model.init, jax.random.key(0), X)["params"]
    return model, variables | {"params": qwix.quantize_params(variables["params"], shapes)}


@both_layers
def test_a_folded_linen_model_becomes_int8(qwix, norm):
    model, variables = trained(norm)
    folded = jaxbn.fold(model, variables, X, train=False)
    assert_close(folded[0].apply(folded[1], X), model.apply(variables, X), 1e-4)
    small, weights = after_training(qwix, *folded)
    assert int8_kernels(weights) == 3
    y = jax.jit(small.apply)(weights, X[:2])
    assert 1e-4 < oracle.distance(y, model.apply(variables, X[:2])) < 0.05
    with pytest.raises(ValueError, match="not the arguments that it was folded for"):
        small.apply(weights, X, 0)


def test_a_folded_linen_model_trains_quantized_with_static_scales(qwix):
    model, variables = jaxbn.fold(*trained(nn.BatchNorm), X)
    rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8", act_static_scale=True)
    training = qwix.quantize_model(model, qwix.QtProvider([rule]))
    fresh = training.init(jax.random.key(0), X)
    assert jax.tree.structure(fresh["params"]) == jax.tree.structure(variables["params"])

    def loss(params):
        y, updates = training.apply(fresh | {"params": params}, X, mutable="quant_stats")
        return y.sum(), (y, updates)

    gradients, (y, updates) = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    assert all(leaf.any() for leaf in jax.tree.leaves((gradients, updates)))
    assert 1e-4 < oracle.distance(y, model.apply(variables, X)) < 0.05


def test_a_quantized_model_is_not_folded(qwix):
    model, variables = after_training(qwix, *trained(nn.BatchNorm))
    with pytest.warns(UserWarning, match="fold before quantizing"):
        forward, new = jaxbn.fold(model.apply, variables, X)
    assert_close(forward(new, X), model.apply(variables, X))


@pytest.mark.nnx
@pytest.mark.parametrize("way", ["int8", "LoRA"])
def test_a_folded_nnx_model(qwix, nnx, way):
    rngs = nnx.Rngs(0)
    conv = nnx.Conv(3, 16, (3, 3), use_bias=False, rngs=rngs)
    model = jaxbn.nnx.recalibrate(nnx.Sequential(conv, nnx.BatchNorm(16, rngs=rngs)), [X])
    model.eval()
    folded = jaxbn.nnx.fold(model, X)
    if way == "LoRA":
        provider = qwix.LoraProvider([qwix.LoraRule(rank=2, alpha=2.0)])
        assert_close(qwix.apply_lora_to_model(folded, provider, X, rngs=rngs)(X), model(X), 1e-4)
        return
    rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8", act_static_scale=True)
    folded = qwix.quantize_model(folded, qwix.QtProvider([rule]), X)
    folded(X)  # finds the scales
    small = qwix.quantize_model(folded, qwix.PtqProvider([rule]), X)
    assert int8_kernels(nnx.state(small)) == 1
    assert 1e-4 < oracle.distance(nnx.jit(lambda m: m(X[:2]))(small), model(X[:2])) < 0.05
