"""Noticing that the served path has come to hold another model."""

import os
from collections.abc import Iterator
from contextlib import suppress

from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.run_dir import REFIT, RunManifest
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data.prepare.parts import ENCODER_FILES
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import access, storage
from prectr.pipeline.serving.export import ONNX
from prectr.pipeline.serving.loading import TENSORS, Export

State = tuple[str, tuple[object, ...]]
"""The folder that a path leads to, and a mark that changes with any file of its model."""


def state_of(path: str) -> State:
    folder = access.resolved(path)
    return folder, tuple(_mark(storage.join(folder, name)) for name in _model_files(folder))


def _model_files(folder: str) -> Iterator[str]:
    yield from (Export.FILE, TENSORS, ONNX, RunManifest.FILE, *ENCODER_FILES)
    for stage in (FINETUNE.name, REFIT):
        yield storage.join(stage, Weights.FILE)
        if not storage.is_remote(folder):
            with suppress(UserError, OSError):
                for name in Weights.load(storage.join(folder, stage)).digests:
                    yield storage.join(stage, name)


def _mark(path: str) -> object:
    with suppress(UserError, OSError):
        if access.is_s3(path):
            return (storage.S3.head(path) or {}).get("ETag")
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return None
