"""The `forward` of a folded linen model."""

import collections
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxbn._layers import shared
from jaxbn._tools.fold import pairs, plan
from jaxbn._tools.rewrite import intercept, keys
from jaxbn._tools.variables import trees

_FLAX_CALL = nn.Dense.__call__


class Folded:
    """Takes the folded variables, and gives `forward` a tree like the one that it was written for.

    There each merged layer has the statistics of an identity. Their tag makes it skip the work, but
    the result is right even where an exporter has replaced Flax's layers.
    """

    def __init__(
        self,
        forward: trees.Forward,
        variables: trees.Variables,
        folding: plan.Folding,
        example: Any,
    ) -> None:
        self._forward, leaves = forward, trees.flat(variables)
        self._shifts = {
            pair: None if shift is None else _shift_path(pair, leaves)
            for pair, shift in folding.shifts.items()
        }
        self._removed, self._scaling = {}, set(filter(folding.keeps_params, folding.shifts))
        for pair in folding.shifts:
            counts = [("count", (*pair.norm, "count"))] * ((*pair.norm, "count") in leaves)
            for name, path in (*pair.vectors, *counts):
                if path in folding.weights:
                    continue
                value = {"var": 1 - pair.epsilon, "scale": 1}.get(name, 0)
                identity = np.full(leaves[path].shape, value, leaves[path].dtype)
                self._removed[path] = nn.meta.replace_boxed(
                    trees.node_at(variables, path), identity
                )
        self._proved = collections.deque([self._route((example,), {})], 64)

    def variables(self, given: trees.Variables, folding: plan.Folding) -> Any:
        shifts = {path: folding.shifts[pair] for pair, path in self._shifts.items() if path}
        return trees.edited(given, folding.weights | shifts | dict.fromkeys(self._removed))

    def __call__(self, variables: trees.Variables, *args: Any, **kwargs: Any) -> Any:
        leaves, added = trees.flat(variables), [path for path in self._shifts.values() if path]
        if wrong := [p for p in self._removed if p in leaves] + [
            p for p in added if p not in leaves
        ]:
            raise ValueError(
                f"variables are not the folded ones, as {trees.name_of(wrong[0])} shows; pass "
                "those that fold returned with this forward."
            )
        whole = trees.edited(variables, self._removed | dict.fromkeys(added))
        exporting = nn.Dense.__call__ is not _FLAX_CALL  # jax2onnx: no trace shows the products
        self._check_route(whole, args, kwargs, exporting)
        means = {}
        for pair, path in self._shifts.items():
            place = (*pair.norm, "mean")
            mean = -leaves[path] if path else nn.meta.unbox(self._removed[place])
            tag = _SCALES if pair in self._scaling else _SHIFTS if path else _SKIPS
            means[place] = mean if exporting else shared.Tagged(mean, tag)
        result = intercept.Edited(self._forward, _skip)(trees.edited(whole, means), *args, **kwargs)
        return jax.tree.map(self._without_merged, result, is_leaf=_has_statistics)

    def _route(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """What may choose the way through the model: all but the shapes, and the shapes."""
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs))
        static = tuple(_if_static(leaf) for leaf in leaves)
        return (tree, keys.Keyed.of((self._forward, static))), [
            str(np.shape(leaf)) for leaf in leaves
        ]

    def _check_route(self, variables: Any, args: Any, kwargs: Any, exporting: bool) -> None:
        route = self._route(args, kwargs)
        if route in self._proved or (exporting and route[0] in [r[0] for r in self._proved]):
            return
        probe = intercept.Edited(self._forward, pairs.stand_in)
        program = pairs.Program(lambda variables: probe(variables, *args, **kwargs), variables)
        for pair in self._shifts:
            if program.read & {pair.kernel, pair.bias, *dict(pair.vectors).values()}:
                try:
                    same = program.prove(pair.norm, pair.norm_first)[0] == pair
                except pairs.UnprovedError:
                    same = False
                if not same:
                    raise ValueError(
                        f"These arguments take a route that {trees.name_of(pair.norm[1:])} was not "
                        "folded for; fold again, with a forward that takes this route."
                    )
        self._proved.append(route)

    def _without_merged(self, node: Any) -> Any:
        if not _has_statistics(node):
            return node
        left = trees.edited(node, {p: None for p in trees.flat(node) if p in self._removed})
        return type(left)({"batch_stats": {}, **left})


_SCALES, _SHIFTS, _SKIPS = (
    {"scales": None},
    {"shifts": None},
    {"skips": None},
)  # tags without leaves


def _skip(call: shared.Call) -> shared.Call:
    if call.tag not in (_SCALES, _SHIFTS, _SKIPS):
        return call
    kept = call.params if call.tag == _SCALES else {}
    shift = -call.state["mean"] if call.tag == _SHIFTS else kept.get("bias")
    return call._replace(instead=lambda call: plan.in_its_place(call, shift, kept.get("scale")))


def _shift_path(pair: pairs.Pair, taken: Mapping[trees.Path, Any]) -> trees.Path:
    *layer, kernel = pair.kernel
    name = "input_bias" if pair.norm_first else "bias"
    plain = kernel == "kernel" and (*layer, name) not in taken
    return *layer, name if plain else f"{kernel}_{name}"


def _if_static(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer) or np.ndim(leaf):
        return None
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return None if is_key else leaf.item() if hasattr(leaf, "item") else leaf


def _has_statistics(node: Any) -> bool:
    return isinstance(node, Mapping) and "batch_stats" in node
