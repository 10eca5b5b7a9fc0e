"""The served network as an ONNX graph, whose weights lie in the safetensors file beside it."""

import logging
import os
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prectr.modules.inference.model import InferenceModel
from prectr.modules.schema import Schema
from prectr.pipeline.errors import UserError

TOLERANCE = 1e-5


class _Scores(nn.Module):
    def __init__(self, network: InferenceModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        logits, q = self.network(*inputs)
        scores = logits.sigmoid().float()
        return scores[:, 0], q, *(scores[:, label] for label in range(len(self.network.labels)))


def require() -> None:
    """Refuse an ONNX export unless its optional package is installed."""
    if not find_spec("onnxscript"):
        raise UserError("--onnx needs one more package: pip install onnxscript")


def serialised(
    network: InferenceModel, schema: Schema, weights: str, places: Mapping[str, range]
) -> bytes:
    """Return the ONNX graph, once its scores have been checked against torch's.

    `places` gives each tensor's bytes in the file `weights`, so no table is read or copied.
    """
    import onnx_ir

    scores, example = _Scores(network).eval(), _random_inputs(schema, 3)
    axes = [
        # A bag has either a row for each of `rows`, or one that stands for all.
        {0: "rows"} if name in ("ids", "dense") else {0: f"{name}_rows", 1: f"{name}_length"}
        for name in example
    ]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                scores,
                (list(example.values()),),
                input_names=list(example),
                output_names=["score", "q", *network.score_names[1:]],
                dynamic_shapes=(axes,),
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot export this model to ONNX: {cause}") from error
    for name, value in program.model.graph.initializers.items():
        if place := places.get(name.removeprefix("network.")):
            value.const_value = onnx_ir.ExternalTensor(
                os.path.basename(weights),
                place.start,
                len(place),
                value.dtype,
                shape=value.shape,
                name=name,
            )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces with this machine's paths.
    graph: bytes = onnx_ir.to_proto(program.model).SerializeToString()
    _check(graph, os.path.dirname(weights), scores, schema)
    return graph


def _random_inputs(schema: Schema, rows: int) -> dict[str, Tensor]:
    random = np.random.default_rng(0)
    one_hot_sizes = [field.size for field in schema.fields if not field.is_jagged]
    inputs: dict[str, Any] = {
        "ids": random.integers(np.array(one_hot_sizes, int), size=(rows, len(one_hot_sizes)))
    }
    for key, field in zip(schema.keys, schema.fields, strict=True):
        if field.is_jagged:
            inputs[key] = random.integers(field.size, size=(rows, 4))
            inputs[key][0, 1:] = -1
    if schema.dense_width:
        inputs["dense"] = random.random((rows, schema.dense_width)).astype(np.float32)
    return {name: torch.from_numpy(ids) for name, ids in inputs.items()}


def _check(graph: bytes, folder: str, scores: _Scores, schema: Schema) -> None:
    """Compare the graph with torch, since a graph cannot follow a class that branches on input."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # It would list each constant that it cannot fold.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    inputs = _random_inputs(schema, 16)
    if any(isinstance(node.shape[0], int) for node in session.get_inputs()):
        raise UserError("This model fixes the count of rows. Let it use x.shape[0], not len(x).")
    found = session.run(
        scores.network.score_names, {name: ids.numpy() for name, ids in inputs.items()}
    )
    first, _, *of_labels = scores(list(inputs.values()))
    error = np.abs(np.stack(found) - torch.stack([first, *of_labels]).numpy()).max()
    if not error <= TOLERANCE:
        raise UserError(
            f"The ONNX model's scores differ from torch's by {error:.1e}. Export without --onnx."
        )
