"""Programs that are written once, and run on jaxbn under `fuse` or on the paper's formula."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxbn
from tests import oracle
from tests.accuracy import normal

SHAPE = (4, 6, 6, 8)
LAYERS = "abcd"


def by_formula(params, state, x, train, axis=-1, mask=None, axis_name=None, convention="flax"):
    """It shares no code with jaxbn."""
    axes = tuple(set(range(x.ndim)) - {axis % x.ndim})

    def average(values):
        total = jnp.mean(values, axes, where=mask)
        return jax.lax.pmean(total, axis_name) if axis_name else total

    def spread(vector):
        return jnp.expand_dims(vector, axes)

    mean = average(x)
    batch = {"mean": mean, "var": average((x - spread(mean)) ** 2)}
    used = {name: jnp.where(train, batch[name], state[name]) for name in state}
    y = (x - spread(used["mean"])) / spread(jnp.sqrt(used["var"] + 1e-5))
    new = {name: 0.99 * state[name] + 0.01 * used[name] for name in state}
    return y * spread(params["scale"]) + spread(params["bias"]), jax.lax.stop_gradient(new)


class Net:
    """What a program is written with. It holds the weights, the state and what is sown."""

    def __init__(self, batch_norm, weights, state, train):
        self.batch_norm, self.weights, self.train = batch_norm, weights, train
        self.state, self.sown = dict(state), []

    def norm(self, x, name="a", **options):
        y, self.state[name] = self.batch_norm(
            self.weights[name], self.state[name], x, self.train, convention="flax", **options
        )
        return y

    def dense(self, x, name="a"):
        return x @ self.weights[name]["kernel"][0, 0]

    def conv(self, x, name="a", size=1, stride=1):
        kernel = self.weights[name]["kernel"][:size, :size]
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", None, None, layout)

    def biased(self, z, name="a"):
        return z + self.weights[name]["offset"]

    def sow(self, value):
        self.sown.append(value)
        return value

    def under(self, transform, body, *arguments):
        """`body(net, *arguments)` inside a transformation of a function of (state, *arguments)."""

        def pure(state, *arguments):
            inner = Net(self.batch_norm, self.weights, state, self.train)
            return body(inner, *arguments), inner.state, inner.sown

        y, self.state, sown = transform(pure)(self.state, *arguments)
        self.sown += sown
        return y


def variables(dtype):
    def vector(seed):
        return normal(SHAPE[-1], seed, dtype)

    # The scales have either sign.
    weights = {
        name: {
            "scale": vector(5 * i), "bias": vector(5 * i + 1), "offset": vector(5 * i + 2),
            "kernel": normal((3, 3, 8, 8), 5 * i + 3, dtype) / 3,
        }
        for i, name in enumerate(LAYERS)
    }  # fmt: skip
    state = {n: {"mean": vector(i), "var": 1 + vector(i) ** 2} for i, n in enumerate(LAYERS)}
    return weights, state


def as_function(program, batch_norm, train):
    def forward(weights, state, x):
        def layer(given, *rest, **options):
            return batch_norm({k: given[k] for k in ("scale", "bias")}, *rest, **options)

        net = Net(layer, weights, state, train)
        return (program(net, x), net.sown), net.state

    return forward


def results(forward, weights, state, x, second=False):
    """Values, state and gradients, and perhaps a second derivative, forward over reverse."""

    def loss(given):
        values, new = forward(given[0], state, given[1])
        terms = [jnp.sum(jnp.sin(v) * normal(v.shape, 9)) for v in jax.tree.leaves(values)]
        return sum(terms), (values, new)

    gradient, given = jax.grad(loss, has_aux=True), (weights, x)
    if not second:
        return gradient(given)
    direction = jax.tree.map(lambda a: normal(a.shape, 11, a.dtype), given)
    return jax.jvp(gradient, (given,), (direction,), has_aux=True)


def disagreement(program, train=True, second=False, weights=None, x=None):
    """The largest distance of the fused program from the formula, both in float64."""
    with jax.enable_x64():
        drawn, state = variables("float64")
        given = weights or drawn, state, normal(SHAPE, 7, "float64") if x is None else x
        fused = jaxbn.fuse(as_function(program, jaxbn.batch_norm, train))
        ours, right = (
            jax.tree.leaves(jax.jit(lambda *a, f=forward: results(f, *a, second))(*given))
            for forward in (fused, as_function(program, by_formula, train))
        )
    # With a 1 appended, so that an array of zeros and rounding noise is no fault.
    pairs = ((np.append(a, 1), np.append(b, 1)) for a, b in zip(ours, right, strict=True))
    return max(oracle.distance(*pair) for pair in pairs)


def fused_parts(program, train=True, dtype="float32"):
    """For each call of a layer, what `explain` says is fused with it."""
    forward = as_function(program, jaxbn.batch_norm, train)
    table = jaxbn.explain(jaxbn.fuse(forward), *variables("float32"), normal(SHAPE, 7, dtype))
    return [", ".join(row.fused) for row in table.layers if row.input]
