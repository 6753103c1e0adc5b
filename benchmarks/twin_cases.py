"""The throughput benchmark's cases for each variant of the PyTorch twin."""

import functools
from collections.abc import Callable, Iterable
from typing import cast

import harness
import torch
from throughput_plan import TWIN_VARIANTS, Case, Plan, TwinData
from twin import Batch, Twin, load_weights
from twin_cuda import LayerwiseLSTM, capture_graph, use_lstm_streams

from glt_jax.config import ModelConfig


def build_twin_cases(variant_name: str, plan: Plan, data: TwinData) -> harness.Cases:
    """Builds the twin and its cases.

    Args:
        variant_name: A key of `TWIN_VARIANTS`.
        plan: The device and the cases to build.
        data: The product's parameters, inputs and targets.

    Returns:
        A function for each case of ``plan``.
    """
    variant = TWIN_VARIANTS[variant_name]
    device = plan.device
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # As in JAX.
    inputs = Batch.from_arrays(data.inputs, device)
    change = torch.tensor(data.change, device=device)
    labels = torch.tensor(data.labels, device=device).long()
    twin = Twin(ModelConfig(), inputs)
    load_weights(twin, data.params)
    if variant.is_layerwise:
        twin.lstms = torch.nn.ModuleList(
            LayerwiseLSTM(cast(torch.nn.LSTM, lstm)) for lstm in twin.lstms
        )
    twin.to(device)
    if variant.has_streams:
        use_lstm_streams(twin)
    optimiser = torch.optim.AdamW(twin.parameters(), 1e-4, fused=True, capturable=variant.has_graph)

    def compute_outputs(batch: Batch) -> torch.Tensor:
        forecast, logits, _ = twin(batch)
        return torch.cat([forecast[:, None], logits.softmax(-1)], 1)

    compute_loss: Callable[..., torch.Tensor] = twin.compute_loss
    forward: Callable[[Batch], torch.Tensor] = compute_outputs
    if variant.is_compiled:
        torch._dynamo.config.recompile_limit = 64
        compute_loss = torch.compile(compute_loss, dynamic=False)
        forward = torch.compile(forward, dynamic=False)

    def split_batch(tensors: tuple[torch.Tensor, ...]) -> Iterable[tuple[torch.Tensor, ...]]:
        if variant.microbatch_size is None:
            return [tensors]
        return zip(*(tensor.split(variant.microbatch_size) for tensor in tensors), strict=True)

    def take_step(*tensors: torch.Tensor) -> torch.Tensor:
        optimiser.zero_grad()
        for *fields, microbatch_change, microbatch_labels in split_batch(tensors):
            loss = compute_loss(Batch(*fields), microbatch_change, microbatch_labels)
            (loss * (len(microbatch_labels) / len(tensors[0]))).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimiser.step()
        return loss.detach()

    @torch.inference_mode()
    def predict(*tensors: torch.Tensor) -> torch.Tensor:
        outputs = [forward(Batch(*fields)) for fields in split_batch(tensors)]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def build_case(case: Case) -> Callable[[], None]:
        is_training = case.is_training
        tensors = [*inputs, change, labels] if is_training else [*inputs]
        batches = [
            [tensor[start : start + case.batch_size] for tensor in tensors]
            for start in range(0, case.window_count, case.batch_size)
        ]
        function: Callable[..., torch.Tensor] = take_step if is_training else predict
        twin.train(is_training)
        if variant.has_graph:
            function = capture_graph(function, batches[0])
        return functools.partial(run_batches, function, batches, is_training)

    def run_batches(
        function: Callable[..., torch.Tensor], batches: list[list[torch.Tensor]], is_training: bool
    ) -> None:
        if twin.training != is_training:
            twin.train(is_training)
        for batch in batches:
            result = function(*batch)
            if not is_training:
                result.cpu()
        if is_training:
            result.item()

    return {case.name: build_case(case) for case in plan.cases}
