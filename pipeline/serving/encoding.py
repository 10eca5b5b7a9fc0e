"""New rows are encoded here, without torch, a database or a lock."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.encoder import Encoded, Encoder
from prectr.pipeline.data.encoding.ids import Bags, Ids
from prectr.pipeline.data.encoding.sequences import first_unequal
from prectr.pipeline.data.readers import dataframes
from prectr.pipeline.data.skew.ambiguity import Doubts, Unreadable
from prectr.pipeline.data.skew.monitor import SkewMonitor
from prectr.pipeline.data.values.cells import Cells
from prectr.pipeline.errors import UserError


class ChunkEncoder:
    """Every way of scoring encodes its rows with this class."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._doubts = encoder, Doubts(encoder)
        self._skew = SkewMonitor(encoder)

    def encode(
        self,
        cells: list[Cells],
        place: str,
        warn: Callable[[str], None],
        is_first: bool = True,
        first_row: int | None = None,
    ) -> Encoded:
        """Encode a chunk, and warn of cells that were probably not read as they were meant.

        A cell that cannot be read is unknown, but a chunk with mostly such cells is refused. An
        inferred role refuses only a first chunk, since later ones may be the odd end of the very
        file that it was inferred from.
        """
        encoded = self.encoder.encode(cells, place)

        def at(row: int) -> str:
            return place if first_row is None else f"{place}, row {first_row + row + 1}"

        if encoded.counts and (unequal := first_unequal(self.encoder.columns, encoded.counts)):
            raise UserError(f"{at(unequal[0])}: {unequal[1]}")
        for index, bad in encoded.unreadable.items():
            unreadable = Unreadable.of(self.encoder.columns[index], cells[index], bad)
            if unreadable.column.role == "vector":
                raise unreadable.refusal(at(unreadable.row))
            if unreadable.are_most and (is_first or not unreadable.column.inferred):
                raise unreadable.refusal(place)
            warn(f"{place}: {unreadable.complaint}, and counts as unknown.")
        for doubt in self._doubts.of_chunk(encoded, cells):
            warn(f"{place}: {doubt}")
        for finding in self._skew.add(encoded).values():
            warn(f"{place}: {finding}")
        return encoded

    def cells_of(
        self, columns: list[dataframes.Values], warn: Callable[[str], None]
    ) -> list[Cells]:
        """Return the cells of values in memory, whose types may tell what their text does not."""
        cells = [self.encoder.cells_of(*pair, dataframes.PLACE) for pair in enumerate(columns)]
        for index in self._doubts.padded:
            if _are_numbers(columns[index]):
                for doubt in self._doubts.of_numbers(index, cells[index]):
                    warn(f"{dataframes.PLACE}: {doubt}")
        return cells


def _are_numbers(values: dataframes.Values) -> bool:
    if isinstance(values, list):
        return any(
            isinstance(value, int | float | np.number) and value == value for value in values
        )
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


class RowEncoder:
    """A row encoder turns raw rows into an exported ONNX model's inputs. Threads may share one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._encoder = Encoder.load(os.fspath(folder))
        self._chunk_encoder, self._names = ChunkEncoder(self._encoder), tuple(self._encoder.names)
        schema = self._encoder.schema
        self._bag_keys = [
            k for k, field in zip(schema.keys, schema.fields, strict=True) if field.is_jagged
        ]
        # Built now, the indexes are shared by workers that are forked later.
        for vocabulary in self._encoder.vocabularies:
            vocabulary.index()

    @property
    def columns(self) -> list[str]:
        """These are the columns that rows must have."""
        return self._encoder.names

    def encode(self, rows: Any) -> dict[str, NDArray[Any]]:
        """Return the inputs of the ONNX model.

        `ids` holds the fields of one value, and `dense` any floats of numbers and vectors. Each
        bag or sequence is `fN`, filled up with -1.
        """
        parts = list(self._chunks(rows))
        if not parts:
            raise UserError("There are no rows to encode.")
        single = parts[0].single if len(parts) == 1 else np.hstack([ids.single for ids in parts])
        inputs: dict[str, NDArray[Any]] = {"ids": single.T.astype(np.int64, order="C")}
        for number, key in enumerate(self._bag_keys):
            inputs[key] = _padded(parts, number)
        if floats := [ids.dense for ids in parts if ids.dense is not None]:
            inputs["dense"] = np.concatenate(floats)
        return inputs

    def _chunks(self, rows: Any) -> Iterator[Ids]:
        done = 0
        for columns in dataframes.chunks(rows, self._names):
            found: list[str] = []
            cells = self._chunk_encoder.cells_of(columns, found.append)
            encoded = self._chunk_encoder.encode(
                cells, dataframes.PLACE, found.append, not done, done
            )
            done += encoded.ids.rows
            for warning in dict.fromkeys(found):
                warnings.warn(warning, stacklevel=1)
            yield encoded.ids


def _padded(parts: Sequence[Ids], number: int) -> NDArray[np.int64]:
    ids, lengths = map(np.concatenate, zip(*(part.bags[number] for part in parts), strict=True))
    return Bags(ids, lengths).padded()
