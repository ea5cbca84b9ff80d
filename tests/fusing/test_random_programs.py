"""Seeded programs of pieces that can be fused and pieces that must not be, against the formula."""

import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from tests.blocks import FUNCTIONS, in_form
from tests.fusing.programs import LAYERS, disagreement, fused_parts
from tests.fusing.test_patterns import branched, looped, reversed_gradient, straight_through
from tests.helpers import exhaustive


def through_a_ref(net, y):
    ref = jax.new_ref(jnp.zeros_like(y))
    ref[...] += y
    return ref[...]


def pooled(size, stride):
    def pool(y):  # and back to the size that it had
        small = nn.max_pool(y, (size, size), (stride, stride), "SAME")
        return small.repeat(stride, 1).repeat(stride, 2)

    return pool


# Each takes the net, a value and the name of a layer's weights.
PRODUCTS = (
    lambda n, x, name: x,
    lambda n, x, name: n.dense(x, name),
    lambda n, x, name: n.conv(x, name),
    lambda n, x, name: n.conv(x, name, size=3),
    lambda n, x, name: jnp.einsum("dc,nhwc->nhwd", n.weights[name]["kernel"][1, 1], x),
    lambda n, x, name: jnp.einsum("nhwc,cd->nwhd", x, n.weights[name]["kernel"][1, 1]),
    lambda n, x, name: jnp.einsum("nhwc,nhvc->nhwv", x, jnp.concatenate([x, x[:, :, :2]], 2)) / 8,
)
TRAPS = (
    lambda n, y: n.sow(y),
    lambda n, y: jax.lax.stop_gradient(y),
    lambda n, y: reversed_gradient(y),
    lambda n, y: y * jnp.cos(y.mean()),
    through_a_ref,
)
ACTIVATIONS = (*FUNCTIONS.values(), straight_through, lambda y: jnp.maximum(y, 0), jnp.sin)
POOLS = (None, None, pooled(3, 2), pooled(2, 3), lambda y: y.max(1, keepdims=True).repeat(6, 1))
WRAPPERS = (None, None, None, jax.jit, jax.checkpoint, looped, branched)


def layer(seed):
    def body(net, x):
        draw = random.Random(seed)  # the same on each trace

        def perhaps_trapped(y):
            return draw.choice(TRAPS)(net, y) if draw.random() < 0.15 else y

        def normalized():
            name = draw.choice(LAYERS[:3])  # so that some are shared
            z = perhaps_trapped(draw.choice(PRODUCTS)(net, x, name))
            z = perhaps_trapped(net.biased(z, name)) if draw.random() < 0.5 else z
            return perhaps_trapped(net.norm(z, name))

        y = normalized()
        if draw.random() < 0.5:
            other = draw.choice((lambda: x, lambda: jnp.sin(x), normalized))()
            y = perhaps_trapped(y + other if draw.random() < 0.5 else other + y)
        for choices in (ACTIVATIONS, POOLS):
            function = draw.choice(choices)
            y = perhaps_trapped(function(y)) if function else y
        return y

    return body


def program_of(seed):
    def program(net, x):
        draw = random.Random(seed)
        net.train = draw.random() < 0.75
        for _ in range(3):
            body, wrapper = layer(draw.random()), draw.choice(WRAPPERS)
            x = net.under(wrapper, body, x) if wrapper else body(net, x)
        return x

    return program


@pytest.mark.parametrize("seed", [2, 3, *exhaustive(0, 1, 4, 5, 6, 8)])
def test_values_gradients_state_and_second_derivatives(seed):
    assert any(fused_parts(program_of(seed)))
    with in_form("without z" if seed % 2 else None):
        assert disagreement(program_of(seed), second=True) < 1e-8
