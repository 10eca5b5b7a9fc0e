"""The profile of each column, with which new rows are compared."""

from collections import Counter
from itertools import pairwise

import numpy as np

from prectr.modules.fields.counts import summary_of
from prectr.modules.schema import FIRST_VALUE, MISSING
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.profile import ColumnProfile
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.skew import magnitudes
from prectr.pipeline.data.skew.tally import ColumnTally
from prectr.pipeline.data.values.numbers import Numbers

_MOST_VALUES = 20_000


def column_profiles(encoder: Encoder) -> dict[str, ColumnProfile]:
    """Return the stored profiles, or else estimate them from the rules and the training counts."""
    if encoder.profile and encoder.profile.columns:
        return encoder.profile.columns
    return {
        column.name: _estimated(column, vocabularies[0], encoder.rows)
        for column, vocabularies in zip(encoder.columns, encoder.by_column, strict=True)
    }


def blended(old: ColumnProfile, new: ColumnProfile, weight: float) -> ColumnProfile:
    """Return the profile of both sets of rows, of which the new ones have this weight."""
    shares = {
        name: float(f"{(1 - weight) * getattr(old, name) + weight * getattr(new, name):.2g}")
        for name in ("empty", "zeros", "whole", "noughts")
    }
    if old.is_partial or not (old.quantiles and new.quantiles):
        return (new if new.quantiles else old).model_copy(update={"empty": shares["empty"]})
    before, now = (magnitudes.from_quantiles(profile.quantiles) for profile in (old, new))
    quantiles = magnitudes.quantiles((1 - weight) * before + weight * now)
    return old.model_copy(update=shares | {"quantiles": quantiles})


def _estimated(column: Column, vocabulary: Vocabulary, rows: int) -> ColumnProfile:
    tally, counts = ColumnTally(), vocabulary.counts
    if column.role == "category" and isinstance(counts, np.ndarray) and len(vocabulary.values):
        sampled = np.arange(0, vocabulary.known, vocabulary.known // _MOST_VALUES + 1)
        seen = counts[FIRST_VALUE:][sampled]
        tally.add_codes(vocabulary.values.take(sampled), seen)
        tally.counts["rows"] = int(seen.sum())
    elif column.is_parsed and len(values := _spread(column)):
        ids = [vocabulary.id_of(column.parsed_tokens("", x)[0]) for x in values.tolist()]
        sharing = Counter(ids)
        weights = np.array([counts[i] / sharing[i] * (i >= FIRST_VALUE) for i in ids])
        tally.add_numbers(values, weights)
    if tally.sizes.any():
        # The rules tell nothing of the outermost values, so the tails are taken to be heavy.
        low, middle, high = magnitudes.quantiles(tally.sizes, [0.01, 0.5, 0.99])
        for reach, shares in ((0.5, [3e-3, 1e-3]), (1, [1e-3, 1e-4])):
            ends = np.array([low, high]) + reach * (np.array([low, high]) - middle)
            tally.sizes[ends.astype(int).clip(0, magnitudes.BINS - 1)] += np.multiply(
                shares, tally.sizes.sum()
            )
    total = rows if column.role in ("bag", "sequence") else summary_of(counts).total
    notes = {
        "empty": min(1.0, int(counts[MISSING]) / max(1, total)),
        "is_partial": not column.is_parsed,
    }
    return tally.profile().model_copy(update=notes)


def _spread(column: Column) -> Numbers:
    """Return some values in each of a column's buckets."""
    if column.role == "log":
        return np.unique(np.geomspace(0.5, 1e12, 400).astype(np.int64)).astype(np.float64)
    bounds = sorted({*column.edges, *(end for end in (column.low, column.high) if end is not None)})
    values = [np.linspace(*pair, 16, endpoint=False) for pair in pairwise(bounds)]
    joined = np.concatenate([*values, bounds[-1:]])
    are_whole = all(abs(bound - round(bound)) < 1e-6 for bound in bounds)
    return np.floor(joined) if are_whole else joined
