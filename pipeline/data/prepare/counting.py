"""Choosing the tokens that make a table's vocabulary, by their counts.

The database spills to disk, and hands its results on in blocks, so a vocabulary is never whole.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.fields.counts import spans, summary_of
from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN
from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.columns import UNREADABLE, Column
from prectr.pipeline.data.encoding.vocabulary import NO_VALUES, Entries, Vocabulary
from prectr.pipeline.data.prepare.carryover import CARRIED
from prectr.pipeline.data.sql import Database, literal

MAX_WAITING = 1_000_000
"""A table carries over the counts of at most this many values that are too rare to join."""
MAX_GROWN = 50_000_000
"""Without `data.max_vocabulary`, updates grow a vocabulary up to this many values."""
_INSERTED_AT_ONCE = 1 << 18
_OF_ROWS, _OF_RARE_VALUES = 0.002, 0.1
COUNTS = pa.schema({"token": pa.large_string(), "count": pa.int64()})
_SUMMED = "SELECT token, sum(count)::BIGINT AS count FROM counts GROUP BY token"


class Limits(NamedTuple):
    """The settings `data.min_count` and `data.max_vocabulary`."""

    min_count: int
    max_values: int | None
    admits_rare: bool = False
    """Whether a category's values that occur once may have ids too."""


class Member(NamedTuple):
    """One of the fields that share a table."""

    parts: Callable[[], Iterator[pa.RecordBatch]]
    """Yields counts of the field's tokens, in which a token may recur."""
    held_out: Callable[[], Iterator[pa.RecordBatch]]
    """Yields the part of those counts that only a refit learns."""
    old: Vocabulary | None
    """The field's vocabulary in the run that is updated."""


class TableCounts:
    """Make one table's vocabulary, on a connection of its own."""

    def __init__(
        self, database: Database, column: Column, members: Sequence[Member], limits: Limits
    ) -> None:
        self._database, self._column, self._members = database, column, members
        self._limits, self._tokens = limits, 0
        self.has_rare = False

    @property
    def _is_chosen(self) -> str:
        fewest = 1 if self.has_rare else self._limits.min_count
        return f"known OR token IS NULL OR (count >= {fewest} AND age = 0)"

    def choose(self, carried: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Choose the values by all members' counts, and yield the rows for the next update."""
        if self._column.hash_size:
            return
        parts = chain.from_iterable(member.parts() for member in self._members)
        olds = [member.old for member in self._members if member.old]
        self._tokens = self._load(parts) + sum(summary_of(old.counts).total for old in olds)
        self._total(olds, carried)
        self.has_rare = self._limits.admits_rare and self._rare_values_return()
        chosen, most = f"FROM totals WHERE {self._is_chosen}", self._limits.max_values
        if olds:
            most = most or max(MAX_GROWN, olds[0].known)
        is_capped = most and self._column.role in ("category", "bag")
        if is_capped and self._row(f"SELECT count(token) {chosen}")[0] > most:
            # Those stay that have the least age, then the highest count, then an id already.
            order = "token IS NULL, age, count DESC, known DESC, token"
            chosen += f" QUALIFY token IS NULL OR row_number() OVER (ORDER BY {order}) <= {most}"
            self._database.execute(f"CREATE TEMP TABLE chosen AS {chosen}")
        else:
            self._database.execute(f"CREATE TEMP VIEW chosen AS {chosen}")
        for query in (
            "SELECT token, 0, age FROM chosen WHERE age > 0 AND token IS NOT NULL ORDER BY token",
            f"SELECT token, count, age FROM totals WHERE NOT ({self._is_chosen})"
            f" ORDER BY age, count DESC, token LIMIT {MAX_WAITING}",
        ):
            for batch in self._database.sql(query).to_arrow_reader():
                yield batch.rename_columns(CARRIED.names).cast(CARRIED)

    def _rare_values_return(self) -> bool:
        """Tell whether later rows will often hold a value that occurs once, unlike a row's own id.

        As many rows again will do so twice for each value that occurs twice (Good, 1953).
        """
        if self._column.role != "category" or len(self._members) > 1:
            return False
        once, twice = self._row(
            "SELECT count(token) FILTER (count = 1), count(token) FILTER (count = 2) FROM totals"
        )
        return bool(once and 2 * twice >= max(_OF_ROWS * self._tokens, _OF_RARE_VALUES * once))

    def late(self) -> NDArray[np.uint8] | None:
        """Return a packed bit for each id whose value was chosen only for its held-out rows."""
        held_out = chain.from_iterable(member.held_out() for member in self._members)
        if self._column.hash_size or not self._load(held_out):
            return None
        query = (
            f"SELECT NOT known AND chosen.count - coalesce(held.count, 0)"
            f" < {self._limits.min_count} FROM chosen LEFT JOIN ({_SUMMED}) held USING (token)"
            " WHERE token IS NOT NULL ORDER BY token"
        )
        flags = (np.asarray(batch[0]) for batch in self._database.sql(query).to_arrow_reader())
        late = np.concatenate([np.zeros(FIRST_VALUE, np.bool_), *flags])
        return np.packbits(late) if late.any() else None

    def blocks(self, member: Member) -> Iterator[Entries]:
        """Yield the chosen values with one member's counts, as each draws by its own."""
        if self._column.hash_size:
            return self._buckets(member, self._column.hash_size)
        if len(self._members) == 1:
            return self._values("chosen", self._tokens)
        tokens = self._load(member.parts())
        if member.old:
            tokens += summary_of(member.old.counts).total
            self._insert("counts", _counted(member.old))
        self._database.execute(
            "CREATE OR REPLACE TEMP TABLE recounted AS"
            " SELECT chosen.token, coalesce(summed.count, 0) AS count"
            f" FROM chosen LEFT JOIN ({_SUMMED}) summed"
            " ON chosen.token IS NOT DISTINCT FROM summed.token"
        )
        return self._values("recounted", tokens)

    def _values(self, table: str, tokens: int) -> Iterator[Entries]:
        values, total, missing = self._row(
            "SELECT count(token), coalesce(sum(count), 0),"
            f" coalesce(sum(count) FILTER (token IS NULL), 0) FROM {table}"
        )
        query = f"SELECT token, count FROM {table} WHERE token IS NOT NULL ORDER BY token"
        batches = self._database.sql(query).to_arrow_reader(1 << 16)
        special = np.zeros(FIRST_VALUE, np.int64)
        special[[MISSING, UNKNOWN]] = missing, tokens - total
        rest = pa.table([pa.nulls(FIRST_VALUE, pa.large_string()), special], schema=COUNTS)
        for span in spans(0, FIRST_VALUE + values):
            size = span.stop - span.start
            while len(rest) < size:
                rest = pa.concat_tables([rest, pa.table(batches.read_next_batch())])
            block, rest = rest[:size], rest[size:]
            known = pa.concat_arrays([NO_VALUES, *block["token"].drop_null().chunks])
            yield Entries(known, block["count"].to_numpy())

    def _buckets(self, member: Member, size: int) -> Iterator[Entries]:
        self._load(member.parts())
        self._database.execute(
            "CREATE OR REPLACE TEMP TABLE buckets AS"
            f" SELECT coalesce(token::BIGINT + {FIRST_VALUE}, {MISSING}) AS id, count"
            f" FROM ({_SUMMED}) ORDER BY id"
        )
        for span in spans(0, FIRST_VALUE + size):
            query = f"FROM buckets WHERE id >= {span.start} AND id < {span.stop}"
            found = self._database.sql(query).to_arrow_table()
            counts = np.zeros(span.stop - span.start, np.int64)
            counts[found["id"].to_numpy() - span.start] = found["count"].to_numpy()
            yield Entries(NO_VALUES, counts + member.old.counts[span] if member.old else counts)

    def _load(self, parts: Iterator[pa.RecordBatch]) -> int:
        """Fill the table `counts`, and return the counts' sum."""
        database = self._database
        database.execute("CREATE OR REPLACE TEMP TABLE counts (token VARCHAR, count BIGINT)")
        tokens = 0
        for part in scratch.gathered(parts, _INSERTED_AT_ONCE):
            self._insert("counts", [part])
            tokens += int(part["count"].to_numpy().sum())
        return tokens

    def _total(self, olds: Sequence[Vocabulary], carried: Iterable[pa.RecordBatch]) -> None:
        """Make the table `totals`: each token's count and age, and whether it has an id already."""
        database, column = self._database, self._column
        sources = ["SELECT token, count, 0 AS age, false AS known FROM counts"]
        if fixed := column.fixed_tokens:
            sources.append(f"SELECT unnest([{', '.join(map(literal, fixed))}]), 0, 0, true")
        if olds:
            database.execute("CREATE TEMP TABLE old (token VARCHAR, count BIGINT)")
            database.execute("CREATE TEMP TABLE carried (value VARCHAR, count BIGINT, age INTEGER)")
            self._insert("old", chain.from_iterable(map(_counted, olds)))
            self._insert("carried", carried)
            sources.append("SELECT token, count, NULL, true FROM old")
            sources.append("SELECT value, count, age + 1, false FROM carried")
        is_text = column.role in ("category", "bag")
        is_readable = "true" if is_text else f"token IS DISTINCT FROM {literal(UNREADABLE)}"
        # An old value that the carryover does not list had the age 0 in the earlier run.
        database.execute(
            "CREATE TEMP TABLE totals AS SELECT token, sum(count)::BIGINT AS count,"
            " coalesce(min(age), 1) AS age, bool_or(known) AS known"
            f" FROM ({' UNION ALL '.join(sources)}) WHERE {is_readable} GROUP BY token"
        )
        database.execute(
            "DROP TABLE counts; DROP TABLE IF EXISTS old; DROP TABLE IF EXISTS carried"
        )

    def _insert(self, table: str, parts: Iterable[pa.Table | pa.RecordBatch]) -> None:
        for part in parts:
            self._database.from_arrow(part).insert_into(table)

    def _row(self, query: str) -> tuple[Any, ...]:
        return self._database.execute(query).fetchall()[0]


def _counted(vocabulary: Vocabulary) -> Iterator[pa.RecordBatch]:
    """Yield a vocabulary's values with their counts. Null stands for a missing value."""
    yield pa.record_batch([[None], [int(vocabulary.counts[MISSING])]], schema=COUNTS)
    for values, counts in vocabulary.blocks():
        yield pa.record_batch([values, counts[len(counts) - len(values) :]], schema=COUNTS)
