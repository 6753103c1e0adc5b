"""The pure function from trailing buffers of readings to predictions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from glt_jax.config import Config
from glt_jax.data.roles import Roles
from glt_jax.features.inputs import (
    NoiseSampler,
    build_network_inputs,
    compute_compressed_peak,
    compute_volatility,
    compute_window_components,
    count_plume_channels,
)
from glt_jax.features.leads import compute_lead_units
from glt_jax.features.scaling import Scaling
from glt_jax.models.baselines import build_network
from glt_jax.models.gl_translstm import GLTransLSTM
from glt_jax.models.interface import Inputs, Outputs
from glt_jax.models.user_module import UserModule
from glt_jax.ops.backend import get_backend, get_core_count
from glt_jax.ops.blocks import map_blocks
from glt_jax.ops.compilation import map_chunks

Params = Any
_RECENT_STEPS = 4


class FittedConstants(NamedTuple):
    """The arrays that are fixed before training.

    Attributes:
        scaling: The scales of the inputs.
        modes: CEEMDAN's noise modes, ``[num_imfs, trials, buffer]``.
        logit_shift: Corrects the logits for class-balanced sampling, ``[classes]``.
        lead_scales: From `fit_lead_scales`, ``[max_lead]``. None if the only forecast is for one
            step, and in a model of format 1.
    """

    scaling: Scaling
    modes: np.ndarray
    logit_shift: np.ndarray
    lead_scales: np.ndarray | None = None


class Prediction(NamedTuple):
    """The pipeline's results. Concentrations are centred, as the buffers are.

    Attributes:
        forecast: The peak concentration ``model.horizon`` steps ahead, ``[batch]``.
        probabilities: ``[batch, classes]``.
        volatility: The unit in which the compressed peak's change is forecast, ``[batch]``.
        recent_low: The minimum of the newest few peaks, ``[batch]``.
        background: The minimum peak in the buffer, ``[batch]``.
        lead_forecasts: The peak concentration at each of the next steps,
            ``[batch, forecast_steps]``, or None if that setting is 0.
        lead_units: The units in which their compressed changes are forecast, likewise.
    """

    forecast: jax.Array
    probabilities: jax.Array
    volatility: jax.Array
    recent_low: jax.Array
    background: jax.Array
    lead_forecasts: jax.Array | None = None
    lead_units: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The static part of a model. Equal pipelines share their compiled code.

    Throughout, ``buffers`` are centred readings, ``[batch, history, channels]``, newest last, and
    ``components`` are their decompositions, ``[batch, components, steps]``.
    """

    config: Config
    roles: Roles
    class_count: int
    user_module: UserModule | None = None  # Replaces the built-in `network`.

    @classmethod
    def from_config(cls, config: Config, roles: Roles, class_count: int) -> "Pipeline":
        """Builds a pipeline without the settings that prediction does not depend on.

        Args:
            config: A run's settings.
            roles: The input columns.
            class_count: 0 for a forecast-only model.
        """
        static_config = Config(ceemdan=config.ceemdan, model=config.model.resolve_modules())
        return cls(static_config, roles, class_count)

    @property
    def channel_count(self) -> int:
        """The channels of a buffer: the input columns, then any outputs of the plume filter."""
        return len(self.roles.channels) + count_plume_channels(self.config.model)

    @property
    def network(self) -> GLTransLSTM:
        """The Linen module that ``model.name`` selects."""
        return build_network(self.config.model, max(self.class_count, 1))

    # It runs once, and the default optimisation level takes three times as long to compile.
    @jax.jit(static_argnums=0, compiler_options={"xla_backend_optimization_level": 1})
    def init_params(self, key: jax.Array, fitted: FittedConstants) -> Params:
        """Returns randomly initialised weights."""
        inputs = self._build_zero_inputs(fitted)
        if self.user_module is None:
            return self.network.init(key, inputs)["params"]
        params = self.user_module.init_params(key, inputs)
        self.apply_network(params, inputs)  # Rejects invalid outputs before a run starts.
        return params

    def trace_module(self, module: nn.Module, fitted: FittedConstants) -> UserModule:
        """Returns the value of ``user_module`` that runs ``module`` on this pipeline's inputs."""
        return UserModule.from_module(module, jax.eval_shape(self._build_zero_inputs, fitted))

    def _build_zero_inputs(self, fitted: FittedConstants) -> Inputs:
        buffers = jnp.zeros((1, self.config.model.history, self.channel_count), jnp.float32)
        return self.build_inputs(fitted, buffers, self.compute_components(fitted, buffers))

    @functools.partial(jax.jit, static_argnums=0)
    def compute_components(self, fitted: FittedConstants, buffers: jax.Array) -> jax.Array:
        """Decomposes ``buffers``. This stage has no weights, so training caches its result."""
        return compute_window_components(
            buffers, fitted.scaling, jnp.asarray(fitted.modes), self.roles, self.config
        )

    @functools.partial(jax.jit, static_argnums=0)
    def compute_volatility(self, fitted: FittedConstants, buffers: jax.Array) -> jax.Array:
        """Returns the unit of the network's forecast change, ``[batch]``."""
        peak = compute_compressed_peak(buffers, fitted.scaling, self.roles)
        return compute_volatility(peak, fitted.scaling)

    def build_inputs(
        self,
        fitted: FittedConstants,
        buffers: jax.Array,
        components: jax.Array,
        noise: NoiseSampler | None = None,
    ) -> Inputs:
        """Builds the network's inputs.

        Args:
            fitted: Gives the scaling.
            buffers: ``[batch, history, channels]``.
            components: ``[batch, components, steps]``.
            noise: Draws the input noise in training.
        """
        return build_network_inputs(
            buffers, components, fitted.scaling, self.roles, self.config, noise
        )

    def apply_network(
        self, params: Params, inputs: Inputs, seeds: jax.Array | None = None
    ) -> Outputs:
        """Runs the network.

        Args:
            params: The weights.
            inputs: From `build_inputs`.
            seeds: A uint32 dropout seed for each window, ``[batch]``, or None for no dropout.
        """
        if self.user_module is not None:
            lead_count = self.config.model.forecast_steps
            return self.user_module.apply(params, inputs, seeds, self.class_count, lead_count)
        outputs = self.network.apply(
            {"params": params}, inputs, train=seeds is not None, seeds=seeds
        )
        assert isinstance(outputs, Outputs)
        return outputs

    @functools.partial(jax.jit, static_argnums=0)
    def predict_from_components(
        self, params: Params, fitted: FittedConstants, buffers: jax.Array, components: jax.Array
    ) -> Prediction:
        """Runs the stage that follows `compute_components`.

        Args:
            params: The weights.
            fitted: The scaling and the logit shift.
            buffers: ``[batch, history, channels]``.
            components: ``[batch, components, steps]``.
        """
        chex.assert_equal_shape_prefix([buffers, components], 1)
        scaling = fitted.scaling

        def predict_chunk(chunk: tuple[jax.Array, jax.Array]) -> Prediction:
            chunk_buffers, chunk_components = chunk
            inputs = self.build_inputs(fitted, chunk_buffers, chunk_components)
            outputs = self.apply_network(params, inputs)
            peak = compute_compressed_peak(chunk_buffers, scaling, self.roles)
            volatility = compute_volatility(peak, scaling)
            lead_forecasts = lead_units = None
            if outputs.step_changes is not None:
                assert fitted.lead_scales is not None
                lead_units = compute_lead_units(
                    volatility, fitted.lead_scales, self.config.model.leads
                )
                lead_peaks = peak[:, -1:] + outputs.step_changes * lead_units
                lead_forecasts = scaling.decompress_centred(lead_peaks)
            return Prediction(
                forecast=scaling.decompress_centred(peak[:, -1] + outputs.change * volatility),
                probabilities=jax.nn.softmax(outputs.logits + fitted.logit_shift[None]),
                volatility=volatility,
                recent_low=scaling.decompress_centred(peak[:, -_RECENT_STEPS:].min(1)),
                background=scaling.decompress_centred(peak.min(1)),
                lead_forecasts=lead_forecasts,
                lead_units=lead_units,
            )

        chunk_size = get_backend().inference_chunk_size or len(buffers)
        return map_chunks(predict_chunk, (buffers, components), chunk_size)

    def __call__(self, params: Params, fitted: FittedConstants, buffers: Any) -> Prediction:
        """Predicts from ``buffers``.

        The two stages are compiled separately, so that training and prediction share their code.
        """
        components = self.compute_components(fitted, buffers)
        return self.predict_from_components(params, fitted, buffers, components)

    def map_windows(
        self, function: Callable[..., Any], values: Any, end_indices: Any, *columns: Any
    ) -> Any:
        """Calls ``function(buffers, *rows of columns)`` on blocks of windows, and joins them.

        Args:
            function: Returns a tree of arrays with a row for each window.
            values: Centred readings, ``[rows, channels]``.
            end_indices: The row at which each window ends, ``[windows]``.
            columns: Arrays with a row for each window.
        """
        window_count = len(end_indices)
        block_size = choose_block_size(window_count)
        arrays, gather = (values, end_indices, *columns), _gather_windows
        if get_backend().is_gpu:  # The buffers overlap, so they are far larger than ``values``.
            arrays, gather = jax.device_put(arrays), _gather_windows_on_device

        def run_block(indices: np.ndarray) -> Any:
            return function(*gather(self.config.model.history, indices % window_count, *arrays))

        # Whole blocks, so that files of every length share a few compiled functions.
        results = map_blocks(run_block, max(window_count, block_size), block_size)
        return jax.tree.map(lambda x: x[:window_count], results)


def compute_leak_probability[Array: (np.ndarray, jax.Array)](probabilities: Array) -> Array:
    """Returns the probability of any leak, ``[batch]``, from ``[batch, classes]``."""
    return probabilities[:, 1:].sum(1).clip(max=1)


def choose_block_size(window_count: int) -> int:
    """Returns the largest compiled batch size that still gives each core a block."""
    sizes, windows_per_core = get_backend().inference_block_sizes, window_count // get_core_count()
    return max(
        (block_size for block_size in sizes if block_size <= windows_per_core), default=sizes[0]
    )


def _gather_windows(
    history: int, indices: Any, values: Any, end_indices: Any, *columns: Any
) -> list[Any]:
    """Returns the buffers of the windows ``indices``, then their rows of each column."""
    buffers = values[end_indices[indices, None] + np.arange(1 - history, 1)[None]]
    return [buffers, *(column[indices] for column in columns)]


_gather_windows_on_device = jax.jit(_gather_windows, static_argnums=0)
