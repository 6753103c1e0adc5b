"""CEEMDAN: complete ensemble empirical mode decomposition with adaptive noise."""

__lazy_modules__ = ["chex"]

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from glt_jax.ops.backend import get_backend
from glt_jax.ops.blocks import map_blocks
from glt_jax.ops.ceemdan.sifting import extract_converged_mode, extract_first_mode
from glt_jax.ops.ceemdan.stopping import count_extrema
from glt_jax.ops.compilation import map_chunks, reduce_pairwise
from glt_jax.ops.padding import pad_rows
from glt_jax.ops.shapes import check_shapes

# A residue below either limit, in standard deviations of the signal, is decomposed no further.
_MIN_RESIDUE_RANGE = 0.01
_MIN_RESIDUE_L1_NORM = 0.05
# On a CPU, each thread takes a block of about this many samples, trials included.
_SAMPLES_PER_BLOCK = 2**18
_BLOCK_ALIGNMENT = 8  # signals


def ceemdan(
    x: ArrayLike,
    key: jax.Array,
    *,
    num_imfs: int = 4,
    trials: int = 20,
    sifts: int | None = 3,
    epsilon: float = 0.2,
) -> jax.Array:
    """Splits signals into intrinsic mode functions (IMFs) and a residue that sum to them.

    Called on concrete arrays, it gives a signal the same result in any batch, uses every CPU
    core, and centres NumPy float64 input before any cast to float32.

    Args:
        x: Signals, ``[..., n]``. A NaN affects only the signal that contains it.
        key: Seeds the noise, which all the signals share.
        num_imfs: The number of IMFs to return. Those that a signal lacks are zeros.
        trials: The number of noise realisations in the ensemble.
        sifts: The number of sifting iterations for each IMF. None sifts each trial until it meets
            PyEMD's default stopping rule, which is slower.
        epsilon: The noise amplitude, relative to the residue's standard deviation.

    Returns:
        ``[..., num_imfs + 1, n]``: the IMFs, highest frequency first, then the residue.
    """
    shape = np.shape(x)
    if not shape or shape[-1] < 2:
        raise ValueError(f"x must be [..., n] with n of at least 2, got {shape}.")
    for name, count in {"num_imfs": num_imfs, "trials": trials, "sifts": sifts}.items():
        if count is not None and count < 1:
            raise ValueError(f"{name} must be at least 1, got {count}.")
    length = shape[-1]
    array_module = jnp if isinstance(x, jax.Array) else np
    signals = array_module.reshape(x, (-1, length))
    signal_count = len(signals)
    dtype = jnp.result_type(signals, jnp.float32)
    modes = _draw_noise_modes(key, (trials, length), dtype, num_imfs, sifts)
    result_shape = (*shape[:-1], num_imfs + 1, length)

    def decompose_block(block: jax.Array | np.ndarray) -> jax.Array:
        if not jnp.issubdtype(block.dtype, jnp.floating):
            block = block.astype(float)
        origin = block[:, :1]
        return _decompose_shifted((block - origin).astype(dtype), origin, modes, sifts, epsilon)

    is_traced = any(isinstance(value, jax.core.Tracer) for value in (signals, modes, epsilon))
    if is_traced or signal_count == 0:
        return decompose_block(signals).reshape(result_shape)
    if get_backend().is_gpu:  # One compiled chunk serves every batch size, with the same rounding.
        chunk_size = _choose_chunk_size(length, trials)
        padded = pad_rows(signals, chunk_size)
        starts = range(0, len(padded), chunk_size)
        chunks = [decompose_block(padded[start : start + chunk_size]) for start in starts]
        return jnp.concatenate(chunks)[:signal_count].reshape(result_shape)
    host_signals = np.asarray(signals)
    components = map_blocks(
        lambda indices: decompose_block(host_signals[indices]),
        signal_count,
        _choose_block_size(length, trials),
    )
    return jax.device_put(components.reshape(result_shape))


@functools.partial(jax.jit, static_argnames=("num_imfs", "sifts"))
def compute_noise_modes(noise: jax.Array, *, num_imfs: int, sifts: int | None) -> jax.Array:
    """Decomposes each row of noise, in units of its first mode's standard deviation.

    Args:
        noise: ``[trials, n]``.
        num_imfs: The number of modes. A row with fewer gives its trend, then zeros.
        sifts: The number of sifting iterations for each mode, or None for PyEMD's stopping rule.

    Returns:
        ``[num_imfs, trials, n]``.
    """

    def remove_mode(residue: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        if sifts is None:
            mode, has_mode = extract_converged_mode(residue, jnp.zeros_like(residue[0]))
        else:
            mode, has_mode = extract_first_mode(residue, sifts)
        mode = jnp.where(has_mode[None], mode, residue)
        return residue - mode, mode

    _, modes = jax.lax.scan(remove_mode, noise.T, length=num_imfs)
    return (modes / _compute_std(modes[0])[None]).transpose(0, 2, 1)


@functools.partial(jax.jit, static_argnames="sifts")
def decompose_signals(
    x: jax.Array, modes: jax.Array, *, sifts: int | None, epsilon: float, offsets: ArrayLike = 0.0
) -> jax.Array:
    """Runs CEEMDAN with the given noise. A signal's result does not depend on the other signals.

    Args:
        x: ``[..., n]``.
        modes: ``[num_imfs, trials, n]``, from `compute_noise_modes`.
        sifts: The number of sifting iterations for each IMF, or None for PyEMD's stopping rule.
        epsilon: The noise amplitude, relative to the residue's standard deviation.
        offsets: A constant that was subtracted from each signal, ``[...]``. Only the stopping
            rule reads it.

    Returns:
        ``[..., num_imfs + 1, n]``: the IMFs, highest frequency first, then the residue.
    """
    check_shapes(x=(x, "..., n"), modes=(modes, "num_imfs, trials, n"))
    num_imfs, trials, length = modes.shape
    # An extra trial, with no noise, tests whether the residue contains another IMF.
    modes = jnp.pad(modes.astype(x.dtype), ((0, 0), (0, 1), (0, 0))).swapaxes(1, 2)
    signals = x.reshape(-1, length)
    chunk_size = _choose_chunk_size(length, trials)
    # Code for another width may round differently, and one bit can flip an extremum. A GPU's chunk
    # is too large to pad under vmap, so there the callers pass whole chunks.
    rows = (signals, jnp.broadcast_to(jnp.asarray(offsets, x.dtype), x.shape[:-1]).ravel())
    if not get_backend().is_gpu:
        rows = jax.tree.map(lambda array: pad_rows(array, chunk_size), rows)
    components = map_chunks(
        lambda chunk: _decompose_chunk(*chunk, modes, sifts, epsilon), rows, chunk_size
    )
    return components[: len(signals)].reshape(*x.shape[:-1], num_imfs + 1, length)


def _decompose_chunk(
    x: jax.Array, offsets: jax.Array, modes: jax.Array, sifts: int | None, epsilon: float
) -> jax.Array:
    """Decomposes signals that are sifted together, with one lane for each trial and signal.

    Args:
        x: ``[signals, n]``.
        offsets: As in `decompose_signals`, ``[signals]``.
        modes: ``[num_imfs, n, trials + 1]``. The last trial is all zeros.
        sifts: As in `decompose_signals`.
        epsilon: As in `decompose_signals`.

    Returns:
        ``[signals, num_imfs + 1, n]``.
    """
    signal_count, length = x.shape
    chex.assert_shape(modes, (None, length, None))
    shifted = x.T - x.T[:1]  # Exact for a constant signal, where subtracting the mean may not be.
    # Without the barrier, the rounding of the sums below depends on the operation that produced x.
    shifted = jax.lax.optimization_barrier(shifted)
    scale = _compute_std(shifted)
    mean = _compute_mean(shifted)
    divisor = jnp.where(scale > 0, scale, 1)

    def extract_trial_imfs(lanes: jax.Array) -> tuple[jax.Array, jax.Array]:
        if sifts is not None:
            return extract_first_mode(lanes, sifts)
        # PyEMD does not centre a signal, and its rule depends on the mean.
        standardised_means = (offsets + x[:, 0] + mean[0]) / divisor[0]
        imfs, has_mode = extract_converged_mode(lanes, jnp.tile(standardised_means, modes.shape[2]))
        has_mode &= count_extrema(imfs) > 2  # PyEMD takes a result with fewer for a trend.
        return jnp.where(has_mode[None], imfs, 0), has_mode

    def remove_imf(
        carry: tuple[jax.Array, jax.Array], stage: tuple[jax.Array, jax.Array]
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        residue, is_active = carry
        noise_mode, is_first = stage
        noise = (epsilon * _compute_std(residue))[:, None] * noise_mode[:, :, None]
        lanes = (residue[:, None] + noise).reshape(length, -1)
        trial_imfs, has_mode = extract_trial_imfs(lanes)
        # The first IMF is the trials' mean IMF. A later one is the residue minus the trials' mean
        # remainder, which also removes their mean noise.
        trial_imfs = trial_imfs.reshape(noise.shape) - jnp.where(is_first, 0, noise)
        is_active &= is_first | _is_decomposable(residue, has_mode[-signal_count:])
        imf = jnp.where(is_active[None], _compute_mean(trial_imfs[:, :-1].swapaxes(0, 1))[0], 0)
        return (residue - imf, is_active), imf

    standardised = (shifted - mean) / divisor
    stages = (modes, jnp.arange(len(modes)) == 0)
    _, imfs = jax.lax.scan(remove_imf, (standardised, jnp.ones_like(x[:, 0], bool)), stages)
    imfs *= scale[None]
    residue = x.T - reduce_pairwise(jnp.add, imfs)
    return jnp.concatenate([imfs, residue[None]]).transpose(2, 0, 1)


def _is_decomposable(residue: jax.Array, has_mode: jax.Array) -> jax.Array:
    """Returns whether each residue, ``[n, signals]``, has a mode and reaches both limits."""
    value_range = reduce_pairwise(jnp.maximum, residue) - reduce_pairwise(jnp.minimum, residue)
    return (
        has_mode
        & (value_range >= _MIN_RESIDUE_RANGE)
        & (reduce_pairwise(jnp.add, jnp.abs(residue)) >= _MIN_RESIDUE_L1_NORM)
    )


def _compute_mean(x: jax.Array) -> jax.Array:
    """Returns the mean over the first axis, which is kept with size 1."""
    return reduce_pairwise(jnp.add, x)[None] / len(x)


def _compute_std(x: jax.Array) -> jax.Array:
    """Returns the standard deviation over the first axis, which is kept with size 1."""
    variance = _compute_mean(jnp.square(x - _compute_mean(x)))
    is_constant = variance == 0  # The square root has no derivative there.
    return jnp.where(is_constant, 0, jnp.sqrt(jnp.where(is_constant, 1, variance)))


def _choose_chunk_size(length: int, trials: int) -> int:
    """Returns the number of signals that are sifted at once: a power of two."""
    signal_count = get_backend().sifting_chunk_samples // (length * (trials + 1))
    return int(2 ** int(math.log2(max(signal_count, 1))))


def _choose_block_size(length: int, trials: int) -> int:
    """Returns the number of signals in each call that a CPU thread makes."""
    return _BLOCK_ALIGNMENT * max(_SAMPLES_PER_BLOCK // (_BLOCK_ALIGNMENT * trials * length), 1)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw_noise_modes(
    key: jax.Array, shape: tuple[int, int], dtype: np.dtype, num_imfs: int, sifts: int | None
) -> jax.Array:
    return compute_noise_modes(jax.random.normal(key, shape, dtype), num_imfs=num_imfs, sifts=sifts)


@functools.partial(jax.jit, static_argnames="sifts")
def _decompose_shifted(
    shifted: jax.Array, origin: jax.Array, modes: jax.Array, sifts: int | None, epsilon: float
) -> jax.Array:
    """Decomposes signals from which ``origin`` was subtracted, and adds it to their residues."""
    components = decompose_signals(
        shifted, modes, sifts=sifts, epsilon=epsilon, offsets=origin[:, 0]
    )
    return components.at[:, -1].add(origin.astype(shifted.dtype))
