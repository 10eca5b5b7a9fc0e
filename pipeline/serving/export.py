"""`prectr export`: turning a run into a folder that holds only what scoring needs."""

import json
import logging
import struct
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from prectr.modules.side_inputs.coarsening import coarsened
from prectr.modules.side_inputs.key_index import State, within
from prectr.modules.side_inputs.layer import STATISTICS
from prectr.modules.side_inputs.statistics import COARSE
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.run_dir import RUN, RunDir
from prectr.pipeline.checkpoint.sources import Source
from prectr.pipeline.checkpoint.tensor_files import TYPES, mapped_tensors
from prectr.pipeline.config.schema import HEAD_SETTINGS
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.sharing import for_sharing
from prectr.pipeline.data.encoding.sources import (
    SOURCES,
    encoded_sources,
    schema_for_scoring,
    source_folder,
)
from prectr.pipeline.data.prepare.parts import ENCODER_FILES
from prectr.pipeline.distributed.group import SINGLE_PROCESS
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import outputs, storage
from prectr.pipeline.io.lock import locked
from prectr.pipeline.io.record import Record, recording
from prectr.pipeline.migrations.adoption import adopt
from prectr.pipeline.serving import onnx
from prectr.pipeline.serving.loading import (
    TENSORS,
    Export,
    RunTensors,
    StoredTensors,
    assemble,
    fingerprint_of,
)
from prectr.version import __version__

logger = logging.getLogger(__name__)

ONNX = "model.onnx"
EXPORT = outputs.FolderKind(".prectr-export", ("encoder", SOURCES, TENSORS, ONNX, Export.FILE))
_KEPT_DATA_SETTINGS = ("label", "weight", "negative_rate", "encoding", "header")
_KEPT_SETTINGS = ("model.", HEAD_SETTINGS, *(f"data.{name}" for name in _KEPT_DATA_SETTINGS))
_NARROWEST_INT8 = 4
"""A row's scale takes 4 bytes, so a narrower table would not shrink by half."""
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class _Streamed(NamedTuple):
    """A tensor that arrives in blocks of rows."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    blocks: Iterable[Tensor]

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def export(
    folder: str, out: str, int8: bool = False, with_onnx: bool = False, is_shared: bool = True
) -> None:
    """Write an export. One that `is_shared` holds no raw value, and no tally of a rare one."""
    run = RunDir(folder)
    run.require(FINETUNE)
    _check_out(folder, out)
    if with_onnx:
        onnx.require()
    config = make_config(run.settings)
    stored = RunTensors(folder, config, schema_for_scoring(folder))
    schema, tensors = stored.schema, dict[str, _Streamed]()
    for prefix, part in stored.parts():
        tensors |= {prefix + name: rows for name, rows in _streamed(part, int8, is_shared).items()}
    sources = [
        Source(**{key: getattr(s, key) for key in Source.model_fields}) for s in stored.sources
    ]
    encoders = {out: folder} | {
        source_folder(out, n): at for n, at in encoded_sources(folder).items()
    }
    shared = {
        target: for_sharing(Encoder.load(parent, group=SINGLE_PROCESS))
        for target, parent in encoders.items()
        if is_shared
    }
    with recording(out) as record, locked(out):
        outputs.claim(out, EXPORT, adopt)
        outputs.check_free(
            record, out, (Export.FILE, TENSORS, ONNX, *ENCODER_FILES, f"{SOURCES}/*[0-9]/")
        )
        storage.require_room(storage.join(out, TENSORS), sum(t.size for t in tensors.values()))
        # An earlier export stays whole until all of this one has been made.
        with storage.writing(storage.join(out, TENSORS)) as draft:
            places = _write_safetensors(draft, tensors)
            digest, content = storage.digest(draft), None
            if with_onnx:
                network = assemble(config, schema, mapped_tensors(draft), sources)
                content = onnx.serialised(network, schema, draft, places)
            _clear(record)
        if content:
            with storage.writing(storage.join(out, ONNX)) as draft:
                Path(draft).write_bytes(content)
        for target, parent in encoders.items():
            if shared:
                shared[target].save(target)
            else:
                Encoder.copy(parent, target)
        Export(
            settings={k: v for k, v in config.flat().items() if k.startswith(_KEPT_SETTINGS)},
            fingerprint=fingerprint_of(schema_for_scoring(out)),
            digest=digest,
            labels=schema.labels,
            sources=sources,
            versions={"prectr": __version__, "torch": version("torch")},
        ).save(out)
    logger.info(f"Wrote {sum(map(len, places.values())) / 2**20:,.1f} MiB of weights to {out}.")


def _streamed(stored: StoredTensors, int8: bool, is_shared: bool) -> dict[str, _Streamed]:
    tensors = {
        name: _Streamed(tensor.dtype, tuple(tensor.shape), [tensor])
        for name, tensor in _one_set_of_tallies(stored.dense(), is_shared).items()
    }
    if shape := stored.value_tallies:
        tensors[state_names.VALUE_TALLIES] = _Streamed(torch.float32, shape, stored.tally_blocks())
    for table, width in stored.widths.items():
        tensors |= _table(stored, table, width, int8 and width >= _NARROWEST_INT8)
    return tensors


def _one_set_of_tallies(tensors: State, is_shared: bool) -> State:
    """Put the coarse tallies, which the run scores by, in the place of the exact ones."""
    owner = f"{state_names.SIDE_INPUTS}.{STATISTICS}"
    statistics = within(tensors, owner)
    coarse = within(statistics, COARSE)
    if statistics and is_shared and not coarse:
        logger.warning(
            "This run learnt from exact tallies of rare values, which no export holds, so its"
            " export's scores differ from its own. Those of a new run or an update do not."
        )
        coarse = coarsened(statistics)
    kept = {name: tensors[name] for name in tensors if not name.startswith(f"{owner}.{COARSE}.")}
    return kept | {f"{owner}.{name}": tensor for name, tensor in coarse.items()}


def _check_out(run: str, out: str) -> None:
    """An export may have a folder inside its run, but none that the run itself writes."""
    written = [storage.join(run, name) for name in RUN.names]
    if storage.is_same_file(out, run) or any(storage.lies_in(out, path) for path in written):
        raise UserError(
            f"--out {out} is part of the run {run}, whose files this command would replace."
            " Choose another --out."
        )
    outputs.check_not_replaced([run], out, EXPORT.names)


def _clear(record: Record) -> None:
    """Delete an earlier export's manifest, and then each file that the new one may not have."""
    record.remove(storage.join(record.folder, Export.FILE))
    names = storage.names_in(record.folder)
    for name in names:
        path = storage.join(record.folder, name)
        if name != TENSORS and not name.startswith(".") and record.lists(path):
            record.remove(path)


def _table(source: StoredTensors, table: str, width: int, int8: bool) -> dict[str, _Streamed]:
    rows = source.schema.features
    if not int8:
        floats = _Streamed(torch.float32, (rows, width), source.blocks(table, width))
        return {state_names.inference_rows(table): floats}

    def scale(block: Tensor) -> Tensor:
        return (block.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(block.dtype).tiny)

    rounded = (
        (block / scale(block)).round().to(torch.int8) for block in source.blocks(table, width)
    )
    scales = map(scale, source.blocks(table, width))
    return {
        state_names.inference_scales(table): _Streamed(torch.float32, (rows, 1), scales),
        state_names.inference_rows(table): _Streamed(torch.int8, (rows, width), rounded),
    }


def _write_safetensors(path: str, tensors: dict[str, _Streamed]) -> dict[str, range]:
    """Stream the tensors into a file, and return the range of bytes that each takes in it.

    The library's writer would need all of them in memory.
    """
    header, end = {}, 0
    # Wide types come first, so that every tensor is aligned.
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):
        tensor, start = tensors[name], end
        end += tensor.size
        header[name] = {
            "dtype": _TYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    places = {}
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in header:
            start = file.tell()
            for block in tensors[name].blocks:
                file.write(block.contiguous().view(torch.uint8).numpy().data)
            places[name] = range(start, file.tell())
    return places
