"""Encoding the columns of a request, and putting them together."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.ids import Bags, Ids
from prectr.pipeline.data.encoding.sequences import SequenceColumn, first_unequal
from prectr.pipeline.data.encoding.sources import places_of
from prectr.pipeline.data.events.scoring import BadHistory, read_columns, with_lists
from prectr.pipeline.data.readers.dataframes import PLACE, Values
from prectr.pipeline.data.values.cells import Cells
from prectr.pipeline.errors import UserError
from prectr.pipeline.serving.server.candidates import Candidates
from prectr.pipeline.serving.server.column_encoder import ColumnEncoder
from prectr.pipeline.serving.server.limits import bad_value, check_values, placed


class RequestEncoder:
    """Reads a shared column once, and refuses a bad value by its row and column."""

    def __init__(self, encoder: Encoder, judges: bool = True) -> None:
        """A source's encoder `judges` no cell, since the model's own has."""
        self._judges = judges
        self._sources = [
            (RequestEncoder(source, judges=False), places_of(source, encoder.names))
            for source in encoder.sources.values()
        ]
        self._encoder, fields = encoder, iter(encoder.schema.fields)
        self._columns: list[ColumnEncoder] = []
        self._histories: dict[int, list[int]] = {}
        is_id: list[bool] = []
        for number, column in enumerate(encoder.columns):
            members = [next(fields) for _ in column.field_names]
            record = [True for field in members if not field.is_jagged]
            record += [False] * sum(field.dense_width for field in members)
            self._columns.append(ColumnEncoder(encoder, number, len(record)))
            is_id += record
            if isinstance(column, SequenceColumn):
                self._histories.setdefault(column.history, []).append(number)
        self._present = [n for n, column in enumerate(encoder.columns) if not column.is_absent]
        self._absent: dict[int, Values] = {
            n: [None] for n, column in enumerate(encoder.columns) if column.is_absent
        }
        self._read_for_events = read_columns(encoder)
        # A row is the records of all its columns, side by side.
        self._width, self._ids = len(is_id), np.flatnonzero(is_id)
        self._floats = np.flatnonzero(np.logical_not(is_id))

    def encode(self, candidates: Candidates, warnings: dict[str, str]) -> Ids:
        """Return the ids, and add a warning for each column that has unreadable cells."""
        rows, per_row, shared, first = candidates
        if self._absent:
            per_row = {self._present[place]: values for place, values in per_row.items()}
            shared = {self._present[place]: v for place, v in shared.items()} | self._absent
        check_values((first + rows) * self._width)
        records, bags, counts = list[bytes](), dict[int, Bags](), dict[int, Any]()
        for number, column in enumerate(self._columns):
            values, name = shared[number] if number in shared else per_row[number], column.name
            if self._encoder.columns[number].is_derived:
                values = [None]  # `with_lists` reads them.
            try:
                if column.width:
                    record, unreadable = column.records(values, rows // len(values))
                    records.append(record)
                else:
                    found, unreadable = column.encode(values), None
                    bags[number] = found.ids.bags[0]
                    counts |= found.counts
            except UserError as error:
                row, cause = column.first_bad(values) or (0, str(error))
                raise bad_value(None if number in shared else first + row, name, cause) from None
            if unreadable and self._judges:
                place = None if number in shared else first + unreadable.row
                if unreadable.is_refused:
                    raise bad_value(place, name, unreadable.cause)
                warnings.setdefault(name, placed(place, unreadable.warning))
        if bags:
            listed = sum(len(bag.ids) * (rows // len(bag.lengths)) for bag in bags.values())
            check_values(listed + rows * self._width)
            if self._judges:
                self._check_histories(counts, shared, first)
            self._align_histories(bags, rows)
        table = _side_by_side(records, rows)
        dense = table.take(self._floats, 1).view(np.float32) if len(self._floats) else None
        ids = Ids(table.take(self._ids, 1).T, list(bags.values()), dense)
        ids = self._with_events(ids, per_row, shared, first) if self._read_for_events else ids
        sources = (source.encode(candidates.of(places), {}) for source, places in self._sources)
        return ids._replace(sources=tuple(sources))

    def _with_events(
        self, ids: Ids, per_row: Mapping[int, Values], shared: Mapping[int, Values], first: int
    ) -> Ids:
        cells: list[Cells] = [[None]] * len(self._columns)
        try:
            for number in self._read_for_events:
                name, values = self._columns[number].name, {**per_row, **shared}[number]
                cells[number] = self._columns[number].cells(values)
            return with_lists(self._encoder, ids, cells, PLACE)
        except BadHistory as error:
            is_shared = error.column in (self._columns[n].name for n in shared)
            raise bad_value(
                None if is_shared else first + error.row, error.column, str(error)
            ) from None
        except UserError as error:
            raise bad_value(None, name, str(error).removeprefix(f"{PLACE}: ")) from None

    def _check_histories(
        self, counts: Mapping[int, Any], shared: Mapping[int, Values], first: int
    ) -> None:
        for history in self._histories.values():
            members = [number for number in history if number not in self._absent]
            lengths = np.broadcast_arrays(*(counts[number] for number in members))
            by_column = dict(zip(members, lengths, strict=True))
            if unequal := first_unequal(self._encoder.columns, by_column):
                row, cause = unequal
                odd = members[np.argmax([each[row] != lengths[0][row] for each in lengths])]
                is_shared = all(number in shared for number in members)
                raise bad_value(
                    None if is_shared else first + row, self._encoder.columns[odd].name, cause
                )

    def _align_histories(self, bags: dict[int, Bags], rows: int) -> None:
        """Repeat the shared lists of a history that is shared only in part."""
        for members in self._histories.values():
            given_once = [number for number in members if len(bags[number].lengths) < rows]
            for number in given_once if len(given_once) < len(members) else ():
                bags[number] = Bags(*(np.tile(array, rows) for array in bags[number]))


def _side_by_side(records: list[bytes], rows: int) -> NDArray[np.int32]:
    if rows == 1 or not records:
        row = np.frombuffer(b"".join(records), np.int32)
        return row.reshape(rows, len(row))
    return np.hstack([np.frombuffer(column, np.int32).reshape(rows, -1) for column in records])
