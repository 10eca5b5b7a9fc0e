"""A run's logits on a sample of its test rows. Every run on that data takes the same sample."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from prectr.modules.batch import Batch
from prectr.modules.fields.counts import StoredCounts
from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.errors import Damaged
from prectr.pipeline.io import storage
from prectr.pipeline.metrics.auc import RowWeights, weights_of
from prectr.pipeline.metrics.scored import Scored
from prectr.pipeline.migrations.manifests import check_version

SAMPLE_ROWS = 1 << 18
_VERSION = 2
# Multiples of the golden ratio spread evenly over 0 to 1, whatever pattern the file repeats.
_GOLDEN = (5**0.5 - 1) / 2


def is_sampled(numbers: NDArray[np.int64], share: float) -> NDArray[np.bool_]:
    """Tell which rows are in the sample of this share, which is part of every larger sample."""
    return numbers * _GOLDEN % 1 < share


class ScoreSample(NamedTuple):
    """One label and its logits on some test rows, as an array for each column."""

    number: NDArray[np.int64]
    """Each row's place in the test split, ascending."""
    clicked: NDArray[np.bool_]
    logit: NDArray[np.float32]
    rarity: NDArray[np.int64]
    """The training count of each row's rarest feature, or 0 if one is out of vocabulary."""
    weight: RowWeights = None

    def take(self, places: NDArray[np.intp]) -> "ScoreSample":
        columns: list[Any] = [None if column is None else column[places] for column in self]
        return ScoreSample(*columns)

    @classmethod
    def load(cls, path: str, label: int = 0) -> "ScoreSample":
        try:
            table = pq.read_table(storage.local(path))
            check_version(path, int((table.schema.metadata or {})[b"format_version"]), _VERSION)
            if "label" in table.column_names:
                table = table.filter(table["label"].to_numpy() == label)
            names = cls._fields if "weight" in table.column_names else cls._fields[:-1]
            return cls(*(table[name].to_numpy() for name in names))
        except (pa.ArrowException, KeyError) as error:
            raise Damaged(f"{path} is damaged, or was not written by prectr.") from error


class ScoreSampler:
    """Keep the logits of about `SAMPLE_ROWS` rows while a split is evaluated."""

    def __init__(self, rows: Dataset) -> None:
        self._fields, self._share = rows.schema.fields, SAMPLE_ROWS / len(rows)
        self._parts: list[list[ScoreSample]] = []
        """Each batch adds a part for each label."""
        self._unread: dict[int, list[NDArray[np.int64]]] = {
            number: [np.empty((2, 0), np.int64)]
            for number, field in enumerate(self._fields)
            if isinstance(field.counts, StoredCounts)
        }
        """For each field whose counts are in a file, the sampled rows' numbers and ids."""

    def add(self, batch: Batch, scored: Sequence[Scored]) -> None:
        assert batch.numbers is not None
        numbers, features = batch.numbers.cpu().numpy(), batch.features
        chosen = is_sampled(numbers, self._share)
        if not chosen.any():
            return
        ids, starts = features.values().cpu().numpy(), features.offsets().cpu().numpy()
        ids = np.abs(ids)
        counts = np.full(len(ids), np.iinfo(np.int64).max)
        for number, field in enumerate(self._fields):
            bags = starts[number * len(numbers) :][: len(numbers) + 1]
            of_field = ids[bags[0] : bags[-1]]
            if number in self._unread:
                rows = np.arange(len(numbers)).repeat(np.diff(bags))
                self._unread[number].append(np.stack([numbers[rows], of_field])[:, chosen[rows]])
            else:
                counts[bags[0] : bags[-1]] = field.counts[of_field]
        counts[ids == UNKNOWN] = 0
        rarity = np.minimum.reduceat(counts, starts[:-1]).reshape(-1, len(numbers)).min(0)
        parts = []
        for rows, logits, clicked, weights in scored:
            kept = chosen[rows]
            columns = numbers[rows][kept], clicked[kept], logits[kept], rarity[rows][kept]
            parts.append(ScoreSample(*columns, weights_of(kept, weights)))
        self._parts.append(parts)

    def gathered(self, context: DistributedContext) -> list[ScoreSample]:
        """Return each label's sample of all ranks, on every rank."""
        batches = [parts for of_rank in context.all_gather(self._parts) for parts in of_rank]
        samples = list(map(_in_order, zip(*batches, strict=True)))
        for number in self._unread:
            rows, counts = self._read_counts(number, context)
            for sample in samples:
                has_label = np.isin(rows, sample.number)
                places = sample.number.searchsorted(rows[has_label])
                np.minimum.at(sample.rarity, places, counts[has_label])
        return samples

    def _read_counts(self, number: int, context: DistributedContext) -> NDArray[np.int64]:
        """Return all ranks' rows and their ids' counts. Each rank reads one range of the field."""
        rows, ids = np.hstack(context.all_gather(np.hstack(self._unread[number])))
        field = self._fields[number]
        is_ours = ids * context.size // field.size == context.rank
        return np.hstack(
            context.on_all_ranks(lambda: np.stack([rows[is_ours], field.counts[ids[is_ours]]]))
        )


def save_samples(samples: Sequence[ScoreSample], path: str) -> None:
    """Write the samples as Parquet, label after label."""
    table = pa.concat_tables(
        pa.table({k: v for k, v in sample._asdict().items() if v is not None}) for sample in samples
    )
    if len(samples) > 1:
        sizes = [len(sample.number) for sample in samples]
        labels = np.arange(len(samples), dtype=np.int8).repeat(sizes)
        table = table.append_column("label", pa.array(labels))
    with storage.writing(path) as draft:
        pq.write_table(table.replace_schema_metadata({"format_version": str(_VERSION)}), draft)


def _in_order(parts: Sequence[ScoreSample]) -> ScoreSample:
    columns: list[Any] = [
        np.concatenate(column) for column in zip(*parts, strict=True) if column[0] is not None
    ]
    return ScoreSample(*columns).take(columns[0].argsort())
