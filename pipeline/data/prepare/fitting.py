"""The rules are fitted on a sample of the training rows, and the vocabulary on all of them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoder, owners, tables_of
from prectr.pipeline.data.encoding.sequences import first_unequal
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.encoding.vocabulary_file import (
    VocabularyFile,
    open_vocabularies,
    write_vocabularies,
)
from prectr.pipeline.data.prepare.carryover import CARRIED, Carryover
from prectr.pipeline.data.prepare.counting import COUNTS, Limits, Member, TableCounts
from prectr.pipeline.data.prepare.origin import Origin, Span
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.skew_check import SkewCheck
from prectr.pipeline.data.prepare.splits.layout import Layout
from prectr.pipeline.data.roles.fitting import decide_all
from prectr.pipeline.data.roles.sample import Sample
from prectr.pipeline.data.skew.ambiguity import Unreadable
from prectr.pipeline.data.sql import Database, own_connection, threads_of
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 200_000


@dataclass(frozen=True)
class Fitting:
    """Fitting makes an encoder from the staged pieces, and encodes them."""

    database: Database
    folder: str
    """This is the shared scratch folder."""
    pieces: Sequence[Piece]
    layout: Layout
    group: RankGroup
    skew: SkewCheck
    _warned: set[str] = field(default_factory=set)

    @property
    def timed(self) -> bool:
        return any(piece.timed for piece in self.pieces)

    def columns(
        self,
        roles: Mapping[str, str | None],
        hashed: Mapping[str, int],
        labels: Sequence[str],
        settings: DataSettings,
    ) -> list[Column]:
        """Decide each column's rules on a sample of the training rows."""
        samples = self.group.map_sharded(self._write_sample, self.pieces, threads_of(self.database))

        names = list(roles)

        def sample_of(index: int) -> Sample:
            parts = [scratch.read_one(path, index) for path in samples]
            return Sample.of(names[index], *pa.Table.from_batches(parts).combine_chunks().columns)

        def rows_of(index: int) -> list[pa.DictionaryArray]:
            return [piece.read()[index] for piece in self.pieces[:: len(self.pieces) // 4 + 1]]

        file = self.pieces[0].origin.files
        columns = self.group.on_rank0(
            lambda: decide_all(roles, hashed, labels, settings, sample_of, rows_of, file)
        )
        if self.layout.cut:
            _doubt_random_split(columns)
        return columns

    def _write_sample(self, piece: Piece) -> str:
        """Write a batch for each column: how often the piece's sampled rows hold each cell."""
        path = f"{piece.path}-sample"
        rows = np.flatnonzero(self.layout.among_first(piece.places(), SAMPLE_ROWS))
        with scratch.writer(path, COUNTS, compressed=False) as file:
            for cells in piece.read().columns[:-1]:
                file.write_batch(_counted(cells.dictionary, _occurrences(cells, rows)))
        return path

    def vocabularies(
        self,
        columns: Sequence[Column],
        limits: Limits,
        old: Encoder | None = None,
        carryover: Carryover | None = None,
    ) -> list[Vocabulary]:
        """Ranks share the pieces to count, and then the fields to add up, on top of any `old`."""
        threads = threads_of(self.database)
        counted = self.group.map_sharded(
            lambda piece: self._count(piece, columns, bool(old)), self.pieces, threads
        )
        for _, warnings in counted:
            self._warn(warnings)
        fields = owners(columns)

        tables = tables_of(columns)

        def parts_of(number: int) -> Iterator[pa.RecordBatch]:
            return (scratch.read_one(path, number) for path, _ in counted)

        def merge(numbers: list[int]) -> VocabularyFile:
            """Choose one table's tokens by the counts of all fields that share it."""
            owner, path = numbers[0], storage.join(self.folder, f"vocabulary-{numbers[0]}")
            members = [
                Member(partial(parts_of, n), old.vocabularies[n] if old else None) for n in numbers
            ]
            carried = carryover.read(owner, old.schema.fingerprint) if old and carryover else ()
            with own_connection(self.database) as connection:
                table = TableCounts(connection, fields[owner], members, limits)
                with scratch.writer(self._carried_path(owner), CARRIED, compressed=False) as file:
                    for batch in table.choose(carried):
                        file.write_batch(batch)
                with storage.writing(path, durable=False) as draft:
                    sizes = write_vocabularies(draft, map(table.blocks, members))
            return VocabularyFile(path, sizes)

        places = {
            number: (file, place)
            for numbers, file in zip(
                tables, self.group.map_sharded(merge, tables, threads), strict=True
            )
            for place, number in enumerate(numbers)
        }
        return open_vocabularies([places[number] for number in range(len(fields))], self.group)

    def carried(self, columns: Sequence[Column]) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield what `vocabularies` left for the next update, by the field that owns the table."""
        for owner, *_ in tables_of(columns):
            for batch in scratch.read(self._carried_path(owner)):
                yield owner, batch

    def _carried_path(self, owner: int) -> str:
        return storage.join(self.folder, f"carried-{owner}")

    def encode(self, origin: Origin, cells: Sequence[pa.Array], encoder: Encoder) -> list[pa.Array]:
        """Return each field's ids, and then any floats."""
        encoded = origin.blaming(encoder.encode, cells)
        if unequal := first_unequal(encoder.columns, encoded.counts):
            complaint = f"{origin.place_of(unequal[0])}: {unequal[1]}"
            if encoder.is_stored or not any(encoder.columns[i].inferred for i in encoded.counts):
                raise UserError(complaint)
            self._warn({"histories": complaint})
        if encoder.is_stored:  # Otherwise the cells were checked as they were counted.
            for index, bad in encoded.unreadable.items():
                self._warn(_check(origin, encoder.columns[index], cells[index], bad, True))
        self.skew.add(origin, cells, encoded, encoder)
        return encoded.ids.to_columns(encoder.schema)

    def _warn(self, warnings: Mapping[str, str]) -> None:
        """Log the first warning on each subject."""
        for subject, warning in warnings.items():
            if subject not in self._warned:
                self._warned.add(subject)
                logger.warning(warning)

    def _count(
        self, piece: Piece, columns: Sequence[Column], are_stored: bool
    ) -> tuple[str, dict[str, str]]:
        """Write a batch for each field: how often the piece's training rows hold each token."""
        path, warnings = f"{piece.path}-counts", dict[str, str]()
        trains = np.flatnonzero(self.layout.among_first(piece.places()))
        with scratch.writer(path, COUNTS, compressed=False) as file:
            for column, cells in zip(columns, piece.read().columns[:-1], strict=True):
                tokens = piece.tokens(column, cells)
                if (bad := tokens.unreadable()) is not None:
                    bad = bad[cells.indices.to_numpy()]
                    warnings |= _check(piece.origin, column, cells, bad, are_stored)
                counts = _occurrences(cells, trains)
                if tokens.lengths is not None:
                    counts = counts.repeat(tokens.lengths)
                counts = np.bincount(tokens.places, counts, len(tokens.fields[0]))
                for texts in tokens.fields:
                    file.write_batch(_counted(texts, counts.astype(np.int64)))
        return path, warnings


def _occurrences(cells: pa.DictionaryArray, rows: NDArray[np.intp]) -> NDArray[np.intp]:
    return np.bincount(cells.indices.to_numpy().take(rows), minlength=len(cells.dictionary))


def _counted(texts: pa.Array, counts: NDArray[np.integer]) -> pa.RecordBatch:
    return pa.record_batch([texts, counts], schema=COUNTS).filter(counts > 0)


def _check(
    origin: Origin, column: Column, cells: pa.Array, bad: NDArray[np.bool_], is_stored: bool
) -> dict[str, str]:
    """Judge the `bad` cells of each file apart, and return the first warning."""
    warnings = [
        _judged(span, Unreadable.of(column, cells[part], bad[part]), is_stored)
        for span, part in origin.parts()
        if bad[part].any()
    ]
    return {column.name: warnings[0]} if warnings else {}


def _judged(span: Span, unreadable: Unreadable, is_stored: bool) -> str:
    """Refuse an unreadable cell, or return a warning if the role was only inferred."""
    column, place = unreadable.column, f"{span.file}, row {span.rows[unreadable.row] + 1}"
    if not column.inferred or (is_stored and column.role == "vector"):
        raise UserError(
            f"{place}: {unreadable.complaint}. Mend it, or give the column another role in"
            " data.columns."
        )
    if is_stored and unreadable.are_most and not span.rows.start:
        raise unreadable.refusal(place)
    way = "" if is_stored else f", or set data.columns.{column.name}=category if it holds codes"
    return f"{place}: {unreadable.complaint}, and counts as unknown. Mend it{way}."


def _doubt_random_split(columns: Sequence[Column]) -> None:
    """A column of times earns no warning, since it may as well hold dates of birth."""
    if any(column.role == "sequence" for column in columns):
        logger.warning(
            "histories meet a random split, so training rows hold the outcomes of validation"
            " and test rows, and the metrics will be too good. Split by time with"
            " data.split_by, or give --valid and --test."
        )
    elif times := [quoted(column.name) for column in columns if column.role == "time"]:
        logger.info(
            f"The rows are split at random. If {' or '.join(times)} tells when they were logged,"
            " name it as data.split_by: the metrics are then those of later rows, and the model"
            " prepares for new values."
        )
