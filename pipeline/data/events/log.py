"""The sorted events of a user's files, from which rows get their histories without any list."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.derived import list_name
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.events.counts import Places
from prectr.pipeline.data.events.encoding import encoded_events, history_columns, times_of
from prectr.pipeline.data.events.histories import Pointers
from prectr.pipeline.data.history import sorting
from prectr.pipeline.data.history.naming import in_tie_order
from prectr.pipeline.data.history.staging import EVENT, ROW, Columns, EventStaging
from prectr.pipeline.data.history.windows import Windows
from prectr.pipeline.data.readers.diagnosis import NoRows
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.sql import Database
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage

logger = logging.getLogger(__name__)

DEFAULT_LAST = 1000


class LogRequest(NamedTuple):
    rows: Mapping[str, Sequence[str]]
    """The files or folders whose rows want histories, by their split."""
    events: Sequence[str]
    """If there are any, only these files hold events."""
    columns: Columns
    last: int
    settings: DataSettings
    open_rows: Callable[[str], RawFile]
    """Opens a file as its rows are read elsewhere, so that both count them alike."""
    has_candidates: bool = False
    """Whether the model has never taken rows for events."""
    carried: Iterator[pa.RecordBatch] | None = None
    """The events that an earlier run hands on."""
    labels: Sequence[str] = ()
    needs_users: bool = True
    """Whether to refuse events that share no user with the rows."""


class EventLog:
    """Lies in the temporary folder, as long as its database is open."""

    def __init__(self, database: Database, request: LogRequest) -> None:
        self.database, self.columns, self.last = database, request.columns, request.last
        self.ranges: dict[tuple[str, str], range] = {}
        """The numbers of the rows of each split's files."""
        self.has_lists = False
        with sorting.staging(database, request.columns) as staging:
            if request.carried:
                staging.add_carried(request.carried)
            sorting.stage_events(staging, request.events, request.settings)
            for path, split in in_tie_order(request.rows):
                with storage.borrowed(path), suppress(NoRows):
                    self._add_rows(staging, request, request.open_rows(path), split)
        self.sources = staging.sources
        is_alone = "train" not in request.rows and not (request.events or self.has_lists)
        advice = " Give the users' earlier rows with --events." * is_alone
        sorting.check_listed(request.columns, [s for s in self.sources if s.kind != ROW], advice)
        if is_alone:
            logger.warning(
                "The histories come from these rows alone. If their users have earlier rows, give"
                " the whole log with --events."
            )
        if request.events and request.needs_users:
            sorting.check_shared_users(database, request.columns, request.events)
        values = [f"v{number}" for number in range(len(self.columns.of))]
        self.windows: Windows = sorting.sorted_windows(
            staging, request.settings, [*values, "moment", '"user"'], self.last, request.labels
        )

    def _add_rows(
        self, staging: EventStaging, request: LogRequest, file: RawFile, split: str
    ) -> None:
        columns = request.columns
        names = [list_name(name) for name in (*columns.of, columns.order)]
        if not request.events and any(file.find(name) is not None for name in names):
            self.has_lists = True
            self.ranges[split, file.path] = staging.add_listed(file)
            return
        if request.has_candidates and not request.events:
            raise UserError(
                f"{file.path} holds candidates, whose histories this model takes from other files."
                f" Give those with --events, or give each row the lists {', '.join(names)}."
            )
        is_repeat = any(path == file.path for _, path in self.ranges)
        kind = ROW if request.events or is_repeat else ROW | EVENT
        self.ranges[split, file.path] = staging.add(file, kind)

    def values(self, name: str, places: Places) -> pa.Array:
        """Return one column of `--of` for the events at these places."""
        number = list(map(same_name, self.columns.of)).index(same_name(name))
        return self.windows.values[number].take(pa.array(places))

    def times(self, order: Column, places: Places) -> np.ndarray:
        return self._read(order, self.windows.values[-2].take(pa.array(places)))

    def encoded(self, encoder: Encoder, order: Column, places: Places) -> pa.RecordBatch:
        lists = history_columns(encoder.columns)
        values = {n: self.values(c.item.name, places) for n, c in lists.items() if not c.is_absent}
        return encoded_events(encoder, values, self.times(order, places), "The events")

    def pointers(self, order: Column, rows: Places) -> Pointers:
        """Return the histories of the rows with these numbers."""
        starts, stops, moments = self.windows.bounds(rows)
        waits, known = np.zeros(len(rows), np.float32), np.flatnonzero(stops > starts)
        if len(known):
            newest = self.times(order, stops[known] - 1)
            waits[known] = (self._read(order, moments.take(known)) - newest).clip(0)
        return Pointers(stops, stops - starts, waits)

    def _read(self, order: Column, moments: pa.Array) -> np.ndarray:
        times = times_of(order, moments)
        if len(bad := np.flatnonzero(np.isnan(times))):
            raise UserError(
                f"{order.complaint(quoted(moments[bad[0]].as_py() or ''))} like the training rows',"
                " so --order cannot tell the event's age. Write it as they do."
            )
        return times


@contextmanager
def event_log(request: LogRequest) -> Iterator[EventLog]:
    with sorting.sorting_database() as database:
        yield EventLog(database, request)
