"""The ids of the sampled rows of a split, which a review slices and permutes."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.metrics.score_sample import ScoreSample, is_sampled

MAX_BYTES = 1 << 26
"""Every rank holds the rows, so wide ones are thinned to about this size."""


class SampledRows(NamedTuple):
    """Some rows of a split, as they are stored, with their targets."""

    numbers: NDArray[np.int64]
    """Each row's place in the split. The places ascend."""
    stored: pa.RecordBatch

    @classmethod
    def read(
        cls, split: Dataset, samples: Sequence[ScoreSample], ranks: RankGroup
    ) -> "SampledRows":
        """Read the rows of all labels' samples. The ranks share the work, and each gets all."""
        first = ranks.on_rank0(lambda: split.read(split.groups[0]).nbytes)
        share = MAX_BYTES * split.groups[0].rows / first / len(split)
        numbers = reduce(np.union1d, (sample.number for sample in samples))
        return cls.of(split, numbers[is_sampled(numbers, share)], ranks)

    @classmethod
    def of(cls, split: Dataset, numbers: NDArray[np.int64], ranks: RankGroup) -> "SampledRows":
        ends = split.sizes.cumsum()
        by_group = np.split(numbers, numbers.searchsorted(ends[:-1]))

        def read(index: int) -> pa.RecordBatch:
            group = split.groups[index]
            return split.read(group, True).take(by_group[index] - (ends[index] - group.rows))

        wanted = [index for index, of_group in enumerate(by_group) if len(of_group)] or [0]
        return cls(numbers, pa.concat_batches(ranks.map_sharded(read, wanted)))

    def places_in(self, sample: ScoreSample) -> NDArray[np.intp]:
        """Return each row's place in a label's sample, or -1 if the row lacks that label."""
        return np.where(
            np.isin(self.numbers, sample.number), sample.number.searchsorted(self.numbers), -1
        )
