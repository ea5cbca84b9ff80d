import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbn
from tests import accuracy, oracle
from tests.accuracy import normal
from tests.helpers import assert_close, check, column, exhaustive, step

pytestmark = pytest.mark.usefixtures("strict")


def test_each_ghost_batch_has_its_own_moments(implementation):
    x = column([0, 2, 10, 12])
    y, state = step(x, ghost_size=2, implementation=implementation)
    assert_close(y, [-1, 1, -1, 1])
    assert_close(jnp.stack([state["mean"], state["var"], state["count"]]), [6, 104 / 3, 1])


def test_inference_ignores_ghost_size_and_renorm():
    assert_close(step(column([1, 2, 3]), False, ghost_size=2, renorm=jaxbn.Renorm())[0], [1, 2, 3])


@pytest.mark.parametrize("axis", [-1, 1, *exhaustive((1, 2))])
@pytest.mark.parametrize("mask_shape", [None, (48, 1, 1), *exhaustive((1, 1, 1))])
def test_ghost_batches_against_the_oracle(axis, mask_shape, implementation):
    x = normal((48, 5, 19)) + np.float32(1e6)
    mask = mask_shape and normal(mask_shape) > -1
    check(x, axis=axis, mask=mask, ghost_size=16, relu=True, implementation=implementation)


def test_a_ghost_batch_of_padding_counts_for_nothing(implementation):
    x, mask = column([1, 3, np.nan, np.nan]), column([1, 1, 0, 0], bool)
    y, state = step(x, ghost_size=2, mask=mask, implementation=implementation)
    assert_close(y, [-1, 1, 0, 0])
    assert_close(jnp.stack([state["mean"], state["var"], state["count"]]), [2, 2, 1])


@pytest.mark.parametrize("limits", [(3.0, 5.0), (1.2, 0.3), (1.0, 0.0)])
@pytest.mark.parametrize("ghost_size", [None, 8])
def test_renorm_is_the_paper_s(limits, ghost_size, implementation):
    case = accuracy.problem(2 * normal((16, 6)) + 1, mask=np.arange(16)[:, None] % 5 > 0)
    mean, var = normal(6, 8), np.exp(normal(6, 9))
    case = case._replace(state={"mean": mean, "var": var})

    @jax.jit
    def run(renorm):
        layer = accuracy.layer_with(
            renorm=renorm, ghost_size=ghost_size, implementation=implementation
        )
        return accuracy.forward_and_backward(layer, *case)

    def expected(x, dy, mask):
        valid, running_std = x[mask[:, 0]].astype(np.float64), np.sqrt(var + 1e-5)
        r = np.clip(np.sqrt(valid.var(0) + 1e-5) / running_std, 1 / limits[0], limits[0])
        d = np.clip((valid.mean(0) - mean) / running_std, -limits[1], limits[1])
        scale, bias = case.params["scale"], case.params["bias"]
        plain = oracle.batch_norm(x, dy, scale * r, scale * d + bias, mask=mask)
        return plain.y, plain.dx, plain.dscale * r + plain.dbias * d, plain.dbias

    runs = (np.split(array, 2 if ghost_size else 1) for array in case[2:])
    y, dx, dscale, dbias = zip(*map(expected, *runs), strict=True)
    result = run(jaxbn.Renorm(*limits))
    assert_close(result[:4], (np.concatenate(y), np.concatenate(dx), sum(dscale), sum(dbias)))


def test_renorm_waits_for_a_fresh_feature():
    state = {"mean": jnp.array([0.0, 1]), "var": jnp.ones(2), "count": jnp.zeros(2)}
    y, _ = step(jnp.array([[1.0, 1], [5, 5]]), state=state, renorm=jaxbn.Renorm())
    assert_close(y, [-1, 0, 1, 4], 1e-4)
