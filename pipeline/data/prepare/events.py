"""The part of preparing that `--by` adds. Rank 0 sorts the events, and gives each row its range."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.absent import present, with_absent
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.derived import HistoryColumn, TimesColumn, times_column
from prectr.pipeline.data.encoding.encoder import Encoder, owners
from prectr.pipeline.data.encoding.sources import source_folder
from prectr.pipeline.data.encoding.tokens import tokenise
from prectr.pipeline.data.events import store
from prectr.pipeline.data.events.carried import read_carried, write_carried
from prectr.pipeline.data.events.columns import derived_columns
from prectr.pipeline.data.events.counts import Places
from prectr.pipeline.data.events.encoding import distinct_items, history_columns, own_keys
from prectr.pipeline.data.events.histories import key_name
from prectr.pipeline.data.events.log import DEFAULT_LAST, EventLog, LogRequest, event_log
from prectr.pipeline.data.history.sorting import check_request
from prectr.pipeline.data.history.staging import Columns
from prectr.pipeline.data.learnt import COUNTED
from prectr.pipeline.data.prepare.carryover import Carryover
from prectr.pipeline.data.prepare.counting import COUNTS
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.data.prepare.splits.layout import SPLITS, TRAIN, UNLABELLED
from prectr.pipeline.data.prepare.splits.rows import SplitRows
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.sql import folder_of
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage


def event_columns(settings: DataSettings, has_events: bool) -> Columns | None:
    """Return the checked columns of `--by`, `--order` and `--of`, if the settings have them."""
    by, order, of = settings.by, settings.order, settings.of
    if not (by or order or of or settings.last or has_events):
        return None
    if not (by and order and of):
        raise UserError(
            "Histories need --by for the user, --order for the time, and --of for the columns that"
            " describe an event. Give all three when the model is first trained."
        )
    check_request(Columns(by, order, of), settings.last or DEFAULT_LAST)
    # The times are always listed.
    if not (listed := [name for name in of if same_name(name) != same_name(order)]):
        raise UserError("--of names only the --order column. Name the item's column too.")
    return Columns(by, order.strip(), listed)


class EventPreparation(ExitStack):
    """Every rank makes the same calls, in the order of the methods."""

    _log: EventLog

    def __init__(
        self,
        columns: Columns,
        paths: Mapping[str, Sequence[str]],
        settings: DataSettings,
        carryover: Carryover | None,
        group: RankGroup,
    ) -> None:
        """`paths` are as the user named them, by split, and with any `events`."""
        super().__init__()
        self._columns, self._settings, self._group = columns, settings, group
        self._rows = {split: named for split, named in paths.items() if split in SPLITS and named}
        self._events, self._carryover = paths.get("events", ()), carryover

    def columns(
        self,
        inputs: Sequence[Column],
        labels: Sequence[str],
        open_rows: Callable[[str], RawFile],
        needs_users: bool,
    ) -> list[Column]:
        """Sort the events, and add the derived columns to inputs that lack them."""
        stored, settings = times_column(inputs), self._settings

        def fit() -> list[Column]:
            carryover = self._carryover if self._carryover and self._carryover.has_events else None
            request = LogRequest(
                self._rows,
                self._events,
                self._columns,
                settings.last or DEFAULT_LAST,
                settings,
                lambda path: open_rows(path).without_blank_rows(),
                bool(stored and stored.has_candidates),
                read_carried(carryover.folder) if carryover else None,
                labels,
                needs_users,
            )
            self._log = self.enter_context(event_log(request))
            return [] if stored else derived_columns(self._log, inputs, labels, settings)

        columns = [*inputs, *self._group.on_rank0(fit)]
        if self._events and "train" in self._rows:
            note = {"has_candidates": True}
            columns = [
                c.model_copy(update=note) if isinstance(c, TimesColumn) else c for c in columns
            ]
        clock = times_column(columns)
        assert clock is not None
        if same_name(clock.item.name) not in (same_name(c.name) for c in present(columns)):
            raise UserError(
                f"The --order column {quoted(clock.item.name)} is an input of the run to start"
                " from, and must stay one. Leave it out of data.drop."
            )
        self._order = clock.item
        return columns

    def place(self, rows: SplitRows, keeps_order: bool) -> None:
        """Store each row's history beside its piece, and put each split in the events' order."""
        self._group.on_rank0(lambda: self._place(rows, keeps_order))

    def _place(self, rows: SplitRows, keeps_order: bool) -> None:
        log, layout, has_histories = self._log, rows.layout, False
        size = max(source.rows.stop for source in log.sources)
        places = np.memmap(f"{folder_of(log.database)}/places", np.int64, "w+", shape=size)
        places[:] = -1
        for piece in rows.pieces:
            places[self._numbers(piece)] = piece.places()
            stops, counts, waits = log.pointers(self._order, self._numbers(piece))
            stored: list[np.ndarray] = [stops, counts.astype(np.int32), waits]
            has_histories |= bool(counts.any())
            for name, values in zip(store.POINTERS, stored, strict=True):
                piece.store(name, values)
        if not has_histories and "train" in self._rows:
            raise UserError(
                "No row has an earlier event of its user, so there are no histories. Check --by"
                " and --order, and that all files write their times alike."
            )
        if keeps_order:
            return
        free = {SPLITS.index(split): span.start for split, span in layout.places.items()}
        for numbers in log.windows.sorted_rows():
            splits = layout.splits(places[numbers])
            for split, first in free.items():
                own = numbers[splits == split]
                places[own], free[split] = np.arange(len(own)) + first, first + len(own)
        for piece in rows.pieces:
            piece.store("places", places[self._numbers(piece)])

    def _numbers(self, piece: Piece) -> Places:
        ranges, spans = self._log.ranges, piece.origin.spans
        found = (ranges[piece.split, file][rows.start : rows.stop] for file, rows in spans)
        return np.concatenate([np.arange(numbers.start, numbers.stop) for numbers in found])

    def counts(self, rows: SplitRows, columns: Sequence[Column], folder: str) -> list[str]:
        """Count the values of the events that training sees, in files like those of the pieces."""
        return self._group.on_rank0(lambda: list(self._counts(rows, columns, folder)))

    def _counts(self, rows: SplitRows, columns: Sequence[Column], folder: str) -> Iterator[str]:
        log, refitted = self._log, list(map(SPLITS.index, rows.splitting.refitted))
        # An event is 2 if a training row sees it, or else 1 if a row of the refit does.
        seen = np.memmap(f"{folder_of(log.database)}/seen", np.int8, "w+", shape=log.windows.events)
        for level, splits in ((1, refitted), (2, [TRAIN, UNLABELLED])):
            for piece in rows.pieces:
                is_new = piece.states() < COUNTED
                chosen = is_new & np.isin(rows.layout.splits(piece.places()), splits)
                _mark(seen, piece.load("stop")[chosen], piece.load("count")[chosen], level)
        # A row that is an event has counted its own values.
        lists = {
            number: column
            for number, column in history_columns(columns).items()
            if self._events or log.has_lists or not column.target
        }
        for places in self._parts():
            levels, path = seen[places], storage.join(folder, f"event-counts-{places[0]}")
            with scratch.writer(path, COUNTS, compressed=False) as file:
                for number in range(len(owners(columns))):
                    for batch in self._counted(lists.get(number), places, levels):
                        file.write_batch(batch)
            yield path

    def _counted(
        self, column: HistoryColumn | None, places: Places, levels: np.ndarray
    ) -> list[pa.RecordBatch]:
        if column is None:
            return [pa.record_batch([[], []], schema=COUNTS)] * 2
        indices, texts = distinct_items(self._log.values(column.item.name, places))
        tokens = tokenise(column.item, texts)
        (field,), found = tokens.fields, tokens.places[indices]
        counts = (
            np.bincount(found[kept], minlength=len(field)) for kept in (levels > 0, levels == 1)
        )
        return [pa.record_batch([field, own], schema=COUNTS).filter(own > 0) for own in counts]

    def _parts(self) -> Iterator[Places]:
        total, step = self._log.windows.events, store.GROUP_EVENTS * store.PART_GROUPS
        return (np.arange(start, min(start + step, total)) for start in range(0, total, step))

    def write(self, folder: str, encoder: Encoder, sources: Mapping[int, Encoder]) -> None:
        """Write the events, also for any sources, and for a run's rows those to hand on."""
        readers = {source_folder(folder, n): of for n, of in sources.items() if of.schema.events}

        def write() -> None:
            for parent, reader in ({folder: encoder} | readers).items():
                parts = (self._log.encoded(reader, self._order, at) for at in self._parts())
                store.write_events(parent, parts, reader.schema.fingerprint)
            if "train" in self._rows:
                write_carried(self._log, folder)

        self._group.on_rank0(write)


def _mark(seen: np.ndarray, stops: Places, counts: Places, level: int) -> None:
    """Set the events of these histories to a level, with one slice for ranges that touch."""
    order = (stops - counts).argsort()
    starts, ends = (stops - counts)[order], np.maximum.accumulate(stops[order])
    firsts = np.flatnonzero(starts > np.r_[-1, ends[:-1]])
    for start, end in zip(starts[firsts], np.r_[ends[firsts[1:] - 1], ends[-1:]], strict=True):
        seen[start:end] = level


def pointer_columns(
    piece: Piece, encoder: Encoder, cells: Sequence[pa.Array], columns: Sequence[pa.Array]
) -> dict[str, np.ndarray]:
    """Return what a piece's stored rows need for their histories, given their cells and ids."""
    if not (schema := encoder.schema).events:
        return {}
    ids = {number: columns[number].to_numpy() for number in schema.single_valued}
    keys = own_keys(encoder, with_absent(encoder.columns, cells), ids)
    pointers = {name: piece.load(name) for name in store.POINTERS}
    return pointers | {key_name(number): own for number, own in keys.items()}
