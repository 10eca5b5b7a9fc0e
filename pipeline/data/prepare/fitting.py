"""The rules are fitted on a sample of the training rows, and the vocabulary on all of them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data import scratch
from prectr.pipeline.data.features.columns import UNREADABLE, BadCell, Column
from prectr.pipeline.data.features.doubts import Doubts, Unreadable
from prectr.pipeline.data.features.encoder import Encoder, bad_cell, owners
from prectr.pipeline.data.features.role_inference import decide
from prectr.pipeline.data.features.sample import Sample
from prectr.pipeline.data.features.skew import SkewMonitor
from prectr.pipeline.data.features.tokens import tokenise
from prectr.pipeline.data.features.vocabulary import (
    Vocabulary,
    read_vocabularies,
    write_vocabularies,
)
from prectr.pipeline.data.prepare.splitting import Layout
from prectr.pipeline.data.prepare.staging import Piece
from prectr.pipeline.data.sql import Database, literal, own_connection, threads_of
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 200_000
_MERGE_ABOVE = 1 << 19
_COUNTS = pa.schema({"token": pa.large_string(), "count": pa.int64()})


@dataclass(frozen=True)
class Fitting:
    """Fitting makes an encoder from the staged pieces, and encodes them."""

    database: Database
    folder: str
    """This is the shared scratch folder."""
    pieces: Sequence[Piece]
    layout: Layout
    group: RankGroup
    _warned: set[str] = field(default_factory=set)

    def columns(
        self, roles: Mapping[str, str | None], hashed: Mapping[str, int], settings: DataSettings
    ) -> list[Column]:
        """Decide each column's rules on a sample of the training rows."""
        samples = self.group.map_sharded(self._write_sample, self.pieces)

        def decide_one(index: int, name: str) -> Column:
            parts = [scratch.read_one(path, index) for path in samples]
            sample = Sample.of(name, *pa.Table.from_batches(parts).combine_chunks().columns)
            try:
                return decide(sample, roles[name], hashed.get(name), settings.buckets)
            except BadCell as error:
                raise bad_cell(self.pieces[0].file, name, error) from None

        return self.group.on_rank0(lambda: [decide_one(*named) for named in enumerate(roles)])

    def _write_sample(self, piece: Piece) -> str:
        """Write a batch for each column: how often the piece's sampled rows hold each cell."""
        path = f"{piece.path}-sample"
        rows = np.flatnonzero(self.layout.among_first(piece.places(self.layout), SAMPLE_ROWS))
        with scratch.writer(path, _COUNTS) as file:
            for cells in piece.read().columns[:-1]:
                file.write_batch(_counted(cells.dictionary, _occurrences(cells, rows)))
        return path

    def vocabularies(
        self, columns: Sequence[Column], min_count: int, old: Sequence[Vocabulary] = ()
    ) -> list[Vocabulary]:
        """Ranks share the pieces to count, and then the fields to add up, on top of any `old`."""
        threads = threads_of(self.database)
        counted = self.group.map_sharded(
            lambda piece: self._count(piece, columns, bool(old)), self.pieces, threads
        )
        for _, warnings in counted:
            self._warn(warnings)
        fields = owners(columns)

        def merge(number: int) -> tuple[str, int]:
            parts = (scratch.read_one(path, number) for path, _ in counted)
            with own_connection(self.database) as connection:
                start = old[number] if old else None
                vocabulary = _add_up(connection, parts, min_count, fields[number], start)
            path = storage.join(self.folder, f"vocabulary-{number}")
            with storage.writing(path, durable=False) as draft:
                write_vocabularies(draft, [vocabulary])
            return path, len(vocabulary.counts)

        merged = self.group.map_sharded(merge, range(len(fields)), threads)
        return [read_vocabularies(storage.local(path), [size])[0] for path, size in merged]

    def encode(self, piece: Piece, encoder: Encoder) -> list[pa.Array]:
        """Return each field's ids, and then the labels."""
        *cells, labels = piece.read().columns
        encoded = encoder.encode(cells, piece.file)
        if encoder.is_stored:  # Otherwise the cells were checked as they were counted.
            for index, bad in encoded.unreadable.items():
                self._warn(
                    _check(piece, Unreadable.of(encoder.columns[index], cells[index], bad), True)
                )
            doubts = Doubts(encoder).of_chunk(encoded, cells)
            self._warn({doubt: f"{piece.file}: {doubt}" for doubt in doubts})
            skewed = SkewMonitor(encoder).add(encoded)
            self._warn(
                {f"skew of {name}": f"{piece.file}: {skew}" for name, skew in skewed.items()}
            )
        return [*encoded.ids.to_columns(encoder.schema), labels]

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
        trains = np.flatnonzero(self.layout.among_first(piece.places(self.layout)))
        with scratch.writer(path, _COUNTS) as file:
            for column, cells in zip(columns, piece.read().columns[:-1], strict=True):
                try:
                    tokens = tokenise(column, cells.dictionary)
                except BadCell as error:
                    raise bad_cell(piece.file, column.name, error) from None
                if (bad := tokens.unreadable()) is not None:
                    unreadable = Unreadable.of(column, cells, bad[cells.indices.to_numpy()])
                    warnings |= _check(piece, unreadable, are_stored)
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
    return pa.record_batch([texts, counts], schema=_COUNTS).filter(counts > 0)


def _check(piece: Piece, unreadable: Unreadable, is_stored: bool) -> dict[str, str]:
    """Refuse an unreadable cell, or return a warning if the role was only inferred."""
    column, place = unreadable.column, f"{piece.file}, row {piece.in_file[unreadable.row] + 1}"
    if not column.inferred:
        raise UserError(
            f"{place}: {unreadable.complaint}. Mend it, or give the column another role in"
            " data.columns."
        )
    if is_stored and unreadable.are_most and not piece.in_file.start:
        raise unreadable.refusal(place)
    way = "" if is_stored else f", or set data.columns.{column.name}=category if it holds codes"
    return {column.name: f"{place}: {unreadable.complaint}, and counts as unknown. Mend it{way}."}


def _add_up(
    database: Database,
    parts: Iterator[pa.RecordBatch],
    min_count: int,
    column: Column,
    old: Vocabulary | None,
) -> Vocabulary:
    """Add up the counts in DuckDB, which spills to disk if the tokens do not fit in memory."""
    database.execute("CREATE TEMP TABLE counts (token VARCHAR, count BIGINT)")
    summed = "SELECT token, sum(count)::BIGINT AS count FROM counts GROUP BY token"
    tokens = waiting = distinct = 0
    for part in scratch.gathered(parts, _MERGE_ABOVE // 2):
        if waiting > max(_MERGE_ABOVE, 2 * distinct):
            database.execute(f"CREATE OR REPLACE TEMP TABLE counts AS {summed}")
            waiting, distinct = 0, database.sql("SELECT count(*) FROM counts").fetchall()[0][0]
        database.from_arrow(part).insert_into("counts")
        tokens += int(part["count"].to_numpy().sum())
        waiting += len(part)
    if column.hash_size:
        new = Vocabulary.from_buckets(database.sql(summed).to_arrow_reader(), column.hash_size)
        return replace(new, counts=new.counts + old.counts) if old else new
    kept = f"count >= {min_count} OR token IS NULL"
    if old:
        values = pa.chunked_array([pa.nulls(1, pa.large_string()), old.values])
        known = pa.table([values, np.delete(old.counts, UNKNOWN)], schema=_COUNTS)
        database.register("known", known).execute("INSERT INTO counts FROM known")
        tokens, kept = (
            tokens + int(old.counts.sum()),
            f"{kept} OR token IN (SELECT token FROM known)",
        )
    if column.is_parsed:
        kept = f"({kept}) AND token IS DISTINCT FROM {literal(UNREADABLE)}"
    counted = database.sql(f"FROM ({summed}) WHERE {kept} ORDER BY token")
    return Vocabulary.from_counts(counted.to_arrow_table(), tokens)
