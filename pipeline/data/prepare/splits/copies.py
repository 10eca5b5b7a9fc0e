"""Telling copies of a row, as from overlapping exports or oversampling, from rows alike by chance.

Chance also makes rows that differ in one column alone, and a column's shares say how many of those
come with each pair that is alike in all. Copying makes none. So a log holds copies only where the
alike rows clearly outnumber what every column, and the label, would explain.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.learnt import Keys, limit_for, mixed
from prectr.pipeline.data.prepare.pieces import COPIES, Piece
from prectr.pipeline.data.prepare.splits.excerpt import Excerpt, collision
from prectr.pipeline.data.prepare.splits.keys import cell_keys
from prectr.pipeline.data.prepare.splits.log import Log
from prectr.pipeline.data.targets import label_matrix
from prectr.pipeline.data.values.cells import same_name

_SAMPLE_ROWS = 1 << 17
_MOST_COLUMNS, _COLUMNS_AT_ONCE = 96, 6
_FEWEST_TWINS, _LEAST_SHARE = 20, 0.002
_FEWEST_DISTINCT = 100
_CLEARLY_MORE = 1.5
_NEARLY_ALL = 5
"""Where alike rows outnumber chance so many times, all of them are taken for copies."""


class Copies(NamedTuple):
    ignored: Sequence[Column]
    """Copies differ in these columns, which number the rows."""
    twinned: float
    """The share of the rows that are alike another."""
    excess: float
    """Those outnumber what chance explains so many times."""

    @property
    def are_certain(self) -> bool:
        return self.excess >= _NEARLY_ALL

    def keys(self, log: Log, piece: Piece) -> Keys:
        """Return the key that each training row shares with its copies."""
        keys, cells = piece.keys(), log.cells(piece) if self.ignored else {}
        for column in self.ignored:
            keys = keys - cell_keys(column, cells[same_name(column.name)])
        return keys[piece.trains()]


def find_copies(log: Log, excerpt: Excerpt) -> Copies | None:
    singles = [column for column in log.columns if same_name(column.name) in excerpt.cells]
    counters = [
        column
        for column in singles
        if column.role == "category" and excerpt.distinct(same_name(column.name)) == len(excerpt)
    ]
    found = _tested(log, excerpt, singles, [])
    if not found and 0 < len(counters) < len(log.columns):
        return _tested(log, excerpt, [c for c in singles if c not in counters], counters)
    return found


def _tested(
    log: Log, excerpt: Excerpt, columns: Sequence[Column], ignored: Sequence[Column]
) -> Copies | None:
    copies, limit = Copies(ignored, 0, 0), limit_for(log.rows, _SAMPLE_ROWS)

    def sampled(rest: Keys, own: Keys) -> pa.Table:
        """Count the rows of each pair of keys. Rows with equal `rest` are all in, or all out."""
        chosen = mixed(rest) <= limit
        rows = pa.table({"rest": rest[chosen], "own": own[chosen]})
        return rows.group_by(["rest", "own"], use_threads=False).aggregate([([], "count_all")])

    def by_label(piece: Piece) -> pa.Table:
        labels = piece.first_labels()[piece.trains()]
        return sampled(copies.keys(log, piece), labels.astype(np.uint64))

    of_label = _Alike.of(log.each(by_label))
    twins = of_label.same + of_label.different
    twinned = twins / max(1, of_label.rows)
    is_dense = of_label.distinct < max(_FEWEST_DISTINCT, of_label.rows / 20)
    if is_dense or twins < _FEWEST_TWINS or twinned < _LEAST_SHARE:
        return None
    chances = {column.name: excerpt.collision(same_name(column.name)) for column in columns}
    # A column with a few even values tells most exactly what chance does.
    telling = sorted(columns, key=lambda column: abs(chances[column.name] - 0.5))[:_MOST_COLUMNS]

    def by_column(some: Sequence[Column], piece: Piece) -> list[pa.Table]:
        keys, cells, trains = copies.keys(log, piece), log.cells(piece), piece.trains()
        owns = (cell_keys(column, cells[same_name(column.name)])[trains] for column in some)
        return [sampled(keys - own, own) for own in owns]

    by_chance = collision(excerpt.labels + 1)
    excess = of_label.excess(by_chance)
    # Some logs write a click as a second row, so that alike rows differ in their label.
    if of_label.same < twins * by_chance / 2:
        excess = _CLEARLY_MORE
    for start in range(0, len(telling), _COLUMNS_AT_ONCE):
        if excess < _CLEARLY_MORE:
            break
        some = telling[start : start + _COLUMNS_AT_ONCE]
        by_piece = log.each(partial(by_column, some))
        for column, tables in zip(some, zip(*by_piece, strict=True), strict=True):
            excess = min(excess, _Alike.of(tables).excess(chances[column.name]))
    return Copies(ignored, twinned, excess) if excess >= _CLEARLY_MORE else None


class _Alike(NamedTuple):
    """The rows that equal another in all but one column, by whether they do in that one too.

    Each row counts once, however many it equals, so that a few common rows decide nothing.
    """

    same: float
    different: float
    rows: int
    distinct: int

    @classmethod
    def of(cls, tables: Sequence[pa.Table]) -> "_Alike":
        table = pa.concat_tables(tables).group_by(["rest", "own"], use_threads=False)
        table = table.aggregate([("count_all", "sum")]).combine_chunks()
        counts = table["count_all_sum"].to_numpy()
        groups = np.unique(table["rest"].to_numpy(), return_inverse=True)[1]
        sizes = np.bincount(groups, counts)[groups]
        shares = (counts - 1) / np.maximum(sizes - 1, 1)
        same, alike = (counts * shares).sum(), counts[sizes > 1].sum()
        return cls(float(same), float(alike - same), int(counts.sum()), len(counts))

    def excess(self, collision: float) -> float:
        """Return how many times the same rows outnumber what a column's shares explain."""
        if collision > 0.999:
            return np.inf
        by_chance = (self.different + 2 * self.different**0.5 + 1) * collision / (1 - collision)
        return self.same / max(by_chance, 1e-9)


def mark_copies(log: Log, copies: Copies) -> tuple[Log, int]:
    """Mark the rows that repeat an earlier one, and count them."""

    def keys_of(piece: Piece) -> Keys:
        keys = copies.keys(log, piece)
        for labels in label_matrix(piece.targets())[piece.trains()].T:
            keys = mixed(keys) + labels.astype(np.uint64)
        return keys

    firsts = log.least("row", keys_of, lambda piece: np.asarray(piece.rows[piece.trains()], float))

    def mark(piece: Piece) -> Piece:
        repeats, trains = np.zeros(piece.origin.size, np.bool_), piece.trains()
        if trains.any():
            repeats[trains] = firsts(piece) < piece.rows[trains]
        return piece.store(COPIES, repeats)

    marked = log.changed(mark)
    return marked, sum(marked.each(lambda piece: int(piece.are_copies().sum())))
