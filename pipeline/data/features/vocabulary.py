"""A vocabulary gives each token of a field its id."""

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN, Counts

_GROUP_ROWS = 1 << 20
_SINGLY_UP_TO = 4
"""Up to so many tokens, Arrow's calls would cost more than the search."""
_HASH_UP_TO = 4
"""Past so many values for each token that is looked up, hashing costs more than searching."""


def flat(column: pa.Array) -> pa.Array:
    """Return all the tokens or ids in a column, whether or not it holds bags."""
    return column.flatten() if pa.types.is_nested(column.type) else column


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A vocabulary holds one field's known values, and the training count of each id.

    Values are in byte order. No order of the rows changes that, a lookup is a binary search, and
    frequent values spread over a row-wise table's shards. A hashed field has no values, and its
    tokens are the numbers of buckets.
    """

    values: pa.LargeStringArray
    counts: Counts

    @classmethod
    def from_counts(cls, counted: pa.Table, tokens: int) -> "Vocabulary":
        """Build one from the sorted (token, count) pairs kept of `tokens`. Null means missing."""
        known = counted.filter(counted["token"].is_valid())
        counts = np.zeros(FIRST_VALUE + len(known), dtype=np.int64)
        counts[FIRST_VALUE:] = known["count"].to_numpy()
        total = int(counted["count"].to_numpy().sum())
        counts[MISSING] = total - counts.sum()
        counts[UNKNOWN] = tokens - total
        return cls(known["token"].cast(pa.large_string()).combine_chunks(), counts)

    @classmethod
    def from_buckets(cls, counted: Iterable[pa.RecordBatch], size: int) -> "Vocabulary":
        counts = np.zeros(FIRST_VALUE + size, dtype=np.int64)
        vocabulary = cls(pa.array([], pa.large_string()), counts)
        for batch in counted:
            counts[vocabulary._ids(batch["token"])] = batch["count"].to_numpy()
        return vocabulary

    def encode(self, tokens: pa.Array) -> pa.Array:
        """Return the ids of tokens, or lists of ids for lists of tokens."""
        ids = pa.array(self._ids(flat(tokens)))
        if not pa.types.is_nested(tokens.type):
            return ids
        offsets = tokens.offsets.to_numpy()
        return pa.LargeListArray.from_arrays(offsets - offsets[0], ids)

    def _ids(self, tokens: pa.Array) -> NDArray[np.int32]:
        ids: NDArray[np.int32]
        if len(self.counts) > FIRST_VALUE + len(self.values):
            ids = tokens.cast(pa.int32()).fill_null(MISSING - FIRST_VALUE).to_numpy() + FIRST_VALUE
            return ids
        if len(tokens) <= _SINGLY_UP_TO:
            return np.array(list(map(self._id, tokens.to_pylist())), np.int32)
        ids = np.where(tokens.is_null(), MISSING, UNKNOWN).astype(np.int32)
        if len(self.values) <= _HASH_UP_TO * len(tokens):
            places = pc.index_in(tokens, self.values).fill_null(-1).to_numpy()
            ids = np.where(places < 0, ids, places + FIRST_VALUE)
        elif len(tokens):
            wanted = tokens.fill_null("")  # which no value is
            places = np.minimum(pc.search_sorted(self.values, wanted), len(self.values) - 1)
            found = pc.equal(self.values.take(places), wanted).to_numpy(zero_copy_only=False)
            ids[found] = places[found] + FIRST_VALUE
        return ids

    @cached_property
    def _bytes(self) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        _, starts, text = (buffer or b"" for buffer in self.values.buffers())
        return np.frombuffer(starts, np.int64)[self.values.offset :], np.frombuffer(text, np.uint8)

    def _id(self, token: str | None) -> int:
        if token is None:
            return MISSING
        (starts, text), wanted, size = self._bytes, token.encode(), len(self.values)

        def value(place: int) -> bytes:
            return text[starts[place] : starts[place + 1]].tobytes()

        place = bisect_left(range(size), wanted, key=value)
        return place + FIRST_VALUE if place < size and value(place) == wanted else UNKNOWN

    def digest(self) -> bytes:
        lengths = pc.binary_length(self.values).to_numpy().astype("<i8")
        whole = pa.LargeListArray.from_arrays([0, len(self.values)], self.values)
        text = pc.binary_join(whole, pa.scalar("", pa.large_string()))[0].as_buffer()
        return hashlib.sha256(lengths).digest() + hashlib.sha256(text).digest()


_COLUMNS = pa.schema(
    {"field": pa.int32(), "id": pa.int32(), "value": pa.large_string(), "count": pa.int64()}
)


def write_vocabularies(
    path: str, vocabularies: Sequence[Vocabulary], fingerprint: str = ""
) -> None:
    """A row group holds one field's rows."""
    with pq.ParquetWriter(
        path,
        _COLUMNS.with_metadata({"fingerprint": fingerprint}),
        compression="zstd",
        use_dictionary=["field", "count"],
        column_encoding={"id": "DELTA_BINARY_PACKED"},
    ) as writer:
        for field, vocabulary in enumerate(vocabularies):
            known = pa.chunked_array([pa.nulls(FIRST_VALUE, pa.large_string()), vocabulary.values])
            for start in range(0, len(vocabulary.counts), _GROUP_ROWS):
                counts = vocabulary.counts[start : start + _GROUP_ROWS]
                size, values = len(counts), known[start : start + len(counts)]
                absent = pa.nulls(size - len(values), pa.large_string())
                values = pa.concat_arrays([*values.chunks, absent])
                columns = [np.full(size, field), np.arange(start, start + size), values, counts]
                writer.write_table(pa.table(columns, schema=_COLUMNS))


def read_vocabularies(path: str, sizes: Sequence[int], values: bool = True) -> list[Vocabulary]:
    """Training needs only the counts, and keeps them in 4 bytes where they fit."""
    with pq.ParquetFile(path) as file:
        if file.metadata.num_rows != sum(sizes):
            raise pa.ArrowInvalid("The sizes differ.")
        names = ["count", "value"] if values else ["count"]
        groups = (file.read_row_group(index, names) for index in range(file.num_row_groups))
        return [_read_field(groups, size) for size in sizes]


def _read_field(groups: Iterator[pa.Table], size: int) -> Vocabulary:
    counts: Counts = np.empty(size, np.int32)
    values, done = [pa.array([], pa.large_string())], 0
    while done < size:
        group = next(groups)
        group_counts = group["count"].to_numpy()
        if group_counts.max() > np.iinfo(counts.dtype).max:
            counts = counts.astype(np.int64)
        counts[done : done + len(group_counts)] = group_counts
        done += len(group_counts)
        if "value" in group.column_names:
            values += group["value"].drop_null().chunks
    return Vocabulary(pa.concat_arrays(values), counts)
