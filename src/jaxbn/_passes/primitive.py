"""Makes a JAX primitive of a pass over x, which carries it through transformations to the compiler.

Only lowering knows the platform and the number of devices. No other file reads its context: the
passes get those facts in their `Spec`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxbn._passes.types import Spec


class Pass:
    """A function `(spec, *arguments)` of arrays. `vmap` puts its axis first in each.

    Args:
      name: what jaxprs and profiles call it, after "jaxbn_".
      define: the function, in plain JAX.
      faster: the same function by other arithmetic. It is what runs, and is never differentiated.
      returns: the record of its results, unless it has only one.
      tangent: `(spec, arguments, their tangents, results) -> tangents`, with None for zero.
        Without it, `define` is differentiated.
    """

    def __init__(
        self,
        name: str,
        define: Callable[..., Any],
        *,
        faster: Callable[..., Any] | None = None,
        returns: Callable[..., Any] = lambda result: result,
        tangent: Callable[..., Any] | None = None,
    ) -> None:
        self._define, self._returns, self._tangent = define, returns, tangent
        self._faster = faster or define
        self._primitive = primitive = Primitive(f"jaxbn_{name}")
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_evaluate)
        ad.primitive_jvps[primitive] = self._jvp
        batching.fancy_primitive_batchers[primitive] = self._batch
        for platform in (None, "cpu", "cuda", "rocm"):
            lower = functools.partial(self._lower, platform=platform)
            mlir.register_lowering(primitive, lower, platform)

    def __call__(self, spec: Spec, *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        return self._returns(*self._primitive.bind(*leaves, spec=spec, tree=tree))

    def transposes_to(self, other: "Pass") -> None:
        """Declares two passes `(spec, primals, operand)` linear, and each the other's transpose."""
        ad.primitive_transposes[self._primitive] = functools.partial(self._transpose, other)
        ad.primitive_transposes[other._primitive] = functools.partial(other._transpose, self)

    def _abstract_evaluate(self, *avals: Any, **params: Any) -> Sequence[Any]:
        return _jitted(self._define, **params).trace(*avals).jaxpr.out_avals

    def _jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        spec, tree = params["spec"], params["tree"]
        results = self._primitive.bind(*primals, **params)
        arguments = tree.unflatten(primals)
        moving = tree.unflatten(None if isinstance(t, ad.Zero) else t for t in tangents)
        if self._tangent:
            changes = self._tangent(spec, arguments, moving, self._returns(*results))
        else:
            changes = sparse_jvp(functools.partial(self._define, spec), arguments, moving)[1]
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if change is None else change
            for result, change in zip(results, jax.tree.leaves(changes, _is_none), strict=True)
        ]

    def _transpose(
        self, transposed: "Pass", cotangents: Sequence[Any], *leaves: Any, spec: Spec, tree: Any
    ) -> Any:
        if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
            return [None] * len(leaves)
        at, operand = tree.unflatten(leaves)
        results = transposed(spec, at, self._returns(*map(ad.instantiate_zeros, cotangents)))
        parts = jax.tree.leaves(operand, lambda part: part is None or ad.is_undefined_primal(part))
        return [None] * len(jax.tree.leaves(at)) + [
            result if ad.is_undefined_primal(part) else None
            for result, part in zip(jax.tree.leaves(results), parts, strict=True)
            if part is not None
        ]

    def _batch(
        self, axis: Any, leaves: Sequence[Array], dims: Sequence[Any], *, spec: Spec, tree: Any
    ) -> tuple[Any, Any]:
        """A mapped axis is one more channel axis."""
        mapped = any(dim is not None for dim in dims)
        if mapped:
            leaves = [
                batching.bdim_at_front(leaf, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
                for leaf, dim in zip(leaves, dims, strict=True)
            ]
            spec = spec._replace(axes=tuple(reduced + 1 for reduced in spec.axes))
        results = self._primitive.bind(*leaves, spec=spec, tree=tree)
        return results, [0 if mapped else None] * len(results)

    def _lower(self, context: Any, *values: Any, spec: Spec, tree: Any, platform: Any) -> Any:
        exported = context.module_context.lowering_parameters.for_export
        spec = spec._replace(platform=platform, devices=_devices(context), exported=exported)
        # An exported program may meet any GPU.
        if platform == "cuda" and spec.product and not exported:
            spec = spec._replace(on_ampere=_is_ampere())
        flat = functools.partial(_flat, function=self._faster, spec=spec, tree=tree)
        return mlir.lower_fun(flat, multiple_results=True)(context, *values)


def sparse_jvp(function: Callable[..., Any], arguments: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp` along those leaves whose tangent is not None. The others cost nothing."""
    tree: Any
    leaves, tree = jax.tree.flatten(arguments)
    moving = {i: t for i, t in enumerate(tree.flatten_up_to(tangents)) if t is not None}

    def of_moving(values: dict[int, Array]) -> Any:
        return function(*tree.unflatten(values.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))


def _is_none(value: Any) -> bool:
    return value is None


def _flat(*leaves: Any, function: Any, spec: Spec, tree: Any) -> list[Array]:
    return jax.tree.leaves(function(spec, *tree.unflatten(leaves)))


@functools.lru_cache(maxsize=256)
def _jitted(function: Callable[..., Any], **params: Any) -> Any:
    return jax.jit(functools.partial(_flat, function=function, **params))


def _devices(context: Any) -> int:
    """The number over which the compiler may still split the operands."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return int(axes.num_devices)


def _is_ampere() -> bool:
    return all(float(getattr(device, "compute_capability", 8)) >= 8 for device in jax.devices())
