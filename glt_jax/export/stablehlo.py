"""A model as one portable function, from raw buffers to outputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from glt_jax.errors import InputError
from glt_jax.features.inputs import count_plume_channels
from glt_jax.inference.model import Model
from glt_jax.inference.pipeline import compute_leak_probability
from glt_jax.inference.predictor import LeadForecasts
from glt_jax.ops.backend import CPU, GPU, Backend, force_backend

_CHUNK_SIZE = 16  # windows


def export_model(model: Model) -> jax.export.Exported:
    """Exports a function of float32 ``[batch, history, channels]``, for CPU and CUDA."""
    if model.config.ceemdan.backend != "jax":
        raise InputError(
            f"An export needs ceemdan.backend=jax, got {model.config.ceemdan.backend!r}."
        )
    if count_plume_channels(model.config.model):
        raise InputError(
            "An export is a function of one buffer, and the plume filter's state depends on all "
            "earlier rows. Train with model.plume_features and model.plume_prior false."
        )
    scaling = model.fitted.scaling
    # In two parts, since a large offset rounded to float32 would shift every reading.
    offset_high = scaling.offset.astype("f4")
    offset_low = (scaling.offset - offset_high).astype("f4")

    def predict(buffers: jax.Array) -> tuple[dict[str, jax.Array], LeadForecasts | None]:
        centred = (
            jax.lax.optimization_barrier(buffers - offset_high[None, None]) - offset_low[None, None]
        )
        prediction = model.pipeline(model.params, model.fitted, centred)
        outputs = model.compute_forecast_columns(
            prediction.forecast, prediction.volatility, prediction.background, model.interval
        )
        if model.classes:
            p_leak = compute_leak_probability(prediction.probabilities)
            outputs |= {"p_leak": p_leak, "probabilities": prediction.probabilities}
        if prediction.lead_forecasts is None:
            return outputs, None
        return outputs, model.compute_lead_forecasts(
            prediction.lead_forecasts,
            prediction.lead_units,
            prediction.background,
            model.lead_intervals.T[:, None],
        )

    def predict_any_batch(buffers: jax.Array) -> dict[str, jax.Array]:
        """The network is compiled for one size, so a batch goes through it in chunks."""
        batch_size = buffers.shape[0]
        chunk_count = (batch_size + _CHUNK_SIZE - 1) // _CHUNK_SIZE
        indices = jnp.minimum(jnp.arange(chunk_count * _CHUNK_SIZE), batch_size - 1).reshape(
            chunk_count, _CHUNK_SIZE
        )
        outputs, leads = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2)[jnp.arange(batch_size)],
            jax.lax.map(predict, buffers[indices]),
        )
        return outputs if leads is None else outputs | leads.build_columns()

    def run_path(backend: Backend, buffers: jax.Array) -> dict[str, jax.Array]:
        with force_backend(backend):
            return predict_any_batch(buffers)

    def select_platform(buffers: jax.Array) -> Any:
        """Each platform gets its own code path, whichever device makes the export."""
        return jax.lax.platform_dependent(
            buffers, cpu=functools.partial(run_path, CPU), cuda=functools.partial(run_path, GPU)
        )

    (batch_size,) = jax.export.symbolic_shape("batch")
    shape = (batch_size, model.config.model.history, len(model.roles.channels))
    exporter = jax.export.export(jax.jit(select_platform), platforms=("cpu", "cuda"))
    return exporter(jax.ShapeDtypeStruct(shape, jnp.float32))
