"""Rows in the form in which target statistics choose by them, and count them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN
from prectr.modules.side_inputs.tally_table import packed
from prectr.pipeline.data.dataset import GROUP_ROWS, MOMENT, Dataset
from prectr.pipeline.distributed.group import RankGroup

MAX_ROWS = 1 << 20
_MAX_CELLS = 1 << 26
_CHUNKS_IN_A_SAMPLE = 4


def _most_rows(rows: Dataset) -> int:
    return min(MAX_ROWS, _MAX_CELLS // len(rows.schema.single_valued))


class RowSample(NamedTuple):
    """Neighbouring rows of a split. Training rows are stored shuffled, so any will do."""

    ids: NDArray[np.int32]
    """The ids have the shape [fields of one id, rows]."""
    clicks: NDArray[np.float64]
    """The [labels, rows] weights of the clicked rows, with 0 for the others."""
    weights: NDArray[np.float64]
    """The [labels, rows] weights, with 0 where a label is missing."""
    moments: NDArray[np.float64] | None = None
    is_grouped: bool = False
    """Whether rows with one moment share an outcome."""
    first: int = 0
    """The number of the first row."""
    is_labelled: bool = True
    may_be_scored: bool = False

    @classmethod
    def of(cls, rows: Dataset) -> Self:
        """Read as many of the first rows as a rank may hold."""
        return cls.whole(rows.share(min(1, _most_rows(rows) / len(rows))))

    @classmethod
    def whole(cls, rows: Dataset) -> Self:
        rows, fields = replace(rows, marks_rare=True), rows.schema.single_valued
        ids = np.empty((len(fields), len(rows)), np.int32)
        clicks, weights = np.empty((2, len(rows.schema.labels) or 1, len(rows)))
        moments = np.empty(len(rows)) if rows.order else None
        parts = rows.read_ahead(partial(rows.read, extra_targets=True), rows.groups)
        for read, end in zip(parts, rows.sizes.cumsum(), strict=True):
            span = slice(end - len(read), end)
            labels, given, _ = rows.weighting.targets(read)
            ids[:, span] = [np.abs(read.column(field).to_numpy()) for field in fields]
            if (lacking := rows.lacking_in(read)) is not None:
                ids[:, span][lacking.T[fields]] = UNKNOWN
            weights[:, span] = (labels.T >= 0) * (1 if given is None else given / rows.copies)
            clicks[:, span] = weights[:, span] * (labels.T > 0)
            if moments is not None:
                moments[span] = read[MOMENT].to_numpy()
        return cls(ids, clicks, weights, moments, rows.splitting.is_grouped)

    def spread(self, most: int) -> "RowSample":
        """Return `most` evenly spaced rows, or all if there are no more."""
        size = self.ids.shape[1]
        return self.take(np.linspace(0, size, min(most, size), endpoint=False).astype(np.intp))

    def take(self, rows: NDArray[np.intp]) -> "RowSample":
        clicks, weights = self.clicks.take(rows, 1), self.weights.take(rows, 1)
        moments = None if self.moments is None else self.moments[rows]
        return RowSample(self.ids.take(rows, 1), clicks, weights, moments, self.is_grouped)

    def known(self, cross: tuple[int, int]) -> NDArray[np.intp]:
        """Return the rows that a cross counts.

        It counts no out-of-vocabulary id, so no score changes when a value joins the vocabulary.
        """
        return np.flatnonzero((self.ids[cross[0]] != UNKNOWN) & (self.ids[cross[1]] != UNKNOWN))

    def keys(
        self, number: int, cross: tuple[int, int]
    ) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """Return the keys of a cross, and the rows that have one."""
        rows = self.known(cross)
        left, right = (self.ids[field][rows].astype(np.int64) for field in cross)
        return packed(number, left, right), rows


@dataclass(frozen=True)
class CountedRows:
    """Rows that the statistics count, however many they are."""

    rows: Dataset
    unlabelled_from: int | None = None
    """If set, only the rows from this one on are meant, and their labels are not used."""
    may_be_scored: bool = False

    @cached_property
    def sample(self) -> RowSample:
        rest = replace(self.rows, groups=self.rows.groups[self._first_group :])
        return self._from_group(RowSample.of(rest), self._first_group)

    def chunks(self, ranks: RankGroup) -> Iterator[RowSample]:
        """Yield this rank's share of the rows. Every rank gets equally many chunks."""
        groups, most = self.rows.groups, _most_rows(self.rows)
        step = max(1, most // _CHUNKS_IN_A_SAMPLE // GROUP_ROWS)
        is_sampled = self.rows.sizes[self._first_group :].sum() <= most
        chunk: list[RowSample] = []

        def read(start: int) -> None:
            if is_sampled and ranks.rank == 0:  # It has read them already, to choose by them.
                chunk.append(self.sample)
            else:
                own = replace(self.rows, groups=groups[start:][: 0 if is_sampled else step])
                chunk.append(self._from_group(RowSample.whole(own), start))

        turns = range(self._first_group, len(groups), step * ranks.size)
        for start in turns[: 1 if is_sampled else None]:
            ranks.on_all_ranks(partial(read, start + step * ranks.rank))
            yield chunk.pop()

    @property
    def _first_group(self) -> int:
        return int(self.rows.firsts.searchsorted(self.unlabelled_from or 0, "right")) - 1

    def _from_group(self, read: RowSample, group: int) -> RowSample:
        """Number the rows that were read from a row group on, and take away any labels."""
        first = int(self.rows.sizes[:group].sum()) - (self.unlabelled_from or 0)
        if self.unlabelled_from is None:
            return read._replace(first=first)
        read = read.take(np.arange(max(0, -first), read.ids.shape[1]))
        nothing = np.zeros_like(read.weights)
        return RowSample(
            read.ids,
            nothing,
            nothing,
            read.moments,
            False,
            max(0, first),
            False,
            self.may_be_scored,
        )


def numbered(keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Return the distinct keys, and each key's place among them."""
    encoded = pa.array(keys).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.intp)


def places_among(keys: NDArray[np.int64], known: NDArray[np.int64]) -> NDArray[np.int32]:
    """Return each key's place among the known ones, or -1."""
    return np.asarray(pc.index_in(keys, pa.array(known)).fill_null(-1).to_numpy())


def rate_of(clicks: NDArray[np.float64], weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the click rate of these sums, which is never quite 0 or 1."""
    return (clicks + 0.5) / (weights + 1)
