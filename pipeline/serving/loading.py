"""Loading a model from a run or from an export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from operator import not_
from typing import Any, ClassVar

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from prectr.modules.inference.backbone import MAIN, InferenceBackbone, WholeTable, table_widths
from prectr.modules.inference.model import InferenceModel
from prectr.modules.interaction import Interaction
from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import within
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.manifests import Weights, score_lines
from prectr.pipeline.checkpoint.run_dir import RunDir, RunManifest
from prectr.pipeline.checkpoint.tensor_files import FILE_BYTES, read_rows, verify
from prectr.pipeline.config.registry import (
    build_embedder,
    build_heads,
    build_interaction,
    build_side_inputs,
)
from prectr.pipeline.config.schema import Config
from prectr.pipeline.config.stage import FINETUNE, PRETRAIN, Stage
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.distributed.group import SINGLE_PROCESS
from prectr.pipeline.errors import Damaged, UserError, quoted
from prectr.pipeline.io import storage
from prectr.pipeline.io.manifest import Manifest

TENSORS = "model.safetensors"


class Export(Manifest):
    """The manifest of an exported model."""

    FILE: ClassVar[str] = "export.json"
    VERSION: ClassVar[int] = 3
    settings: dict[str, Any]
    """The settings that build the model and read its input files."""
    fingerprint: str
    digest: str
    """The digest of the tensors' file."""
    versions: dict[str, str]
    labels: tuple[str, ...] = Field(default=(), exclude_if=not_)
    """The labels' names, if there are several."""


def last_stage(folder: str) -> Stage:
    """Return the stage whose weights a run or an export hands over."""
    only_pretrained = RunManifest.is_in(folder) and RunDir(folder).begun_stages() == [PRETRAIN]
    return PRETRAIN if only_pretrained else FINETUNE


def settings_of(folder: str, allow_import: bool, stage: Stage = FINETUNE) -> Config:
    """Read a run's or an export's settings. An export's custom class needs `allow_import`."""
    if Export.is_in(folder):
        config = make_config(Export.load(folder).settings)
        for name in (config.model.name, config.model.sequence_encoder or ""):
            if ":" in name and not allow_import:
                raise UserError(
                    f"{folder} needs the class {quoted(name)}, and importing it runs its code."
                    " If you trust it, give --allow-import, or in Python allow_import=True."
                )
        return config
    if not RunManifest.is_in(folder):
        raise UserError(f"{folder} is not a run folder or an export.")
    RunDir(folder).require(stage)
    return make_config(RunDir(folder).settings)


def new_interaction(config: Config, schema: Schema) -> Interaction:
    """Build the interaction for scoring, and leave the caller's random state as it is."""
    with torch.random.fork_rng(devices=[]):
        return build_interaction(config, schema).eval()


class RunTensors:
    """Read the weights of a run's stage, under the names that `InferenceModel` uses."""

    def __init__(
        self, folder: str, config: Config, schema: Schema, stage: Stage = FINETUNE
    ) -> None:
        run, self.schema, self._stage = RunDir(folder), schema, stage
        self.folder = run.model_path if stage.supervised else run.stage_path(stage)
        self.weights = Weights.load(self.folder)
        self._negative_rate = config.data.negative_rate
        self._keys = [state_names.SHARED_TABLE] if config.tables.shared else list(schema.tables)
        if self.weights.fingerprint != schema.fingerprint:
            raise UserError(f"{self.folder} was trained with another vocabulary than its run's.")
        verify(self.folder, self.weights, SINGLE_PROCESS)

    def dense(self) -> dict[str, Tensor]:
        """Read every tensor but the tables. A scalar comes as one row."""
        scores = self._stage.supervised
        tensors = {
            renamed: read_rows(self.folder, self.weights, name, 0, stored.shape[0])
            for name, stored in self.weights.tensors.items()
            if (renamed := state_names.inference_name(name))
            and (scores or state_names.is_backbone(name))
        }
        labels = len(self.weights.labels) or 1
        if scores and (
            lines := score_lines(self.weights.calibrations, labels, self._negative_rate)
        ):
            tensors[state_names.CALIBRATION] = torch.tensor(lines, dtype=torch.float64).squeeze(1)
        return tensors

    def blocks(self, table: str, width: int) -> Iterator[Tensor]:
        """Yield a whole table in order, in blocks of a bounded size, without its padding."""
        for key in self._keys:
            name = state_names.table_weight(table, key)
            if name not in self.weights.tensors:
                raise UserError(f"{self.folder} holds another model: it has no {name}.")
            rows, padded = self.weights.tensors[name].shape
            step = FILE_BYTES // 4 // (4 * padded)
            for first in range(0, rows, step):
                count = min(step, rows - first)
                yield read_rows(self.folder, self.weights, name, first, count)[:, :width]

    def field_rows(self, owner: int, first: int, count: int) -> Tensor:
        """Read some rows, with their padding, of the main table of a field that owns one."""
        key = self.schema.keys[owner]
        if key not in self._keys:
            key, first = state_names.SHARED_TABLE, first + int(self.schema.offsets[owner])
        return read_rows(
            self.folder, self.weights, state_names.table_weight(MAIN, key), first, count
        )

    def whole(self, widths: dict[str, int]) -> dict[str, Tensor]:
        """Read all of the model's tensors into memory, with the tables that `widths` names."""
        tensors = self.dense()
        for table, width in widths.items():
            rows = torch.empty(self.schema.features, width)
            tensors[state_names.inference_rows(table)] = rows
            first = 0
            for block in self.blocks(table, width):
                rows[first : first + len(block)] = block
                first += len(block)
        return tensors


def _whole_tables(
    config: Config, interaction: Interaction, tensors: dict[str, Tensor]
) -> dict[str, WholeTable]:
    return {
        name: WholeTable(
            tensors[state_names.inference_rows(name)],
            tensors.get(state_names.inference_scales(name)),
        )
        for name in table_widths(config.model.table_width, interaction)
    }


def assemble(
    config: Config, schema: Schema, interaction: Interaction, tensors: dict[str, Tensor]
) -> InferenceModel:
    """Build the inference model around the tensors, without copying the tables."""
    tables = _whole_tables(config, interaction, tensors)
    with torch.random.fork_rng(devices=[]):
        embedder, calibration = build_embedder(config, schema), tensors.get(state_names.CALIBRATION)
        heads = build_heads(config, schema, interaction.output_dim)
        side = build_side_inputs(config, schema, within(tensors, state_names.SIDE_INPUTS))
        network = InferenceModel(schema, tables, interaction, embedder, calibration, heads, side)
    network.load_state_dict(tensors)  # This skips the copy of a tensor onto itself.
    return network.eval().requires_grad_(False)


def load_network(folder: str, config: Config, schema: Schema) -> InferenceModel:
    """Load the inference model of a run or an export."""
    interaction, width = new_interaction(config, schema), config.model.table_width
    with _reading(folder):
        if Export.is_in(folder):
            labels, tensors = Export.load(folder).labels, _exported(folder, schema)
        else:
            source = RunTensors(folder, config, schema)
            labels, tensors = source.weights.labels, source.whole(table_widths(width, interaction))
        return assemble(config, replace(schema, labels=labels), interaction, tensors)


def load_backbone(folder: str, config: Config, schema: Schema, stage: Stage) -> InferenceBackbone:
    """Load what a stage has learnt. Only a finetuned one is an `InferenceModel`, which scores."""
    if stage.supervised:
        return load_network(folder, config, schema)
    interaction, source = new_interaction(config, schema), RunTensors(folder, config, schema, stage)
    with _reading(folder), torch.random.fork_rng(devices=[]):
        tensors = source.whole(table_widths(config.model.table_width, interaction))
        tables, embedder = (
            _whole_tables(config, interaction, tensors),
            build_embedder(config, schema),
        )
        backbone = InferenceBackbone(schema, tables, interaction, embedder, None)
        backbone.load_state_dict(tensors)
    return backbone.eval().requires_grad_(False)


@contextmanager
def _reading(folder: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise Damaged(f"{folder} is damaged, or holds another model: {cause}") from error


def _exported(folder: str, schema: Schema) -> dict[str, Tensor]:
    export, path = Export.load(folder), storage.join(folder, TENSORS)
    if export.fingerprint != schema.fingerprint:
        raise UserError(f"{folder} was trained with another vocabulary than the one in it.")
    local = storage.local(path)
    if storage.digest(local) != export.digest:
        raise Damaged(f"{path} is damaged.")
    return load_file(local)
