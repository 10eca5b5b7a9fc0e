"""The review tells the user what was made of their columns, and which of them look wrong."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from prectr.modules.fields.counts import summary_of
from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.encoder import Encoder, owners
from prectr.pipeline.data.targets import label_matrix
from prectr.pipeline.errors import quoted
from prectr.pipeline.metrics.auc import auc
from prectr.pipeline.observability.console import format_table

logger = logging.getLogger(__name__)

LEAK_AUC = 0.97
_UNIQUE_SHARE = 0.95


def describe(encoder: Encoder, roles: Mapping[str, str | None]) -> None:
    """Log each field's role and size, and its shares of missing and rare values."""
    fields = encoder.schema.fields
    table = format_table(
        ("field", "role", "", "values", "missing", "rare"),
        (
            (
                field.name,
                column.describe(),
                "set" if roles[column.name] else "inferred",
                f"{field.size - FIRST_VALUE:,}",
                f"{field.counts[MISSING] / summary_of(field.counts).total:.1%}",
                f"{field.counts[UNKNOWN] / summary_of(field.counts).total:.1%}",
            )
            for column, field in zip(owners(encoder.columns), fields, strict=True)
        ),
    )
    logger.info(table)
    logger.info(f"{len(fields)} fields, {encoder.schema.features:,} features")


def doubts(encoder: Encoder, train: Dataset) -> Iterator[str]:
    """Yield warnings about columns. Leaks are sought in the first row group, a random sample."""
    rows = train.read(train.groups[0], extra_targets=True)
    ids, labels = rows.columns, label_matrix(rows).T
    fields = zip(encoder.schema.fields, ids, strict=False)
    for column in encoder.columns:
        parts = [next(fields) for _ in column.field_names]
        counts, name = parts[0][0].counts, quoted(column.name)
        total, _, once = summary_of(counts)
        alone = counts[UNKNOWN] + once - np.count_nonzero(counts[:FIRST_VALUE] == 1)
        if column.role == "vector":  # Its one id only tells that it is present.
            continue
        if alone >= _UNIQUE_SHARE * total:
            yield f"{name} has a value of its own in nearly every row, and teaches nothing."
        elif all(summary_of(field.counts).seen == 1 for field, _ in parts):
            yield f"{name} is the same in every training row, and teaches nothing."
        elif not parts[0][0].is_jagged:
            found = max(
                _auc_alone(values.to_numpy()[label >= 0], label[label >= 0] > 0)
                for _, values in parts
                for label in labels
            )
            if found >= LEAK_AUC:
                yield (
                    f"{name} alone has an AUC of {found:.3f}. If it is known only after the click,"
                    " it gives the label away."
                )


def _auc_alone(ids: NDArray[np.int32], clicked: NDArray[np.bool_]) -> float:
    """Return the AUC of each value's click rate in one half of the rows, on the other half."""
    if not len(ids):
        return 0.0
    values, which = np.unique(ids, return_inverse=True)
    clicks = np.bincount(which[::2], clicked[::2], len(values))
    rates = (clicks + clicked.mean()) / (np.bincount(which[::2], minlength=len(values)) + 1)
    return auc(rates[which[1::2]], clicked[1::2]) or 0.0
