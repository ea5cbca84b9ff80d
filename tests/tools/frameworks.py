"""One small model in linen and in NNX, behind the same few methods."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import jaxbn
from tests import oracle
from tests.accuracy import normal
from tests.tools.nets import Net, scrambled

X = normal((16, 4)) + 1


def by_the_oracle(model, x, lift=None, training=(), epsilon=1e-5):
    """The output of either model. The units named in `training` use the batch's statistics."""
    arrays, outputs = model.arrays(), []
    stacked = lift in ("scan", "vmap")
    for name, index in [("both", 0), ("both", 1)] if stacked else [("first", ...), ("second", ...)]:
        unit = {path[-1]: np.float64(a)[index] for path, a in arrays.items() if path[0] == name}
        z = (outputs[-1] if outputs and lift != "vmap" else x) @ unit["kernel"]
        mean, var = (z.mean(0), z.var(0)) if name in training else (unit["mean"], unit["var"])
        stored = mean, var + epsilon - 1e-5  # the oracle adds its own epsilon
        outputs.append(
            np.tanh(oracle.batch_norm(z, z, unit["scale"], unit["bias"], stored=stored).y)
        )
    return np.stack(outputs) if lift == "vmap" else outputs[-1]


class Linen:
    """Two units of Dense, batch norm and tanh, named "first" and "second", or scanned as "both"."""

    def __init__(self, ours=False, lift=None, **fields):
        norm = jaxbn.BatchNorm if ours else nn.BatchNorm

        class Unit(nn.Module):
            train: bool

            @nn.compact
            def __call__(self, x, _):
                z = nn.Dense(4, use_bias=False, name="dense")(x)
                return jnp.tanh(norm(not self.train, name="bn", **fields)(z)), None

        def body(train, _, x):
            if lift in ("scan", "vmap"):
                axes = {
                    "variable_axes": {"params": 0, "batch_stats": 0},
                    "split_rngs": {"params": True},
                }
                size = {"length": 2} if lift == "scan" else {"axis_size": 2, "in_axes": None}
                return getattr(nn, lift)(Unit, **axes, **size)(train, name="both")(x, None)[0]
            return unit(train, name="second")(unit(train, name="first")(x, None)[0], None)[0]

        unit = getattr(nn, lift)(Unit) if lift in ("jit", "remat") else Unit
        models = {train: Net(functools.partial(body, train)) for train in (True, False)}
        self.forwards = {
            t: functools.partial(m.apply, mutable=["batch_stats"]) for t, m in models.items()
        }
        self.variables = scrambled(models[False].init(jax.random.key(0), X))

    def changed(self, forwards=None, variables=None):
        twin = object.__new__(Linen)
        twin.forwards, twin.variables = forwards or self.forwards, variables or self.variables
        return twin

    def wrapped(self, tool, *args, **kwargs):
        wrap = getattr(jaxbn, tool)
        return self.changed({train: wrap(f, *args, **kwargs) for train, f in self.forwards.items()})

    def recalibrated(self, batches, **kwargs):
        return self.changed(
            None, jaxbn.recalibrate(self.forwards[False], self.variables, batches, **kwargs)
        )

    def folded(self):
        forward, variables = jaxbn.fold(self.forwards[False], self.variables, X)
        return self.changed({False: forward}, variables)

    def cast(self, dtype):
        return self.changed(None, jax.tree.map(dtype, self.variables))

    def diagnose(self, batches):
        return jaxbn.diagnose(self.forwards[False], self.variables, batches)

    def tool(self, name, *args, **kwargs):
        return getattr(jaxbn, name)(self.variables, *args, **kwargs)

    def arrays(self):
        return {k[1:]: v for k, v in traverse_util.flatten_dict(self.variables).items()}

    def infer(self, x):
        return self.forwards[False](self.variables, x)[0]

    def step(self, x):
        """y, and by path the gradients and the next statistics."""

        def loss(params):
            y, state = self.forwards[True](self.variables | {"params": params}, x)
            return jnp.sum(jnp.sin(y)), (y, state["batch_stats"])

        gradients, (y, state) = jax.grad(loss, has_aux=True)(self.variables["params"])
        return y, traverse_util.flatten_dict(gradients) | traverse_util.flatten_dict(state)


class Nnx:
    def __init__(self, ours=False, lift=None, **fields):
        from flax import nnx

        norm = jaxbn.nnx.BatchNorm if ours else nnx.BatchNorm

        class Unit(nnx.Module):
            def __init__(self):
                self.dense = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
                self.bn = norm(4, rngs=nnx.Rngs(0), **fields)

            def __call__(self, x):
                return jnp.tanh(self.bn(self.dense(x)))

        call = getattr(nnx, lift)(Unit.__call__) if lift in ("jit", "remat") else Unit.__call__

        class Model(nnx.Module):
            def __init__(self):
                if lift in ("scan", "vmap"):
                    self.both = nnx.vmap(Unit, in_axes=(), axis_size=2)()
                else:
                    self.first, self.second = Unit(), Unit()

            def __call__(self, x):
                if lift == "scan":
                    return nnx.scan(call, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.both, x)
                if lift == "vmap":
                    return nnx.vmap(call, in_axes=(0, None))(self.both, x)
                return call(self.second, call(self.first, x))

        self.nnx, self.model = nnx, Model()
        nnx.update(self.model, scrambled(nnx.as_pure(nnx.state(self.model))))
        self.model.eval()

    def changed(self, model):
        twin = object.__new__(Nnx)
        twin.nnx, twin.model = self.nnx, model
        return twin

    def wrapped(self, tool, *args, **kwargs):
        return self.changed(self.tool(tool, *args, **kwargs))

    def recalibrated(self, batches, **kwargs):
        return self.wrapped("recalibrate", batches, **kwargs)

    def folded(self):
        return self.wrapped("fold", X)

    def cast(self, dtype):
        return self.changed(jax.tree.map(dtype, self.model))

    def diagnose(self, batches):
        return self.tool("diagnose", batches)

    def tool(self, name, *args, **kwargs):
        return getattr(jaxbn.nnx, name)(self.model, *args, **kwargs)

    def flat(self, state):
        return dict(self.nnx.to_flat_state(self.nnx.as_pure(state)))

    def arrays(self):
        return self.flat(self.nnx.state(self.model))

    def infer(self, x):
        return self.model(x)

    def step(self, x):
        nnx, model = self.nnx, self.nnx.clone(self.model)
        model.train()

        def loss(model):
            y = model(x)
            return jnp.sum(jnp.sin(y)), y

        gradients, y = nnx.grad(loss, has_aux=True)(model)
        return y, self.flat(gradients) | self.flat(nnx.state(model, nnx.BatchStat))
