"""Physics-aware gated attention (PAGA): Eq. 7 to 11."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from glt_jax.ops.differences import compute_pairwise_distances, convert_to_seconds
from glt_jax.ops.masks import check_mask, combine_masks
from glt_jax.ops.primitives import matmul, softmax, widen_to_float32
from glt_jax.ops.shapes import check_broadcast, check_shapes


def physics_gate(changes: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Eq. 8: ``sigmoid(changes @ kernel + bias)``.

    Args:
        changes: Step changes of the physical controls, ``[..., n, controls]``.
        kernel: ``[controls, heads]``.
        bias: ``[heads]``.

    Returns:
        A gate in (0, 1), ``[..., n, heads]``.
    """
    return jax.nn.sigmoid(compute_gate_logits(changes, kernel, bias))


def compute_gate_logits(changes: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Returns the argument of the sigmoid in `physics_gate`."""
    check_shapes(
        changes=(changes, "..., controls"), kernel=(kernel, "controls, heads"), bias=(bias, "heads")
    )
    return changes @ kernel + jax.lax.broadcast(bias, changes.shape[:-1])


def _scale_query(q: jax.Array, gate: jax.Array | None) -> jax.Array:
    """Applies Eq. 9's factors to the query, since each multiplies a whole row of scores."""
    scale = 1 / math.sqrt(q.shape[-1])
    return q * (scale if gate is None else scale * gate[..., None])


def check_attention_arguments(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array | None,
    gate: jax.Array | None,
    bias: jax.Array | None,
    mask: jax.Array | None,
) -> None:
    """Raises a ValueError that names any invalid argument of `paga_attention`."""
    check_shapes(
        q=(q, "..., queries, heads, d"),
        k=(k, "..., n, heads, d"),
        v=(v, "..., n, heads, dv"),
        gate=(gate, "..., queries, heads"),
    )
    gate_batch_shape = () if gate is None else gate.shape[:-2]
    batch_shape = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], gate_batch_shape)
    weights_shape = (*batch_shape, q.shape[-2], q.shape[-3], k.shape[-3])
    check_broadcast("bias", bias, weights_shape, "heads, queries, n")
    check_mask(mask, weights_shape)


def compute_attention_weights(
    q: jax.Array,
    k: jax.Array,
    gate: jax.Array | None,
    *,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """Eq. 9: ``softmax(gate * q . k / sqrt(d) + bias)`` over the keys; Eq. 7's with no gate.

    Args:
        q: ``[..., queries, heads, d]``.
        k: ``[..., n, heads, d]``.
        gate: ``[..., queries, heads]``, or None.
        bias: As in `paga_attention`.
        mask: As in `paga_attention`.
        is_causal: As in `paga_attention`.

    Returns:
        ``[..., heads, queries, n]``.
    """
    check_attention_arguments(q, k, None, gate, bias, mask)
    products = matmul(_scale_query(q, gate).swapaxes(-2, -3), jnp.moveaxis(k, -3, -1))
    scores = widen_to_float32(products)
    if bias is not None:
        scores = jnp.add(*jnp.broadcast_arrays(scores, jnp.asarray(bias, scores.dtype)))
    mask = combine_masks(mask, is_causal, jnp.arange(q.shape[-3]), k.shape[-3])
    if mask is not None:
        # Finite, so that a query with no allowed key has finite weights and gradients.
        mask, scores = jnp.broadcast_arrays(mask, scores)
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    return softmax(scores).astype(products.dtype)


def paga_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    gate: jax.Array | None,
    *,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    is_causal: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Attention whose scores are scaled by a physical gate (Eq. 7 and 9).

    The gate is one scalar for each query and head. It acts as an inverse softmax temperature for
    that row of weights, so it never changes the ranking of the keys. ``bias``, ``mask`` and
    ``is_causal`` mean what they do in ``jax.nn.dot_product_attention``.

    Args:
        q: Queries, ``[..., queries, heads, d]``.
        k: Keys, ``[..., n, heads, d]``.
        v: Values, ``[..., n, heads, dv]``.
        gate: ``[..., queries, heads]``, or None for plain attention.
        bias: Added to the gated scores. It broadcasts to ``[..., heads, queries, n]``.
        mask: True where a query may attend to a key. It broadcasts as ``bias`` does. A query with
            no allowed key gets uniform weights over all the keys.
        is_causal: Whether query i may attend only to keys 0 to i.

    Returns:
        The output, ``[..., queries, heads, dv]``, and the weights, ``[..., heads, queries, n]``.
    """
    check_attention_arguments(q, k, v, gate, bias, mask)
    weights = compute_attention_weights(q, k, gate, bias=bias, mask=mask, is_causal=is_causal)
    return matmul(weights, v.swapaxes(-2, -3)).swapaxes(-2, -3), weights


def make_paga_attention_fn[Result](
    gate: jax.Array, attention_fn: Callable[..., Result]
) -> Callable[..., Result]:
    """Returns ``attention_fn`` with Eq. 9's gate, for Flax's ``MultiHeadAttention`` layers.

    The gate multiplies a row of scores, and so can be applied to the query. The layer's masks,
    dropout, ``sow_weights`` and other options therefore work unchanged.

    Args:
        gate: ``[..., queries, heads]``.
        attention_fn: The ``dot_product_attention`` of ``flax.linen``, ``flax.nnx`` or ``jax.nn``,
            or another function whose first argument is the query, ``[..., queries, heads, d]``.

    Returns:
        A function with the signature of ``attention_fn``.
    """

    # Linen passes only the keyword arguments that the wrapped signature names.
    @functools.wraps(attention_fn)
    def attend_with_gate(query: jax.Array, *args: Any, **kwargs: Any) -> Result:
        check_shapes(query=(query, "..., queries, heads, d"), gate=(gate, "..., queries, heads"))
        factors = jnp.asarray(gate, query.dtype)[..., None]
        return attention_fn(jnp.multiply(*jnp.broadcast_arrays(query, factors)), *args, **kwargs)

    return attend_with_gate


def attend_single_query(
    q: jax.Array,
    x: jax.Array,
    key_kernel: jax.Array,
    value_kernel: jax.Array,
    gate: jax.Array | None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Computes `paga_attention` for one query, without materialising the keys or the values.

    Args:
        q: ``[..., heads, d]``.
        x: ``[..., n, width]``.
        key_kernel: Projects ``x`` to the keys, ``[width, heads, d]``.
        value_kernel: Projects ``x`` to the values, ``[width, heads, d]``.
        gate: ``[..., heads]``, or None.
        bias: Added to the gated scores, ``[..., n, heads]``, or None.

    Returns:
        ``[..., heads, d]``.
    """
    scores = matmul(x, jnp.einsum("...hd,whd->...wh", _scale_query(q, gate), key_kernel))
    if bias is not None:
        scores += bias
    return pool_values(jax.nn.softmax(scores, axis=-2), x, value_kernel)


def pool_values(weights: jax.Array, x: jax.Array, value_kernel: jax.Array) -> jax.Array:
    """Computes one query's weighted sum of the values, without materialising them.

    Args:
        weights: ``[..., n, heads]``.
        x: ``[..., n, width]``.
        value_kernel: Projects ``x`` to the values, ``[width, heads, d]``.

    Returns:
        ``[..., heads, d]``.
    """
    pooled = jnp.einsum("...nh,...nw->...hw", weights, x)
    return jnp.einsum("...hw,whd->...hd", pooled, value_kernel)


def physics_prior(
    times: Any, tau: Any, positions: ArrayLike | None = None, delta: float = math.inf
) -> jax.Array:
    """Eq. 10: ``exp(-|t_i - t_j| / tau) * [|r_i - r_j| < delta]``.

    Args:
        times: ``[..., n]``: numbers of any dtype, or NumPy, pandas or ``datetime`` times.
        tau: The diffusion time constant, a scalar or ``[...]``. It is in the unit of numeric
            ``times``, and otherwise a duration such as ``np.timedelta64(5, "m")``.
        positions: Each step's sensor position, ``[..., n, dims]``. None makes the indicator 1.
        delta: The interaction distance, in the unit of ``positions``.

    Returns:
        ``[..., n, n]``.
    """
    check_shapes(times=(times, "..., n"), tau=(tau, "..."), positions=(positions, "..., n, dims"))
    times, tau = convert_to_seconds(times, tau)
    lag = compute_pairwise_distances(times)
    lag, tau = jnp.broadcast_arrays(lag, jnp.asarray(tau)[..., None, None])
    prior = jnp.exp(-lag / tau)
    if positions is None:
        return prior
    if not isinstance(positions, jax.Array):
        positions = np.asarray(positions)
    squared_distance = sum(
        jnp.square(compute_pairwise_distances(positions[..., axis]))
        for axis in range(positions.shape[-1])
    )
    is_near = jnp.sqrt(squared_distance) < delta
    is_near, prior = jnp.broadcast_arrays(is_near, prior)
    return jnp.where(is_near, prior, 0)


def physics_loss(
    weights: jax.Array,
    prior: jax.Array,
    *,
    normalise: bool = True,
    mask: jax.Array | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """Eq. 11: the mean of ``(weights - prior) ** 2`` over both time axes, and over heads.

    Args:
        weights: ``[..., heads, n, n]``.
        prior: ``[..., n, n]``, from `physics_prior`.
        normalise: Scale the prior's rows to sum to 1, as rows of ``weights`` do. False gives the
            equation as the paper prints it.
        mask: As in `paga_attention`. The mean and the prior's row sums cover only the pairs where
            it is True, and the other values may be NaN. Excluding padding as both queries and
            keys gives the loss of the unpadded sequence.
        is_causal: Whether to exclude also the keys after each query.

    Returns:
        ``[...]``. It is 0 where ``mask`` excludes every pair.
    """
    check_shapes(weights=(weights, "..., heads, queries, n"), prior=(prior, "..., queries, n"))
    check_mask(mask, weights.shape)
    mask = combine_masks(mask, is_causal, jnp.arange(weights.shape[-2]), weights.shape[-1])
    pair_axes = (-3, -2, -1)
    if mask is None:
        if normalise:
            prior = prior / prior.sum(-1, keepdims=True)
        weights, prior = jnp.broadcast_arrays(weights, prior[..., None, :, :])
        return jnp.square(weights - prior).mean(pair_axes)

    mask, weights, prior = jnp.broadcast_arrays(mask, weights, prior[..., None, :, :])
    weights, prior = jnp.where(mask, weights, 0), jnp.where(mask, prior, 0)
    if normalise:
        row_sums = prior.sum(-1, keepdims=True)
        prior = prior / jnp.where(row_sums == 0, 1, row_sums)
    errors = jnp.square(weights - prior)
    pair_count = jnp.maximum(mask.sum(pair_axes), 1)
    return (widen_to_float32(errors).sum(pair_axes) / pair_count).astype(errors.dtype)


def compute_positional_encoding(length: int, width: int) -> np.ndarray:
    """Returns ``[length, width]``, with sines in the even columns and cosines in the odd ones."""
    column = np.arange(width)
    angle = np.arange(length)[:, None] / 10_000 ** (2 * (column // 2) / width)
    return np.where(column % 2 == 0, np.sin(angle), np.cos(angle))
