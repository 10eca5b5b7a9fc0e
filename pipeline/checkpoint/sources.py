"""The frozen models that a run blends with its own."""

import hashlib
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from prectr.modules.schema import MISSING, Schema
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.tensor_files import read_rows
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage


class Source(BaseModel):
    """What builds a source. This is all that an export says of one."""

    settings: dict[str, Any]
    is_supervised: bool
    labels: tuple[str, ...] = ()
    """The labels' names, if there are several."""

    @property
    def config(self) -> Config:
        return make_config(self.settings)


class StoredSource(Source):
    path: str
    """The folder of the weights. A relative path lies inside the run."""
    digest: str

    def folder(self, run: str) -> str:
        is_outside = storage.absolute(self.path) == self.path
        return self.path if is_outside else storage.join(run, self.path)

    def weights(self, run: str) -> Weights:
        folder = self.folder(run)
        if not Weights.is_in(folder) or digest_of(found := Weights.load(folder)) != self.digest:
            raise UserError(
                f"{run} reuses the weights in {folder}, which are gone or have been replaced. Put"
                " them back, or train again."
            )
        return found


def digest_of(weights: Weights) -> str:
    return hashlib.sha256("".join(sorted(weights.digests.values())).encode()).hexdigest()


def masked_rows(folder: str, weights: Weights, schema: Schema, table: str) -> dict[int, Tensor]:
    """Return the rows of a stored table that absent fields read, if it has a mask for them."""
    key, name = state_names.key_of_field_table(table), state_names.mask_of_table(table)
    if name not in weights.tensors:
        return {}
    rows = [
        MISSING + int(offset) * (key == state_names.SHARED_TABLE)
        for field, own, offset in zip(schema.fields, schema.keys, schema.offsets, strict=True)
        if field.is_absent and field.shared_table is None and key in (own, state_names.SHARED_TABLE)
    ]
    width = weights.tensors[name].shape[0]
    return {row: read_rows(folder, weights, name, 0, width) for row in rows}
