"""Rows in which one field has another row's value, as a data set that a trainer can evaluate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.pipeline.data.dataset import GROUP_ROWS, Dataset, RowGroup
from prectr.pipeline.data.events.histories import EVENTS

Places = NDArray[np.intp]


@dataclass(frozen=True)
class Permutation:
    """Pair some of the `stored` rows of a split, the takers, with a donor each."""

    split: Dataset
    stored: pa.RecordBatch
    takers: Places
    donors: Places

    def changed_rows(self) -> list[Places]:
        """Return, for each field, the pairs whose values may differ."""
        found, floats = [], self._floats()
        for field, column, span in zip(
            self.split.schema.fields,
            self.stored.columns,
            self.split.schema.dense_spans,
            strict=False,
        ):
            ids = np.arange(len(column)) if field.is_jagged else column.to_numpy()
            differs = ids[self.takers] != ids[self.donors]
            differs |= (floats[self.takers, span] != floats[self.donors, span]).any(1)
            found.append(np.flatnonzero(differs))
        return found

    def dataset(self, pairs: Sequence[Places]) -> Dataset:
        """Return the rows of each field's pairs in turn, with that field taken from the donor."""
        fields = np.arange(len(pairs)).repeat(list(map(len, pairs)))
        sizes = np.diff([*range(0, len(fields), GROUP_ROWS), len(fields)]).tolist()
        groups = tuple(RowGroup("", number, size) for number, size in enumerate(sizes))
        split, chosen = self.split, np.concatenate(pairs)
        return _Permuted(split.folder, split.schema, groups, split.weighting, self, fields, chosen)

    def rows(self, fields: Places, pairs: Places) -> pa.RecordBatch:
        """Return a row for each of the pairs, in which the field beside it is the donor's."""
        takers, donors = self.takers[pairs], self.donors[pairs]
        count = len(self.split.schema.fields)
        columns = [
            column.take(np.where(fields == number, donors, takers))
            for number, column in enumerate(self.stored.columns[:count])
        ]
        if width := self.split.schema.dense_width:
            floats = self._floats()
            mixed = floats[takers]
            for number, span in enumerate(self.split.schema.dense_spans):
                mixed[fields == number, span] = floats[donors[fields == number], span]
            columns.append(pa.FixedSizeListArray.from_arrays(mixed.ravel(), width))
        columns += [column.take(takers) for column in self.stored.columns[len(columns) :]]
        if events := list(self.split.schema.events):  # The lists of a history move together.
            columns[-1] = self.stored[EVENTS].take(
                np.where(np.isin(fields, events), donors, takers)
            )
        return pa.record_batch(columns, names=self.stored.schema.names)

    def _floats(self) -> NDArray[np.float32]:
        width = self.split.schema.dense_width
        values = self.stored["dense"].flatten().to_numpy() if width else np.empty(0, np.float32)
        return values.reshape(len(self.stored), width)


@dataclass(frozen=True, eq=False)
class _Permuted(Dataset):
    """A row group is built when it is read, so each rank builds only its share."""

    permutation: Permutation
    fields: Places
    pairs: Places

    def read(self, group: RowGroup, extra_targets: bool = False) -> pa.RecordBatch:
        span = slice(group.number * GROUP_ROWS, (group.number + 1) * GROUP_ROWS)
        return self.permutation.rows(self.fields[span], self.pairs[span])
