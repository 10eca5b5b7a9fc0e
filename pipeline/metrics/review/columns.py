"""Finding the fields and columns that a review is asked for, and slicing rows by them."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from prectr.modules.fields.base import Field
from prectr.modules.fields.counts import RARE_BELOW
from prectr.modules.schema import FIRST_VALUE, UNKNOWN
from prectr.pipeline.config.schema import Config
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import load_columns, load_tokens, owners
from prectr.pipeline.data.held_out import HeldOut
from prectr.pipeline.data.prepare.splits.event_time import order_rule
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.metrics.review import slices
from prectr.pipeline.metrics.review.periods import periods
from prectr.pipeline.metrics.review.rows import SampledRows
from prectr.pipeline.metrics.review.slices import Slice

logger = logging.getLogger(__name__)

MOST_VALUES = 10
MOST_VALUES_IF_NAMED = 100
FEW_VALUES = 64
"""A field with more values may tell people apart, so they are named only if the user asks."""


class Slicing(NamedTuple):
    """How to slice the rows of a prepared folder."""

    fields: dict[int, bool]
    """The fields to slice by, each with whether the user asked for it."""
    columns: list[str]
    """The columns that are sliced by their text."""
    time: str | None


def find_cuts(split: Dataset, named: Sequence[str], time: str | None) -> Slicing:
    """Find the named fields or columns, and the column of times."""
    held, columns = HeldOut(split.folder), owners(load_columns(split.folder))
    numbers = {same_name(field.name): n for n, field in enumerate(split.schema.fields)}
    fields, texts = {}, []
    for name in named:
        number, whole = numbers.get(same_name(name)), held.whole_column(name)
        # A category's text also tells apart the values that are out of vocabulary.
        if whole and (number is None or columns[number].role == "category"):
            texts.append(whole)
        elif number is not None:
            fields[number] = True
        else:
            choices = ", ".join(quoted(field.name) for field in split.schema.fields[:30])
            raise UserError(
                f"Cannot slice by {quoted(name)}. Choose a field, such as {choices}. Any other"
                " column serves too, if you name it together with raw files that have it."
            )
    found = time and held.whole_column(time)
    if time and not found:
        raise UserError(
            f"Cannot order the rows by {quoted(time)}. Name a column of times or numbers, together"
            " with raw files that have it."
        )
    return Slicing(fields, texts, found)


def cuts_of_a_run(split: Dataset, config: Config) -> Slicing:
    """Return the cuts that the settings name, those by all other fields, and one by time."""
    fields, texts, time = find_cuts(split, config.metrics.slice_by or (), config.metrics.time)
    columns = owners(load_columns(split.folder))
    for number, field in enumerate(split.schema.fields):
        if field.name not in texts and not (field.is_absent or columns[number].is_derived):
            fields.setdefault(number, False)
    times = [column.name for column in load_columns(split.folder) if column.role == "time"]
    candidates = filter(None, (time, split.splitting.column, *times[:1]))
    kept = filter(None, map(HeldOut(split.folder).whole_column, candidates))
    return Slicing(fields, texts, next(kept, None))


def by_column(split: Dataset, rows: SampledRows, cuts: Slicing) -> dict[str, list[Slice]]:
    """Return the slices of each field and column in the test rows."""
    schema, columns, held = split.schema, owners(load_columns(split.folder)), HeldOut(split.folder)
    found = {
        column: slices.of_cells(held.texts(column, "test", rows.numbers), MOST_VALUES_IF_NAMED)
        for column in cuts.columns
    }
    wanted = {
        n: slices.wanted_ids(columns[n], rows.stored[n], MOST_VALUES_IF_NAMED)
        if is_asked
        else _fit_to_name(columns[n], schema.fields[n], rows.stored[n])
        for n, is_asked in cuts.fields.items()
    }
    for number, tokens in load_tokens(split.folder, wanted).items():
        found[schema.fields[number].name] = slices.of_field(
            columns[number], rows.stored[number], tokens, cuts.fields[number]
        )
    return found


def _fit_to_name(column: Column, field: Field, ids: pa.Array) -> list[int]:
    """Return the ids that stand for no person: buckets, and common values of a field of few."""
    if column.is_parsed:
        return slices.wanted_ids(column, ids, MOST_VALUES)
    # Each row that is out of vocabulary may have had a value of its own.
    if field.size - FIRST_VALUE + field.counts[UNKNOWN] > FEW_VALUES:
        return []
    wanted = slices.wanted_ids(column, ids, MOST_VALUES)
    return [number for number in wanted if len(slices.rows_with(ids, [number])) >= RARE_BELOW]


def over_time(split: Dataset, rows: SampledRows, time: str, config: Config) -> list[Slice]:
    """Return the periods of the column `time` in the test rows."""
    cells = HeldOut(split.folder).texts(time, "test", rows.numbers)
    inputs = [c for c in load_columns(split.folder) if c.name == time and c.role == "time"]
    roles = {same_name(column): role for column, role in config.data.columns.items()}
    try:
        rule = inputs[0] if inputs else order_rule(cells, time, roles.get(same_name(time)))
    except UserError as error:  # The model is finished, and must not be lost to a chart.
        logger.warning(f"There are no metrics over time. {error}")
        return []
    if not (found := periods(rule, cells)):
        logger.warning(
            f"There are no metrics over time, as {quoted(time)} holds no time or number."
        )
    return found
