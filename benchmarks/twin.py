"""GL-TransLSTM in PyTorch, optimised for speed: the peer of the throughput benchmark.

It has every algebraic optimisation of the product. The last encoder layer computes only the newest
step, and pools before it projects values. It takes that step's attention weights from those of the
physics loss, or else folds the key projection into its one query.

Submodules are named after the Flax parameter paths, on which `convert_to_torch_layout` relies.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from glt_jax.config import ModelConfig

NORM_EPSILON = 1e-6


class Batch(NamedTuple):
    """The fields of `glt_jax.Inputs` for one sensor, as tensors."""

    components: torch.Tensor
    covariates: torch.Tensor
    control_changes: torch.Tensor
    valve_changes: torch.Tensor
    rise: torch.Tensor
    ambient: torch.Tensor
    pyramid: torch.Tensor

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], device: str = "cpu") -> "Batch":
        """Copies the array of each field to ``device``."""
        return cls(*(torch.tensor(arrays[name], device=device) for name in cls._fields))

    def slice_windows(self, start: int, stop: int) -> "Batch":
        """Returns the windows from ``start`` up to ``stop``."""
        return Batch(*(tensor[start:stop] for tensor in self))


class Controller(nn.Module):
    """The twin of `glt_jax.models.controller.WindowController`."""

    def __init__(self, config: ModelConfig, control_count: int, feature_count: int) -> None:
        super().__init__()
        self.config = config
        self.lstm = nn.LSTM(2 + control_count, config.controller_units, batch_first=True)
        self.choice = nn.Linear(config.controller_units, 2 + feature_count)

    def forward(self, inputs: Batch) -> torch.Tensor:
        """Returns the weight of each input, ``[batch, steps, features]``."""
        config = self.config
        level = inputs.components.sum(1)
        change = level.diff(prepend=level[:, :1])
        sequence = torch.cat(
            [change[..., None], inputs.valve_changes[..., None], inputs.control_changes], -1
        )
        hidden, _ = self.lstm(sequence[:, -config.controller_steps :])
        logits = self.choice(hidden[:, -1])

        nominal_logit = math.log(
            (config.window - config.window_min) / (config.window_max - config.window)
        )
        length_range = config.window_max - config.window_min
        length = config.window_min + length_range * (logits[:, 0] + nominal_logit).sigmoid()
        offset = config.offset_max * (logits[:, 1] - 2).sigmoid()
        jump = (8 * (inputs.rise - 1)).sigmoid() * (1 - inputs.valve_changes[:, -1])
        length = length + jump * (config.window_max - length)
        length = length + config.cold_gain * (config.cold_threshold - inputs.ambient).relu()

        half_length = length.clamp(max=config.window_max)[:, None] / 2
        age = torch.arange(level.shape[1] - 1, -1, -1, device=level.device)
        window = torch.exp(-((age - offset[:, None] - half_length) / half_length).square() / 2)
        return window[:, :, None] * (logits[:, None, 2:] + 2).sigmoid()


class EncoderLayer(nn.Module):
    """A Transformer layer with gated attention. The last layer outputs only the newest step."""

    def __init__(self, config: ModelConfig, control_count: int, is_last: bool) -> None:
        super().__init__()
        width = config.width
        self.head_count = config.heads
        self.is_last = is_last
        self.gate = nn.Linear(control_count, config.heads)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)
        self.expand = nn.Linear(width, config.dense_units)
        self.contract = nn.Linear(config.dense_units, width)
        self.attention_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.feed_forward_norm = nn.LayerNorm(width, NORM_EPSILON)
        self.dropout = nn.Dropout(config.dropout)

    def split_heads(self, x: torch.Tensor) -> torch.Tensor:
        """Reshapes ``[sequences, steps, width]`` to ``[sequences, heads, steps, head size]``."""
        return x.unflatten(-1, (self.head_count, -1)).transpose(1, 2)

    def forward(
        self, x: torch.Tensor, control_changes: torch.Tensor, need_weights: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Applies attention and the feed-forward network.

        Args:
            x: ``[components * batch, steps, width]``.
            control_changes: ``[batch, steps, controls]``.
            need_weights: Whether to compute the attention weights of every step.

        Returns:
            The output, shaped as ``x`` but with one step in the last layer, and the attention
            weights, ``[components * batch, heads, steps, steps]``, or None.
        """
        width = x.shape[-1]
        gate = self.gate(control_changes).sigmoid() / math.sqrt(width // self.head_count)
        gate = gate.repeat(len(x) // len(gate), 1, 1).transpose(1, 2)[..., None]
        weights = None
        if need_weights or not self.is_last:
            query = self.split_heads(self.query(x)) * gate
            key = self.split_heads(self.key(x))
        if need_weights:
            weights = (query @ key.mT).softmax(-1)

        if self.is_last:
            attended = self._attend_from_newest_step(x, gate, weights)
            x = x[:, -1:]
        else:
            value = self.split_heads(self.value(x))
            if weights is None:
                attended = F.scaled_dot_product_attention(query, key, value, scale=1)
            else:
                attended = weights @ value
            attended = attended.transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.dropout(self.output(attended)))
        x = self.feed_forward_norm(x + self.dropout(self.contract(self.expand(x).relu())))
        return x, weights

    def _attend_from_newest_step(
        self, x: torch.Tensor, gate: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns ``[sequences, 1, width]``. It reuses ``weights`` if they are given."""
        width = x.shape[-1]
        if weights is None:
            query = (self.split_heads(self.query(x[:, -1:])) * gate[:, :, -1:])[:, :, 0]
            key_kernel = self.key.weight.view(self.head_count, -1, width)
            query = torch.einsum("bhd,hdw->bhw", query, key_kernel)
            newest_weights = (query @ x.mT).softmax(-1)
        else:
            newest_weights = weights[:, :, -1]
        value_kernel = self.value.weight.view(self.head_count, -1, width)
        return torch.einsum("bhw,hdw->bhd", newest_weights @ x, value_kernel).reshape(-1, 1, width)


class Twin(nn.Module):
    """The full model, sized from an example batch."""

    prior: torch.Tensor

    def __init__(self, config: ModelConfig, example: Batch, class_count: int = 3) -> None:
        super().__init__()
        self.config = config
        _, component_count, step_count = example.components.shape
        feature_count = 1 + example.covariates.shape[-1]
        control_count = example.control_changes.shape[-1]
        self.controller = Controller(config, control_count, feature_count)
        self.lstms = nn.ModuleList(
            nn.LSTM(
                feature_count,
                config.lstm_units,
                config.lstm_layers,
                batch_first=True,
                dropout=config.dropout,
            )
            for _ in range(component_count)
        )
        self.projection = nn.Linear(config.lstm_units, config.width)
        self.encoders = nn.ModuleList(
            EncoderLayer(config, control_count, is_last=index == config.encoder_layers - 1)
            for index in range(config.encoder_layers)
        )
        fusion_input_size = 2 * config.width + feature_count + example.pyramid.shape[-1]
        self.fusion = nn.Linear(fusion_input_size, config.dense_units)
        self.fusion_output = nn.Linear(config.dense_units, config.width)
        self.fusion_norm = nn.LayerNorm(config.width, NORM_EPSILON)
        self.forecast_kernel = nn.Parameter(torch.zeros(component_count, config.width))
        self.forecast_bias = nn.Parameter(torch.zeros(component_count))
        self.classifier = nn.Linear(config.width, class_count)
        self.dropout = nn.Dropout(config.dropout)
        rates = 10_000 ** (-torch.arange(0, config.width, 2) / config.width)
        angles = torch.arange(step_count)[:, None] * rates
        positions = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        lag = (torch.arange(step_count)[:, None] - torch.arange(step_count)).abs()
        self.register_buffer("positions", positions)
        self.register_buffer("prior", F.normalize(torch.exp(-lag / config.prior_tau), p=1))

    def run_lstms(self, x: torch.Tensor) -> list[torch.Tensor]:
        """Runs each component's LSTM on its slice of ``[components, batch, steps, features]``."""
        return [lstm(sequence)[0] for lstm, sequence in zip(self.lstms, x, strict=True)]

    def forward(
        self, inputs: Batch, has_physics_loss: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | float]:
        """Runs the network.

        Returns:
            The forecast change, ``[batch]``, the logits, ``[batch, classes]``, and the batch's
            mean physics loss, which is 0 unless ``has_physics_loss`` is true.
        """
        batch_size, component_count, _ = inputs.components.shape
        covariates = inputs.covariates.expand(component_count, -1, -1, -1)
        x = torch.cat([inputs.components.transpose(0, 1)[..., None], covariates], -1)
        newest_inputs = x[:, :, -1].flatten(0, 1)
        x = x * self.controller(inputs)
        x = self.projection(torch.cat(self.run_lstms(x)))
        local_features = x[:, -1]
        x = self.dropout(x + self.positions)
        physics_loss: torch.Tensor | float = 0
        for encoder in self.encoders:
            x, weights = encoder(x, inputs.control_changes, has_physics_loss)
            if has_physics_loss:
                layer_loss = F.mse_loss(weights, self.prior.expand_as(weights))
                physics_loss += layer_loss / len(self.encoders)
        fusion_inputs = torch.cat(
            [local_features, x[:, -1], newest_inputs, inputs.pyramid.repeat(component_count, 1)], -1
        )
        fused = self.fusion_output(self.fusion(fusion_inputs).relu())
        fused = self.fusion_norm(x[:, -1] + self.dropout(fused))
        fused = fused.view(component_count, batch_size, -1)
        change = torch.einsum("cbw,cw->b", fused, self.forecast_kernel) + self.forecast_bias.sum()
        return change, self.classifier(fused.mean(0)), physics_loss

    def compute_loss(
        self, inputs: Batch, change: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        """Computes the joint loss.

        Args:
            inputs: The network's inputs.
            change: The forecast's target, ``[batch]``.
            labels: Class indices, ``[batch]``.

        Returns:
            The sum of the mean forecast, classification and physics losses, a scalar.
        """
        forecast, logits, physics_loss = self(inputs, has_physics_loss=True)
        return F.l1_loss(forecast, change) + F.cross_entropy(logits, labels) + physics_loss


def convert_to_torch_layout(params: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Converts a Flax parameter tree, or its gradient, to the twin's names and shapes."""
    arrays = {}

    def add_lstm(prefix: str, lstm: dict[str, np.ndarray]) -> None:
        for layer in range(len(lstm) // 2):
            kernel = lstm[f"kernel_{layer}"]
            bias = lstm[f"bias_{layer}"]
            unit_count = len(bias) // 4
            arrays[f"{prefix}.weight_ih_l{layer}"] = kernel[:, :-unit_count]
            arrays[f"{prefix}.weight_hh_l{layer}"] = kernel[:, -unit_count:]
            arrays[f"{prefix}.bias_ih_l{layer}"] = bias

    def add_subtree(prefix: str, tree: dict[str, Any]) -> None:
        for name, value in tree.items():
            torch_name = name.replace("encoder_", "encoders.")
            path = prefix + re.sub("^(gate|key|value)_", r"\1.", torch_name)
            if name == "lstms":
                for index in range(len(value["bias_0"])):
                    lstm = {key: stacked[index] for key, stacked in value.items()}
                    add_lstm(f"lstms.{index}", lstm)
            elif name == "lstm":
                add_lstm(path, value)
            elif isinstance(value, dict):
                add_subtree(f"{path}.", value)
            elif path.endswith((".kernel", ".scale")):
                arrays[path.rsplit(".", 1)[0] + ".weight"] = value.T
            else:
                arrays[path] = value

    add_subtree("", params)
    return {name: torch.tensor(np.array(value)) for name, value in arrays.items()}


def load_weights(twin: Twin, params: dict[str, Any]) -> None:
    """Copies Flax ``params`` into ``twin``. The second LSTM bias, which they lack, becomes zero."""
    zero_biases = {
        name: torch.zeros_like(tensor)
        for name, tensor in twin.state_dict().items()
        if "bias_hh" in name
    }
    twin.load_state_dict(zero_biases | dict(twin.named_buffers()) | convert_to_torch_layout(params))
