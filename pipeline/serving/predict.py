"""`prectr predict`: files of any size -> one file of scores, in order, on any number of ranks."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prectr.modules.schema import MISSING, UNKNOWN
from prectr.pipeline.data import scratch
from prectr.pipeline.data.features.cells import same_name
from prectr.pipeline.data.features.encoder import Encoder
from prectr.pipeline.data.features.vocabulary import flat
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.readers.formats import open_file
from prectr.pipeline.data.readers.listing import list_files
from prectr.pipeline.data.sql import Database, evaluate, identifier, scratch_database
from prectr.pipeline.data.table_writer import is_parquet, table_writer
from prectr.pipeline.distributed.group import SINGLE_PROCESS, RankGroup
from prectr.pipeline.distributed.hardware import keep_freed_memory
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage
from prectr.pipeline.observability.console import format_table
from prectr.pipeline.serving.encoding import encode
from prectr.pipeline.serving.loading import load_network, settings_of
from prectr.pipeline.serving.model import scores

logger = logging.getLogger(__name__)

SCORE = "score"


class Request(NamedTuple):
    folder: str
    paths: Sequence[str]
    out: str
    keep: Sequence[str] = ()
    """Columns to copy to the output."""
    encoding: str | None = None
    allow_import: bool = False


class _Scoring:
    """One rank's part."""

    def __init__(self, request: Request, database: Database, paths: Sequence[str]) -> None:
        config = settings_of(request.folder, request.allow_import)
        self._request, self._database = request, database
        self._encoding = request.encoding or config.data.encoding
        if self._encoding and not request.encoding:
            logger.info(f"Text is read with data.encoding={self._encoding}, as in training.")
        self.encoder = Encoder.load(request.folder)
        # Parquet keeps a copied column's type where all files agree on it.
        kinds = {self._kinds(self._open(path)) for path in paths if not storage.is_remote(path)}
        typed = is_parquet(request.out) and len(kinds) == 1
        self._typed = kinds.pop() if typed else (None,) * len(request.keep)
        self._network = load_network(request.folder, config, self.encoder.schema)
        self.tallies = np.zeros((3, len(self.encoder.schema.fields)))
        """Each field's values, and the unknown and the missing ones."""
        self.warnings: list[str] = []

    def _open(self, path: str) -> RawFile:
        names, layouts = self.encoder.names, self.encoder.layouts
        file = open_file(self._database, path, names, layouts, self._encoding)
        for name in (*names, *self._request.keep):
            file.index(name)
        return file

    def _kinds(self, file: RawFile) -> tuple[str | None, ...]:
        return tuple(file.source.kinds.get(file.names[file.index(n)]) for n in self._request.keep)

    def batches(self, path: str, turn: tuple[int, int]) -> Iterator[pa.RecordBatch]:
        encoder, keep = self.encoder, self._request.keep
        with storage.borrowed(path):
            file = self._open(path)
            copied = [
                f"{identifier(file.names[file.index(name)])}::{kind}"
                if kind
                else f"replace(ltrim({file.source.cells[file.index(name)]}, chr(31)), chr(31), '|')"
                for name, kind in zip(keep, self._typed, strict=True)
            ]
            for columns in file.chunks(self._database, encoder.names, copied, turn):
                cells, kept = columns[: len(encoder.names)], columns[len(encoder.names) :]
                ids = encode(encoder, partial(evaluate, self._database), cells, path, self._warn)
                for field, own in enumerate(flat(column).to_numpy() for column in ids):
                    self.tallies[:, field] += (
                        len(own),
                        (own == UNKNOWN).sum(),
                        (own == MISSING).sum(),
                    )
                yield pa.record_batch([*kept, scores(self._network, ids)], names=[*keep, SCORE])

    def _warn(self, warning: str) -> None:
        self.warnings = [*self.warnings, warning][:5]


def predict(request: Request, group: RankGroup = SINGLE_PROCESS) -> None:
    """Write one score for each row, and report what the model did not know."""
    keep_freed_memory()
    paths, out = group.on_rank0(lambda: _checked_paths(request)), request.out
    with scratch_database(group.ranks_on_host) as database, ExitStack() as stack:
        made: list[_Scoring] = []
        group.on_all_ranks(lambda: made.append(_Scoring(request, database, paths)))
        (scoring,) = made
        if group.size == 1:
            batches = (batch for path in paths for batch in scoring.batches(path, (0, 1)))
        else:
            folder = storage.join(os.path.dirname(out), f".partial-{os.path.basename(out)}")
            stack.enter_context(scratch.shared_scratch(folder, group))
            parts = group.on_all_ranks(lambda: list(_score_share(scoring, paths, folder, group)))
            ordered = sorted(part for own in parts for part in own)
            batches = (batch for part in ordered for batch in scratch.read(part))
        rows = group.on_rank0(lambda: _write(batches, out, paths[0]))
    values, unknown, missing = sum(group.all_gather(scoring.tallies))  # type: ignore[misc]
    table = format_table(
        ("field", "unknown", "missing"),
        (
            (field.name, f"{unknown[i] / values[i]:.1%}", f"{missing[i] / values[i]:.1%}")
            for i, field in enumerate(scoring.encoder.schema.fields)
        ),
    )
    logger.info(table)
    for warning in [warning for own in group.all_gather(scoring.warnings) for warning in own][:5]:
        logger.warning(f"{warning}")
    logger.info(f"Wrote {rows:,} scores to {out}.")


def _checked_paths(request: Request) -> list[str]:
    paths, names = list_files(request.paths), list(map(same_name, [*request.keep, SCORE]))
    if storage.absolute(request.out) in map(storage.absolute, paths):
        raise UserError(f"--out {request.out} is also an input. Choose another --out.")
    if len(set(names)) < len(names):
        raise UserError(f"--keep may name each column once, and none that is called {SCORE}.")
    with storage.writable(os.path.dirname(request.out) or "."):
        return paths


def _score_share(
    scoring: _Scoring, paths: Sequence[str], folder: str, group: RankGroup
) -> Iterator[str]:
    """A rank takes whole files. Where there are too few, ranks take a file's chunks in turn."""
    for number, path in enumerate(paths):
        readers = range(number % group.size, group.size, len(paths))
        if group.rank in readers:
            first = readers.index(group.rank)
            for index, batch in enumerate(scoring.batches(path, (first, len(readers)))):
                part = storage.join(folder, f"{number:09d}-{first + index * len(readers):09d}")
                scratch.write(part, batch)
                yield part


def _write(batches: Iterator[pa.RecordBatch], out: str, first_path: str) -> int:
    first, rows = next(batches, None), 0
    if first is None:
        raise UserError(f"{first_path} has a header but no rows.")
    with table_writer(out, first.schema) as write:
        for batch in chain([first], batches):
            write(pa.table(batch))
            rows += len(batch)
    return rows
