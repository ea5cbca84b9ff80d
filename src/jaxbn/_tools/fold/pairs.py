"""Proves from a trace of the model which batch norms can be merged into a product next to them.

In the trace each norm is a stand-in that reads its input and its variables once. A pair is proved
if the product reads a variable, only casts and moves lie between the two, and nothing else reads
any value on those ways.
"""

import collections
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxbn._core import checks
from jaxbn._core.call import Call
from jaxbn._passes.types import is_traced, working_dtype
from jaxbn._program import graph
from jaxbn._program.graph import Node
from jaxbn._program.links import (
    MARK,
    Link,
    UnprovedError,
    edges,
    is_mark,
    link_after,
    link_before,
    moved_from,
    variable,
)
from jaxbn._tools.variables import trees
from jaxbn._tools.variables.trees import Path


class Pair(NamedTuple):
    norm: Path  # of its mean, without that name
    vectors: tuple[tuple[str, Path], ...]  # the norm's variables
    site: "Site"
    norm_first: bool
    kernel: Path
    bias: Path | None


class Site(NamedTuple):
    """What a stand-in says of its layer."""

    names: str  # of the vectors, with spaces between
    epsilon: float
    obstacle: str | None
    ends_here: bool  # no residual or activation follows
    x_dtype: str
    y_dtype: str
    in_linen: bool
    label: str | None  # of a layer that is folded already


class Program:
    """A trace of `forward`, whose layers have the edit `stand_in`."""

    def __init__(self, forward: Any, variables: trees.Variables) -> None:
        leaves = {
            path: leaf
            for path, leaf in trees.flat(variables).items()
            if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
        }

        def results(*values: Array) -> list[Array]:
            output = forward(trees.edited(variables, dict(zip(leaves, values, strict=True))))
            returned[:] = [x for x in jax.tree.leaves_with_path(output) if isinstance(x[1], Array)]
            return [leaf for _, leaf in returned]

        returned: list[Any] = []
        program = jax.make_jaxpr(results)(*leaves.values()).jaxpr
        ends = zip(
            program.outvars, returned, graph.nodes(program, leaves)[-1].operands, strict=True
        )
        used = [
            end for end, (keys, _), node in ends if not _is_handed_back(trees.names(keys), node)
        ]
        self.nodes = graph.nodes(program.replace(outvars=used), leaves, MARK)
        live = [node for node in self.nodes if node.op == "variable"]
        self.read = {node.params["path"]: node for node in live}
        self.norms: dict[Any, list[Node]] = collections.defaultdict(list)
        self.has_layers = any(map(is_mark, self.nodes))
        for mark in filter(is_mark, self.nodes):
            if label := _site(mark).label:
                self.norms[label].append(mark)
            elif (source := moved_from(mark.operands[0].operands[2])[-1]).op == "variable":
                self.norms[source.params["path"][:-1]].append(mark)

    def prove(self, norm: Any, norm_first: bool) -> tuple[Pair, list[Link]]:
        pairs, links, ways = set(), [], collections.defaultdict[str, list[tuple[Node, Node]]](list)
        for mark in self.norms[norm]:
            site, call = _site(mark), mark.operands[0]
            if site.obstacle:
                raise UnprovedError(site.obstacle)
            link, between = link_after(mark, site.ends_here) if norm_first else link_before(mark)
            own = [(call, operand) for operand in call.operands[2:]]
            vectors = [
                variable(operand, "its variables are changed before use") for _, operand in own
            ]
            kernel, bias = link.product.operands[link.side], None
            weights = [(link.product, kernel)]
            if link.biased:
                weights.append((link.biased, link.bias))
                bias = moved_from(weights[1][1])[-1].params["path"]
            path = moved_from(kernel, masks=True)[-1].params["path"]
            name = trees.name_of(path[path[0] == "params" : -1])
            ways["its variables have a second reader"] += edges(own)
            ways[f"the weights of {name} are shared"] += edges(weights)
            ways[f"the output of {name} has a second reader, or is shared"] += between
            named = tuple(zip(site.names.split(), vectors, strict=True))
            pairs.add(Pair(norm, named, site, norm_first, path, bias))
            links.append(link)
        if len(pairs) != 1:
            raise UnprovedError("it is shared by several linear layers")
        for reason, reads in ways.items():
            allowed = collections.Counter(value for _, value in set(reads))
            if any(len(value.readers) > count for value, count in allowed.items()):
                raise UnprovedError(reason)
        return pairs.pop(), links


def stand_in(call: Call) -> Call:
    """The edit."""
    return call if call.instead else call._replace(instead=_stand_in)


def _stand_in(call: Call) -> Array:
    if call.train is not False:
        raise ValueError(
            "A batch-norm layer runs in training mode, but only running statistics can be folded; "
            "use use_running_average=True, or model.eval()."
        )
    plan, inputs, _ = call.prepare()
    vectors = {"mean": call.state["mean"], "var": call.state["var"], **call.params}
    spread = {name: jnp.expand_dims(vector, plan.axes) for name, vector in vectors.items()}
    return marked(call, spread, inputs.epsilon)


def marked(call: Call, vectors: Any, epsilon: Any = 0, label: str | None = None) -> Array:
    """The stand-in itself. The vectors have the rank of x."""
    obstacle = None
    if call.mask is not None and not call.written_for_flax:
        obstacle = "its mask clears NaN from padding, which a linear layer would not"
    elif is_traced(epsilon):
        obstacle = "its epsilon is traced"
    site = Site(
        " ".join(vectors), 0 if obstacle else epsilon, obstacle,
        call.residual is None and call.options.activation is None, call.x.dtype.name,
        jnp.dtype(call.y_dtype).name, call.path is not None, label,
    )  # fmt: skip
    x = call.x.astype(working_dtype(call.x.dtype))
    # One elementwise step, so that under vmap too the operands' axes correspond.
    spread = (jnp.broadcast_to(vector.astype(x.dtype), x.shape) for vector in vectors.values())
    y = checkpoint_name(jax.lax.select_n(jnp.int32(0), x, *spread), MARK + json.dumps(site))
    return apply_epilogue(call, y)


def _site(mark: Node) -> Site:
    return Site(*json.loads(mark.params["name"].removeprefix(MARK)))


def _is_handed_back(path: Path, result: Node) -> bool:
    """Whether a result is a variable under its own name, as `mutable` returns them."""
    if path[-1:] in [(key,) for key in checks.STATE_KEYS]:
        return not _is_computed(result)
    while result.op in (*graph.MOVES, "opaque") and len(result.operands) == 1:
        result = result.operands[0]
    source = result.params.get("path")
    return bool(source and path[-len(source) :] == source)


def _is_computed(node: Node) -> bool:
    return node.op not in (*graph.MOVES, "opaque", "variable") or any(
        map(_is_computed, node.operands)
    )


def apply_epilogue(call: Call, y: Array) -> Array:
    """The residual and the activation."""
    y = y.astype(call.y_dtype)
    if call.residual is not None:
        y += jax.lax.broadcast_to_rank(checks.array("residual", call.residual), y.ndim).astype(
            y.dtype
        )
    return call.options.activation(y).astype(y.dtype) if call.options.activation else y
