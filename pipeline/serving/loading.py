"""Loading a model from a run or from an export."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import not_
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from prectr.modules.fields.counts import spans
from prectr.modules.inference.backbone import MAIN, InferenceBackbone, WholeTable, table_widths
from prectr.modules.inference.blend import Blend, ProbedSource
from prectr.modules.inference.model import InferenceModel
from prectr.modules.interaction import Interaction
from prectr.modules.schema import Schema
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.rare_bands import coarse_values
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.manifests import Weights, score_lines
from prectr.pipeline.checkpoint.run_dir import RunDir, RunManifest
from prectr.pipeline.checkpoint.sources import Source, masked_rows
from prectr.pipeline.checkpoint.tensor_files import FILE_BYTES, mapped_tensors, read_rows, verify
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
from prectr.pipeline.distributed.hardware import usable_memory
from prectr.pipeline.errors import Damaged, UserError, in_units, quoted
from prectr.pipeline.io import storage
from prectr.pipeline.io.manifest import Manifest
from prectr.pipeline.serving.batches import input_names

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
    sources: list[Source] = Field(default_factory=list, exclude_if=not_)

    @property
    def own_classes(self) -> list[str]:
        """The user's classes that the model or any of its sources needs."""
        models = [make_config(self.settings).model, *(s.config.model for s in self.sources)]
        names = (name for model in models for name in (model.name, model.sequence_encoder or ""))
        return [name for name in names if ":" in name]


def last_stage(folder: str) -> Stage:
    """Return the stage whose weights a run or an export hands over."""
    only_pretrained = RunManifest.is_in(folder) and RunDir(folder).begun_stages() == [PRETRAIN]
    return PRETRAIN if only_pretrained else FINETUNE


def settings_of(folder: str, allow_import: bool, stage: Stage = FINETUNE) -> Config:
    """Read a run's or an export's settings. An export's custom class needs `allow_import`."""
    if Export.is_in(folder):
        export = Export.load(folder)
        if export.own_classes and not allow_import:
            raise UserError(
                f"{folder} needs the class {quoted(export.own_classes[0])}, and importing it runs"
                " its code. If you trust it, give --allow-import, or in Python allow_import=True."
            )
        return make_config(export.settings)
    if not RunManifest.is_in(folder):
        raise UserError(f"{folder} is not a run folder or an export.")
    RunDir(folder).require(stage)
    return make_config(RunDir(folder).settings)


def new_interaction(config: Config, schema: Schema) -> Interaction:
    """Build the interaction for scoring, and leave the caller's random state as it is."""
    with torch.random.fork_rng(devices=[]):
        return build_interaction(config, schema).eval()


def _schema_of(source: Source, number: int, schema: Schema) -> Schema:
    return replace(schema.sources.get(number, schema), labels=source.labels, sources={})


class StoredTensors:
    """Read the weights in a stage's folder, under the names that `InferenceModel` uses."""

    def __init__(self, folder: str, config: Config, schema: Schema, is_supervised: bool) -> None:
        self.folder, self.weights, self._scores = folder, Weights.load(folder), is_supervised
        self.schema = replace(schema, labels=self.weights.labels)
        self.widths = table_widths(config.model.table_width, new_interaction(config, schema))
        self._negative_rate = config.data.negative_rate
        self._keys = [state_names.SHARED_TABLE] if config.tables.shared else list(schema.tables)
        if self.weights.fingerprint != schema.fingerprint:
            raise UserError(f"{self.folder} was trained with another vocabulary than its run's.")
        verify(self.folder, self.weights, SINGLE_PROCESS)

    def dense(self) -> dict[str, Tensor]:
        """Read every tensor but the tables. A scalar comes as one row."""
        tensors = {
            renamed: read_rows(self.folder, self.weights, name, 0, stored.shape[0])
            for name, stored in self.weights.tensors.items()
            if (renamed := state_names.inference_name(name))
            and name != state_names.VALUE_TALLIES
            and (self._scores or state_names.is_backbone(name))
        }
        labels = len(self.weights.labels) or 1
        lines = score_lines(self.weights.calibrations, labels, self._negative_rate)
        if lines and self._scores:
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
            masks = masked_rows(self.folder, self.weights, self.schema, name)
            for first in range(0, rows, step):
                block = read_rows(self.folder, self.weights, name, first, min(step, rows - first))
                for row in filter(range(first, first + step).__contains__, masks):
                    block[row - first, :width] = masks[row]
                yield block[:, :width]

    @property
    def value_tallies(self) -> tuple[int, ...]:
        """The shape of the large fields' tallies, if scoring needs any."""
        stored = self.weights.tensors.get(state_names.VALUE_TALLIES)
        return stored.shape if stored and self._scores else ()

    def tally_blocks(self) -> Iterator[Tensor]:
        """Yield the large fields' tallies in blocks, made coarse as the model has learnt them."""
        read = partial(read_rows, self.folder, self.weights)
        rows, _, labels = self.value_tallies
        rates = read(state_names.CLICK_RATES, 0, labels)
        for span in spans(0, rows):
            exact = read(state_names.VALUE_TALLIES, span.start, span.stop - span.start)
            yield coarse_values(exact, rates)

    def field_rows(self, owner: int, first: int, count: int) -> Tensor:
        """Read some rows, with their padding, of the main table of a field that owns one."""
        key = self.schema.keys[owner]
        if key not in self._keys:
            key, first = state_names.SHARED_TABLE, first + int(self.schema.offsets[owner])
        return read_rows(
            self.folder, self.weights, state_names.table_weight(MAIN, key), first, count
        )

    def whole(self) -> State:
        """Read all of the model's tensors into memory."""
        size, room = 4 * self.schema.features * sum(self.widths.values()), usable_memory()
        if size > room:
            raise UserError(
                f"The tables in {self.folder} take {in_units(size)}, and the memory is"
                f" {in_units(room)}. Use an export, whose tables are read as they are needed."
            )
        tensors = self.dense()
        if self.value_tallies:
            tensors[state_names.VALUE_TALLIES] = torch.cat(list(self.tally_blocks()))
        for table, width in self.widths.items():
            rows = torch.empty(self.schema.features, width)
            tensors[state_names.inference_rows(table)] = rows
            first = 0
            for block in self.blocks(table, width):
                rows[first : first + len(block)] = block
                first += len(block)
        return tensors


class _SourceTensors(StoredTensors):
    """A probe reads a source's own logits, before any calibration or blend."""

    def dense(self) -> State:
        unused = (state_names.CALIBRATION, state_names.BLEND)
        return {name: rows for name, rows in super().dense().items() if not name.startswith(unused)}


class RunTensors(StoredTensors):
    """The weights that a run's stage hands over."""

    def __init__(
        self, folder: str, config: Config, schema: Schema, stage: Stage = FINETUNE
    ) -> None:
        self._run = run = RunDir(folder)
        path = run.model_path if stage.supervised else run.stage_path(stage)
        super().__init__(path, config, schema, stage.supervised)
        self.sources = RunManifest.load(folder).sources if stage.supervised else []

    def parts(self) -> Iterator[tuple[str, StoredTensors]]:
        """Yield these weights and each source's, with the prefix of their names in the model."""
        yield "", self
        for number, source in enumerate(self.sources):
            source.weights(self._run.folder)
            folder, schema = (
                source.folder(self._run.folder),
                _schema_of(source, number, self.schema),
            )
            tensors = _SourceTensors(folder, source.config, schema, source.is_supervised)
            yield f"{state_names.source_network(number)}.", tensors


def _network(config: Config, schema: Schema, tensors: State, scores: bool) -> InferenceBackbone:
    interaction, embedder = build_interaction(config, schema), build_embedder(config, schema)
    tables = {
        name: WholeTable(
            tensors[state_names.inference_rows(name)],
            tensors.get(state_names.inference_scales(name)),
        )
        for name in table_widths(config.model.table_width, interaction)
    }
    if not scores:
        return InferenceBackbone(schema, tables, interaction, embedder, None)
    heads = build_heads(config, schema, interaction.output_dim)
    side = build_side_inputs(config, schema, within(tensors, state_names.SIDE_INPUTS))
    calibration = tensors.get(state_names.CALIBRATION)
    return InferenceModel(schema, tables, interaction, embedder, calibration, heads, side)


def _blend(sources: Sequence[Source], schema: Schema, tensors: State) -> Blend:
    own = end = len(input_names(replace(schema, sources={})))
    probed = []
    for number, source in enumerate(sources):
        its, inputs = _schema_of(source, number, schema), slice(own)
        if number in schema.sources:
            inputs = slice(end, end := end + len(input_names(its)))
        weights = within(tensors, state_names.source_network(number))
        network = _network(source.config, its, weights, source.is_supervised)
        probed.append(ProbedSource(within(tensors, state_names.probe(number)), network, inputs))
    return Blend(within(tensors, state_names.BLEND), probed, own)


def assemble(
    config: Config, schema: Schema, tensors: State, sources: Sequence[Source] = ()
) -> InferenceModel:
    """Build the inference model around the tensors, without copying the tables."""
    with torch.random.fork_rng(devices=[]):
        network = _network(config, schema, tensors, scores=True)
        assert isinstance(network, InferenceModel)
        network.blend = _blend(sources, schema, tensors) if sources else None
    network.load_state_dict(tensors)  # This skips the copy of a tensor onto itself.
    return network.eval().requires_grad_(False)


def load_network(folder: str, config: Config, schema: Schema) -> InferenceModel:
    """Load the inference model of a run or an export."""
    with _reading(folder):
        if Export.is_in(folder):
            export = Export.load(folder)
            schema = replace(schema, labels=export.labels)
            return assemble(config, schema, _exported(folder, schema), export.sources)
        run = RunTensors(folder, config, schema)
        tensors = {
            at + name: rows for at, part in run.parts() for name, rows in part.whole().items()
        }
        return assemble(config, run.schema, tensors, run.sources)


def load_backbone(folder: str, config: Config, schema: Schema, stage: Stage) -> InferenceBackbone:
    """Load what a stage has learnt. Only a finetuned one is an `InferenceModel`, which scores."""
    if stage.supervised:
        return load_network(folder, config, schema)
    with _reading(folder), torch.random.fork_rng(devices=[]):
        tensors = RunTensors(folder, config, schema, stage).whole()
        backbone = _network(config, schema, tensors, scores=False)
        backbone.load_state_dict(tensors)
    return backbone.eval().requires_grad_(False)


@contextmanager
def _reading(folder: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise Damaged(f"{folder} is damaged, or holds another model: {cause}") from error


def fingerprint_of(schema: Schema) -> str:
    """Stand for a model's vocabulary, and those of its sources."""
    return "+".join(part.fingerprint for part in (schema, *schema.sources.values()))


def _exported(folder: str, schema: Schema) -> dict[str, Tensor]:
    export, path = Export.load(folder), storage.join(folder, TENSORS)
    if export.fingerprint != fingerprint_of(schema):
        raise UserError(f"{folder} was trained with another vocabulary than the one in it.")
    local = storage.local(path)
    if storage.digest(local) != export.digest:
        raise Damaged(f"{path} is damaged.")
    return mapped_tensors(local)
