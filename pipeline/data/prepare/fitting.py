"""The rules are fitted on a sample of the training rows, and the vocabulary on all of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data import scratch
from prectr.pipeline.data.features.columns import Column
from prectr.pipeline.data.features.encoder import Encoder, owners
from prectr.pipeline.data.features.role_inference import Sample, decide
from prectr.pipeline.data.features.tokens import Tokens, tokenise
from prectr.pipeline.data.features.vocabulary import (
    Vocabulary,
    read_vocabularies,
    write_vocabularies,
)
from prectr.pipeline.data.prepare.splitting import Layout
from prectr.pipeline.data.prepare.staging import Piece
from prectr.pipeline.data.sql import Database, evaluate, file_literal, own_connection, threads_of
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import storage

SAMPLE_ROWS = 200_000
_MERGE_ABOVE = 1 << 19
_COUNTS = pa.schema({"token": pa.large_string(), "count": pa.int64()})


def tokens_of(
    database: Database, piece: Piece, columns: Sequence[Column], cells: Sequence[pa.DictionaryArray]
) -> list[Tokens]:
    """Return the tokens of each column's distinct values, which must all be readable."""
    tokens = tokenise(partial(evaluate, database), columns, cells)
    for column, text, (unreadable, _) in zip(columns, cells, tokens, strict=True):
        if unreadable is not None and (bad := piece.first(text, unreadable)):
            raise UserError(
                f"{bad[0]}: {column.complaint(bad[1])}. Mend it, or give the column another role in"
                " data.columns."
            )
    return tokens


class Fitting(NamedTuple):
    database: Database
    folder: str
    """This is the shared scratch folder."""
    pieces: Sequence[Piece]
    layout: Layout
    group: RankGroup

    def columns(
        self, roles: Mapping[str, str | None], hashed: Mapping[str, int], settings: DataSettings
    ) -> list[Column]:
        samples = self.group.on_all_ranks(self._write_sample)

        def decide_all() -> list[Column]:
            files = ", ".join(file_literal(storage.absolute(storage.local(p))) for p in samples)
            rows = f"read_parquet([{files}], hive_partitioning = false)"
            self.database.execute(f"CREATE TEMP VIEW sample AS FROM {rows}")
            columns = []
            for index, (name, role) in enumerate(roles.items()):
                column = decide(Sample(self.database, name, f"c{index}"), role, hashed.get(name))
                if column.role == "number":
                    edges = self._edges(column.parsed(f"c{index}"), settings.buckets)
                    column = column.model_copy(update={"edges": edges})
                columns.append(column)
            return columns

        return self.group.on_rank0(decide_all)

    def _write_sample(self) -> str:
        path = storage.join(self.folder, f"sample-{self.group.rank}.parquet")
        text = pa.schema(dict.fromkeys(self.pieces[0].read().column_names[:-1], pa.large_string()))
        with storage.writing(path, durable=False) as draft, pq.ParquetWriter(draft, text) as file:
            for piece in self.group.local_share(self.pieces):
                if (
                    chosen := self.layout.among_first(piece.places(self.layout), SAMPLE_ROWS)
                ).any():
                    file.write_batch(piece.read().filter(chosen).drop_columns("label").cast(text))
        return path

    def _edges(self, value: str, buckets: int) -> tuple[float, ...]:
        """Return the sample's quantiles, or its distinct values if there are at most `buckets`."""
        values = f"(SELECT {value} + 0 AS x FROM sample) WHERE isfinite(x)"  # -0 + 0 is 0
        few = f"SELECT DISTINCT x FROM {values} ORDER BY x LIMIT {buckets + 1}"
        edges = [row[0] for row in self.database.execute(few).fetchall()]
        if len(edges) > buckets:
            shares = [step / buckets for step in range(1, buckets)]
            query = f"SELECT quantile_disc(x, {shares}) FROM {values}"
            quantiles = self.database.execute(query).fetchall()[0][0]
            # A lowest value that fills a bucket, often 0, keeps that bucket to itself.
            edges = sorted({edges[0], *(max(edge, edges[1]) for edge in quantiles)})
        return tuple(edges[1:])

    def vocabularies(
        self, columns: Sequence[Column], min_count: int, old: Sequence[Vocabulary] = ()
    ) -> list[Vocabulary]:
        """Ranks share the pieces to count, and then the fields to add up, on top of any `old`."""
        threads = threads_of(self.database)
        counted = self.group.map_sharded(
            lambda piece: self._count(piece, columns), self.pieces, threads
        )
        fields = owners(columns)

        def merge(field: int) -> tuple[str, int]:
            parts = (scratch.read_one(path, field) for path in counted)
            with own_connection(self.database) as connection:
                start = old[field] if old else None
                vocabulary = _add_up(connection, parts, min_count, fields[field].hash_size, start)
            path = storage.join(self.folder, f"vocabulary-{field}")
            with storage.writing(path, durable=False) as draft:
                write_vocabularies(draft, [vocabulary])
            return path, len(vocabulary.counts)

        merged = self.group.map_sharded(merge, range(len(fields)), threads)
        return [read_vocabularies(storage.local(path), [size])[0] for path, size in merged]

    def encode(self, piece: Piece, encoder: Encoder) -> list[pa.Array]:
        """Return each field's ids, and then the labels."""
        *cells, labels = piece.read().columns
        tokens = tokens_of(self.database, piece, encoder.columns, cells)
        return [*encoder.encode(cells, tokens), labels]

    def _count(self, piece: Piece, columns: Sequence[Column]) -> str:
        """Write a batch for each field: how often the piece's training rows hold each token."""
        path, batch = f"{piece.path}-counts", piece.read()
        trains = np.flatnonzero(self.layout.among_first(piece.places(self.layout)))
        all_cells = batch.columns[:-1]
        all_tokens = tokens_of(self.database, piece, columns, all_cells)
        with scratch.writer(path, _COUNTS) as file:
            for column, cells, (_, fields) in zip(columns, all_cells, all_tokens, strict=True):
                indices = cells.indices.to_numpy().take(trains)
                counts = np.bincount(indices, minlength=len(cells.dictionary))
                for tokens in fields:
                    found = counts
                    if column.role == "bag":
                        found, tokens = counts[pc.list_parent_indices(tokens)], tokens.flatten()
                    file.write_batch(
                        pa.record_batch([tokens, found], schema=_COUNTS).filter(found > 0)
                    )
        return path


def _add_up(
    database: Database,
    parts: Iterator[pa.RecordBatch],
    min_count: int,
    hash_size: int | None,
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
    if hash_size:
        new = Vocabulary.from_buckets(database.sql(summed).to_arrow_reader(), hash_size)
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
    counted = database.sql(f"FROM ({summed}) WHERE {kept} ORDER BY token")
    return Vocabulary.from_counts(counted.to_arrow_table(), tokens)
