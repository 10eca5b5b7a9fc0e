"""`prectr history` adds each user's earlier rows to the files of an event log."""

import logging
import os
from collections.abc import Collection, Sequence

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.dataset import Prepared
from prectr.pipeline.data.history.building import write_histories
from prectr.pipeline.data.history.naming import output_names
from prectr.pipeline.data.history.sorting import check_request
from prectr.pipeline.data.history.staging import Columns
from prectr.pipeline.data.readers.listing import list_files
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import access, outputs, storage
from prectr.pipeline.io.lock import locked
from prectr.pipeline.io.record import RECORD, Record, recording

logger = logging.getLogger(__name__)


def history(
    paths: Sequence[str],
    columns: Columns,
    last: int,
    out: str,
    settings: DataSettings,
    events: Sequence[str] = (),
) -> None:
    """Write a Parquet file with histories of up to `last` rows for each input, below `out`."""
    check_request(columns, last)
    names = output_names(paths, lambda file: _is_output(file, out))
    inputs = {storage.join(out, name): file for name, file in names.items()}
    outputs.check_not_replaced([*names.values(), *list_files(events)], out, names)
    markers = {name for name in storage.names_in(out) if name.startswith(".prectr-")} - {RECORD}
    if markers or Prepared.is_in(out):
        raise UserError(
            f"{out} holds a run, a study, an export or prepared data. Choose another --out."
        )
    with recording(out) as record, locked(out):
        for path in inputs:
            _check_free(record, path)
        _check_no_other_outputs(record, inputs)
        is_new = record.header() is None
        record.sweep(out)
        rows = write_histories(inputs, columns, last, settings, events)
        if is_new:
            record.begin()
        for path in inputs.keys() - rows:  # An input that has lost its rows.
            storage.remove(path)
    files = f"{len(rows):,} files in {out}" if len(rows) > 1 else next(iter(rows))
    logger.info(f"Wrote {sum(rows.values()):,} rows with their histories to {files}.")


def _is_output(file: str, out: str) -> bool:
    folder = access.resolved(out)
    return storage.lies_in(file, out) and Record(folder).lists(access.resolved(file))


def _check_free(record: Record, path: str) -> None:
    if link := record.link_on_way_to(path):
        raise record.in_the_way(link)
    if storage.is_foreign(path):
        raise record.in_the_way(path)
    while len(path := os.path.dirname(path)) > len(record.folder):
        if os.path.isfile(path):
            raise record.in_the_way(path)


def _check_no_other_outputs(record: Record, paths: Collection[str]) -> None:
    """Refuse what an earlier run wrote from other inputs, which training would read as well."""
    files = storage.files_under(storage.join(record.folder, ""))
    others = (file for file in files if file.endswith(".parquet") and file not in paths)
    if earlier := next(filter(record.lists, others), None):
        raise UserError(
            f"{earlier} is from an earlier run, and its rows would not be in the new histories."
            " Add its input, delete it, or choose another --out."
        )
