"""Picking the cells that a prepared folder keeps of its validation and test rows, for metrics."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.absent import staged
from prectr.pipeline.data.encoding.encoder import Encoder, owners
from prectr.pipeline.data.held_out import CELLS, HeldOut
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.layout import SPLITS, Layout
from prectr.pipeline.data.values.arrays import texts_of, with_nulls
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.group import RankGroup

_GROUP_ROWS = 1 << 18
PART_ROWS = 1 << 22
"""A file has the cells of so many of the source's rows."""
_SPLITS = ["valid", "test"]

Places = NDArray[np.intp]


class HeldOutCells:
    """Keep the `named` columns whole, and the first input that holds times."""

    def __init__(self, encoder: Encoder, layout: Layout, named: Sequence[str]) -> None:
        self._layout = layout
        times = [column.name for column in staged(encoder.columns) if column.role == "time"]
        self._inputs = [column.name for column in staged(encoder.columns)]
        self._named = set(map(same_name, (*named, *times[:1])))
        self._categories = {
            column.name: number
            for number, column in enumerate(owners(encoder.columns))
            if column.role == "category"
        }

    def add(self, piece: Piece, cells: Sequence[pa.Array], ids: Sequence[pa.Array]) -> None:
        """Write a piece's cells to the scratch folder, given its inputs and their fields' ids.

        They go row after row, so that the file does not depend on where pieces end.
        """
        if not self._may_hold(piece):
            return
        places, others = piece.places(), piece.other_cells()
        splits, numbers = np.full(len(places), -1, np.int8), np.empty_like(places)
        for code, split in enumerate(_SPLITS):
            span = self._layout.places.get(split, range(0))
            is_in = (places >= span.start) & (places < span.stop)
            splits[is_in], numbers[is_in] = code, places[is_in] - span.start
        held, names = np.flatnonzero(splits >= 0), [*self._inputs, *others]
        chosen = [self._rows_to_keep(name, held, ids) for name in names]
        pairs = zip((*cells, *others.values()), chosen, strict=True)
        texts = pa.concat_arrays([texts_of(column.take(rows)) for column, rows in pairs])
        rows, columns = np.concatenate(chosen), np.arange(len(names)).repeat(list(map(len, chosen)))
        order = rows.argsort(kind="stable")
        order = order[np.asarray(with_nulls(texts).is_valid())[order]]
        found = {
            "column": pa.DictionaryArray.from_arrays(columns[order].astype(np.int16), names),
            "split": pa.DictionaryArray.from_arrays(splits[rows[order]], _SPLITS),
            "number": numbers[rows[order]],
            "text": texts.take(order),
            "row": rows[order] + piece.first_row,
        }
        scratch.write(f"{piece.path}-held", pa.record_batch(found), compressed=False)

    def save(self, folder: str, pieces: Sequence[Piece], group: RankGroup) -> None:
        """Every rank must call this."""
        names = dict.fromkeys(chain(self._inputs, *(piece.others for piece in pieces)))
        whole = [name for name in names if same_name(name) in self._named]
        ends = [piece.first_row + piece.origin.size for piece in pieces]
        starts = range(0, ends[-1], PART_ROWS)

        def cells(start: int) -> Iterator[pa.RecordBatch]:
            rows = [start, start + PART_ROWS]
            own = pieces[bisect_right(ends, rows[0]) : bisect_left(ends, rows[1]) + 1]
            for piece in filter(self._may_hold, own):
                batch = scratch.read_one(f"{piece.path}-held", 0)
                first, end = batch["row"].to_numpy().searchsorted(rows)
                yield batch[first:end].drop_columns("row").cast(CELLS)

        def write() -> None:
            # A split by time holds out the last rows.
            for part in group.in_turns(range(len(starts))):
                HeldOut(folder).write(_row_groups(cells(starts[part])), whole, part, len(starts))

        group.on_all_ranks(write)

    def _may_hold(self, piece: Piece) -> bool:
        sources = [*_SPLITS, *["train"] * bool(self._layout.cut)]
        return any(piece.sizes[SPLITS.index(split)] for split in sources)

    def _rows_to_keep(self, name: str, held: Places, ids: Sequence[pa.Array]) -> Places:
        if same_name(name) in self._named:
            return held
        if name in self._categories:
            return held.compress(ids[self._categories[name]].to_numpy().take(held) == UNKNOWN)
        return held[:0]


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Cut rows into tables of one size and one chunk, as Parquet's pages follow the chunks."""
    waiting = CELLS.empty_table()
    for table in scratch.gathered(batches, _GROUP_ROWS):
        waiting = pa.concat_tables([waiting, table])
        while len(waiting) >= _GROUP_ROWS:
            yield waiting[:_GROUP_ROWS].combine_chunks()
            waiting = waiting[_GROUP_ROWS:]
    if len(waiting):
        yield waiting.combine_chunks()
