"""Averaging each value's vector with those of the values that occur in the same contexts.

A table row is mostly noise of its own, which a network can memorise, and nothing in training asks
that like values lie close. A round of averaging gives each *context*, a value of another field, the
mean vector of its rows, and then each value the mean of its contexts. With whitening between the
rounds this is subspace iteration, which keeps the directions that the contexts explain.

Shapes: V values, C contexts of all other fields, B rows of a row group, D the table's width.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from prectr.modules.schema import FIRST_VALUE
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.vocabulary import flat
from prectr.pipeline.data.targets import LABEL
from prectr.pipeline.data.values.arrays import lengths_of
from prectr.pipeline.distributed.group import RankGroup

Floats = NDArray[np.float64]
"""In float32, whitening would magnify the rounding that differs from one rank count to another."""

_WHITENED_ROUNDS = 4
"""One plain round follows, which weighs each direction by how well the contexts explain it."""
_ATTRIBUTE_WEIGHT, _ATTRIBUTE_PRIOR = 2, 5
"""The weight of an attribute's mean, and the count of values at which that mean is halved."""
_TINY = 1e-9
_OWN_WEIGHT = 0.01
"""A value keeps so much of its vector, which is all it has without contexts, and breaks ties."""
_LEAST_VARIANCE = 1e-8
"""Whitening drops a direction with less than this share of the largest one's variance."""
_BLOCK_FLOATS = 1 << 20


class _Side(NamedTuple):
    """Some fields, each with the place of its id 0 in one numbering of `size` ids."""

    starts: dict[int, int]
    size: int
    by_label: bool = False
    """Whether each id counts as two, of which the second stands for its clicked rows."""

    def held_by(self, rows: pa.RecordBatch) -> tuple[NDArray[np.int64], sparse.csr_array]:
        """Return the distinct known ids in the rows, and each row's [B, ids] share of each."""
        parts = []
        for field, start in self.starts.items():
            column = rows.column(field)
            ids, is_jagged = flat(column).to_numpy(), pa.types.is_nested(column.type)
            lengths = lengths_of(column) if is_jagged else np.ones(len(rows), np.int64)
            row, known = np.arange(len(rows)).repeat(lengths), ids >= FIRST_VALUE
            parts.append((row[known], ids[known] + np.int64(start), 1 / lengths[row[known]]))
        row, ids, shares = map(np.concatenate, zip(*parts, strict=True))
        if self.by_label:
            ids = 2 * ids + rows[LABEL].fill_null(0).to_numpy()[row]
        distinct, places = np.unique(ids, return_inverse=True)
        return distinct, sparse.csr_array((shares, (row, places)), (len(rows), len(distinct)))


def context_averages(
    table: Iterable[NDArray[np.float32]],
    width: int,
    owner: int,
    rows: Dataset,
    by_label: bool,
    group: RankGroup,
) -> Floats:
    """Average the table of the field `owner`, which comes in blocks. Every rank must call this.

    The result has a centred vector of unit length for each id, or zeros if no row holds it. With
    `by_label`, a user's clicks are one context and the rest of that user's rows another.
    """
    vectors, first = _on_disk(rows.schema.sizes[owner], width), 0
    for block in table:
        vectors[first : first + len(block)] = block
        first += len(block)
    if len(rows.schema.fields) == 1:
        return _centred(vectors, np.ones(len(vectors)))
    graph = _Graph(owner, rows, by_label, group)
    ones, variety = np.ones((len(vectors), 1)), group.on_rank0(graph.variety)
    counts, context_counts = graph.counts(), graph.to_contexts(ones).clip(_TINY)
    for number in range(_WHITENED_ROUNDS + 1):
        _centred(vectors, counts)
        if number < _WHITENED_ROUNDS:
            _whiten(vectors, counts)
        averages = graph.round_trip(vectors, context_counts, variety)
        vectors *= _OWN_WEIGHT
        vectors += averages
        del averages

    # In those rounds an attribute would have drawn all its values to one point. It now draws each
    # part of the way to their mean, in which a frequent value counts no more than a rare one.
    shares = 1 / counts.clip(_TINY)[:, None]
    members = graph.to_contexts(shares) + _ATTRIBUTE_PRIOR
    weights = _ATTRIBUTE_WEIGHT * (1 - variety) / max(1.0, float(np.linalg.norm(1 - variety)))
    _centred(vectors, counts)
    vectors *= shares
    pulls = graph.round_trip(vectors, members, weights)
    pulls *= shares
    vectors /= shares
    vectors += pulls
    _centred(vectors, counts)[counts == 0] = 0
    return vectors


class _Graph:
    """The rows, as links between the values of one table and their contexts. Ranks share them."""

    def __init__(self, owner: int, rows: Dataset, by_label: bool, group: RankGroup) -> None:
        self._rows, self._group, schema = rows, group, rows.schema
        sharing = (field for field, table in enumerate(schema.owners) if table == owner)
        self._values = _Side(dict.fromkeys(sharing, 0), schema.sizes[owner])
        others = [field for field in range(len(schema.fields)) if field != owner]
        sizes = np.array(schema.sizes)[others]
        starts = dict(zip(others, sizes.cumsum() - sizes, strict=True))
        self._sizes = sizes * (1 + by_label)
        self._contexts = _Side(starts, self._sizes.sum(), by_label)

    def counts(self) -> Floats:
        """Return the [V] weight of each value's rows."""
        return self._sums(np.ones((self._values.size, 1)), self._values, self._values)[:, 0]

    def to_contexts(self, vectors: Floats) -> Floats:
        """Sum [V, D] vectors over each context's rows, to [C, D]."""
        return self._sums(vectors, self._values, self._contexts)

    def round_trip(self, vectors: Floats, divisors: Floats, field_weights: Floats) -> Floats:
        """Take each context's mean of the [V, D] vectors, and sum those over each value's rows."""
        means = self.to_contexts(vectors)
        means *= field_weights.repeat(self._sizes)[:, None] / divisors
        return self._sums(means, self._contexts, self._values)

    def variety(self) -> Floats:
        """Tell how much each other field varies among one value's rows, with 1 for the most.

        An attribute, such as an item's brand, has 0. One row group serves, as rows are shuffled.
        """
        sample = self._rows.read(max(self._rows.groups, key=lambda group: group.rows))
        values, found = self._values.held_by(sample)[1], []
        for field in self._contexts.starts:
            contexts = _Side({field: 0}, 0).held_by(sample)[1]
            total = values.sum(1) @ contexts.power(2).sum(1)
            explained = ((values.T @ contexts).power(2).sum(1) / values.sum(0)).sum()
            found.append(1 - explained / total if total else 0.0)
        variety = np.maximum(found, 1e-6)
        return np.asarray(variety / variety.max())

    def _sums(self, vectors: Floats, source: _Side, target: _Side) -> Floats:
        rows, sums = self._rows, _on_disk(target.size, vectors.shape[1])

        def add_own_share() -> None:
            for batch in rows.read_ahead(rows.read, self._group.local_share(rows.groups)):
                (read, sources), (written, targets) = source.held_by(batch), target.held_by(batch)
                sums[written] += targets.T @ (sources @ vectors[read])

        self._group.on_all_ranks(add_own_share)
        for block in _blocks(sums):
            self._group.add_up(sums[block])
        return sums


def unit(vectors: Floats) -> Floats:
    """Scale each vector to a length of 1, unless it is zero."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def _centred(vectors: Floats, counts: Floats) -> Floats:
    """In place, take the direction that all rows share out of the vectors, and their lengths."""
    for block in _blocks(vectors):
        vectors[block] = unit(vectors[block])
    mean = counts @ vectors / max(counts.sum(), _TINY)
    for block in _blocks(vectors):
        vectors[block] = unit(vectors[block] - mean)
    return vectors


def _whiten(vectors: Floats, counts: Floats) -> None:
    """In place, centre the vectors and give each direction a like variance over the rows."""
    shares = counts / max(counts.sum(), _TINY)
    vectors -= shares @ vectors
    covariance = sum(
        vectors[block].T * shares[block] @ vectors[block] for block in _blocks(vectors)
    )
    variances, axes = np.linalg.eigh(covariance)
    if (kept := variances > _LEAST_VARIANCE * variances[-1]).any():
        # Turning back to the old axes makes the result independent of the eigenvectors' signs.
        whitening = axes[:, kept] / np.sqrt(variances[kept]) @ axes[:, kept].T
        for block in _blocks(vectors):
            vectors[block] = vectors[block] @ whitening


def _blocks(array: Floats) -> Iterator[slice]:
    step = max(1, _BLOCK_FLOATS // array.shape[1])
    return (slice(first, first + step) for first in range(0, len(array), step))


def _on_disk(rows: int, width: int) -> Floats:
    """Map zeros from a nameless file, which needs memory only as far as there is some to spare."""
    with tempfile.TemporaryFile(prefix="prectr-") as file:
        os.posix_fallocate(file.fileno(), 0, 8 * rows * width)  # Later, a full disk is a SIGBUS.
        return np.asarray(np.memmap(file, np.float64, "r+", shape=(rows, width)))
