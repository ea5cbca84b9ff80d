"""The tools for NNX models. Each is its linen namesake's twin, and leaves its model alone."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx, traverse_util
from jax import Array

from jaxbn._core import checks
from jaxbn._core.options import Options
from jaxbn._layers import shared
from jaxbn._layers.nnx import BatchNorm, arrays, set_options
from jaxbn._passes.types import promoted
from jaxbn._tools.fold import pairs
from jaxbn._tools.fold.plan import in_its_place, plan
from jaxbn._tools.measure import batches as loader
from jaxbn._tools.measure import probe, statistics
from jaxbn._tools.measure.diagnose import Report, report
from jaxbn._tools.rewrite import edits
from jaxbn._tools.variables import regularize, trees
from jaxbn._tools.variables.regularize import Rule
from jaxbn._tools.variables.trees import Path, Where

Model = TypeVar("Model")
Forward = Callable[[Any, Any], Any] | None


def swap(model: Model, where: Where = None, **options: Any) -> Model:
    """A copy with jaxbn's layer in the place of `nnx.BatchNorm`, with the same state and options.

    `where` is a predicate on a layer's path. `options` are those of `batch_norm`, such as
    `axis_name`, for all chosen layers. A subclass with its own call stays, with a warning.
    """
    change, twin = edits.Swap(options), _copy(model)
    for layer in _chosen(twin, where, "swap", _is_plain):
        set_options(_ours(layer), change.applied_to(Options.among(vars(layer))))
    return twin


def freeze(model: Model, where: Where = None, *, statistics_only: bool = False) -> Model:
    """A copy whose chosen layers use and keep their statistics, even after `model.train()`.

    Unless `statistics_only`, their scale and bias get a zero gradient.
    """
    twin = _copy(model)
    for layer in _chosen(twin, where, "freeze", _can_be_edited):
        _ours(layer).edits += (edits.Freeze(statistics_only),)
    return twin


def recalibrate(
    model: Model,
    batches: Iterable[Any],
    *,
    forward: Forward = None,
    method: statistics.Method = "average",
    prior: float = 0.0,
) -> Model:
    """A copy with the statistics of `batches`. `forward(model, batch)` is by default the call."""
    run = _as_function(model, forward, probe.measure, _can_be_edited)
    return _with(model, statistics.recalibrated(run, _variables(model), batches, method, prior))


def diagnose(model: Any, batches: Iterable[Any], *, forward: Forward = None) -> Report:
    """Compares each layer's stored statistics with those of `batches`."""
    run = _as_function(model, forward, probe.measure, _can_be_edited)
    return report(run, _variables(model), batches)


def fold(model: Model, example: Any, *, forward: Forward = None) -> Model:
    """A copy for inference, with each batch norm merged into a linear layer, if proved right."""
    run, example = (
        _as_function(model, forward, pairs.stand_in, _is_plain),
        loader.converted(example),
    )
    variables, layers = _variables(model), _layers(model)
    program, leaves = (
        pairs.Program(lambda given: run(given, example), variables),
        trees.flat(variables),
    )

    def veto(pair: pairs.Pair) -> None:
        """A model cannot refuse another route, so no unused layer may fit this pair."""
        width = leaves[*pair.norm, "mean"].shape[-1]
        for path in leaves.keys() - program.read:
            if path[-1] in ("mean", "kernel") and width in leaves[path].shape[-2:]:
                raise pairs.UnprovedError(
                    f"the example does not run {trees.name_of(path[1:-1])}, which could be next to "
                    "this pair on another route; remove it, or give a forward that runs it"
                )

    folding = plan(program, variables, veto)
    merged = {pair.norm[1:]: pair for pair in folding.shifts}

    def replaced(path: Path, node: Any) -> Any:
        if path not in merged:
            return node
        kept = arrays(node, "scale", "bias") if folding.keeps_params(merged[path]) else {}
        return Merged(
            layers[path], kept.get("bias", folding.shifts[merged[path]]), kept.get("scale")
        )

    return nnx.recursive_map(replaced, _with(model, folding.weights))


def param_mask(model: Any, where: Where = None) -> Any:
    """Like the model's `nnx.Param` state, with True at the scale and bias of batch-norm layers."""
    variables = _variables(model)
    return regularize.mask_of(variables, nnx.as_pure(nnx.state(model, nnx.Param)), where)


def penalty(model: Any, *, scale: Rule = None, bias: Rule = None, where: Where = None) -> Array:
    """The sum of `scale(layer's scale) + bias(layer's bias)` over batch-norm layers."""
    return regularize.penalty_of(_variables(model), where, scale, bias)


def constrain(
    model: Any, *, scale: Rule = None, bias: Rule = None, where: Where = None
) -> optax.GradientTransformation:
    """A transformation that makes each update end at `scale(new scale)` and `bias(new bias)`."""
    return regularize.constraint_of(_variables(model), where, scale, bias)


class Merged(nnx.Module):
    """What is left of a folded layer: what its linear layer could not take, and what follows."""

    def __init__(self, layer: Any, shift: Array | None, scale: Array | None = None) -> None:
        ours = isinstance(layer, BatchNorm)
        self.bias = nnx.data(None) if shift is None else nnx.Param(shift)
        self.scale = nnx.data(None) if scale is None else nnx.Param(scale)
        self.axis, self.activation = layer.axis, layer.activation if ours else None
        self.frozen = ours and any(isinstance(edit, edits.Freeze) for edit in layer.edits)
        self.use_running_average, self.dtype = True, layer.dtype
        like_flax = not ours or _as_in_flax in layer.edits
        typed = arrays(layer, *checks.PARAM_KEYS, *["mean"] * like_flax)
        self.dtypes = tuple(array.dtype.name for array in typed.values())

    def __call__(
        self, x: Any, use_running_average: Any = None, *, mask: Any = None, linear: Any = None,
        residual: Any = None,
    ) -> Array:  # fmt: skip
        stored = self.use_running_average if use_running_average is None else use_running_average
        if shared.is_training(stored) is not False and not self.frozen:
            raise ValueError("This layer is folded and cannot train; call model.eval().")
        x = checks.array("x", linear(x) if linear else x)
        options = Options(self.axis, activation=self.activation)
        params = {name: jnp.dtype(name) for name in self.dtypes}
        call = shared.Call(options, self.dtype, params, {}, x, False, residual=residual)
        kept = arrays(self, "scale", "bias")
        return in_its_place(call, kept.get("bias"), kept.get("scale"))

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


class _Function(NamedTuple):
    """The model as a `forward(variables, batch)`, which is how the tools take it."""

    graph: Any
    tree: Any
    paths: tuple[Path, ...]
    forward: Forward

    def __call__(self, variables: trees.Variables, batch: Any) -> Any:
        leaves = [trees.node_at(variables, path) for path in self.paths]
        model = nnx.merge(self.graph, self.tree.unflatten(leaves))
        return self.forward(model, batch) if self.forward else model(batch)


def _as_function(
    model: Any, forward: Forward, edit: shared.Edit, takes: Callable[[Any], bool]
) -> Any:
    twin = _copy(model)
    for layer in filter(takes, _layers(twin).values()):
        _ours(layer).edits += (edit,)
    graph, state = nnx.split(twin)
    tree: Any = jax.tree.structure(state)
    return _Function(graph, tree, tuple(_leaves(state)), forward)


def _leaves(state: Any) -> dict[Path, Any]:
    """The arrays in the order of the pytree, by their paths in a linen model's collections."""
    statistics = {path for path, v in nnx.to_flat_state(state) if isinstance(v, nnx.BatchStat)}
    leaves = {}
    for keys, leaf in jax.tree.leaves_with_path(state):
        path = trees.names(keys)
        path = ("batch_stats" if path in statistics else "params", *path)
        leaves[path if path not in leaves else (*path[:-1], jax.tree_util.keystr(keys))] = leaf
    return leaves


def _variables(model: Any) -> trees.Variables:
    _layers(model)
    return traverse_util.unflatten_dict(_leaves(nnx.state(model)))


def _with(model: Model, changes: dict[Path, Any]) -> Model:
    graph, state = nnx.split(model)
    leaves = (_leaves(state) | changes).values()
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))


def _copy(model: Model) -> Model:
    _layers(model)
    return _with(model, {})


def _layers(model: Any) -> dict[Path, Any]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an nnx.Module, got {type(model).__name__}; for linen, use the tool's "
            "namesake in jaxbn itself."
        )
    layers = {path: n for path, n in nnx.iter_graph(model) if isinstance(n, nnx.BatchNorm)}
    if not layers:
        raise ValueError("model has no batch-norm layer of jaxbn or Flax.")
    return layers


def _chosen(model: Any, where: Where, tool: str, takes: Callable[[Any], bool]) -> list[Any]:
    layers = _layers(model)
    paths = [path for path in trees.choose(list(layers), where) if takes(layers[path])]
    others = [path for path in trees.all_layer_paths(_variables(model)) if path not in paths]
    if left := [path for path in others if where is None or where(path)]:
        warnings.warn(trees.not_reached(tool, left), stacklevel=3)
    return [layers[path] for path in paths]


def _is_plain(layer: Any) -> bool:
    return type(layer).__call__ in (BatchNorm.__call__, nnx.BatchNorm.__call__)


def _can_be_edited(layer: Any) -> bool:
    return _is_plain(layer) or "super" in inspect.unwrap(type(layer).__call__).__code__.co_names


def _ours(layer: Any) -> BatchNorm:
    """Turns Flax's layer into jaxbn's in place, so what shares it still does."""
    if not isinstance(layer, BatchNorm):
        options, kind = shared.options_of_flax(layer), layer.__class__
        object.__setattr__(layer, "__class__", _on_ours(kind))
        set_options(layer, options)
        layer.edits = (_as_in_flax,)
    return layer


@functools.cache
def _on_ours(kind: type) -> type:
    """A subclass keeps its own code, and its `super()` then leads to jaxbn's layer."""
    return BatchNorm if kind is nnx.BatchNorm else type(kind)(kind.__name__, (kind, BatchNorm), {})


def _as_in_flax(call: shared.Call) -> shared.Call:
    """In Flax's layer for NNX the statistics too decide the output's type."""
    dtype = call.dtype or promoted(call.x, call.state["mean"], *call.params.values())
    return call.as_flax_takes_it()._replace(dtype=dtype)
