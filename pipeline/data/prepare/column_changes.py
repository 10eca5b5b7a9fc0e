"""The columns of a warm start, whose data may lack some of its source's and add others.

Every old field keeps its number, and so its weights. New fields follow the old ones.
"""

import logging
from collections.abc import Collection, Iterable, Sequence

from prectr.pipeline.data.encoding.absent import present, staged
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.derived import HistoryColumn
from prectr.pipeline.data.encoding.sequences import SequenceColumn
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import quoted

logger = logging.getLogger(__name__)


def changed(old: Sequence[Column], shared: Collection[str], new: Sequence[Column]) -> list[Column]:
    """Mark the old columns that are not `shared` as absent, and append the new ones.

    A column that comes back is a new one, since the model has learnt to do without it. Its former
    fields give up their name.
    """
    taken = {same_name(column.name) for column in new}
    names = {c.name: f"{c.name}#{n}" for n, c in enumerate(old) if same_name(c.name) in taken}
    lists = (column for column in old if isinstance(column, SequenceColumn | HistoryColumn))
    histories = max((column.history + 1 for column in lists), default=0)
    kept = {*shared, *(c.name for c in present(old) if c.is_derived and c.name not in names)}
    columns = [
        _renamed(column, names).model_copy(update={"is_absent": column.name not in kept})
        for column in old
    ]
    for column in new:
        # A trained encoder of histories has a fixed width, so none gets another member.
        own = {"history": histories + column.history} if isinstance(column, SequenceColumn) else {}
        columns.append(column.model_copy(update={"is_added": True, **own}))
    return columns


def _renamed(column: Column, names: dict[str, str]) -> Column:
    update: dict[str, object] = {"name": names.get(column.name, column.name)}
    if column.second:
        update["second"] = _renamed(column.second, names)
    if isinstance(column, SequenceColumn):
        update["item"] = _renamed(column.item, names)
    if isinstance(column, HistoryColumn) and (stem := column.item.name) in names and column.target:
        update["target"] = column.target.replace(stem, names[stem], 1)
    return column.model_copy(update=update)


def describe(old: Sequence[Column], columns: Sequence[Column], left_out: Sequence[str]) -> None:
    """Log which of the source's columns the data shares and lacks, and which it adds."""
    shared = [column.name for column in staged(columns[: len(old)])]
    groups = {
        "shared with the run to start from": shared,
        "that the data lacks, and the model now does without": [
            column.name for column in staged(old) if column.name not in shared
        ],
        "added": [column.name for column in columns[len(old) :]],
        "left out as before, unless data.columns gives them a role": left_out,
    }
    for what, names in groups.items():
        if names:
            logger.info(f"Columns {what}: {', '.join(map(quoted, names))}.")


def excluded(refused: Iterable[str], seen: Iterable[str], columns: Sequence[Column]) -> list[str]:
    """List what no later run may take for a new input: all that was refused, or seen and unused.

    An absent column may come back, unless it was refused.
    """
    unused = set(map(same_name, seen)) - {same_name(column.name) for column in columns}
    inputs = {same_name(column.name) for column in staged(columns)}
    return sorted(unused.union(map(same_name, refused)) - inputs)
