"""Scoring or embedding the rows of a user's files chunk by chunk, on one rank."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from prectr.modules.inference.backbone import InferenceBackbone
from prectr.modules.inference.model import InferenceModel
from prectr.pipeline.config.stage import FINETUNE
from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.absent import staged
from prectr.pipeline.data.encoding.ids import Ids
from prectr.pipeline.data.encoding.sources import load_for_scoring
from prectr.pipeline.data.events.log import event_log
from prectr.pipeline.data.prepare.header import Reader
from prectr.pipeline.data.readers.diagnosis import NoRows
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.skew.monitor import enforce, place_of
from prectr.pipeline.data.skew.tally import Tally
from prectr.pipeline.data.sql import Database
from prectr.pipeline.data.table_writer import is_parquet, vector_column
from prectr.pipeline.data.values.arrays import texts_of
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.data.values.text import LIST_MARK, NULL_MARK
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage
from prectr.pipeline.serving.encoding import ChunkEncoder, source_ids
from prectr.pipeline.serving.engines import scores, vectors
from prectr.pipeline.serving.events import histories_in, log_request
from prectr.pipeline.serving.loading import last_stage, load_backbone, settings_of
from prectr.pipeline.serving.masked_columns import MaskedColumns
from prectr.pipeline.serving.placement import place

logger = logging.getLogger(__name__)

SCORE, VECTOR = "score", "vector"
_BATCH_FLOATS = 1 << 22
_SUBJECT = re.compile(r'column "(?:[^"\\]|\\.)*" [a-z ]*')


class PredictRequest(NamedTuple):
    folder: str
    paths: Sequence[str]
    out: str
    keep: Sequence[str] = ()
    """The columns to copy to the output."""
    encoding: str | None = None
    allow_import: bool = False
    header: Sequence[str] | None = None
    allow_skew: bool = False
    output: str = SCORE
    """What each row gets: its SCORE, or its VECTOR."""
    events: Sequence[str] = ()


class FileScorer:
    """One rank's part of a request."""

    def __init__(
        self,
        request: PredictRequest,
        database: Database,
        paths: Sequence[str],
        group: RankGroup,
        stack: ExitStack,
    ) -> None:
        """Any sorted events last as long as the `stack`."""
        stage = last_stage(request.folder) if request.output == VECTOR else FINETUNE
        config = settings_of(request.folder, request.allow_import, stage)
        self._request, self._database = request, database
        self._encoding = request.encoding or config.data.encoding
        if self._encoding and not request.encoding:
            logger.info(f"Text is read with data.encoding={self._encoding}, as in training.")
        self.encoder = load_for_scoring(request.folder)
        self._chunk_encoder = ChunkEncoder(self.encoder)
        self._masked = MaskedColumns(request.folder, stage, self._chunk_encoder)
        reading = {"encoding": self._encoding, "header": request.header or config.data.header}
        settings = config.data.model_copy(update=reading)
        self._reader = Reader(database, settings, self.encoder)
        log = log_request(self.encoder, request.paths, request.events, settings, self._reader.open)
        log = log and log._replace(needs_users=not request.allow_skew)
        self._log = stack.enter_context(event_log(log)) if log else None
        self.empty: dict[str, str] = {}
        """Why each skipped file was skipped."""
        # Parquet keeps a copied column's type where all files agree on it.
        kinds = set()
        for path in paths:
            with suppress(NoRows):
                if not storage.is_remote(path):
                    kinds.add(self._kinds(self._open(path)))
        typed = is_parquet(request.out) and len(kinds) == 1
        self._typed = kinds.pop() if typed else (None,) * len(request.keep)
        self._network = load_backbone(request.folder, config, self.encoder.schema, stage)
        self._scorer = None
        if request.output == SCORE and isinstance(self._network, InferenceModel):
            self._scorer = self._network
        for name in self._scorer.score_names if self._scorer else ():
            if same_name(name) in map(same_name, request.keep):
                raise UserError(f"--keep cannot name {quoted(name)}, which is a column of scores.")
        place(self._network, group)
        self.tally = Tally()
        self.warnings: list[str] = []

    def _open(self, path: str) -> RawFile:
        file = self._reader.open(path)
        for name in (*self._inputs(file), *self._request.keep):
            file.index(name)
        return file

    def _inputs(self, file: RawFile) -> list[str]:
        """Name the columns to read. Rows that take their histories from a log need no lists."""
        encoder = self._masked.encoder_for(file.names).encoder
        return [column.name for column in staged(encoder.columns)] if self._log else encoder.names

    def _kinds(self, file: RawFile) -> tuple[pa.DataType | None, ...]:
        return tuple(file.types.get(file.names[file.index(n)]) for n in self._request.keep)

    def batches(self, path: str, turn: tuple[int, int]) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield the batches of output, each with the number of its chunk in the file."""
        with storage.borrowed(path):
            try:
                file = self._open(path)
            except NoRows as error:
                self.empty[path] = str(error)
                return
            chunk_encoder, keep = self._masked.encoder_for(file.names), self._request.keep
            network = self._masked.network_for(chunk_encoder, self._network)
            inputs, log = self._inputs(file), self._log
            # To find its rows in the log, a rank must count those of the others' chunks.
            indices, read = list(map(file.index, keep)), (0, 1) if log else turn
            chunks = file.chunks(self._database, inputs, indices, read, typed=len(inputs))
            done = 0
            for number, columns in zip(count(*read), chunks):
                cells, kept = columns[: len(inputs)], columns[len(inputs) :]
                rows = range(done, done := done + len(cells[0]))
                if log and number % turn[1] != turn[0]:
                    continue
                kept = [
                    _as_text(values) if kind is None else values.cast(kind)
                    for values, kind in zip(kept, self._typed, strict=True)
                ]
                first_row = rows.start if read[1] == 1 else None  # Other ranks count the rest.
                histories = partial(histories_in, log, path=path, rows=rows) if log else None
                own = histories(self.encoder) if histories else None
                ids = chunk_encoder.encode(
                    cells, path, self._warn, not number, first_row, self.tally, own
                ).ids
                named = dict(zip(inputs, cells, strict=True))
                ids = ids._replace(sources=source_ids(self.encoder, named, path, True, histories))
                for found in self._outputs(network, ids):
                    copied, kept = [c[: len(found)] for c in kept], [c[len(found) :] for c in kept]
                    names = [*keep, *found.schema.names]
                    yield number, pa.record_batch([*copied, *found.columns], names=names)

    def _outputs(self, network: InferenceBackbone, ids: Ids) -> Iterator[pa.RecordBatch]:
        """Yield a chunk's scores at once, or else its vectors, which are far larger, in parts."""
        if self._scorer:
            found, names = scores(self._scorer, ids).T, self._scorer.score_names
            yield pa.record_batch([found[0], *found][: len(names)], names=names)
            return
        parts = (pa.record_batch({VECTOR: vector_column(q)}) for q in vectors(network, ids))
        rows = _BATCH_FLOATS // self._network.vector_width
        for table in scratch.gathered(parts, rows):
            yield from table.combine_chunks().to_batches()

    def judge(self, tallies: Iterable[Tally], paths: Sequence[str]) -> Tally:
        """Compare all the scored rows together with the model's, and return their tally."""
        total = Tally()
        for tally in tallies:
            total.add(tally)
        findings = self._chunk_encoder.monitor.findings(total)
        self.warnings += enforce(findings, place_of(paths), self._request.allow_skew)
        return total

    def _warn(self, warning: str) -> None:
        self.warnings = distinct_warnings([*self.warnings, warning])


def _as_text(values: pa.Array) -> pa.Array:
    """Write a copied column as text, with a list's values joined by |."""
    texts = pc.replace_substring(texts_of(values), NULL_MARK, "")
    return pc.replace_substring(pc.ascii_ltrim(texts, LIST_MARK), LIST_MARK, "|")


def distinct_warnings(warnings: Iterable[str]) -> list[str]:
    """Keep the first of those that differ only in their file, their figures and their examples."""
    first: dict[str, str] = {}
    for warning in warnings:
        subject = _SUBJECT.search(warning)
        first.setdefault(subject[0] if subject else warning, warning)
    return list(first.values())
