"""Written-out gradients that keep forward-mode differentiation available.

``jax.custom_vjp`` rejects ``jvp``. Here the function has a ``custom_jvp`` instead, whose tangent is
one primitive that is linear in the input tangents. Forward mode evaluates that primitive by
differentiating the function. Reverse mode only transposes it, which runs the written-out gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

type _Operands = Sequence[Any]
# Maps the operands to the output's tangent.
type _PushForward = Callable[[_Operands], jax.Array]
# Maps the operands and the output's cotangent to a cotangent, or None, for each operand.
type _PullBack = Callable[[_Operands, jax.Array], list[jax.Array | None]]

# Its operands are the function's output, residuals and arguments, then the arguments' tangents.
_tangent_p = Primitive("glt_tangent")


def attach_gradient[Function: Callable[..., jax.Array]](
    function: Function,
    forward: Callable[..., tuple[jax.Array, Any]],
    backward: Callable[[Any, jax.Array], tuple[jax.Array | None, ...]],
) -> Function:
    """Returns ``function`` with a written-out gradient, as ``jax.custom_vjp`` does.

    Args:
        function: Maps floating-point arrays, any of which may be None, to one array.
        forward: Maps the same arguments to the same array and a tree of residuals.
        backward: Maps the residuals and the output's cotangent to each argument's cotangent, in
            that argument's dtype. None stands for zeros.
    """

    def compute_jvp(
        primals: tuple[Any, ...], tangents: tuple[Any, ...]
    ) -> tuple[jax.Array, jax.Array]:
        output, residuals = forward(*primals)
        leaves, structure = jax.tree.flatten((output, residuals, primals, tangents))
        tangent_structure: Any = jax.tree.structure(tangents)

        def push_forward(operands: _Operands) -> jax.Array:
            _, _, primals, tangents = jax.tree.unflatten(structure, operands)
            return cast(jax.Array, jax.jvp(function, primals, tangents)[1])

        def pull_back(operands: _Operands, cotangent: jax.Array) -> list[jax.Array | None]:
            _, residuals, _, _ = jax.tree.unflatten(structure, operands)
            cotangents = tangent_structure.flatten_up_to(backward(residuals, cotangent))
            return [None] * (len(operands) - len(cotangents)) + cotangents

        return output, _tangent_p.bind(*leaves, push_forward=push_forward, pull_back=pull_back)

    differentiable = jax.custom_jvp(function)
    differentiable.defjvp(compute_jvp)
    return cast(Function, differentiable)


def _evaluate_tangent(*operands: Any, push_forward: _PushForward, **_: Any) -> jax.Array:
    return push_forward(operands)


def _infer_tangent_type(output_type: Any, *_: Any, **__: Any) -> Any:
    return output_type


def _differentiate_tangent(operands: _Operands, tangents: _Operands, **rules: Any) -> Any:
    """Higher derivatives of the tangent use plain automatic differentiation."""
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_evaluate_tangent, **rules), tuple(operands), tangents)


def _transpose_tangent(
    cotangent: Any, *operands: Any, pull_back: _PullBack, **_: Any
) -> list[jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    known_operands = [None if ad.is_undefined_primal(x) else x for x in operands]
    cotangents = pull_back(known_operands, cotangent)
    return [
        result if ad.is_undefined_primal(operand) else None
        for operand, result in zip(operands, cotangents, strict=True)
    ]


def _batch_tangent(
    operands: _Operands,
    axes: Sequence[int | None],
    *,
    push_forward: _PushForward,
    pull_back: _PullBack,
) -> tuple[jax.Array, int]:
    operands, axes = list(operands), list(axes)
    if axes[0] is None:  # The first operand gives the result's type.
        size = next(x.shape[a] for x, a in zip(operands, axes, strict=True) if a is not None)
        operands[0], axes[0] = jax.lax.broadcast(operands[0], (size,)), 0
    output_axis = cast(int, axes[0])

    def push_batch_forward(operands: _Operands) -> jax.Array:
        return jax.vmap(push_forward, (axes,), output_axis)(list(operands))

    def pull_batch_back(operands: _Operands, cotangent: jax.Array) -> list[jax.Array | None]:
        cotangent_axes = [0 if axis is None else axis for axis in axes]
        mapped = jax.vmap(pull_back, (axes, output_axis), cotangent_axes)
        # An operand that the whole batch shares receives the sum of the cotangents.
        return [
            result.sum(0) if result is not None and axis is None else result
            for result, axis in zip(mapped(list(operands), cotangent), axes, strict=True)
        ]

    result = _tangent_p.bind(*operands, push_forward=push_batch_forward, pull_back=pull_batch_back)
    return result, output_axis


_tangent_p.def_impl(_evaluate_tangent)
_tangent_p.def_abstract_eval(_infer_tangent_type)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate_tangent, multiple_results=False))
ad.primitive_jvps[_tangent_p] = _differentiate_tangent
ad.primitive_transposes[_tangent_p] = _transpose_tangent
batching.primitive_batchers[_tangent_p] = _batch_tangent
