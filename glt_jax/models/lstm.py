"""Stacked LSTM layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from glt_jax.ops.backend import get_backend
from glt_jax.ops.dropout import apply_dropout
from glt_jax.ops.recurrence import GATE_COUNT, lstm
from glt_jax.ops.wavefront import run_stacked_lstm


class LSTM(nn.Module):
    """Stacked LSTM layers, with dropout between them."""

    units: int
    layers: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array, seeds: jax.Array | None = None) -> jax.Array:
        """Runs the layers from a zero state.

        Args:
            x: ``[batch, steps, features]``.
            seeds: The dropout seeds, ``[batch]`` of uint32, or None to disable dropout.

        Returns:
            The last layer's hidden states, ``[batch, steps, units]``.
        """
        # Not orthogonal: batched QR under vmap can deadlock jaxlib on few cores.
        kernel_init = nn.initializers.lecun_normal(in_axis=1, out_axis=0)
        x = x.transpose(1, 2, 0)
        kernels, biases = [], []
        for layer in range(self.layers):
            input_size = x.shape[1] if layer == 0 else self.units
            shape = (GATE_COUNT * self.units, input_size + self.units)
            kernels.append(self.param(f"kernel_{layer}", kernel_init, shape))
            biases.append(self.param(f"bias_{layer}", _initialise_bias, self.units))

        def apply_input_dropout(layer: int, inputs: jax.Array) -> jax.Array:
            return apply_dropout(inputs, seeds, self.dropout, f"lstm_{layer}", batch_axis=2)

        if get_backend().is_gpu:
            ones = jnp.ones((len(x), self.units, x.shape[2]), x.dtype)
            masks = [apply_input_dropout(layer, ones) for layer in range(1, self.layers)]
            x = run_stacked_lstm(x, kernels, biases, () if seeds is None else masks)
        else:
            for layer, (kernel, bias) in enumerate(zip(kernels, biases, strict=True)):
                if layer > 0:
                    x = apply_input_dropout(layer, x)
                x = lstm(x, kernel, bias)
        return x.transpose(2, 0, 1)


def _initialise_bias(_: jax.Array, units: int) -> jax.Array:
    """Returns a bias of 1 for the forget gate and 0 for the other gates."""
    return jnp.repeat(jnp.array([0.0, 1.0, 0.0, 0.0]), units)


# One LSTM for each component: parameters, inputs and seeds are stacked on a first axis.
ComponentLSTMs = nn.vmap(LSTM, variable_axes={"params": 0}, split_rngs={"params": True})
