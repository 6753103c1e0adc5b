"""GPU optimisations of the PyTorch twin: a stream for each LSTM, and CUDA graphs."""

from collections.abc import Callable

import torch
from torch import nn
from twin import Twin


class LayerwiseLSTM(nn.Module):
    """A copy of a stacked LSTM that runs a layer at a time, with the dropout outside cuDNN.

    cuDNN's dropout state is shared, so PyTorch serialises the streams that use it.
    """

    def __init__(self, stacked: nn.LSTM) -> None:
        super().__init__()
        self.dropout = nn.Dropout(stacked.dropout)
        self.layers = nn.ModuleList()
        for index in range(stacked.num_layers):
            input_size = stacked.hidden_size if index > 0 else stacked.input_size
            layer = nn.LSTM(input_size, stacked.hidden_size, batch_first=True)
            weights = stacked.state_dict()
            layer.load_state_dict(
                {name: weights[f"{name.removesuffix('0')}{index}"] for name in layer.state_dict()}
            )
            self.layers.append(layer)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Returns the last layer's outputs, and None in place of ``nn.LSTM``'s final state."""
        for index, layer in enumerate(self.layers):
            if index > 0:
                x = self.dropout(x)
            x, _ = layer(x)
        return x, None


def use_lstm_streams(twin: Twin) -> None:
    """Makes ``twin`` run each component's LSTM on a separate stream, forward and backward."""
    streams = [torch.cuda.Stream() for _ in twin.lstms]

    @torch.compiler.disable
    def run_lstms(x: torch.Tensor) -> list[torch.Tensor]:
        main_stream = torch.cuda.current_stream()
        outputs = []
        for stream, lstm, sequence in zip(streams, twin.lstms, x, strict=True):
            stream.wait_stream(main_stream)
            with torch.cuda.stream(stream):
                outputs.append(lstm(sequence)[0])
        for stream in streams:
            main_stream.wait_stream(stream)
        return outputs

    twin.run_lstms = run_lstms  # type: ignore[method-assign]


def capture_graph(
    function: Callable[..., torch.Tensor], example: list[torch.Tensor]
) -> Callable[..., torch.Tensor]:
    """Captures ``function(*example)`` in a CUDA graph.

    Returns:
        A function that replays the graph on its arguments. Each replay overwrites one result.
    """
    inputs = [tensor.clone() for tensor in example]
    warmup_stream = torch.cuda.Stream()
    warmup_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warmup_stream):
        for _ in range(3):
            function(*inputs)
    torch.cuda.current_stream().wait_stream(warmup_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*inputs)

    def replay_graph(*arguments: torch.Tensor) -> torch.Tensor:
        torch._foreach_copy_(inputs, list(arguments))
        graph.replay()
        return result

    return replay_graph
