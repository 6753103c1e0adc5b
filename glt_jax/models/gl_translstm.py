"""The whole network: window, per-component LSTMs, encoder, fusion and heads."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from glt_jax.config import ModelConfig
from glt_jax.models.controller import WindowController
from glt_jax.models.encoder import AttentionInputs, Encoding, apply_encoder
from glt_jax.models.interface import Inputs, Outputs, Window
from glt_jax.models.layers import Dense, LayerNorm
from glt_jax.models.lstm import ComponentLSTMs
from glt_jax.ops.attention import physics_loss, physics_prior
from glt_jax.ops.dropout import apply_dropout
from glt_jax.ops.window import weight_inputs

_MIN_PRIOR = 1e-4  # Keeps the logarithm finite where Eq. 10's indicator is 0.
_CHANGE_SCALE_STEPS = 16
_MIN_CHANGE_SCALE = 1e-3


class GLTransLSTM(nn.Module):
    """GL-TransLSTM, from decomposed windows to a forecast change and class logits.

    Attributes:
        config: The model settings.
        classes: The number of classes.
        dtype: The dtype of the computation and the outputs, such as ``jnp.bfloat16``. The stored
            parameters keep theirs, and softmax, normalisation and the physics loss use at least
            float32. None promotes the dtypes of the inputs and the parameters.
    """

    # The values of config.name that this class implements.
    model_names: ClassVar[tuple[str, ...]] = ("gl_translstm", "transformer_lstm")

    config: ModelConfig = ModelConfig()
    classes: int = 3
    dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        config = self.config
        if config.name not in self.model_names or config != config.resolve_modules():
            raise ValueError(
                f"config.name is {config.name!r}, which {type(self).__name__} does not build from "
                "these settings. Use glt_jax.build_network(config)."
            )
        if self.dtype is not None and not jnp.issubdtype(self.dtype, jnp.floating):
            raise ValueError(f"dtype must be a floating-point type, got {jnp.dtype(self.dtype)}.")
        super().__post_init__()

    @nn.compact
    def __call__(
        self, inputs: Inputs, *, train: bool = False, seeds: jax.Array | None = None
    ) -> Outputs:
        """Runs a batch.

        Args:
            inputs: The windows.
            train: Enables dropout, which uses the ``dropout`` RNG stream unless ``seeds`` is given.
            seeds: ``[batch]`` of uint32. A window's dropout masks depend only on its seed.

        Returns:
            The forecast change, the logits, the physics loss and the intermediate values.
        """
        inputs.check()
        batch_size = len(inputs.components)
        if not train:
            seeds = None
        elif seeds is None:
            seeds = jax.random.bits(self.make_rng("dropout"), (batch_size,), jnp.uint32)
        if self.dtype is None or self.is_initializing():
            return self._compute_outputs(inputs, seeds)

        def cast_arrays[Tree](tree: Tree) -> Tree:
            return jax.tree.map(lambda array: jnp.asarray(array, self.dtype), tree)

        # Positions keep their precision: the prior compares their differences with a threshold.
        inputs = cast_arrays(inputs)._replace(positions=inputs.positions)
        compute_outputs = nn.map_variables(type(self)._compute_outputs, "params", cast_arrays)
        return compute_outputs(self, inputs, seeds)

    def _compute_outputs(self, inputs: Inputs, seeds: jax.Array | None) -> Outputs:
        config = self.config
        component_count = inputs.components.shape[1]

        def broadcast_to_components(shared: jax.Array) -> jax.Array:
            return jax.lax.broadcast(shared, (component_count,))

        x = inputs.components.swapaxes(0, 1)[..., None]  # [components, batch, steps, features]
        if inputs.covariates is not None:
            x = jnp.concatenate([x, broadcast_to_components(inputs.covariates)], axis=-1)
        newest_inputs = x[:, :, -1]
        window = None
        if config.adaptive_window:
            window = WindowController(config, x.shape[-1], name="controller")(inputs)
            x = weight_inputs(x, window.weights[None], window.feature_weights[None])

        encoding = self._encode_components(x, inputs, window, seeds)
        fusion_inputs = [*encoding.states, newest_inputs]
        if config.pyramid and inputs.pyramid is not None:
            fusion_inputs.append(broadcast_to_components(inputs.pyramid))
        fused = self._fuse_features(jnp.concatenate(fusion_inputs, -1), encoding.states[-1], seeds)
        component_changes = self._forecast_changes(fused)
        features = fused.mean(0)
        return Outputs(
            change=component_changes.sum(-1),
            logits=Dense(self.classes, name="classifier")(features),
            physics_loss=self._compute_physics_loss(encoding.attention, inputs),
            component_changes=component_changes,
            features=features,
            attention=tuple(weights.swapaxes(0, 1) for weights in encoding.attention),
            gates=tuple(encoding.gates),
            window=window,
            step_changes=self._forecast_step_changes(fused) if config.forecast_steps else None,
        )

    def _encode_components(
        self, x: jax.Array, inputs: Inputs, window: Window | None, seeds: jax.Array | None
    ) -> Encoding:
        """Runs the LSTMs, then the encoder, on ``[components, batch, steps, features]``."""
        config = self.config
        component_index = jnp.arange(len(x), dtype=jnp.uint32)[:, None]
        component_seeds = None if seeds is None else seeds[None] + component_index
        lstms = ComponentLSTMs(config.lstm_units, config.lstm_layers, config.dropout, name="lstms")
        projection = Dense(config.width, name="projection")
        if config.ceemdan and config.lstm_inputs == "component":
            changes = _compute_component_changes(inputs.components).swapaxes(0, 1)
            if window is not None:
                changes *= window.weights[None]
            states = projection(lstms(jnp.stack([x[..., 0], changes], -1), component_seeds))
            if inputs.covariates is not None:
                states += Dense(config.width, name="covariate_projection")(x[:1, ..., 1:])
        else:
            states = projection(lstms(x, component_seeds))
        encoding = apply_encoder(
            config, states, self._build_attention_inputs(inputs, window), seeds
        )
        return encoding._replace(states=[states[:, :, -1], *encoding.states])

    def _build_attention_inputs(self, inputs: Inputs, window: Window | None) -> AttentionInputs:
        config = self.config
        control_changes = log_prior = log_window = None
        if config.paga:
            gate_inputs = [] if inputs.control_changes is None else [inputs.control_changes]
            if config.gate_form == "key" and inputs.valve_changes is not None:
                gate_inputs.append(inputs.valve_changes[..., None])
            control_changes = jnp.concatenate(gate_inputs, -1) if gate_inputs else None
        if config.paga and config.prior_form == "bias":
            log_prior = jnp.log(jnp.maximum(self._compute_prior(inputs), _MIN_PRIOR))
            log_prior = log_prior.astype(inputs.components.dtype)
        if window is not None and config.window_form == "anchored":
            log_window = window.log_weights
        return AttentionInputs(control_changes, log_prior, log_window)

    def _fuse_features(
        self, features: jax.Array, residual: jax.Array, seeds: jax.Array | None
    ) -> jax.Array:
        """Maps ``[components, batch, features]`` to ``[components, batch, width]``."""
        config = self.config
        hidden = nn.relu(Dense(config.dense_units, name="fusion")(features))
        fused = Dense(config.width, name="fusion_output")(hidden)
        fused = residual + apply_dropout(fused, seeds, config.dropout, "fusion", batch_axis=1)
        return LayerNorm(name="fusion_norm")(fused)

    def _forecast_changes(self, fused: jax.Array) -> jax.Array:
        """Applies each component's linear head, and returns ``[batch, components]``."""
        component_count, _, width = fused.shape
        # With zero initial weights, the untrained forecast equals persistence.
        kernel = self.param("forecast_kernel", nn.initializers.zeros, (component_count, width))
        bias = self.param("forecast_bias", nn.initializers.zeros, (component_count,))
        return ((fused * kernel[:, None]).sum(-1) + bias[:, None]).T

    def _forecast_step_changes(self, fused: jax.Array) -> jax.Array:
        """Sums the components' linear heads, and returns ``[batch, forecast_steps]``."""
        component_count, _, width = fused.shape
        step_count = self.config.forecast_steps
        kernel_shape = (component_count, width, step_count)
        kernel = self.param("step_forecast_kernel", nn.initializers.zeros, kernel_shape)
        bias = self.param("step_forecast_bias", nn.initializers.zeros, (step_count,))
        return jnp.einsum("cbw,cws->bs", fused, kernel) + bias[None]

    def _compute_prior(self, inputs: Inputs) -> jax.Array:
        """Eq. 10: returns ``[batch, steps, steps]``, with a batch of 1 without positions."""
        config = self.config
        dtype = jnp.promote_types(inputs.components.dtype, jnp.float32)
        times = jnp.arange(inputs.components.shape[-1], dtype=dtype)[None]
        return physics_prior(times, config.prior_tau, inputs.positions, config.prior_delta)

    def _compute_physics_loss(self, attention: list[jax.Array], inputs: Inputs) -> jax.Array:
        """Eq. 11, averaged over layers and components: returns ``[batch]``."""
        config = self.config
        if not config.paga:
            dtype = jnp.promote_types(inputs.components.dtype, jnp.float32)
            return jnp.zeros(len(inputs.components), dtype)
        prior = self._compute_prior(inputs)
        layer_losses = [
            physics_loss(weights, prior, normalise=config.normalise_prior) for weights in attention
        ]
        return jnp.stack(layer_losses).mean((0, 1))


def _compute_component_changes(components: jax.Array) -> jax.Array:
    """Returns each component's step changes, relative to the recent changes of their sum.

    The forecast has that unit, and raw changes span orders of magnitude between regimes.

    Args:
        components: ``[batch, components, steps]``.

    Returns:
        The asinh-compressed changes, of the same shape. The first step's is 0.
    """
    changes = jnp.diff(components, prepend=components[..., :1])
    scale = jnp.abs(changes[..., -_CHANGE_SCALE_STEPS:].sum(1)).mean(-1) + _MIN_CHANGE_SCALE
    return jnp.arcsinh(changes / scale[:, None, None])
