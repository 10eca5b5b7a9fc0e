"""The rules are fitted on a sample of the training rows, and the vocabulary on all of them."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.absent import with_absent
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoder, owners, tables_of
from prectr.pipeline.data.encoding.sequences import first_unequal
from prectr.pipeline.data.encoding.tokens import Tokens
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.encoding.vocabulary_file import (
    VocabularyFile,
    open_vocabularies,
    write_vocabularies,
)
from prectr.pipeline.data.late_values import Bits, LateValues
from prectr.pipeline.data.learnt import COUNTED
from prectr.pipeline.data.prepare.carryover import CARRIED, Carryover
from prectr.pipeline.data.prepare.counting import COUNTS, Limits, Member, TableCounts
from prectr.pipeline.data.prepare.origin import Origin, Span
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.skew_check import SkewCheck
from prectr.pipeline.data.prepare.splits.layout import SPLITS, TRAIN, UNLABELLED, Layout
from prectr.pipeline.data.roles.fitting import decide_all
from prectr.pipeline.data.roles.sample import Sample
from prectr.pipeline.data.skew.ambiguity import Unreadable
from prectr.pipeline.data.sql import Database, own_connection, threads_of
from prectr.pipeline.data.values.arrays import are_float_lists, texts_of
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 200_000
SAMPLE_BYTES = 1 << 24
"""A column of long cells is sampled in fewer rows, which take about this much."""
_FLOAT_TEXT_COST = 8
"""Typed vectors give so much less to the sample, which writes each of their floats as text."""


@dataclass(frozen=True)
class Fitting:
    """Make an encoder from the staged pieces, and encode them."""

    database: Database
    folder: str
    """The shared scratch folder."""
    group: RankGroup
    skew: SkewCheck | None
    """None for a source, which judges no cell, since the task's own encoder does."""
    _warned: set[str] = field(default_factory=set)

    def columns(
        self,
        pieces: Sequence[Piece],
        layout: Layout,
        roles: Mapping[str, str | None],
        hashed: Mapping[str, int],
        labels: Sequence[str],
        settings: DataSettings,
        known: Sequence[Column] = (),
    ) -> list[Column]:
        """Decide the new columns' rules on a sample of the rows that a random layout trains on."""
        names, kinds = list(roles), dict[tuple[str, ...], list[Piece]]()
        for piece in pieces:
            kinds.setdefault(piece.lacking, []).append(piece)
        rows = {kind: sum(piece.origin.size for piece in own) for kind, own in kinds.items()}
        held = [sum(size for kind, size in rows.items() if name not in kind) for name in names]
        # A column that few of the rows have is sampled among more of them.
        reaches = [sum(rows.values()) / max(1, size) for size in held]
        sample = partial(_write_sample, layout=layout, reaches=reaches)
        samples = self.group.map_sharded(sample, pieces, threads_of(self.database))

        def sample_of(index: int) -> Sample:
            parts = [scratch.read_one(path, index) for path in samples]
            return Sample.of(names[index], *pa.Table.from_batches(parts).combine_chunks().columns)

        def rows_of(index: int) -> list[pa.DictionaryArray]:
            probed = (piece for own in kinds.values() for piece in own[:: len(own) // 4 + 1])
            return [piece.read()[index] for piece in probed]

        file = pieces[0].origin.files
        return self.group.on_rank0(
            lambda: decide_all(roles, hashed, labels, settings, sample_of, rows_of, file, known)
        )

    def vocabularies(
        self,
        pieces: Sequence[Piece],
        layout: Layout,
        refitted: Sequence[str],
        columns: Sequence[Column],
        limits: Limits,
        old: Encoder | None = None,
        carryover: Carryover | None = None,
        grows: bool = True,
        of_events: Sequence[str] = (),
    ) -> tuple[list[Vocabulary], LateValues]:
        """Ranks share the pieces to count, and then the fields to add up, on top of any `old`.

        Unless the vocabulary `grows`, the rows count only for the columns that `old` lacks.
        `of_events` are further files of counts.
        """
        threads, stored = threads_of(self.database), len(old.columns) if old else 0
        counted = self.group.map_sharded(
            lambda piece: _count(piece, layout, refitted, columns, stored, grows), pieces, threads
        )
        for _, warnings in counted:
            self._warn(warnings)
        counted += [(path, {}) for path in of_events]
        fields, tables = owners(columns), tables_of(columns)
        is_absent = [column.is_absent for column in columns for _ in column.field_names]

        def parts_of(number: int, is_held_out: bool) -> Iterator[pa.RecordBatch]:
            return (scratch.read_one(path, 2 * number + is_held_out) for path, _ in counted)

        def merge(numbers: list[int]) -> tuple[VocabularyFile, Bits | None]:
            """Choose one table's tokens by the counts of all fields that share it."""
            owner, path = numbers[0], storage.join(self.folder, f"vocabulary-{numbers[0]}")
            # A table that only absent columns use forgets its values.
            is_used = not all(is_absent[n] for n in numbers)
            olds = dict(enumerate(old.vocabularies)) if old and is_used else {}
            members = [
                Member(partial(parts_of, n, False), partial(parts_of, n, True), olds.get(n))
                for n in numbers
            ]
            carried: Iterable[pa.RecordBatch] = ()
            if old and carryover and owner in olds:
                carried = carryover.read(owner, old.schema.fingerprint)
            with own_connection(self.database) as connection:
                table = TableCounts(connection, fields[owner], members, limits)
                with scratch.writer(self._carried_path(owner), CARRIED, compressed=False) as file:
                    for batch in table.choose(carried):
                        file.write_batch(batch)
                with storage.writing(path, durable=False) as draft:
                    sizes = write_vocabularies(draft, map(table.blocks, members))
                return VocabularyFile(path, sizes), table.late() if refitted else None

        merged = list(zip(tables, self.group.map_sharded(merge, tables, threads), strict=True))
        places = {
            number: (file, place)
            for numbers, (file, _) in merged
            for place, number in enumerate(numbers)
        }
        late = LateValues({numbers[0]: bits for numbers, (_, bits) in merged if bits is not None})
        return open_vocabularies([places[n] for n in range(len(fields))], self.group), late

    def carried(self, columns: Sequence[Column]) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield what `vocabularies` left for the next update, by the field that owns the table."""
        for owner, *_ in tables_of(columns):
            for batch in scratch.read(self._carried_path(owner)):
                yield owner, batch

    def _carried_path(self, owner: int) -> str:
        return storage.join(self.folder, f"carried-{owner}")

    def encode(self, piece: Piece, cells: Sequence[pa.Array], encoder: Encoder) -> list[pa.Array]:
        """Return each field's ids, and then any floats."""
        origin, cells = piece.origin, with_absent(encoder.columns, cells)
        encoded = origin.blaming(encoder.encode, cells)
        if not self.skew:
            return encoded.ids.to_columns(encoder.schema)
        if unequal := first_unequal(encoder.columns, encoded.counts):
            complaint = f"{origin.place_of(unequal[0])}: {unequal[1]}"
            if encoder.is_stored or not any(encoder.columns[i].inferred for i in encoded.counts):
                raise UserError(complaint)
            self._warn({"histories": complaint})
        if encoder.is_stored:  # Otherwise the cells were checked as they were counted.
            for index, bad in encoded.unreadable.items():
                self._warn(_check(origin, encoder.columns[index], cells[index], bad, True))
        self.skew.add(piece, cells, encoded, encoder)
        return encoded.ids.to_columns(encoder.schema)

    def _warn(self, warnings: Mapping[str, str]) -> None:
        """Log the first warning on each subject."""
        for subject, warning in warnings.items():
            if subject not in self._warned:
                self._warned.add(subject)
                logger.warning(warning)


def _write_sample(piece: Piece, layout: Layout, reaches: Sequence[float]) -> str:
    """Write a batch for each column: how often the piece's sampled rows hold each cell."""
    path, places = f"{piece.path}-sample", piece.placed(layout)

    @cache
    def among_first(count: int) -> NDArray[np.intp]:
        return np.flatnonzero(layout.among_first(places, count))

    with scratch.writer(path, COUNTS, compressed=False) as file:
        for cells, reach in zip(piece.read().columns[:-1], reaches, strict=True):
            fitting = SAMPLE_BYTES * len(cells) // (cells.dictionary.nbytes + 1)
            if are_float_lists(cells.type.value_type):
                fitting //= _FLOAT_TEXT_COST
            counts = _occurrences(cells, among_first(int(reach * min(SAMPLE_ROWS, fitting))))
            texts = texts_of(cells.dictionary.filter(counts > 0))
            file.write_batch(pa.record_batch([texts, counts[counts > 0]], schema=COUNTS))
    return path


def _count(
    piece: Piece,
    layout: Layout,
    refitted: Sequence[str],
    columns: Sequence[Column],
    stored: int,
    grows: bool,
) -> tuple[str, dict[str, str]]:
    """Write two batches for each field: how often each token is in the piece's rows that will be
    learnt, and in those of them that are first held out. No row counts twice.

    The first columns are `stored` ones.
    """
    path, warnings, splits = f"{piece.path}-counts", dict[str, str](), layout.splits(piece.places())

    def by_split(chosen: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        held_out = np.flatnonzero(chosen & np.isin(splits, list(map(SPLITS.index, refitted))))
        trained = np.flatnonzero(chosen & np.isin(splits, (TRAIN, UNLABELLED)))
        return np.r_[trained, held_out], held_out

    originals = ~piece.are_copies()
    every, uncounted = by_split(originals), by_split(originals & (piece.states() < COUNTED) & grows)
    with scratch.writer(path, COUNTS, compressed=False) as file:
        for number, (column, cells) in enumerate(zip(columns, piece.cells(columns), strict=True)):
            tokens = piece.tokens(column, cells)
            if (bad := tokens.unreadable()) is not None:
                bad = bad[cells.indices.to_numpy()]
                warnings |= _check(piece.origin, column, cells, bad, number < stored)
            parts = every if number >= stored or column.is_absent else uncounted
            most = 0 if column.name in piece.lacking else None
            of_tokens = [_token_counts(tokens, cells, rows[:most]) for rows in parts]
            for texts in tokens.fields:
                for counts in of_tokens:
                    file.write_batch(_counted(texts[: len(counts)], counts))
    return path, warnings


def _token_counts(
    tokens: Tokens, cells: pa.DictionaryArray, rows: NDArray[np.intp]
) -> NDArray[np.int64]:
    if not len(rows):
        return np.zeros(0, np.int64)
    counts = _occurrences(cells, rows)
    if tokens.lengths is not None:
        counts = counts.repeat(tokens.lengths)
    return np.bincount(tokens.places, counts, len(tokens.fields[0])).astype(np.int64)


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
