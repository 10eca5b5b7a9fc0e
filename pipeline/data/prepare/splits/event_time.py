"""In a split by time the latest rows are for testing, and those before them for validation."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import VERSION, BadCell, Column
from prectr.pipeline.data.encoding.encoder import bad_cell
from prectr.pipeline.data.encoding.tokens import parse_all
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.layout import SPLITS, TRAIN, permute
from prectr.pipeline.data.roles.inference import decide
from prectr.pipeline.data.roles.sample import Sample
from prectr.pipeline.data.sql import Database
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError, quoted

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 200_000


def split_by_time(
    database: Database,
    pieces: Sequence[Piece],
    name: str,
    role: str | None,
    shares: Sequence[int],
    group: RankGroup,
) -> list[Piece]:
    """Move training rows to the splits that have no files. Rows of one moment stay together."""
    cut = [s for s in ("valid", "test") if not any(piece.split == s for piece in pieces)]
    training = [piece for piece in pieces if piece.split == "train"]
    if not cut or not training:
        return list(pieces)
    first, total = training[0].first_row, sum(piece.origin.size for piece in training)

    def sample(piece: Piece) -> pa.Array:
        chosen = (permute(piece.rows - first, total, 0) < _SAMPLE_ROWS) & (piece.splits() == TRAIN)
        return piece.moments().filter(chosen).dictionary_decode()

    text = pa.concat_arrays(group.map_sharded(sample, training))
    column = group.on_rank0(lambda: order_rule(text, name, role))

    def moments(piece: Piece) -> NDArray[np.float64]:
        cells = piece.moments()
        values = piece.origin.blaming(lambda c, at: _values(column, c[0].dictionary, at), [cells])
        found: NDArray[np.float64] = values[cells.indices.to_numpy()]
        if len(bad := np.flatnonzero(np.isnan(found) & (piece.splits() == TRAIN))):
            place, cell = piece.origin.place_of(bad[0]), quoted(cells[bad[0]].as_py() or "")
            raise UserError(
                f"{place}: {cell} in column {quoted(name)} is no time or number,"
                " so data.split_by cannot place it."
            )
        return found

    group.map_sharded(lambda piece: len(moments(piece)), training)
    sampled = _values(column, text, training[0].origin.files)
    starts = _starts(sampled, [shares[SPLITS.index(split)] for split in ("train", *cut)], name)
    for split, start in zip(cut, starts, strict=True):
        logger.info(f"{split} starts at {name} {text[int(np.argmax(sampled == start))]}")
    targets = np.array([SPLITS.index(split) for split in ("train", *cut)], np.int8)
    # Training takes differences of times, so they must be finite.
    finite = sampled[np.isfinite(sampled)].tolist() or [0.0]
    earliest, latest = min(finite), max(finite)

    def move(piece: Piece) -> Piece:
        if piece.split != "train":
            return piece
        splits, times = piece.splits(), moments(piece)
        moved = targets[starts.searchsorted(times, "right")]
        times = np.nan_to_num(times, nan=np.nan, neginf=earliest, posinf=latest)
        return piece.with_splits(np.where(splits == TRAIN, moved, splits)).with_times(times)

    return group.map_sharded(move, pieces)


def order_rule(cells: pa.Array, name: str, role: str | None) -> Column:
    """Return the rules that read a sampled column as times, or else as numbers."""
    sample = Sample.of(name, cells)
    is_time = (role or "").strip().lower().startswith("time")
    with suppress(BadCell):  # The first cell that is a list is refused with its file.
        if is_time or not sample.mostly("-?[0-9]{1,7}"):
            column = decide(sample, role if is_time else None, None, 2)
            if column.is_parsed:
                return column
    return Column(name=name, role="number", version=VERSION)


def _values(column: Column, cells: pa.Array, place: str) -> NDArray[np.float64]:
    """Return each cell's time or number, or NaN where it holds none."""
    try:
        return parse_all(column, cells)
    except BadCell as error:
        raise bad_cell(place, column.name, error) from None


def _starts(sampled: NDArray[np.float64], shares: Sequence[int], name: str) -> NDArray[np.float64]:
    """Return the first moment of each split after the first. Each gets at least one."""
    moments, counts = np.unique(sampled, return_counts=True)
    if len(moments) < len(shares):
        raise UserError(
            f"data.split_by needs {len(shares)} distinct values, and {quoted(name)} has"
            f" {len(moments)}. Choose a finer column, or give --valid and --test."
        )
    before, places = (counts.cumsum() - counts) / len(sampled), [0]
    for split, wanted in enumerate(np.cumsum(shares)[:-1] / sum(shares), 1):
        nearest = int(np.abs(before - wanted).argmin())
        places.append(min(max(nearest, places[-1] + 1), len(moments) - len(shares) + split))
    return moments[places[1:]]
