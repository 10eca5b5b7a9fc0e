"""A run's logits on a sample of its test rows. Every run on that data takes the same sample."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prectr.modules.batch import Batch
from prectr.modules.objective import ObjectiveOutput
from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import Damaged, UserError
from prectr.pipeline.io import storage

SAMPLE_ROWS = 1 << 18
_VERSION = 1
# Multiples of the golden ratio spread evenly over 0 to 1, whatever pattern the file repeats.
_GOLDEN = (5**0.5 - 1) / 2


class ScoreSample(NamedTuple):
    """A sample holds the labels and logits of some test rows, as one array for each column."""

    number: NDArray[np.int64]
    """Each row's place in the test split, ascending."""
    clicked: NDArray[np.bool_]
    logit: NDArray[np.float32]
    rarity: NDArray[np.int64]
    """The training count of each row's rarest feature, or 0 if one is out of vocabulary."""

    @classmethod
    def load(cls, path: str) -> "ScoreSample":
        try:
            table = pq.read_table(storage.local(path))
            if int((table.schema.metadata or {})[b"format_version"]) > _VERSION:
                raise UserError(f"{path} was written by a newer prectr. Upgrade to read it.")
            return cls(*(table[name].to_numpy() for name in cls._fields))
        except (pa.ArrowException, KeyError) as error:
            raise Damaged(f"{path} is damaged, or was not written by prectr.") from error


class ScoreSampler:
    """The sampler keeps the logits of about `SAMPLE_ROWS` rows while a split is evaluated."""

    def __init__(self, rows: Dataset) -> None:
        self._fields, self._share = rows.schema.fields, SAMPLE_ROWS / len(rows)
        self._parts: list[ScoreSample] = []

    def add(self, batch: Batch, output: ObjectiveOutput) -> None:
        assert batch.numbers is not None and output.logits is not None  # noqa: PT018
        numbers, features = batch.numbers.cpu().numpy(), batch.features
        ids, starts = features.values().cpu().numpy(), features.offsets().cpu().numpy()
        counts = np.empty(len(ids), np.int64)
        ends = starts[:: len(numbers)]
        for field, start, stop in zip(self._fields, ends[:-1], ends[1:], strict=True):
            counts[start:stop] = field.counts[ids[start:stop]]
        counts[ids == UNKNOWN] = 0
        rarity = np.minimum.reduceat(counts, starts[:-1]).reshape(-1, len(numbers)).min(0)
        kept = (batch.weights.cpu().numpy() > 0) & (numbers * _GOLDEN % 1 < self._share)
        clicked, logits = batch.labels.cpu().numpy() > 0, output.logits.cpu().numpy()
        if kept.any():
            self._parts.append(
                ScoreSample(numbers[kept], clicked[kept], logits[kept], rarity[kept])
            )

    def gathered(self, context: DistributedContext) -> ScoreSample:
        """Return the sample of all ranks, on every rank."""
        parts = [part for rank_parts in context.all_gather(self._parts) for part in rank_parts]
        columns: list[Any] = list(map(np.concatenate, zip(*parts, strict=True)))
        order = columns[0].argsort()
        return ScoreSample(*(column[order] for column in columns))

    def save(self, path: str, context: DistributedContext) -> None:
        """Gather all ranks' samples, and write them as Parquet on rank 0."""
        columns, metadata = list(self.gathered(context)), {"format_version": str(_VERSION)}

        def write() -> None:
            with storage.writing(path) as draft:
                pq.write_table(pa.table(columns, ScoreSample._fields, metadata=metadata), draft)

        context.on_rank0(write)
