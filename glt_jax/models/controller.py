"""The differentiable window controller (Eq. 12) and its rule layer."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from glt_jax.config import ModelConfig
from glt_jax.models.interface import Inputs, Window
from glt_jax.models.lstm import LSTM
from glt_jax.ops.window import cold_rule, compute_log_window, jump_rule

_INITIAL_LOGIT = 2.0  # Offsets start near 0 and feature weights near 1.


class WindowController(nn.Module):
    """Predicts each window's length, offset and feature weights from the recent changes.

    Attributes:
        config: The model settings.
        features: The number of feature weights.
    """

    config: ModelConfig
    features: int

    @nn.compact
    def __call__(self, inputs: Inputs) -> Window:
        """Returns each example's window, after the jump rule and the cold rule."""
        config = self.config
        signal = inputs.components.sum(1)
        valve_changes = inputs.valve_changes
        if valve_changes is None:
            valve_changes = jnp.zeros_like(signal)
        changes = [jnp.diff(signal, prepend=signal[:, :1])[..., None], valve_changes[..., None]]
        if inputs.control_changes is not None:
            changes.append(inputs.control_changes)
        recent_changes = jnp.concatenate(changes, axis=-1)[:, -config.controller_steps :]
        state = LSTM(config.controller_units, name="lstm")(recent_changes)[:, -1]
        # The logits of the length, the offset and each feature weight.
        logits = nn.Dense(2 + self.features, name="choice")(state)

        min_length, max_length = config.window_min, config.window_max
        # With this bias, a zero logit gives the length config.window.
        length_bias = math.log((config.window - min_length) / (max_length - config.window))
        length = min_length + (max_length - min_length) * jax.nn.sigmoid(logits[:, 0] + length_bias)
        offset = config.offset_max * jax.nn.sigmoid(logits[:, 1] - _INITIAL_LOGIT)
        if inputs.rise is not None:
            length = jump_rule(length, inputs.rise, valve_changes[:, -1], max_length)
        if inputs.ambient is not None:
            length = cold_rule(
                length, inputs.ambient, config.cold_threshold, config.cold_gain, max_length
            )
        # An anchored window is the older half of a Gaussian that is centred on the offset.
        centred_length = length if config.window_form == "centred" else 0.0
        sigma = config.sigma or length / 2
        log_weights = compute_log_window(centred_length, offset, sigma, signal.shape[-1])
        feature_weights = jax.nn.sigmoid(logits[:, 2:] + _INITIAL_LOGIT)
        return Window(length, offset, feature_weights, jnp.exp(log_weights), log_weights)
