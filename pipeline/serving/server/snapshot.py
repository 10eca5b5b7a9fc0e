"""A snapshot is the server's private, checked copy of a model, which all workers map into memory.

It is an export with two more files. Nothing that happens to the user's folder can thus reach a
model that is being served.
"""

import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import onnxruntime  # noqa: F401  Imported before the workers are forked, its memory is shared.

from prectr.modules.inference.model import InferenceModel
from prectr.modules.schema import Schema
from prectr.pipeline.checkpoint.tensor_files import mapped_tensors
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.sources import (
    encoded_sources,
    load_for_scoring,
    source_folder,
    with_sources,
)
from prectr.pipeline.data.encoding.vocabulary_file import mapped, write_mappable
from prectr.pipeline.errors import Damaged
from prectr.pipeline.io import storage
from prectr.pipeline.io.manifest import Manifest
from prectr.pipeline.serving.batches import Footprint, random_ids
from prectr.pipeline.serving.engines import (
    TOLERANCE,
    Engine,
    OnnxEngine,
    footprint_of,
    largest_error,
    scores,
    traced,
)
from prectr.pipeline.serving.export import ONNX, export
from prectr.pipeline.serving.loading import (
    TENSORS,
    Export,
    assemble,
    load_network,
    settings_of,
)

_VOCABULARIES = "vocabularies.arrow"
_CHECKED_FLOATS = 1 << 22


class Snapshot(Manifest):
    """What the supervisor and the workers know of a snapshot."""

    FILE: ClassVar[str] = "snapshot.json"
    folder: str
    name: str
    """Answers name the model so: by its folder's name and a digest of its content."""
    engine: Literal["onnx", "traced", "eager"]
    footprint: Footprint
    columns: list[str]
    fields: list[str]
    labels: list[str]
    score_names: list[str]

    def open(self) -> tuple[Encoder, Engine]:
        """Map the vocabularies and the weights, which are so not copied."""
        sources = {n: _mapped(folder) for n, folder in encoded_sources(self.folder).items()}
        encoder = with_sources(_mapped(self.folder), sources)
        if self.engine == "onnx":
            graph = storage.join(self.folder, ONNX)
            return encoder, OnnxEngine(graph, self.folder, self.score_names)
        manifest = Export.load(self.folder)
        config = make_config(manifest.settings)
        schema = replace(encoder.schema, labels=manifest.labels)
        tensors = mapped_tensors(storage.join(self.folder, TENSORS))
        network = assemble(config, schema, tensors, manifest.sources)
        is_traced = self.engine == "traced"
        return encoder, traced(network, schema) if is_traced else partial(scores, network)


def _mapped(folder: str) -> Encoder:
    return Encoder.load(folder, mapped(storage.join(folder, _VOCABULARIES)))


def take_snapshot(source: str, folder: str, allow_import: bool) -> Snapshot:
    """Copy a run's or an export's model into the folder, and refuse it unless the copy is sound."""
    settings_of(source, allow_import)
    if is_export := Export.is_in(source):
        _copy_export(source, folder)
    else:
        export(source, folder, is_shared=False)
    # The folder may have changed since its settings were read.
    config, encoder = settings_of(folder, allow_import or not is_export), load_for_scoring(folder)
    network = load_network(folder, config, encoder.schema)
    for name, tensor in network.state_dict().items():
        if not all(part.isfinite().all() for part in tensor.flatten().split(_CHECKED_FLOATS)):
            raise Damaged(f"{source} is damaged: its tensor {name} is not finite.")
    write_mappable(storage.join(folder, _VOCABULARIES), encoder.vocabularies)
    for number, parent in encoded_sources(folder).items():
        write_mappable(storage.join(parent, _VOCABULARIES), encoder.sources[number].vocabularies)
    label = config.data.label_or_preset or "label"
    return Snapshot(
        folder=folder,
        name=_name(source, Export.load(folder)),
        engine=_checked_engine(folder, network, encoder.schema),
        footprint=footprint_of(network),
        columns=encoder.names,
        fields=[field.name for field in encoder.schema.fields],
        labels=list(network.labels or [label]),
        score_names=network.score_names,
    )


def _copy_export(source: str, folder: str) -> None:
    Encoder.copy(source, folder)
    for number, parent in encoded_sources(source).items():
        Encoder.copy(parent, source_folder(folder, number))
    has_graph = storage.exists(storage.join(source, ONNX))
    for name in (Export.FILE, TENSORS, *[ONNX] * has_graph):
        with storage.borrowed(storage.join(source, name)) as local:
            shutil.copyfile(local, storage.join(folder, name))


def _name(source: str, manifest: Export) -> str:
    content = json.dumps([manifest.digest, manifest.fingerprint, manifest.settings], sort_keys=True)
    stem = re.sub(r"[^\w.-]+", "_", os.path.basename(source), flags=re.ASCII)
    return f"{stem}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def _checked_engine(
    folder: str, network: InferenceModel, schema: Schema
) -> Literal["onnx", "traced", "eager"]:
    """Choose the quickest engine that agrees with plain torch."""
    if not np.isfinite(scores(network, random_ids(schema, 16))).all():
        raise Damaged(f"{folder} is damaged: its scores are not finite.")
    if os.path.exists(path := storage.join(folder, ONNX)):
        try:
            gap = largest_error(OnnxEngine(path, folder, network.score_names), network, schema)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise Damaged(f"{path} is damaged: {str(error)[:200]}") from error
        if not gap <= TOLERANCE:
            raise Damaged(f"{path} is damaged, or holds another model than {TENSORS}.")
        return "onnx"
    if not Export.load(folder).own_classes:  # A trace cannot follow a branch on the input.
        with suppress(RuntimeError):
            if largest_error(traced(network, schema), network, schema) <= TOLERANCE:
                return "traced"
    return "eager"
