"""Adding up the pieces' counts of tokens, into a field's vocabulary."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data import scratch
from prectr.pipeline.data.features.columns import UNREADABLE, Column
from prectr.pipeline.data.features.vocabulary import Vocabulary
from prectr.pipeline.data.sql import Database, literal

_MERGE_ABOVE = 1 << 19
COUNTS = pa.schema({"token": pa.large_string(), "count": pa.int64()})


def add_up(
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
        known = pa.table([values, np.delete(old.counts, UNKNOWN)], schema=COUNTS)
        database.register("known", known).execute("INSERT INTO counts FROM known")
        tokens, kept = (
            tokens + int(old.counts.sum()),
            f"{kept} OR token IN (SELECT token FROM known)",
        )
    if fixed := column.fixed_tokens:
        database.from_arrow(pa.table([fixed, [0] * len(fixed)], schema=COUNTS)).insert_into(
            "counts"
        )
        kept = f"{kept} OR token IN ({', '.join(map(literal, fixed))})"
    if column.role not in ("category", "bag"):
        kept = f"({kept}) AND token IS DISTINCT FROM {literal(UNREADABLE)}"
    counted = database.sql(f"FROM ({summed}) WHERE {kept} ORDER BY token")
    return Vocabulary.from_counts(counted.to_arrow_table(), tokens)


def recounted(
    shared: Vocabulary, parts: Iterator[pa.RecordBatch], old: Vocabulary | None
) -> Vocabulary:
    """Count one of the fields that share a vocabulary, since each draws by its own frequencies."""
    counts = np.zeros(len(shared.counts), np.int64)
    for part in parts:
        np.add.at(counts, shared.ids_of(part["token"]), part["count"].to_numpy())
    if old:
        kept = len(old.counts) - len(old.values)  # These ids have no value, and do not move.
        counts[:kept] += old.counts[:kept]
        counts[shared.ids_of(old.values)] += old.counts[kept:]
    return replace(shared, counts=counts)
