"""Metadata and inference in the Open Inference Protocol, with its extension for binary tensors."""

from typing import Any

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json
from starlette.responses import Response

from prectr.pipeline.data.encoding.absent import present
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.vectors import VectorColumn
from prectr.pipeline.errors import quoted
from prectr.pipeline.serving.server.candidates import Candidates
from prectr.pipeline.serving.server.json_body import JsonBody
from prectr.pipeline.serving.server.limits import Refusal, check_rows, check_values
from prectr.pipeline.serving.server.served_model import RequestScores, ServedModel
from prectr.pipeline.serving.server.tensors import InputTensor

HEADER_LENGTH = "Inference-Header-Content-Length"
_MOST_TENSORS = 10_000


class _OutputParameters(BaseModel, strict=True):
    binary_data: bool | None = None
    classification: int = Field(0, ge=0, le=0)


class _Output(BaseModel, strict=True):
    name: str
    parameters: _OutputParameters | None = None


class _Parameters(BaseModel, strict=True):
    binary_data_output: bool = False


class _Request(BaseModel, strict=True):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: list[InputTensor] = Field(max_length=_MOST_TENSORS, fail_fast=True)
    outputs: list[_Output] | None = Field(None, max_length=_MOST_TENSORS, fail_fast=True)


def metadata(model: ServedModel, name: str) -> dict[str, Any]:
    """Describe the model: an input for each column, and an output for each score."""
    return {
        "name": name,
        "versions": [model.name],
        "platform": "onnxruntime_onnx" if model.snapshot.engine == "onnx" else "pytorch",
        "inputs": [{"name": c.name, **_form(c)} for c in present(model.encoder.columns)],
        "outputs": [{"name": score, "datatype": "FP64", "shape": [-1]} for score in model.outputs],
    }


def _form(column: Column) -> dict[str, Any]:
    """Return a form that suits every value of the column. Any other datatype is read too."""
    if isinstance(column, VectorColumn):
        return {"datatype": "FP32", "shape": [-1, len(column.means)]}
    return {
        "datatype": "FP64" if column.role in ("number", "log") else "BYTES",
        "shape": [-1, -1] if column.role in ("bag", "sequence", "history", "times") else [-1],
    }


class InferCall:
    """Reads one inference request, and writes the answer to it."""

    def __init__(
        self,
        name: str,
        header_length: str | None,
        body: bytes,
        reader: JsonBody,
        model: ServedModel,
    ) -> None:
        self._name, self._model = name, model
        split = _length(header_length, len(body))
        try:
            self._request = _Request.model_validate(reader.parse(body[:split]))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"]))
            cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise Refusal(422, f"The request's {place} is wrong: {cause}.") from None
        self._binary = self._wanted_outputs()
        self.candidates = _by_column(self._request.inputs, body[split:], model)

    def _wanted_outputs(self) -> dict[str, bool]:
        """Return the outputs to send, and whether each goes in binary."""
        request, known = self._request, self._model.outputs
        default = bool(request.parameters and request.parameters.binary_data_output)
        wanted = {}
        for output in request.outputs or ():
            if output.name not in known:
                choices = ", ".join(map(quoted, known))
                raise Refusal(422, f"No output is named {quoted(output.name)}. Choose {choices}.")
            chosen = output.parameters.binary_data if output.parameters else None
            wanted[output.name] = default if chosen is None else chosen
        return wanted or dict.fromkeys(known, default)

    def answer(self, scored: RequestScores) -> Response:
        outputs, blocks = [], []
        for name, is_binary in self._binary.items():
            values = scored.scores[:, self._model.outputs[name]]
            output: dict[str, Any] = {"name": name, "datatype": "FP64", "shape": [len(values)]}
            if is_binary:
                blocks.append(values.tobytes())
                output["parameters"] = {"binary_data_size": values.nbytes}
            else:
                output["data"] = values.tolist()
            outputs.append(output)
        content = {"model_name": self._name, "model_version": self._model.name, "outputs": outputs}
        notes = {"parameters": {"warnings": " ".join(scored.warnings)}} if scored.warnings else {}
        header = to_json(content | notes | {"id": self._request.id or ""})
        if not blocks:
            return Response(header, media_type="application/json")
        return Response(
            b"".join([header, *blocks]),
            headers={HEADER_LENGTH: str(len(header))},
            media_type="application/octet-stream",
        )


def _length(header: str | None, body_bytes: int) -> int:
    """Return the length of the body's JSON, after which the binary tensors follow."""
    if header is None:
        return body_bytes
    if not (header.isdecimal() and len(header) < 20 and int(header) <= body_bytes):
        raise Refusal(400, f"{HEADER_LENGTH} must be a number of at most the body's length.")
    return int(header)


def _by_column(inputs: list[InputTensor], binary: bytes, model: ServedModel) -> Candidates:
    """An input of one row is shared by all rows."""
    if (stated := sum(tensor.binary_size or 0 for tensor in inputs)) != len(binary):
        message = f"The inputs state {stated:,} bytes of binary data, but {len(binary):,} came."
        raise Refusal(400, message)
    read: dict[int, tuple[InputTensor, bytes | None]] = {}
    start, columns = 0, model.columns
    for tensor in inputs:
        size = tensor.binary_size
        if (number := columns.number(tensor.name)) in read:
            raise Refusal(422, f"Two inputs are named {quoted(tensor.name)}.", column=tensor.name)
        if number is not None:
            read[number] = tensor, None if size is None else binary[start : start + size]
        start += size or 0
    columns.require_all(read)
    rows = max({tensor.shape[0] for tensor, _ in read.values()} - {1}, default=1)
    check_rows(rows)
    check_values(sum(max(tensor.size, *tensor.shape) for tensor, _ in read.values()))
    found = Candidates(rows, {}, {})
    for number, (tensor, content) in read.items():
        if tensor.shape[0] not in (1, rows):
            raise Refusal(
                422,
                f"Input {quoted(tensor.name)} has {tensor.shape[0]:,} rows, and another has"
                f" {rows:,}. Give each input as many, or one row that all share.",
                column=tensor.name,
            )
        group = found.per_row if tensor.shape[0] == rows else found.shared
        group[number] = tensor.column(content, model.blanks[number])
    return found
