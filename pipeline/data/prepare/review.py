"""Telling the user what was made of their columns, and which of them look wrong."""

import logging
from collections.abc import Iterator, Mapping

from prectr.modules.fields.base import Field
from prectr.modules.fields.counts import summary_of
from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN, values_seen_once
from prectr.pipeline.data.encoding.encoder import Encoder, owners
from prectr.pipeline.errors import quoted
from prectr.pipeline.observability.console import format_table

logger = logging.getLogger(__name__)

_UNIQUE_SHARE = 0.95


def describe(encoder: Encoder, roles: Mapping[str, str | None]) -> None:
    """Log the role, the size and the shares of missing and rare values of these columns' fields."""
    fields = encoder.schema.fields
    rows = (
        (
            field.name,
            column.describe(),
            "derived" if column.is_derived else "set" if roles[column.name] else "inferred",
            f"{field.size - FIRST_VALUE:,}",
            *(
                "" if column.is_derived else f"{count / max(1, summary_of(field.counts).total):.1%}"
                for count in (field.counts[MISSING], _rare_rows(field))
            ),
        )
        for column, field in zip(owners(encoder.columns), fields, strict=True)
        if column.name in roles
    )
    logger.info(format_table(("field", "role", "", "values", "missing", "rare"), rows))
    logger.info(f"{len(fields)} fields, {encoder.schema.features:,} features")


def _rare_rows(field: Field) -> int:
    return int(field.counts[UNKNOWN] + values_seen_once(field.counts) * field.has_rare)


def useless_columns(encoder: Encoder, skipped: int = 0) -> Iterator[str]:
    """Yield a warning about each column after the first `skipped` that teaches nothing."""
    for column, vocabularies in zip(
        encoder.columns[skipped:], encoder.by_column[skipped:], strict=True
    ):
        counts, name = vocabularies[0].counts, quoted(column.name)
        total, alone = summary_of(counts).total, counts[UNKNOWN] + values_seen_once(counts)
        if column.role == "vector" or column.is_derived:  # Their ids tell little.
            continue
        if alone >= _UNIQUE_SHARE * total > 0 and not column.second:
            yield f"{name} has a value of its own in nearly every row, and teaches nothing."
        elif all(summary_of(vocabulary.counts).seen <= 1 for vocabulary in vocabularies):
            yield f"{name} is the same in every training row, and teaches nothing."
