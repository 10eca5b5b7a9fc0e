"""Stretches of neighbouring training rows from all over a log, in which its structure shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.layout import TRAIN
from prectr.pipeline.data.prepare.splits.log import Log
from prectr.pipeline.data.values.arrays import texts_of
from prectr.pipeline.data.values.cells import same_name

_MAX_ROWS, _MAX_CELLS = 1 << 16, 1 << 22
_STRETCHES = 16


@dataclass(frozen=True)
class Excerpt:
    cells: dict[str, pa.DictionaryArray]
    """The columns that hold one value in a row, by `same_name`."""
    labels: NDArray[np.int8]

    @classmethod
    def of(cls, log: Log, split: str = "train") -> "Excerpt":
        pieces = log.training if split == "train" else [p for p in log.pieces if p.split == split]
        lists = {same_name(c.name) for c in log.columns if c.role != "category" and not c.is_parsed}
        parts: dict[str, list[pa.Array]] = {}
        labels = []
        for piece, rows in _stretches(pieces, min(_MAX_ROWS, _MAX_CELLS // len(log.columns))):
            labels.append(piece.first_labels()[rows])
            for name, cells in log.cells(piece).items():
                if name not in lists:
                    parts.setdefault(name, []).append(cells.take(rows).dictionary_decode())
        whole = {name: _joined(found) for name, found in parts.items() if len(found) == len(labels)}
        return cls(whole, np.concatenate(labels))

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def codes(self) -> dict[str, NDArray[np.int32]]:
        """Each column's values, numbered in the order in which they first appear."""
        return {name: cells.indices.to_numpy() for name, cells in self.cells.items()}

    def distinct(self, name: str) -> int:
        return len(self.cells[name].dictionary)

    def collision(self, name: str) -> float:
        return collision(self.codes[name])


def collision(codes: NDArray[np.integer]) -> float:
    """Return the chance that two different rows have the same code."""
    counts = np.bincount(codes).astype(np.float64)
    return float((counts * (counts - 1)).sum() / max(1, len(codes) * (len(codes) - 1)))


def _joined(parts: list[pa.Array]) -> pa.DictionaryArray:
    if len({part.type for part in parts}) > 1:
        parts = list(map(texts_of, parts))
    return pa.concat_arrays(parts).dictionary_encode(null_encoding="encode")


def _stretches(pieces: list[Piece], most: int) -> Iterator[tuple[Piece, NDArray[np.intp]]]:
    """Yield the same rows however the files were cut into pieces."""
    sizes = [piece.sizes[TRAIN] or piece.origin.size for piece in pieces]
    total, length = sum(sizes), most // _STRETCHES
    starts = np.linspace(0, total - length, _STRETCHES).astype(np.int64)
    wanted = np.arange(total) if total <= most else np.add.outer(starts, np.arange(length)).ravel()
    first = 0
    for piece, size in zip(pieces, sizes, strict=True):
        if len(inside := wanted[(wanted >= first) & (wanted < first + size)] - first):
            yield piece, np.flatnonzero(piece.trains())[inside] if piece.sizes[TRAIN] else inside
        first += size
