"""Cutting large raw files into pieces, and joining small ones."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prectr.pipeline.data import scratch
from prectr.pipeline.data.prepare.origin import Origin, Span
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.layout import SPLITS, UNLABELLED
from prectr.pipeline.data.prepare.target_reader import TargetReader
from prectr.pipeline.data.readers.diagnosis import NoRows, warn_of_empty
from prectr.pipeline.data.readers.files import RawFile, is_full
from prectr.pipeline.data.sql import Database, threads_of
from prectr.pipeline.data.targets import LABEL, NO_LABEL, label_matrix
from prectr.pipeline.data.values.arrays import TEXT
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

FEW_FILES = 16
"""A split with no more files keeps them apart, so that a warning names just one."""
_SMALL_BYTES = 1 << 20
_BUNDLE_BYTES = 8 * _SMALL_BYTES
_LONG_TEXT_BYTES = 32
"""Compression pays for its time where the distinct cells are this long on average."""


class StagedFile(NamedTuple):
    """A file's columns, or else the reason why it has no rows."""

    path: str
    split: str
    names: Sequence[str] = ()
    why_empty: str | None = None


class _Bundle(NamedTuple):
    """One large file or some small ones, which one rank stages."""

    split: str
    paths: list[str]


class _Wanted(NamedTuple):
    """The columns to read from a file."""

    inputs: list[str]
    targets: list[str]
    others: list[str]
    lacking: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *self.targets, *self.others]


class _Chunk(NamedTuple):
    file: RawFile
    wanted: _Wanted
    span: Span
    columns: Sequence[pa.Array]
    """A large file's cells, or the values of a small one, which are yet to be joined."""


class Staging(NamedTuple):
    """Reads the named columns and the targets of raw files, and writes pieces."""

    database: Database
    folder: str
    names: Sequence[str]
    targets: TargetReader
    needed: Sequence[str]
    """The training files must have these columns, which say how to split them."""
    open_file: Callable[[str], RawFile]
    others: Sequence[str] = ()
    """Columns that are no inputs, and are read from each file that has them."""

    def run(
        self, paths: Mapping[str, Sequence[str]], group: RankGroup
    ) -> tuple[list[Piece], list[StagedFile]]:
        """Stage each file on one rank. Every rank gets the pieces, and the files that have rows."""
        bundles = group.on_rank0(lambda: [b for pair in paths.items() for b in _bundles(*pair)])
        opened: dict[str, RawFile] = {}
        # Headers are checked before hours of reading. A remote one is once it has been fetched.
        group.map_sharded(lambda bundle: opened.update(self._checked(bundle)), bundles)
        staged = group.map_sharded(
            lambda index: self._stage(index, bundles[index], opened), range(len(bundles))
        )
        self.targets.check(group, trains="train" in paths)
        pieces = [piece for of_bundle, _ in staged for piece in of_bundle]
        files = [file for _, of_bundle in staged for file in of_bundle]
        for split in paths:
            of_split = [piece for piece in pieces if piece.split == split]
            if not of_split:
                raise UserError(next(file.why_empty for file in files if file.split == split))
            if not any(piece.sizes[SPLITS.index(split)] for piece in of_split):
                raise UserError(f"{of_split[0].origin.spans[0].file} has no row with a label.")
        warn_of_empty([file.why_empty for file in files if file.why_empty])
        files = [file for file in files if not file.why_empty]
        self.targets.warn_of_unweighted([(f.path, f.names) for f in files if f.split != "train"])
        # A column that only files without rows have is simply empty.
        unheld = set(self.names).intersection(*(p.lacking for p in pieces if p.split == "train"))
        pieces = [
            p._replace(lacking=tuple(n for n in p.lacking if n not in unheld)) for p in pieces
        ]
        firsts = accumulate((piece.origin.size for piece in pieces), initial=0)
        return [p._replace(first_row=row) for p, row in zip(pieces, firsts, strict=False)], files

    def _open(self, path: str, split: str) -> RawFile:
        """A training file may lack some inputs, which are then empty in its rows."""
        file = self.open_file(path).without_blank_rows()
        if split != "train" or all(file.find(name) is None for name in self.names):
            return file
        lacking = tuple(name for name in self.names if file.find(name) is None)
        return replace(file.with_constants(dict.fromkeys(lacking)), lacking=lacking)

    def _checked(self, bundle: _Bundle) -> Iterator[tuple[str, RawFile]]:
        for path in bundle.paths:
            if not storage.is_remote(path):
                with suppress(NoRows):
                    self._wanted(file := self._open(path, bundle.split), bundle.split)
                    yield path, file

    def _stage(
        self, index: int, bundle: _Bundle, opened: dict[str, RawFile]
    ) -> tuple[list[Piece], list[StagedFile]]:
        files: list[StagedFile] = []
        is_alone = len(bundle.paths) == 1

        def chunks_of(path: str) -> Iterator[_Chunk]:
            with storage.borrowed(path):
                try:
                    file = opened.pop(path, None) or self._open(path, bundle.split)
                except NoRows as error:
                    files.append(StagedFile(path, bundle.split, why_empty=str(error)))
                    return
                done, wanted = 0, self._wanted(file, bundle.split)
                work = partial(_cells, file, wanted) if is_alone else _values
                threads = threads_of(self.database) if is_alone else 1
                for columns in file.mapped(work, self.database, wanted.names, threads):
                    rows = range(done, done := done + len(columns[0]))
                    yield _Chunk(file, wanted, Span(path, rows), columns)
            why_empty = None if done else f"{path} has a header but no rows."
            files.append(StagedFile(path, bundle.split, file.names, why_empty))

        chunks = (chunk for path in bundle.paths for chunk in chunks_of(path))
        found = ((Origin((c.span,)), c.wanted, c.columns) for c in chunks)
        pieces = [
            self._piece(storage.join(self.folder, f"raw-{index}-{number}"), bundle.split, *parts)
            for number, parts in enumerate(found if is_alone else _joined(chunks))
        ]
        return pieces, files

    def _piece(
        self, path: str, split: str, origin: Origin, wanted: _Wanted, chunk: Sequence[pa.Array]
    ) -> Piece:
        inputs, targets, others, lacking = wanted
        if others:
            scratch.write(f"{path}-others", pa.record_batch(chunk[-len(others) :], others))
        parsed = self.targets.parse(dict(zip(targets, chunk[len(inputs) :], strict=False)), origin)
        scratch.write(f"{path}-targets", parsed)
        columns = {f"c{i}": _narrowed(cells) for i, cells in enumerate(chunk[: len(self.names)])}
        texts = [cells.dictionary for cells in columns.values() if cells.type.value_type == TEXT]
        is_long = sum(text.nbytes for text in texts) > _LONG_TEXT_BYTES * sum(map(len, texts))
        scratch.write(path, pa.record_batch(columns | {LABEL: parsed[LABEL]}), compressed=is_long)
        labels, splits = label_matrix(parsed), np.full(origin.size, SPLITS.index(split), np.int8)
        if self.targets.labels:
            splits[(labels == NO_LABEL).all(1)] = UNLABELLED
        classes = zip(*((labels == value).sum(0).tolist() for value in (0, 1)), strict=True)
        piece = Piece(path, split, origin, classes=tuple(classes), others=others, lacking=lacking)
        return piece.with_splits(splits)

    def _wanted(self, file: RawFile, split: str) -> _Wanted:
        """Check a file's columns, and return those to read from it."""
        targets = self.targets.columns_of(file, trains=split == "train")
        inputs = list(self.names)
        for name in (*inputs, *(self.needed if split == "train" else ())):
            file.index(name)
        others = [name for name in self.others if file.find(name) is not None]
        return _Wanted(inputs, targets, others, file.lacking)


def _bundles(split: str, paths: Sequence[str]) -> Iterator[_Bundle]:
    """Bundle neighbouring small files on a disk, in a way that does not depend on the ranks."""
    waiting: list[str] = []
    room = 0
    for path in paths:
        may_join = len(paths) > FEW_FILES and not storage.is_remote(path)
        size = os.path.getsize(path) if may_join else _BUNDLE_BYTES
        size = _BUNDLE_BYTES + 1 if size > _SMALL_BYTES else size
        if size > room or not waiting:
            if waiting:
                yield _Bundle(split, waiting)
            waiting, room = [], _BUNDLE_BYTES
        waiting.append(path)
        room -= size
    yield _Bundle(split, waiting)


def _cells(file: RawFile, wanted: _Wanted, table: pa.Table) -> list[pa.Array]:
    return file.cells(table.columns, wanted.names, file.path, len(wanted.inputs))


def _values(table: pa.Table) -> list[pa.Array]:
    return list(table.columns)


def _joined(chunks: Iterable[_Chunk]) -> Iterator[tuple[Origin, _Wanted, Sequence[pa.Array]]]:
    """Join neighbours that are read alike, so that their distinct values are found only once."""

    def kind(chunk: _Chunk) -> object:
        return type(chunk.file), chunk.wanted, [column.type for column in chunk.columns]

    def join(run: Sequence[_Chunk]) -> tuple[Origin, _Wanted, Sequence[pa.Array]]:
        (file, wanted, *_), origin = run[0], Origin(tuple(chunk.span for chunk in run))
        columns = [
            pa.chunked_array([array for part in parts for array in part.chunks])
            for parts in zip(*(chunk.columns for chunk in run), strict=True)
        ]
        names, typed = wanted.names, len(wanted.inputs)
        cells = origin.blaming(lambda found, place: file.cells(found, names, place, typed), columns)
        return origin, wanted, cells

    for _, alike in groupby(chunks, kind):
        run, rows, size = [], 0, 0
        for chunk in alike:
            run.append(chunk)
            rows += len(chunk.span.rows)
            size += sum(column.get_total_buffer_size() for column in chunk.columns)
            if is_full(rows, len(chunk.columns), size):
                yield join(run)
                run, rows, size = [], 0, 0
        if run:
            yield join(run)


def _narrowed(cells: pa.DictionaryArray) -> pa.DictionaryArray:
    indices = cells.indices.to_numpy().astype(np.min_scalar_type(len(cells.dictionary)))
    return pa.DictionaryArray.from_arrays(indices, cells.dictionary, safe=False)
