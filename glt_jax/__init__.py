"""GL-TransLSTM in JAX and Flax: gas concentration forecasts and leak classification."""

# Imported on first use, so that each name loads only what it needs.
__lazy_modules__ = [
    "glt_jax.inference.model_file",
    "glt_jax.ingest.reading",
    "glt_jax.streaming.monitor",
    "glt_jax.models.baselines",
    "glt_jax.models.gl_translstm",
    "glt_jax.models.interface",
    "glt_jax.ops.attention",
    "glt_jax.ops.blockwise_attention",
    "glt_jax.ops.ceemdan.decomposition",
    "glt_jax.ops.window",
    "glt_jax.training.dataset",
    "glt_jax.workflows.train",
]

from glt_jax.config import Config, ModelConfig
from glt_jax.errors import InputError
from glt_jax.inference.model_file import load
from glt_jax.ingest.reading import read
from glt_jax.models.baselines import build_network
from glt_jax.models.gl_translstm import GLTransLSTM
from glt_jax.models.interface import Inputs, Outputs
from glt_jax.ops.attention import (
    make_paga_attention_fn,
    paga_attention,
    physics_gate,
    physics_loss,
    physics_prior,
)
from glt_jax.ops.blockwise_attention import blockwise_paga_attention
from glt_jax.ops.ceemdan.decomposition import ceemdan
from glt_jax.ops.window import soft_window
from glt_jax.streaming.monitor import Monitor
from glt_jax.training.dataset import Dataset, Examples, build_dataset
from glt_jax.workflows.train import train

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Dataset",
    "Examples",
    "GLTransLSTM",
    "InputError",
    "Inputs",
    "ModelConfig",
    "Monitor",
    "Outputs",
    "blockwise_paga_attention",
    "build_dataset",
    "build_network",
    "ceemdan",
    "load",
    "make_paga_attention_fn",
    "paga_attention",
    "physics_gate",
    "physics_loss",
    "physics_prior",
    "read",
    "soft_window",
    "train",
]
