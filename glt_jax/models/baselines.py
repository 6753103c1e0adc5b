"""The networks that the paper compares with. They share the inputs, fusion layer and heads.

Transformer-LSTM is not among them: it is GL-TransLSTM with its three modules off.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from glt_jax.config import ModelConfig
from glt_jax.models.encoder import AttentionInputs, Encoding, apply_encoder
from glt_jax.models.gl_translstm import GLTransLSTM
from glt_jax.models.interface import Inputs, Window
from glt_jax.models.layers import Dense
from glt_jax.models.lstm import LSTM
from glt_jax.ops.dropout import apply_dropout


def _apply_lstm(config: ModelConfig, x: jax.Array, seeds: jax.Array | None) -> jax.Array:
    return LSTM(config.lstm_units, config.lstm_layers, config.dropout)(x, seeds)[:, -1]


def _apply_gru(config: ModelConfig, x: jax.Array, seeds: jax.Array | None) -> jax.Array:
    for layer in range(config.lstm_layers):
        if layer > 0:
            x = apply_dropout(x, seeds, config.dropout, f"gru_{layer}")
        state = jnp.zeros((len(x), config.lstm_units), jnp.promote_types(x.dtype, jnp.float32))
        x = jnp.asarray(nn.RNN(nn.GRUCell(config.lstm_units))(x, initial_carry=state), x.dtype)
    return x[:, -1]


def _apply_bpnn(config: ModelConfig, x: jax.Array, seeds: jax.Array | None) -> jax.Array:
    x = x.reshape(len(x), -1)
    for layer, units in enumerate((2 * config.dense_units, config.dense_units)):
        x = apply_dropout(nn.relu(Dense(units)(x)), seeds, config.dropout, f"dense_{layer}")
    return x


def _apply_cnn(config: ModelConfig, x: jax.Array, seeds: jax.Array | None) -> jax.Array:
    for dilation in (1, 2, 4):
        x = nn.relu(nn.Conv(config.width, 3, kernel_dilation=dilation, padding="CAUSAL")(x))
        x = apply_dropout(x, seeds, config.dropout, f"convolution_{dilation}")
    return jnp.concatenate([x[:, -1], x.mean(1)], -1)


def _apply_transformer(config: ModelConfig, x: jax.Array, seeds: jax.Array | None) -> jax.Array:
    single_component = Dense(config.width)(x)[None]
    encoding = apply_encoder(config, single_component, AttentionInputs(), seeds)
    return encoding.states[0][0]


def _select_newest_step(config: ModelConfig, x: jax.Array, seeds: jax.Array | None) -> jax.Array:
    """Reads no sequence, so that the fusion layer has only the engineered features."""
    return x[:, -1]


# Each maps [batch, steps, features] to [batch, state].
BACKBONES = {
    "lstm": _apply_lstm,
    "gru": _apply_gru,
    "bpnn": _apply_bpnn,
    "cnn": _apply_cnn,
    "transformer": _apply_transformer,
    "shortcut": _select_newest_step,
}


class Baseline(GLTransLSTM):
    """Replaces the LSTMs and the encoder by the backbone ``config.name``, on one component."""

    model_names = tuple(BACKBONES)

    def _encode_components(
        self, x: jax.Array, inputs: Inputs, window: Window | None, seeds: jax.Array | None
    ) -> Encoding:
        if len(x) != 1:
            raise ValueError(
                f"components must be [batch, 1, steps] for the model {self.config.name!r}, got "
                f"{inputs.components.shape}. Pass the undecomposed signal."
            )
        state = BACKBONES[self.config.name](self.config, x[0], seeds)
        projected = Dense(self.config.width, name="projection")(state)
        return Encoding(states=[projected[None]], attention=[], gates=[])


def build_network(
    config: ModelConfig, classes: int = 3, dtype: DTypeLike | None = None
) -> GLTransLSTM:
    """Returns the Linen module that ``config.name`` selects.

    Args:
        config: The model settings. The paper's three modules are off in any model but GL-TransLSTM.
        classes: The number of classes.
        dtype: As in `GLTransLSTM`.
    """
    module_type = Baseline if config.name in BACKBONES else GLTransLSTM
    return module_type(config.resolve_modules(), classes, dtype)
