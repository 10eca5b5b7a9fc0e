"""`prectr predict` and `embed`: from files of any size to one file, on any number of ranks."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from prectr.pipeline.checkpoint.run_dir import RUN
from prectr.pipeline.data import scratch
from prectr.pipeline.data.readers.diagnosis import warn_of_empty
from prectr.pipeline.data.readers.listing import list_files
from prectr.pipeline.data.readers.movielens import companions
from prectr.pipeline.data.skew.tally import Tally
from prectr.pipeline.data.sql import scratch_database
from prectr.pipeline.data.table_writer import check_format, table_writer
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.group import SINGLE_PROCESS, RankGroup
from prectr.pipeline.distributed.hardware import keep_freed_memory
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import outputs, storage
from prectr.pipeline.observability.console import format_table
from prectr.pipeline.serving.export import EXPORT
from prectr.pipeline.serving.file_scorer import FileScorer, PredictRequest, distinct_warnings

logger = logging.getLogger(__name__)


def predict(request: PredictRequest, group: RankGroup = SINGLE_PROCESS) -> None:
    """Write each row's score or vector, in order, and report what the model did not know."""
    keep_freed_memory()
    paths, out = group.on_rank0(lambda: _checked_paths(request)), request.out
    with scratch_database(group.ranks_on_host) as database, ExitStack() as stack:
        made: list[FileScorer] = []
        group.on_all_ranks(lambda: made.append(FileScorer(request, database, paths, group, stack)))
        (scoring,) = made
        if group.size == 1:
            batches = (batch for path in paths for _, batch in scoring.batches(path, (0, 1)))
            tallies = [scoring.tally]
        else:
            folder = stack.enter_context(scratch.scratch_beside(out, group))
            parts = group.on_all_ranks(lambda: list(_score_share(scoring, paths, folder, group)))
            ordered = sorted(part for of_rank in parts for part in of_rank)
            batches = (batch for part in ordered for batch in scratch.read(part))
            tallies = group.all_gather(scoring.tally)
        judge = partial(scoring.judge, tallies, paths)
        rows, fields = group.on_rank0(lambda: _write(batches, out, paths[0], judge))
    derived = {name for c in scoring.encoder.columns if c.is_derived for name in c.field_names}
    fields = {name: counts for name, counts in fields.items() if name not in derived}
    shares = ((name, *(f"{n / total:.1%}" for n in odd)) for name, (total, *odd) in fields.items())
    logger.info(format_table(("field", "unknown", "missing"), shares))
    empty = {path: why for share in group.all_gather(scoring.empty) for path, why in share.items()}
    warn_of_empty([empty[path] for path in paths if path in empty])
    for warning in distinct_warnings(chain.from_iterable(group.all_gather(scoring.warnings))):
        logger.warning(warning)
    logger.info(f"Wrote {rows:,} {request.output}s to {out}.")


def embed_field(folder: str, name: str, out: str, group: RankGroup = SINGLE_PROCESS) -> None:
    """Write a vector for each value of a field."""
    from prectr.pipeline.serving.vectors.field import field_vectors

    group.on_rank0(lambda: _checked_paths(PredictRequest(folder, [], out)))
    batches = field_vectors(folder, name, group)
    rows, _ = group.on_rank0(lambda: _write(batches, out, folder, Tally))
    logger.info(f"Wrote {rows:,} vectors to {out}.")


def _checked_paths(request: PredictRequest) -> list[str]:
    check_format(request.out)
    paths, names = list_files(request.paths), list(map(same_name, [*request.keep, request.output]))
    out, model = request.out, request.folder
    outputs.check_not_an_input(
        out, chain(paths, list_files(request.events), *map(companions, paths))
    )
    if os.path.exists(os.path.realpath(out)) or storage.lies_in(out, model):
        outputs.check_not_an_input(out, outputs.files_of(model, {*RUN.names, *EXPORT.names}))
    if len(set(names)) < len(names):
        raise UserError(
            f"--keep may name each column once, and none that is called {request.output}."
        )
    with storage.writable(os.path.dirname(out) or "."):
        scratch.sweep_beside(out)
        return paths


def _score_share(
    scoring: FileScorer, paths: Sequence[str], folder: str, group: RankGroup
) -> Iterator[str]:
    """A rank takes whole files. Where there are too few, ranks take a file's chunks in turn."""
    for number, path in enumerate(paths):
        readers = range(number % group.size, group.size, len(paths))
        if group.rank in readers:
            turn = readers.index(group.rank), len(readers)
            for index, (chunk, batch) in enumerate(scoring.batches(path, turn)):
                part = storage.join(folder, f"{number:09d}-{chunk:09d}-{index:09d}")
                scratch.write(part, batch)
                yield part


def _write(
    batches: Iterator[pa.RecordBatch], out: str, first_path: str, judge: Callable[[], Tally]
) -> tuple[int, dict[str, Any]]:
    """Return the count of rows, and each field's counts. The file appears after the verdict."""
    first, rows = next(batches, None), 0
    if first is None:
        raise UserError(f"{first_path} has no rows.")
    with table_writer(out, first.schema) as write:
        for batch in chain([first], batches):
            write(pa.table(batch))
            rows += len(batch)
        return rows, judge().fields
