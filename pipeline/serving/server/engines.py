"""The ways to compute scores from ids: ONNX Runtime, torch, and torch without Python."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.jit._fuser import optimized_execution
from torch.jit._trace import _get_trace_graph

from prectr.modules.inference.model import InferenceModel

Inputs = Sequence[NDArray[Any]]
"""These are the ids, each padded bag and any floats, as `InferenceModel` takes them."""


class Engine(Protocol):
    platform: str
    shares_bags: bool
    """Whether a bag may have one row that stands for all."""

    def __call__(self, inputs: Inputs) -> NDArray[np.float64]:
        """Return [rows, labels] probabilities."""


class OnnxEngine:
    """This engine runs an export's graph on one thread. ONNX Runtime maps the weights' file."""

    platform = "onnxruntime_onnx"

    def __init__(self, path: str, score_names: Sequence[str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        # It would keep a plan of its memory for every shape that a request ever had.
        options.enable_mem_pattern = False
        self._session = onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"]
        )
        nodes = self._session.get_inputs()
        self._inputs = [node.name for node in nodes]
        self._outputs = list(score_names[1:] or score_names)
        # An export of version 1 has one count of rows for all its inputs.
        self.shares_bags = any(node.shape[0] != nodes[0].shape[0] for node in nodes)

    def __call__(self, inputs: Inputs) -> NDArray[np.float64]:
        scores = self._session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True)))
        return np.array(scores, np.float64).T


class TorchEngine:
    """This engine runs the network in torch.

    Given an example, it records the network's operations and folds those that depend on weights
    alone. Most of the time for a few rows would otherwise go to Python between the operations.
    """

    platform, shares_bags = "pytorch", True

    def __init__(self, network: InferenceModel, example: Inputs | None = None) -> None:
        def forward(*inputs: Tensor) -> Tensor:
            logits: Tensor = network(*inputs)[0]
            return logits.double().sigmoid()

        self._forward = forward if example is None else _traced(forward, example)

    def __call__(self, inputs: Inputs) -> NDArray[np.float64]:
        # The optimising executor would stop to compile as it meets new shapes.
        with torch.inference_mode(), optimized_execution(False):
            return self._forward(*map(torch.from_numpy, inputs)).numpy()


def _traced(function: Callable[..., Tensor], example: Inputs) -> Callable[..., Tensor]:
    """`torch.jit.trace` would keep the function for ever, and with it every old model's tables."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        graph, _ = _get_trace_graph(function, tuple(map(torch.from_numpy, example)))
    for name in ("constant_propagation", "constant_pooling", "cse", "dce"):
        getattr(torch._C, f"_jit_pass_{name}")(graph)
    traced: Callable[..., Tensor] = torch._C._create_function_from_graph("score", graph)
    return traced
