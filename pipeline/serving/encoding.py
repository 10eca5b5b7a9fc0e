"""Encoding new rows, with one policy for bad cells and skew, and without torch or a lock."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.absent import with_absent
from prectr.pipeline.data.encoding.encoder import Encoded, Encoder
from prectr.pipeline.data.encoding.ids import Bags, Ids
from prectr.pipeline.data.encoding.sequences import first_unequal
from prectr.pipeline.data.encoding.sources import load_for_scoring, places_of
from prectr.pipeline.data.events.histories import Pointers, Source
from prectr.pipeline.data.events.scoring import BadHistory, with_history, with_lists
from prectr.pipeline.data.readers.dataframes import PLACE, Values, chunks
from prectr.pipeline.data.skew.ambiguity import AmbiguityCheck, Unreadable
from prectr.pipeline.data.skew.monitor import FEWEST_ROWS, Finding, SkewMonitor, enforce
from prectr.pipeline.data.skew.tally import Tally
from prectr.pipeline.data.values.arrays import values_of
from prectr.pipeline.data.values.cells import Cells
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.serving.batches import input_names, padded

_FEWEST_AS_FILE = 1000
"""A call with so many rows is judged as a file is. A smaller one may be a service's request."""
_SAMPLED_ROWS = 64
_SHARE_OF_TIME, _BURST_SECONDS = 0.01, 0.1


class ChunkEncoder:
    """Encodes the rows of files and frames, and samples those of requests. Threads may share one.

    A race between them costs a few sampled rows, where a lock could hang a fork.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.monitor, self._ambiguity_check = (
            encoder,
            SkewMonitor(encoder),
            AmbiguityCheck(encoder),
        )
        self._sample: list[tuple[Any, ...]] = []
        self._rests_until = 0.0

    def encode(
        self,
        cells: list[Cells],
        place: str,
        warn: Callable[[str], None],
        is_first: bool = True,
        first_row: int | None = None,
        tally: Tally | None = None,
        log: tuple[Source, Pointers] | None = None,
    ) -> Encoded:
        """Encode a chunk, warn of cells that were probably misread, and add it to any `tally`.

        An inferred role refuses only a first chunk of unreadable cells, since later ones may be
        the odd end of the very file that it was inferred from. A model of events takes their
        histories from the `log`, or else from the rows' lists.
        """
        cells = with_absent(columns := self.encoder.columns, cells)
        encoded = self.encoder.encode(cells, place)

        def at(row: int) -> str:
            return place if first_row is None else f"{place}, row {first_row + row + 1}"

        if encoded.counts and (unequal := first_unequal(columns, encoded.counts)):
            raise UserError(f"{at(unequal[0])}: {unequal[1]}")
        for index, bad in encoded.unreadable.items():
            unreadable = Unreadable.of(columns[index], cells[index], bad)
            if columns[index].inferred and not is_first:
                unreadable = unreadable._replace(are_most=False)
            if unreadable.is_refused:
                raise unreadable.refusal(at(unreadable.row))
            warn(f"{place}: {unreadable.warning}")
        ambiguities = self._ambiguity_check.of_chunk(encoded, cells)
        if tally:
            tally.add(Tally.of(self.encoder, encoded, cells, self.monitor.numeric, ambiguities))
        else:
            for index, ambiguity in ambiguities.items():
                warn(f"{place}: column {quoted(columns[index].name)} {ambiguity}")
        if log:
            return encoded._replace(ids=with_history(self.encoder, encoded.ids, cells, *log))
        try:
            return encoded._replace(ids=with_lists(self.encoder, encoded.ids, cells, place))
        except BadHistory as error:
            raise UserError(f"{at(error.row)}: {error}") from None

    def cells_of(self, columns: Sequence[Values], warn: Callable[[str], None]) -> list[Cells]:
        """Return the cells of values in memory, whose types may tell what their text does not."""
        columns = with_absent(self.encoder.columns, columns, as_cells=False)
        cells = [self.encoder.cells_of(*pair, PLACE) for pair in enumerate(columns)]
        for index in self._ambiguity_check.padded:
            if _are_numbers(columns[index]):
                for ambiguity in self._ambiguity_check.of_numbers(index, cells[index]):
                    warn(f"{PLACE}: {ambiguity}")
        return cells

    def watch(self, columns: Sequence[Values], rows: int) -> dict[str, Finding]:
        """Sample a request, and judge the sample once it is large enough, in 1% of the time.

        A column of one value stands for all rows.
        """
        if (start := time.monotonic()) < self._rests_until:
            return {}
        places = range(rows) if rows <= _SAMPLED_ROWS else np.linspace(0, rows - 1, _SAMPLED_ROWS)
        taken = (_at(values, [int(row) % len(values) for row in places]) for values in columns)
        (sample := self._sample).extend(zip(*taken, strict=True))
        if len(sample) < FEWEST_ROWS:
            return {}
        self._sample, tally, ignored = [], Tally(), list[str]()
        with suppress(UserError):  # Each request had its own verdict on its bad cells.
            cells = self.cells_of(list(map(list, zip(*sample[:], strict=True))), ignored.append)
            self.encode(cells, PLACE, ignored.append, is_first=False, tally=tally)
        findings, earliest = self.monitor.findings(tally), start - _BURST_SECONDS / _SHARE_OF_TIME
        spent = time.monotonic() - start
        self._rests_until = max(self._rests_until, earliest) + spent / _SHARE_OF_TIME
        return findings


def source_ids(
    encoder: Encoder,
    given: Mapping[str, Any],
    place: str,
    are_cells: bool,
    log: Callable[[Encoder], tuple[Source, Pointers]] | None = None,
) -> tuple[Ids, ...]:
    """Encode a model's cells, or else raw values, for its sources. Only the model judges them."""
    found, columns = [], list(given.values())
    for source in encoder.sources.values():
        shared = [columns[number] for number in places_of(source, list(given))]
        cells = with_absent(source.columns, shared, are_cells)
        if not are_cells:
            cells = [source.cells_of(*pair, place) for pair in enumerate(cells)]
        ids = source.encode(cells, place).ids
        if log and source.schema.events:
            found.append(with_history(source, ids, cells, *log(source)))
        else:
            found.append(with_lists(source, ids, cells, place))
    return tuple(found)


def _at(values: Values, rows: list[int]) -> list[Any]:
    if isinstance(values, list):
        return [values[row] for row in rows]
    return values_of(values, rows)


def _are_numbers(values: Values) -> bool:
    if isinstance(values, list):
        return any(
            isinstance(value, int | float | np.number) and value == value for value in values
        )
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


class RowEncoder:
    """Turns raw rows into an exported ONNX model's inputs. Threads may share one."""

    def __init__(self, folder: str | os.PathLike[str], allow_skew: bool = False) -> None:
        self._encoder, self._allow_skew = load_for_scoring(os.fspath(folder)), allow_skew
        self._chunk_encoder, self._names = ChunkEncoder(self._encoder), tuple(self._encoder.names)
        self._inputs = input_names(self._encoder.schema)
        # Built now, the indexes are shared by workers that are forked later.
        self._encoder.index()

    @property
    def columns(self) -> list[str]:
        """The columns that rows must have."""
        return self._encoder.names

    def encode(self, rows: Any) -> dict[str, NDArray[Any]]:
        """Return the inputs of the ONNX model.

        `ids` holds the fields of one value, and `dense` any floats of numbers and vectors. Each
        bag or sequence is `fN`, filled up with -1, as are the `gaps` between events.
        """
        if not (parts := list(self._chunks(rows))):
            raise UserError("There are no rows to encode.")
        return dict(zip(self._inputs, padded(_joined(parts)), strict=True))

    def _chunks(self, rows: Any) -> Iterator[Ids]:
        encoder, done, tally, said = self._chunk_encoder, 0, None, list[str]()
        for columns in chunks(rows, self._names):
            if not done and len(rows) >= _FEWEST_AS_FILE:
                tally = Tally()
            cells = encoder.cells_of(columns, said.append)
            ids = encoder.encode(cells, PLACE, said.append, not done, done, tally).ids
            done += ids.rows
            if not tally:
                said += enforce(encoder.watch(columns, ids.rows), PLACE, allow_skew=True)
            named = dict(zip(self._names, columns, strict=True))
            yield ids._replace(sources=source_ids(self._encoder, named, PLACE, are_cells=False))
        if tally:
            said += enforce(encoder.monitor.findings(tally), PLACE, self._allow_skew)
        for warning in dict.fromkeys(said):
            warnings.warn(warning, stacklevel=1)


def _joined(parts: Sequence[Ids]) -> Ids:
    """Join chunks, and give each row its own copy of any list that they share."""
    single, _, dense, sources = zip(*parts, strict=True)
    bags = [
        [[np.tile(array, part.rows // len(bag.lengths)) for array in bag] for bag in part.bags]
        for part in parts
    ]
    joined = [Bags(*map(np.concatenate, zip(*bag, strict=True))) for bag in zip(*bags, strict=True)]
    floats = None if dense[0] is None else np.concatenate(dense)
    return Ids(np.hstack(single), joined, floats, tuple(map(_joined, zip(*sources, strict=True))))
