"""A Transformer encoder with physics-aware gated attention."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from glt_jax.config import ModelConfig
from glt_jax.models.layers import Dense, LayerNorm
from glt_jax.ops.attention import (
    attend_single_query,
    compute_attention_weights,
    compute_gate_logits,
    compute_positional_encoding,
    paga_attention,
    pool_values,
)
from glt_jax.ops.backend import get_backend
from glt_jax.ops.dropout import apply_dropout
from glt_jax.ops.primitives import matmul


class Encoding(NamedTuple):
    """The results of a network's backbone.

    Attributes:
        states: The newest step of each stage, ``[components, batch, width]``.
        attention: Each layer's weights, ``[components, batch, heads, steps, steps]``.
        gates: Each layer's gate, ``[batch, steps, heads]``, or None with no gate.
    """

    states: list[jax.Array]
    attention: list[jax.Array]
    gates: list[jax.Array | None]


class AttentionInputs(NamedTuple):
    """What shapes every layer's attention, apart from the states. None omits that term.

    Attributes:
        control_changes: The input of the gates, ``[batch, steps, controls]``.
        log_prior: The logarithm of Eq. 10, ``[batch or 1, steps, steps]``.
        log_window: The logarithm of Eq. 13, ``[batch, steps]``.
    """

    control_changes: jax.Array | None = None
    log_prior: jax.Array | None = None
    log_window: jax.Array | None = None


def apply_encoder(
    config: ModelConfig, x: jax.Array, inputs: AttentionInputs, seeds: jax.Array | None
) -> Encoding:
    """Adds the positional encoding and runs the layers, as submodules of the calling module.

    Args:
        config: The model settings.
        x: ``[components, batch, steps, width]``.
        inputs: The inputs of the gate and of the scores' bias.
        seeds: The dropout seeds, ``[batch]`` of uint32, or None to disable dropout.

    Returns:
        An encoding with one state: the last layer's newest step.
    """
    x += compute_positional_encoding(x.shape[2], config.width).astype(x.dtype)[None, None]
    x = apply_dropout(x, seeds, config.dropout, "positions", batch_axis=1)
    attention, gates = [], []
    for index in range(config.encoder_layers):
        is_last = index == config.encoder_layers - 1
        layer = EncoderLayer(config, is_last, name=f"encoder_{index}")
        x, weights, gate = layer(x, inputs, seeds)
        attention.append(weights)
        gates.append(gate)
    return Encoding([x[:, :, -1]], attention, gates)


class EncoderLayer(nn.Module):
    """Attention and a feed-forward block, each with a residual connection and normalisation.

    Attributes:
        config: The model settings.
        is_last: Whether to compute only the newest step, which is all that the heads read.
    """

    config: ModelConfig
    is_last: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, inputs: AttentionInputs, seeds: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Runs the layer.

        Args:
            x: ``[components, batch, steps, width]``.
            inputs: The inputs of the gate and of the scores' bias.
            seeds: The dropout seeds, ``[batch]`` of uint32, or None to disable dropout.

        Returns:
            The output, shaped as ``x`` but with one step if ``is_last``, then the attention
            weights and the gate, shaped as in `Encoding`.
        """
        config = self.config

        def apply_site_dropout(branch: jax.Array, site: str) -> jax.Array:
            return apply_dropout(branch, seeds, config.dropout, f"{self.name}_{site}", batch_axis=1)

        gate_logits = gate = None
        if inputs.control_changes is not None:
            gate_logits = self._compute_gate_logits(inputs.control_changes)
            gate = jax.nn.sigmoid(gate_logits)
        bias = self._compute_score_bias(inputs, gate_logits)
        attended, weights = self._compute_attention(x, gate, bias, is_training=seeds is not None)
        if self.is_last:
            x = x[:, :, -1:]
        attended = Dense(config.width, name="output")(attended.reshape(x.shape))
        x = LayerNorm(name="attention_norm")(x + apply_site_dropout(attended, "attention"))
        hidden = nn.relu(Dense(config.dense_units, name="expand")(x))
        x = x + apply_site_dropout(Dense(config.width, name="contract")(hidden), "feed_forward")
        return LayerNorm(name="feed_forward_norm")(x), weights, gate

    def _compute_gate_logits(self, control_changes: jax.Array) -> jax.Array:
        """Eq. 8 before its sigmoid: returns ``[batch, steps, heads]``."""
        config = self.config
        # From zeros, any dependence of the gate on a control has been learned.
        is_zero = config.gate_form == "key"
        kernel_init = nn.initializers.zeros if is_zero else nn.initializers.lecun_normal()
        kernel = self.param("gate_kernel", kernel_init, (control_changes.shape[-1], config.heads))
        bias = self.param("gate_bias", nn.initializers.zeros, (config.heads,))
        return compute_gate_logits(control_changes, kernel, bias)

    def _compute_score_bias(
        self, inputs: AttentionInputs, gate_logits: jax.Array | None
    ) -> jax.Array | None:
        """Returns terms that broadcast to ``[1, batch, heads, steps, steps]``, summed, or None."""
        terms = []
        if gate_logits is not None and self.config.gate_form == "key":
            terms.append(gate_logits.mT[:, :, None, :])
        if inputs.log_window is not None:
            terms.append(inputs.log_window[:, None, None, :])
        if inputs.log_prior is not None:
            strength = self.param("prior_strength", _initialise_prior_strength, self.config.heads)
            terms.append(strength[None, :, None, None] * inputs.log_prior[:, None])
        return sum(terms[1:], start=terms[0])[None] if terms else None

    def _compute_attention(
        self, x: jax.Array, gate: jax.Array | None, bias: jax.Array | None, is_training: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Eq. 7 and 9: returns the heads' outputs, and the weights of every query."""
        config = self.config

        def split_heads(projected: jax.Array) -> jax.Array:
            return projected.reshape(*projected.shape[:-1], config.heads, -1)

        def project_to_heads(kernel: jax.Array) -> jax.Array:
            return split_heads(matmul(x.reshape(-1, config.width), kernel).reshape(x.shape))

        # A key bias would cancel in the softmax, and a value bias would duplicate the output's.
        query_layer = Dense(config.width, name="query")
        kernel_shape = (config.width, config.width)
        key_kernel = self.param("key_kernel", nn.initializers.lecun_normal(), kernel_shape)
        value_kernel = self.param("value_kernel", nn.initializers.lecun_normal(), kernel_shape)
        shared_gate = None if gate is None else gate[None]  # The same for every component.
        queries = split_heads(query_layer(x))
        keys = project_to_heads(key_kernel)
        if not self.is_last:
            return paga_attention(
                queries, keys, project_to_heads(value_kernel), shared_gate, bias=bias
            )

        weights = compute_attention_weights(queries, keys, shared_gate, bias=bias)
        if is_training and config.paga and get_backend().is_gpu:
            # Training computes every row of weights anyway, for the physics loss.
            return pool_values(weights[..., -1, :].mT, x, split_heads(value_kernel)), weights
        newest_gate = None if shared_gate is None else shared_gate[:, :, -1]
        newest_bias = None if bias is None else bias[..., -1, :].mT
        newest_query = split_heads(query_layer(x[:, :, -1]))
        attended = attend_single_query(
            newest_query,
            x,
            split_heads(key_kernel),
            split_heads(value_kernel),
            newest_gate,
            newest_bias,
        )
        return attended, weights


def _initialise_prior_strength(_: jax.Array, head_count: int) -> jax.Array:
    """Returns 1, 1/2, 1/4 and so on, so that each head has twice the range of the one before."""
    return jnp.exp2(-jnp.arange(head_count, dtype=float))
