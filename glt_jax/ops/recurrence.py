"""The LSTM layer: Eq. 1 to 6, with separate weights for the input and for the state."""

__lazy_modules__ = ["chex"]

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from glt_jax.ops.derivatives import attach_gradient
from glt_jax.ops.primitives import sigmoid, tanh

GATE_COUNT = 4  # The input gate, the forget gate, the candidate and the output gate.

type _State = tuple[jax.Array, jax.Array]  # The hidden and the cell state, or their gradients.


class _Residuals(NamedTuple):
    """The arrays that the backward pass reads."""

    x: jax.Array  # [steps, features, batch]
    kernel: jax.Array  # [4 * units, features + units]
    hidden: jax.Array  # [steps, units, batch]
    previous_cells: jax.Array  # [steps, units, batch]
    sums: jax.Array  # [steps, 4 * units, batch]


def _compute_gates(sums: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Eq. 1 to 4: the input gate, forget gate, candidate and output gate."""
    input_sum, forget_sum, candidate_sum, output_sum = sums
    return sigmoid(input_sum), sigmoid(forget_sum), tanh(candidate_sum), sigmoid(output_sum)


def advance_cell(
    sums: Sequence[jax.Array], previous_cell: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Eq. 1 to 6 for one time step.

    Args:
        sums: The pre-activations of the input gate, forget gate, candidate and output gate,
            each ``[units, batch]``.
        previous_cell: ``[units, batch]``.

    Returns:
        The hidden state and the cell state, each ``[units, batch]``.
    """
    chex.assert_equal_shape([*sums, previous_cell])
    input_gate, forget_gate, candidate, output_gate = _compute_gates(sums)
    cell = forget_gate * previous_cell + input_gate * candidate  # Eq. 5
    return output_gate * tanh(cell), cell  # Eq. 6


def backpropagate_cell(
    sums: Sequence[jax.Array], previous_cell: jax.Array, d_hidden: jax.Array, d_cell: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """The gradient of `advance_cell`.

    Args:
        sums: As in `advance_cell`.
        previous_cell: As in `advance_cell`.
        d_hidden: The gradient of the hidden state, ``[units, batch]``.
        d_cell: The gradient of the cell state from the next time step, ``[units, batch]``.

    Returns:
        The gradients of the four ``sums``, and that of ``previous_cell``.
    """
    input_gate, forget_gate, candidate, output_gate = _compute_gates(sums)
    cell_tanh = tanh(forget_gate * previous_cell + input_gate * candidate)
    d_cell += d_hidden * output_gate * (1 - cell_tanh**2)
    d_gates = [
        d_cell * candidate * input_gate * (1 - input_gate),
        d_cell * previous_cell * forget_gate * (1 - forget_gate),
        d_cell * input_gate * (1 - candidate**2),
        d_hidden * cell_tanh * output_gate * (1 - output_gate),
    ]
    return d_gates, d_cell * forget_gate


def lstm(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Runs an LSTM from a zero state.

    The batch is the minor axis, so that each gate is one contiguous block. The
    backward pass is written out, so that it stores little and computes the
    kernel's gradient as one product after the scan.

    Args:
        x: ``[steps, features, batch]``.
        kernel: ``[4 * units, features + units]``. Its rows are for the input gate,
            the forget gate, the candidate and the output gate.
        bias: ``[4 * units]``.

    Returns:
        The hidden states, ``[steps, units, batch]``.
    """
    dtype = jnp.result_type(x, kernel, bias)
    return _run_lstm(*(jnp.asarray(array, dtype) for array in (x, kernel, bias)))


def _run_forward(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, _Residuals]:
    def run_step(state: _State, step_input: jax.Array) -> tuple[_State, tuple[jax.Array, ...]]:
        hidden, previous_cell = state
        sums = kernel @ jnp.concatenate([step_input, hidden]) + bias[:, None]
        hidden, cell = advance_cell(jnp.split(sums, GATE_COUNT), previous_cell)
        return (hidden, cell), (hidden, previous_cell, sums)

    zeros = jnp.zeros((len(bias) // GATE_COUNT, x.shape[2]), x.dtype)
    _, step_outputs = jax.lax.scan(run_step, (zeros, zeros), x)
    hidden, previous_cells, sums = step_outputs
    return hidden, _Residuals(x, kernel, hidden, previous_cells, sums)


def _concatenate_blocks(blocks: list[jax.Array]) -> jax.Array:
    """``jnp.concatenate`` of equal-shaped blocks, as a select, which XLA vectorises on CPU."""
    block_index = jnp.arange(len(blocks))[:, None, None]
    stacked = blocks[0][None]
    for index, block in enumerate(blocks[1:], 1):
        stacked = jnp.where(block_index == index, block[None], stacked)
    return jax.lax.collapse(stacked, 0, 2)


def _run_backward(
    residuals: _Residuals, d_outputs: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x, kernel = residuals.x, residuals.kernel
    transposed_kernel = kernel.T

    def run_step(
        d_state: _State, step: tuple[jax.Array, jax.Array, jax.Array]
    ) -> tuple[_State, tuple[jax.Array, jax.Array]]:
        d_hidden, d_cell = d_state
        d_output, sums, previous_cell = step
        d_gates, d_cell = backpropagate_cell(
            jnp.split(sums, GATE_COUNT), previous_cell, d_hidden + d_output, d_cell
        )
        d_sums = _concatenate_blocks(d_gates)
        d_x, d_hidden = jnp.split(transposed_kernel @ d_sums, [x.shape[1]])
        return (d_hidden, d_cell), (d_x, d_sums)

    zeros = jnp.zeros_like(residuals.hidden[0])
    steps = (d_outputs, residuals.sums, residuals.previous_cells)
    _, step_gradients = jax.lax.scan(run_step, (zeros, zeros), steps, reverse=True)
    d_x, d_sums = step_gradients
    previous_hidden = jnp.concatenate([zeros[None], residuals.hidden[:-1]])
    operands = jnp.concatenate([x, previous_hidden], axis=1)
    flat_d_sums = jax.lax.collapse(d_sums.swapaxes(0, 1), 1, 3)  # [4 * units, steps * batch]
    d_kernel = flat_d_sums @ jax.lax.collapse(operands.swapaxes(1, 2), 0, 2)
    return d_x, d_kernel, d_sums.sum((0, 2))


_run_lstm = attach_gradient(lambda *arrays: _run_forward(*arrays)[0], _run_forward, _run_backward)
