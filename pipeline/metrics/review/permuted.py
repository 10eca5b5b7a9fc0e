"""Rows in which one field has another row's value, as a data set that a trainer can evaluate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.schema import Schema
from prectr.pipeline.data.dataset import GROUP_ROWS, Dataset, RowGroup
from prectr.pipeline.data.events.histories import EVENTS

Places = NDArray[np.intp]


class Twin(NamedTuple):
    """The same rows in the vocabulary of a blend's source, whose fields move with the model's."""

    split: Dataset
    stored: pa.RecordBatch
    own_fields: Sequence[int]


@dataclass(frozen=True)
class Permutation:
    """Pair some of the `stored` rows of a split, the takers, with a donor each."""

    split: Dataset
    stored: pa.RecordBatch
    takers: Places
    donors: Places
    twins: Mapping[int, Twin] = field(default_factory=dict)
    moved_by: Sequence[int] | None = None
    """In a twin, the model's field with which each field moves."""

    def twin(self, number: int) -> "Permutation":
        split, stored, own_fields = self.twins[number]
        return Permutation(split, stored, self.takers, self.donors, moved_by=own_fields)

    def changed_rows(self) -> list[Places]:
        """Return, for each field, the pairs whose values may differ."""
        found, floats = [], self._floats()
        for kind, column, span in zip(
            self.split.schema.fields,
            self.stored.columns,
            self.split.schema.dense_spans,
            strict=False,
        ):
            ids = np.arange(len(column)) if kind.is_jagged else column.to_numpy()
            differs = ids[self.takers] != ids[self.donors]
            differs |= (floats[self.takers, span] != floats[self.donors, span]).any(1)
            found.append(np.flatnonzero(differs))
        for number, twin in self.twins.items():
            for own, pairs in zip(twin.own_fields, self.twin(number).changed_rows(), strict=True):
                if own >= 0:
                    found[own] = np.union1d(found[own], pairs)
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
        numbers = self.moved_by or range(count)
        columns = [
            column.take(np.where(fields == number, donors, takers))
            for number, column in zip(numbers, self.stored.columns, strict=False)
        ]
        if width := self.split.schema.dense_width:
            floats = self._floats()
            mixed = floats[takers]
            for number, span in zip(numbers, self.split.schema.dense_spans, strict=True):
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

    def of_source(self, number: int, schema: Schema) -> Dataset:
        twin = self.permutation.twin(number)
        return replace(self, schema=twin.split.schema, permutation=twin)

    def read(self, group: RowGroup, extra_targets: bool = False) -> pa.RecordBatch:
        span = slice(group.number * GROUP_ROWS, (group.number + 1) * GROUP_ROWS)
        return self.permutation.rows(self.fields[span], self.pairs[span])
