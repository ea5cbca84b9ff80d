import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests.accuracy import normal
from tests.helpers import assert_close, column
from tests.tools.nets import Net, both_layers, build, two_layers

BATCHES = normal((10, 64, 3)) + 2


def trained(norm=jaxbn.BatchNorm, steps=1000):
    forward, variables = build(two_layers(norm), BATCHES[0])

    def update(stats, x):
        return Net(two_layers(norm)).apply(variables | stats, x, mutable=["batch_stats"])[1], None

    stats, _ = jax.lax.scan(
        update, {"batch_stats": variables["batch_stats"]}, normal((steps, 64, 3), 1) + 2
    )
    return forward, variables | stats


def findings(report):
    return {layer.path[-1]: list(layer.problems) for layer in report.layers if layer.problems}


@both_layers
def test_a_healthy_model_passes(norm):
    report = jaxbn.diagnose(*trained(norm), BATCHES)
    assert report.healthy
    assert [layer.values_per_feature for layer in report.layers] == [64, 64]
    assert str(report).count(" ok") == 2


@pytest.mark.parametrize(
    ("leaf", "change", "problem"),
    [
        ("mean", lambda a: a + 1, "stale"),
        ("var", lambda a: a.at[0].multiply(100), "stale"),
        ("var", lambda a: a.at[1].set(jnp.nan), "non-finite"),
        ("var", lambda a: a.at[1].set(-1), "non-finite"),
        ("mean", lambda a: a.at[1].set(jnp.inf), "non-finite"),
    ],
)
def test_bad_statistics_are_named_in_their_layer_alone(leaf, change, problem):
    forward, variables = trained()
    variables["batch_stats"]["first"][leaf] = change(variables["batch_stats"]["first"][leaf])
    report = jaxbn.diagnose(forward, variables, BATCHES)
    assert findings(report) == {"first": [problem]}
    assert f"{problem}: " in str(report)


@both_layers
def test_the_gaps_are_in_deviations(norm):
    x = column([-1, 1] * 32)
    forward, variables = build(lambda _, x: norm(True, name="bn")(x), x)
    variables["batch_stats"]["bn"] |= {"mean": jnp.array([6.0]), "var": jnp.array([9.0])}
    (layer,) = jaxbn.diagnose(forward, variables, [x]).layers
    assert_close(np.array([layer.mean_gap, layer.std_ratio]), [2, 3 / np.sqrt(64 / 63)])


def test_statistics_that_were_never_updated():
    report = jaxbn.diagnose(*trained(steps=0), BATCHES)
    assert findings(report) == {"first": ["never updated"], "second": ["never updated"]}
    assert report.layers[0].never_updated == 4


def test_a_dead_feature():
    forward, variables = trained()
    variables["params"]["b"]["kernel"] = variables["params"]["b"]["kernel"].at[:, 2].set(0)
    report = jaxbn.diagnose(forward, jaxbn.recalibrate(forward, variables, BATCHES), BATCHES)
    assert findings(report) == {"second": ["dead"]}
    assert report.layers[1].dead == 1
    assert report.healthy
    assert "1 dead" in str(report)
    variables["params"]["b"]["kernel"] *= 0
    variables = jaxbn.recalibrate(forward, variables, BATCHES)
    assert not jaxbn.diagnose(forward, variables, BATCHES).healthy


@pytest.mark.parametrize(
    ("batches", "problem"),
    [
        (BATCHES.reshape(-1, 2, 3), "few values"),
        (np.sort(BATCHES.reshape(-1, 3), 0).reshape(BATCHES.shape), "unshuffled"),
        (BATCHES * np.nan, "non-finite"),
    ],
)
def test_bad_batches(batches, problem):
    assert problem in findings(jaxbn.diagnose(*trained(), batches))["first"]


def test_plain_data_and_a_plot(tmp_path):
    report = jaxbn.diagnose(*trained(steps=0), BATCHES)
    assert json.loads(json.dumps(report.to_dict()))["first"]["features"] == 4
    figure = report.plot(tmp_path / "report.png")
    assert [bar.get_width() for bar in figure.axes[0].patches] == [
        layer.mean_gap for layer in report.layers
    ]
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


@both_layers
def test_zero_scales_and_a_standard_feature_are_no_faults(norm):
    x = np.tile(np.float32([[-1, 5], [1, 7]]), (32, 1))
    forward, variables = build(
        lambda _, x: x + norm(True, scale_init=jax.nn.initializers.zeros)(x), x
    )
    variables = jaxbn.recalibrate(forward, variables, [x])
    variables["batch_stats"]["BatchNorm_0"] |= {"mean": np.float32([0, 6]), "var": np.ones(2, "f")}
    assert jaxbn.diagnose(forward, variables, [x]).healthy
