"""Starting a run from another's settings, weights and optimizer state. That run is only read."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE, UNKNOWN, Schema
from prectr.pipeline.checkpoint.dcp_storage import read_rows, read_shards, verify
from prectr.pipeline.checkpoint.local_shards import Shard, drop_cached_rows, local_shards
from prectr.pipeline.checkpoint.run_dir import RunDir, RunManifest
from prectr.pipeline.checkpoint.weights import Weights
from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.config.schema import first_difference, make_config, overridden
from prectr.pipeline.data.features.cells import same_name
from prectr.pipeline.data.features.encoder import Encoder
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.training.build import resolve
from prectr.pipeline.training.trainer import Trainer

logger = logging.getLogger(__name__)

Overrides = Mapping[str, Any]
_FIXED: tuple[str, ...] = ("model.", "pretrain.", "data.", "tables.shared")
_FREE: tuple[str, ...] = (
    "model.dropout",
    "data.label",
    "data.split_seed",
    "data.split_by",
    "data.encoding",
)
_TABLE = re.compile(
    r"(?:optimizer\.)?backbone\.(?:more\.\w+\.)?tables\.(?:bags\.\w+\.)?(f\d+|all)\."
)
_BLOCK_ROWS = 1 << 18


class WarmStart(NamedTuple):
    run: RunDir
    stage: str
    continues: bool = False
    """Whether the head and the optimizer's state carry over, and not the backbone alone."""
    grows: bool = False
    """Whether new values join the vocabulary."""

    @property
    def folder(self) -> str:
        return self.run.path(self.stage)


def _label(flat: Overrides) -> str:
    data = make_config(flat).data
    return same_name(data.label or PRESETS[data.preset].label or "")


def source_to_update(folder: str, overrides: Overrides) -> WarmStart:
    """A finetuned model goes on with its own label. Another takes the pretrained backbone."""
    run = RunDir(folder)
    if not (RunManifest.is_in(folder) and run.finished("pretrain")):
        run.require("finetune")
    old = run.config.flat()
    if run.finished("finetune") and _label(old) == _label({**old, **overrides}):
        return WarmStart(run, "finetune", continues=True, grows=True)
    return WarmStart(run, "pretrain" if run.finished("pretrain") else "finetune", grows=True)


def inherited_settings(source: WarmStart, overrides: Overrides, out: str) -> dict[str, Any]:
    """The source's settings, under those that this run is free to change."""
    inside, other = storage.absolute(out) + "/", storage.absolute(source.run.folder) + "/"
    if inside.startswith(other) or other.startswith(inside):
        raise UserError(f"--out must lie apart from {source.run.folder}, which is never changed.")
    base, fixed, free = source.run.config.flat(), _FIXED, _FREE
    if source.continues:
        # Decay would wear away the rows of every value that the new data lacks.
        base |= {"finetune.table_decay": 0.0, "finetune.table_l2": 0.0}
        base["finetune.label_fraction"] = 1.0
        base["finetune.epochs"] = base["finetune.epochs"] or make_config({}).finetune.epochs
        fixed = (*fixed, "tables.optimizer")
    else:
        base = {k: v for k, v in base.items() if not k.startswith(("finetune.", "metrics."))}
    if source.grows:
        free = (*free, "data.min_count")
        if any(key.startswith("pretrain.") for key in overrides):
            logger.info(
                "--init-from does not pretrain again, so the pretrain settings are left aside."
            )
        overrides = {
            key: value for key, value in overrides.items() if not key.startswith("pretrain.")
        }
    merged = overridden(base, overrides)
    before, after = (
        {key: value for key, value in flat.items() if key.startswith(fixed) and key not in free}
        for flat in (base, resolve(make_config(merged)).flat())
    )
    if changed := first_difference(before, after):
        raise UserError(f"{source.run.folder} fixes this setting: {changed}.")
    return merged


def start_from(source: WarmStart, trainer: Trainer, data: str, schema: Schema) -> None:
    """A new value starts as the unknown one, so that no row's score changes before a step."""
    context, weights = trainer.context, Weights.load(source.folder)
    verify(source.folder, weights, context)
    model = list(local_shards(trainer.model))
    shards = [own for own in model if own.name.startswith(("backbone.", *_head(source)))]
    if source.continues:  # what was frozen has no state
        shards += [own for own in trainer.optimizer.state(model) if own.name in weights.tensors]
    if weights.fingerprint == schema.fingerprint:
        context.on_all_ranks(lambda: read_shards(shards, source.folder, weights))
    else:
        known = context.on_rank0(lambda: _known(source.run.folder, data, weights))
        context.on_all_ranks(lambda: _Growth(source.folder, weights, schema, known).fill(shards))
    drop_cached_rows(trainer.model)


def _head(source: WarmStart) -> tuple[str, ...]:
    return ("objective.head.",) if source.continues else ()


def _known(old_folder: str, new_folder: str, weights: Weights) -> list[NDArray[np.uint8]]:
    """For each field, a bit for each id: whether the old vocabulary had it. Their order is kept."""
    old, new, bits = Encoder.load(old_folder), Encoder.load(new_folder), []
    if weights.fingerprint != old.schema.fingerprint:
        raise UserError(f"{old_folder} was trained with another vocabulary than the one in it.")
    for before, after in zip(old.vocabularies, new.vocabularies, strict=True):
        known = np.ones(len(after.counts), np.bool_)
        known[FIRST_VALUE:][: len(after.values)] = before.encode(after.values).to_numpy() != UNKNOWN
        bits.append(np.packbits(known))
    return bits


class _Growth:
    def __init__(
        self, folder: str, weights: Weights, schema: Schema, bits: list[NDArray[np.uint8]]
    ) -> None:
        self._folder, self._weights, self._schema, self._bits = folder, weights, schema, bits

    def fill(self, shards: list[Shard]) -> None:
        rest = []
        for shard in shards:
            if (table := _TABLE.match(shard.name)) and shard.shape:
                self._fill_rows(shard, table[1])
            else:
                rest.append(shard)
        read_shards(rest, self._folder, self._weights)

    def _fields(self, table: str) -> Iterator[tuple[NDArray[np.bool_], int, int]]:
        """The table's fields, each with its first row in the old table and in the new."""
        old = new = 0
        for key, size, bits in zip(self._schema.keys, self._schema.sizes, self._bits, strict=True):
            if table in ("all", key):
                known = np.unpackbits(bits, count=size).view(np.bool_)
                yield known, old, new
                old, new = old + int(np.count_nonzero(known)), new + size

    def _fill_rows(self, shard: Shard, table: str) -> None:
        def read(first: int, count: int) -> torch.Tensor:
            return read_rows(self._folder, self._weights, shard.name, first, count).to(shard.tensor)

        for known, old, new in self._fields(table):
            low = max(0, shard.first_row - new)
            high = min(len(known), shard.first_row + len(shard.tensor) - new)
            unknown, old = read(old + UNKNOWN, 1), old + int(np.count_nonzero(known[:low]))
            for start in range(low, high, _BLOCK_ROWS):
                own = torch.from_numpy(known[start : min(start + _BLOCK_ROWS, high)])
                rows, count = (
                    shard.tensor[new + start - shard.first_row :][: len(own)],
                    int(own.sum()),
                )
                rows[:] = 0 if shard.name.startswith("optimizer.") else unknown
                rows[own.to(rows.device)] = read(old, count)
                old += count
