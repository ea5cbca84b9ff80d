"""The work that the JAX contenders do: one layer, or a whole model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxbn
from experiments import networks
from experiments.networks import Style

NORMS: dict[str, Callable[..., nn.Module]] = {
    "jaxbn": jaxbn.BatchNorm,
    "jaxbn, xla": functools.partial(jaxbn.BatchNorm, implementation="xla"),
    "Flax": nn.BatchNorm,
    "Flax, stable": functools.partial(nn.BatchNorm, use_fast_variance=False),
}
STYLES = {name: Style(norm, blocks=name.startswith("jaxbn")) for name, norm in NORMS.items()} | {
    "jaxbn, remat_policy": Style(remat=True),
    "Flax, remat": Style(nn.BatchNorm, blocks=False, remat=True, policy=None),
    "Flax, remat with dots_saveable": Style(
        nn.BatchNorm, blocks=False, remat=True, policy=jax.checkpoint_policies.dots_saveable
    ),
    "swap": Style(nn.BatchNorm, blocks=False),
    "swap, remat_policy": Style(nn.BatchNorm, blocks=False, remat=True),
    "no batch norm": Style(None),
}
ACTIVATIONS: dict[str, Any] = {
    "identity": None,
    **{
        name: getattr(jax.nn, name)
        for name in ("relu", "relu6", "leaky_relu", "silu", "gelu", "hard_swish", "sigmoid", "tanh")
    },
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
}
MODELS: dict[str, Callable[..., nn.Module]] = {
    "PointNet MLP": networks.Stack,
    "50 Dense layers": functools.partial(networks.Stack, widths=(64,) * 50),
    "one Dense layer": functools.partial(networks.Stack, widths=(8,)),
    "ResNet-5": functools.partial(networks.ResNet, depths=(1,), bottleneck=True),
    "ResNet-50": networks.ResNet50,
    "MobileNetV2": networks.MobileNet,
    "EfficientNet-B0": networks.EfficientNetB0,
    "VGG-11": networks.VGG,
    "DenseNet-121": networks.DenseNet,
    "U-Net": networks.UNet,
}


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"
    axis: int = -1
    train: bool = True
    masked: bool = False
    ghost_size: int | None = None
    activation: str = "identity"  # a key of ACTIVATIONS
    residual: bool = False
    axis_name: str | None = None
    per_example: bool = False  # under a vmap over the examples, with its axis_name
    ordered: bool = False  # the backward pass starts after the forward pass, as in a model


class Program(NamedTuple):
    """A function, and its arguments as shapes."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Layer(nn.Module):
    contender: str
    case: Case

    @nn.compact
    def __call__(self, x: Array, mask: Array | None, residual: Array | None) -> Array:
        case, shape = self.case, x.shape
        fields: dict[str, Any] = {
            "use_running_average": not case.train, "axis": case.axis, "dtype": case.dtype,
            "axis_name": case.axis_name,
        }  # fmt: skip
        if case.ghost_size and self.contender.startswith("Flax"):
            # Flax has no ghost batches: the nearest is to take their index as a feature axis.
            x = x.reshape(-1, case.ghost_size, *x.shape[1:])
            fields["axis"] = (0, -1)
        elif case.ghost_size:
            fields["ghost_size"] = case.ghost_size
        norm, activation = NORMS[self.contender], ACTIVATIONS[case.activation]
        if self.contender.startswith("jaxbn"):
            return norm(activation=activation, **fields)(x, mask=mask, residual=residual)
        y = norm(**fields)(x, mask=mask).reshape(shape)
        y = y if residual is None else y + residual
        return activation(y) if activation else y


def layer(contender: str, case: Case) -> Program:
    """Forward and backward in training, forward alone in inference."""
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    module: nn.Module = Layer(contender, case)
    if case.per_example:
        shared: Any = {"params": None, "batch_stats": None}
        one = case._replace(axis_name="examples")
        module = nn.vmap(Layer, shared, {"params": False}, axis_name="examples")(contender, one)
    x = jax.ShapeDtypeStruct(case.shape, case.dtype)
    mask_shape = [1 if axis == case.axis % x.ndim else n for axis, n in enumerate(x.shape)]
    mask = jax.ShapeDtypeStruct(mask_shape, bool) if case.masked else None
    residual = x if case.residual else None
    variables = jax.eval_shape(module.init, jax.random.key(0), x, mask, residual)
    if not case.train:
        return Program(module.apply, (variables, x, mask, residual))

    # The cotangent is an argument, or the compiler would simplify the backward pass away.
    def step(variables: Any, x: Array, mask: Array | None, residual: Any, dy: Array) -> Any:
        def forward(params: Any, x: Array, residual: Array | None) -> Any:
            given = {**variables, "params": params}
            return module.apply(given, x, mask, residual, mutable=["batch_stats"])

        y, backward, state = jax.vjp(forward, variables["params"], x, residual, has_aux=True)
        if case.ordered:
            y, dy = jax.lax.optimization_barrier((y, dy))
        return y, state, backward(dy)

    return Program(step, (variables, x, mask, residual, x))


def model(contender: str, name: str, case: Case) -> Program:
    """The gradient of a classifier's loss in training, its logits in inference."""
    jax.config.update("jax_enable_x64", False)
    module = MODELS[name](STYLES[contender], case.dtype)
    x = jax.ShapeDtypeStruct(case.shape, case.dtype)
    variables = jax.eval_shape(functools.partial(module.init, train=False), jax.random.key(0), x)
    apply = jaxbn.swap(module.apply) if contender.startswith("swap") else module.apply
    if not case.train:
        return Program(functools.partial(apply, train=False), (variables, x))

    def step(variables: Any, x: Array) -> Any:
        def loss(params: Any) -> Any:
            logits, state = apply({**variables, "params": params}, x, True, mutable=["batch_stats"])
            logits = logits.reshape(-1, logits.shape[-1])
            labels = jax.nn.one_hot(jnp.arange(len(logits)) % 10, logits.shape[-1])
            return -(labels * jax.nn.log_softmax(logits.astype(jnp.float32))).mean(), state

        return jax.grad(loss, has_aux=True)(variables["params"])

    return Program(step, (variables, x))


def random_arguments(program: Program) -> Any:
    rng = np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> Array:
        values = rng.standard_normal(leaf.shape, np.float32)
        if leaf.dtype == bool:
            return jnp.asarray(values > -1)
        if jax.tree_util.keystr(path[-1:], simple=True) in ("var", "count", "scale"):
            values = np.abs(values) + 0.5
        return jnp.asarray(values).astype(leaf.dtype)

    return jax.tree.map_with_path(draw, program.arguments)


def jitted(make: Callable[..., Program], *spec: Any, calls: int = 1) -> Callable[[], Any]:
    """A builder for the timer. Several `calls` before a wait hide an accelerator's latency."""
    program = make(*spec)
    function, arguments = jax.jit(program.function), random_arguments(program)

    def work() -> None:
        for _ in range(calls):
            results = function(*arguments)
        jax.block_until_ready(results)

    return work


def temporary_bytes(program: Program) -> int:
    memory: Any = jax.jit(program.function).lower(*program.arguments).compile().memory_analysis()
    return int(memory.temp_size_in_bytes)
