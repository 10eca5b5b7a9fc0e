"""The served network as an ONNX graph, whose weights lie in the safetensors file beside it."""

import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from prectr.modules.inference.model import InferenceModel
from prectr.modules.schema import Schema
from prectr.pipeline.errors import UserError
from prectr.pipeline.serving.batches import input_names, padded, random_ids
from prectr.pipeline.serving.engines import TOLERANCE, OnnxEngine, largest_error

_SHAPE_BYTES = 128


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


def _with_long_sequences(schema: Schema) -> Schema:
    """torch would take an axis of size 1 for fixed, as a sequence's could be."""
    wide = {index: replace(field, length=4) for index, field in schema.sequences.items()}
    fields = tuple(wide.get(index, field) for index, field in enumerate(schema.fields))
    sources = {number: _with_long_sequences(source) for number, source in schema.sources.items()}
    return replace(schema, fields=fields, sources=sources)


def _name_its_type(node: Any) -> None:
    """Make a CastLike a Cast. ONNX Runtime warns of each one that it cannot fold, as it loads."""
    import onnx_ir

    constant = onnx_ir.convenience.get_const_tensor(node.inputs[1])
    if (dtype := (node.inputs[1] if constant is None else constant).dtype) is not None:
        node.op_type, node.attributes["to"] = "Cast", onnx_ir.AttrInt64("to", dtype)
        node.resize_inputs(1)


def serialised(
    network: InferenceModel, schema: Schema, weights: str, places: Mapping[str, range]
) -> bytes:
    """Return the ONNX graph, once its scores have been checked against torch's.

    `places` gives each tensor's bytes in the file `weights`, so no table is read or copied.
    """
    import onnx_ir

    scores, names = _Scores(network).eval(), input_names(schema)
    # torch would fix the number of rows that share a history, if that were 1.
    example = [
        rows.repeat(2, 0) if name.endswith(("ids", "dense")) else rows
        for name, rows in zip(
            names, padded(random_ids(_with_long_sequences(schema), 3)), strict=True
        )
    ]
    axes = [
        # A bag has either a row for each of `rows`, or one that stands for all.
        {0: "rows"} if name.endswith(("ids", "dense")) else {0: f"{name}_rows", 1: f"{name}_length"}
        for name in names
    ]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                scores,
                (list(map(torch.from_numpy, example)),),
                input_names=names,
                output_names=["score", "q", *network.score_names[1:]],
                dynamic_shapes=(axes,),
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"torch cannot export this model to ONNX: {cause}") from error
    for name, value in program.model.graph.initializers.items():
        place = places.get(name.removeprefix("network."))
        # The exporter may use a few integers for an equal shape too, which must be in the graph.
        if place and len(place) > _SHAPE_BYTES:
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
        if node.op_type == "CastLike":
            _name_its_type(node)
    graph: bytes = onnx_ir.to_proto(program.model).SerializeToString()
    # A graph cannot follow a class that branches on its input.
    engine = OnnxEngine(graph, os.path.dirname(weights), network.score_names)
    if any(isinstance(rows, int) for rows in engine.rows.values()):
        raise UserError("This model fixes the count of rows. Let it use x.shape[0], not len(x).")
    if not (difference := largest_error(engine, network, schema)) <= TOLERANCE:
        raise UserError(
            f"The ONNX model's scores differ from torch's by {difference:.1e}. Export without"
            " --onnx."
        )
    return graph
