"""Adding up the pieces' counts on all ranks, so that a table's rank reads each token only once."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prectr.pipeline.data.prepare.counting import COUNTS
from prectr.pipeline.data.prepare.exchange import Addressed, Dealt, deal, read_slices
from prectr.pipeline.data.prepare.passes import Passes
from prectr.pipeline.data.prepare.splits.keys import text_keys
from prectr.pipeline.io.threads import in_threads

PART_TOKENS = 1 << 21
"""A thread adds up about this many counts at a time. An owner with fewer keeps them as they are."""


class Sums(NamedTuple):
    as_sent: Dealt
    summed: Dealt
    """The counts of the owners that had many."""

    def rows(self, owner: int) -> int:
        return self.summed.rows(owner) or self.as_sent.rows(owner)

    def read(self, owner: int) -> Iterator[pa.RecordBatch]:
        return read_slices(self.summed.slices(owner) or self.as_sent.slices(owner))


def summed(passes: Passes, sent: Dealt, owners: int, threads: int) -> Sums:
    """Add up the counts of each owner that has many, in parts that a hash cuts."""
    group = passes.group
    sizes = {
        n: math.ceil(r / PART_TOKENS) for n in range(owners) if (r := sent.rows(n)) > PART_TOKENS
    }
    parts = [owner for owner, size in sizes.items() for _ in range(size)]
    if not parts:
        return Sums(sent, Dealt(1, {}))

    def hashed() -> Iterator[Addressed]:
        for owner, size in sizes.items():
            for rows in read_slices(group.local_share(sent.slices(owner))):
                shares = text_keys(rows["token"]) % np.uint64(size)
                yield rows, shares.astype(np.int32) + parts.index(owner)

    def add_up() -> Dealt:
        by_hash = deal(passes.path("hashed"), hashed(), len(parts), group)

        def total(part: int) -> Addressed:
            rows = pa.Table.from_batches(by_hash.read(part), COUNTS)
            sums = rows.group_by("token", use_threads=False).aggregate([("count", "sum")])
            columns = [sums[name].combine_chunks() for name in ("token", "count_sum")]
            return pa.record_batch(columns, schema=COUNTS), parts[part]

        totals = in_threads(total, group.local_share(range(len(parts))), threads)
        dealt = deal(passes.path("sums"), totals, owners, group)
        passes.discard("hashed")
        return dealt

    return Sums(sent, passes.once("sums", Dealt, add_up))
