"""Stacked LSTM layers as one unrolled wavefront: the GPU form of `recurrence.lstm`.

In iteration ``i``, layer ``l`` computes time step ``i - l``. All layers then share one matrix
product and one element-wise kernel in each of ``steps + layers - 1`` iterations.

XLA emits a kernel for each array shape, and copies a sliced operand of a product. An iteration
therefore writes one packed array, ``[layers, blocks, width, batch]``, which the next product reads
whole, with zero weights for the block that it does not need.

- The forward blocks are the input, the hidden state and the cell state. The input's last row is
  1, so the product adds the bias, and the kernel's gradient includes that of the bias.
- The backward blocks are the gradients of the four gate sums and of the cell state.

The cell equations run once for each block, on tiled operands, and each block keeps the result
that it needs. If the blocks shared one result, XLA would store it with a third kernel.

Zeros pad the features and the units to ``width``. A padded unit has zero weights and stays zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glt_jax.ops.derivatives import attach_gradient
from glt_jax.ops.padding import pad_axis
from glt_jax.ops.recurrence import GATE_COUNT, advance_cell, backpropagate_cell

_INPUT, _HIDDEN, _CELL = range(3)
_STATE_BLOCK_COUNT = 3
_GRADIENT_BLOCK_COUNT = GATE_COUNT + 1
_WIDTH_ALIGNMENT = 4  # A product loads 16-byte vectors only from aligned rows.


class _Residuals(NamedTuple):
    """The arrays that the backward pass reads. The lists have an entry for each iteration."""

    kernel: jax.Array
    masks: jax.Array | None
    states: list[jax.Array]  # [layers, 3, width, batch], before the iteration
    sums: list[jax.Array]  # [layers, 4, width, batch]


def run_stacked_lstm(
    x: jax.Array,
    kernels: Sequence[jax.Array],
    biases: Sequence[jax.Array],
    masks: Sequence[jax.Array] = (),
) -> jax.Array:
    """Runs stacked LSTM layers from a zero state.

    Args:
        x: The first layer's input, ``[steps, features, batch]``.
        kernels: For each layer, ``[4 * units, inputs + units]``, as in `recurrence.lstm`.
        biases: For each layer, ``[4 * units]``.
        masks: For each layer but the first, the dropout factors of its input,
            ``[steps, units, batch]``. Empty for no dropout.

    Returns:
        The last layer's hidden states, ``[steps, units, batch]``.
    """
    dtype = jnp.result_type(x, *kernels, *biases)
    unit_count = len(biases[0]) // GATE_COUNT
    width = max(x.shape[1], unit_count) + 1
    width += -width % _WIDTH_ALIGNMENT

    def pack_kernel(kernel: jax.Array, bias: jax.Array) -> jax.Array:
        """``[4 * width, 2 * width]``: the weights of the input block and the hidden block."""
        input_kernel = kernel[:, :-unit_count]
        hidden_kernel = kernel[:, -unit_count:]
        columns = [
            pad_axis(input_kernel, width - 1),
            bias[:, None],
            pad_axis(hidden_kernel, width),
        ]
        by_gate = jnp.concatenate(columns, 1).reshape(GATE_COUNT, unit_count, -1)
        return pad_axis(by_gate, width).reshape(GATE_COUNT * width, -1)

    delayed_masks = [
        jnp.pad(mask, ((layer, len(masks) - layer), (0, width - unit_count), (0, 0)))
        for layer, mask in enumerate(masks)
    ]
    return _run_wavefront(
        jnp.pad(x.astype(dtype), ((0, len(kernels)), (0, width - x.shape[1]), (0, 0))),
        jnp.stack(delayed_masks, 1, dtype=dtype) if masks else None,
        jnp.stack(list(map(pack_kernel, kernels, biases)), dtype=dtype),
    )[:, :unit_count]


def _select_blocks(blocks: Sequence[jax.Array]) -> jax.Array:
    """Packs block ``i`` of the tiled result ``blocks[i]``, for each ``i``.

    Each result is ``[layers, len(blocks) * width, batch]``.
    """
    layer_count, row_count, batch_size = blocks[0].shape
    rows = jax.lax.broadcasted_iota(jnp.int32, blocks[0].shape, 1)
    width = row_count // len(blocks)
    result = blocks[0]
    for index, block in enumerate(blocks[1:], 1):
        result = jnp.where(rows >= index * width, block, result)
    return result.reshape(layer_count, len(blocks), width, batch_size)


def _clear_idle_layers(x: jax.Array, active_layer_count: int) -> jax.Array:
    """Zeroes the layers that the wavefront has not reached."""
    return pad_axis(x[:active_layer_count], len(x), axis=0)


def _set_bias_input(state: jax.Array) -> jax.Array:
    """Sets the last row of each input block to 1."""
    is_bias = np.zeros((1, *state.shape[1:3], 1), bool)
    is_bias[:, _INPUT, -1] = True
    return jnp.where(is_bias, 1, state)


def _run_forward(
    x: jax.Array, masks: jax.Array | None, kernel: jax.Array
) -> tuple[jax.Array, _Residuals]:
    """Returns the last layer's hidden states, ``[steps, width, batch]``, and the residuals.

    Args:
        x: ``[iterations + 1, width, batch]``, with zeros after the last step.
        masks: Factors for the hidden states that each iteration passes to the layers above,
            ``[iterations, layers - 1, width, batch]``.
        kernel: ``[layers, 4 * width, 2 * width]``.
    """
    layer_count = len(kernel)
    width = x.shape[1]
    padded_kernel = jax.lax.optimization_barrier(
        pad_axis(kernel, _STATE_BLOCK_COUNT * width, axis=2)
    )
    first_state = pad_axis(pad_axis(x[0][None, None], _STATE_BLOCK_COUNT), layer_count, axis=0)
    states = [_set_bias_input(first_state)]
    all_sums = []
    for iteration in range(len(x) - 1):
        mask = None if masks is None else masks[iteration]
        active_layer_count = min(iteration + 1, layer_count)
        state, sums = _advance_layers(
            states[-1], x[iteration + 1], mask, padded_kernel, active_layer_count
        )
        states.append(state)
        all_sums.append(sums)
    hidden = jnp.stack([state[-1, _HIDDEN] for state in states[layer_count:]])
    return hidden, _Residuals(kernel, masks, states[:-1], all_sums)


@jax.jit(static_argnames="active_layer_count")
def _advance_layers(
    state: jax.Array,
    next_x: jax.Array,
    mask: jax.Array | None,
    kernel: jax.Array,
    active_layer_count: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns the next packed state and this iteration's gate sums."""
    sums = (kernel @ jax.lax.collapse(state, 1, 3)).reshape(len(state), -1, *state.shape[2:])

    def tile_blocks(x: jax.Array) -> jax.Array:
        """A layer's input block is computed from the layer below."""
        return jnp.concatenate([jnp.roll(x, 1, 0), x, x], 1)

    gate_sums = jnp.unstack(_clear_idle_layers(sums, active_layer_count), axis=1)
    hidden, cell = advance_cell([tile_blocks(x) for x in gate_sums], tile_blocks(state[:, _CELL]))
    row_count = hidden.shape[1]
    layer_inputs = hidden
    if mask is not None:
        layer_inputs *= pad_axis(jnp.pad(mask, ((1, 0), (0, 0), (0, 0))), row_count)
    is_first_layer = jax.lax.broadcasted_iota(jnp.int32, hidden.shape, 0) == 0
    inputs = jnp.where(is_first_layer, pad_axis(next_x[None], row_count), layer_inputs)
    state = _select_blocks([inputs, hidden, cell])
    return jax.lax.optimization_barrier(_set_bias_input(state)), sums


def _run_backward(residuals: _Residuals, d_outputs: jax.Array) -> tuple[jax.Array, None, jax.Array]:
    masks, states = residuals.masks, residuals.states
    layer_count, _, width, batch_size = states[0].shape
    transposed_kernel = jax.lax.optimization_barrier(
        pad_axis(residuals.kernel.mT, _GRADIENT_BLOCK_COUNT * width, axis=2)
    )
    d_outputs = jnp.pad(d_outputs, ((layer_count - 1, 0), (0, 0), (0, 0)))
    d_packed = jnp.zeros((layer_count, _GRADIENT_BLOCK_COUNT, width, batch_size), d_outputs.dtype)
    d_state = jnp.zeros_like(states[0][:, :_CELL])
    d_x = [d_state[0, _INPUT]]
    d_sums: list[jax.Array] = []
    for iteration in reversed(range(len(states))):
        d_packed, d_state = _backpropagate_layers(
            (d_packed, d_state, d_outputs[iteration]),
            residuals.sums[iteration],
            states[iteration],
            None if masks is None else masks[iteration],
            transposed_kernel,
            min(iteration + 1, layer_count),
        )
        d_x.insert(0, d_state[0, _INPUT])
        d_sums.insert(0, jax.lax.collapse(d_packed[:, :GATE_COUNT], 1, 3))
    operands = jnp.stack([jax.lax.collapse(state[:, :_CELL], 1, 3) for state in states])
    # The barriers keep one copy of each operand, and one product for each iteration: a single
    # contraction over all iterations has too few output tiles to fill a GPU.
    all_d_sums, operands = jax.lax.optimization_barrier((jnp.stack(d_sums), operands))
    d_kernel = jax.lax.optimization_barrier(
        jnp.einsum("ilgb,ilrb->ilgr", all_d_sums, operands)
    ).sum(0)
    return jnp.stack(d_x), None, d_kernel


@jax.jit(static_argnames="active_layer_count")
def _backpropagate_layers(
    cotangents: tuple[jax.Array, jax.Array, jax.Array],
    sums: jax.Array,
    state: jax.Array,
    mask: jax.Array | None,
    transposed_kernel: jax.Array,
    active_layer_count: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns this iteration's packed gradients, and those of its input and hidden blocks."""
    d_packed, d_state, d_output = cotangents

    def tile_blocks(x: jax.Array) -> jax.Array:
        return jnp.concatenate([x] * _GRADIENT_BLOCK_COUNT, 1)  # XLA would undo a broadcast.

    d_layer_inputs = tile_blocks(d_state[1:, _INPUT])
    if mask is not None:
        d_layer_inputs *= tile_blocks(mask)
    d_gates, d_cell = backpropagate_cell(
        [tile_blocks(x) for x in jnp.unstack(sums, axis=1)],
        tile_blocks(state[:, _CELL]),
        tile_blocks(d_state[:, _HIDDEN])
        + jnp.concatenate([d_layer_inputs, tile_blocks(d_output[None])]),
        tile_blocks(d_packed[:, -1]),
    )
    d_packed = _clear_idle_layers(_select_blocks([*d_gates, d_cell]), active_layer_count)
    d_packed = jax.lax.optimization_barrier(d_packed)
    return d_packed, (transposed_kernel @ jax.lax.collapse(d_packed, 1, 3)).reshape(d_state.shape)


_run_wavefront = attach_gradient(
    lambda *arrays: _run_forward(*arrays)[0], _run_forward, _run_backward
)
