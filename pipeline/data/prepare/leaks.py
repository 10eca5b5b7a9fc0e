"""Refusing a column that gives the label away."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.schema import MISSING, UNKNOWN
from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.ids import Bags, Ids
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.prepare import leak_signs as signs
from prectr.pipeline.data.targets import label_matrix
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError, quoted

_ROWS_OF_A_CLASS = 200
_MOST_GROUPS, _MOST_BYTES = 32, 1 << 27
_BLANKS = ("0", "-1", "-", "false", "no", "n", "none", "null", "nan", "na", "n/a", "unknown")

Labels = NDArray[np.int8]


def refuse_leaks(
    encoder: Encoder, train: Dataset, labels: Sequence[str], with_role: Collection[str]
) -> None:
    """Refuse the columns that tell a label, but for those that the user gave a role."""
    vouched = set(map(same_name, with_role))
    if vouched.issuperset(map(same_name, encoder.names)):
        return
    ids, targets = _sample(replace(train, schema=replace(train.schema, labels=tuple(labels))))
    found: dict[str, str] = {}
    for column, vocabulary, values, floats in _by_column(encoder, ids):
        for label, target in zip(labels, targets.T, strict=True):
            if column.is_absent or column.is_derived:
                break
            if same_name(column.name) in vouched or column.name in found:
                break
            if sign := next(filter(None, _signs(column, vocabulary, values, floats, target)), None):
                found[column.name] = f"gives the label {quoted(label)} away: {sign}"
    if found:
        leaking = [column for column in encoder.columns if column.name in found]
        raise _refusal(leaking, found[leaking[0].name])


def _refusal(columns: Sequence[Column], cause: str) -> UserError:
    first, *others = (quoted(column.name) for column in columns)
    likewise = f" So {'do' if others[1:] else 'does'} {', '.join(others)}." if others else ""
    roles = " ".join(f"data.columns.{column.name}={column.role}" for column in columns)
    return UserError(
        f"Column {first} {cause}.{likewise} If a column is known only after the click, train a new"
        " model with data.drop naming it. If it is known when rows are scored, give it a role:"
        f" {roles}"
    )


def _sample(train: Dataset) -> tuple[Ids, Labels]:
    """Read the first rows, which are a random sample. A rare class takes more of them."""
    parts, size, classes = [], 0, np.zeros((2, 1), np.int64)
    for group in train.groups[:_MOST_GROUPS]:
        parts.append(train.read(group, extra_targets=True))
        size += parts[-1].nbytes
        classes = classes + [(label_matrix(parts[-1]) == value).sum(0) for value in (0, 1)]
        if classes.min() >= _ROWS_OF_A_CLASS or size > _MOST_BYTES:
            break
    rows, schema = pa.concat_batches(parts), train.schema
    inputs = rows.columns[: len(schema.fields) + bool(schema.dense_width)]
    return Ids.from_columns(inputs), label_matrix(rows)


def _by_column(
    encoder: Encoder, ids: Ids
) -> Iterator[tuple[Column, Vocabulary, Bags | NDArray[np.int64], NDArray[np.float32] | None]]:
    """Yield each column's ids and any floats. The ids of a time's parts are joined into one."""
    fields, single, bags, start = iter(encoder.schema.fields), iter(ids.single), iter(ids.bags), 0
    for column, vocabularies in zip(encoder.columns, encoder.by_column, strict=True):
        parts = [next(fields) for _ in column.field_names]
        if parts[0].is_jagged:
            yield column, vocabularies[0], next(bags), None
            continue
        joined = np.ravel_multi_index([next(single) for _ in parts], [p.size for p in parts])
        span = slice(start, start := start + parts[0].dense_width)
        floats = ids.dense[:, span] if ids.dense is not None and parts[0].dense_width else None
        yield column, vocabularies[0], np.asarray(joined), floats


def _signs(
    column: Column,
    vocabulary: Vocabulary,
    ids: Bags | NDArray[np.int64],
    floats: NDArray[np.float32] | None,
    target: Labels,
) -> Iterator[str | None]:
    """Look at the column in each way that could show a leak."""
    labelled = target >= 0
    clicked = target[labelled] > 0
    if clicked.all() or not clicked.any():
        return

    def is_blank(number: int) -> bool:
        if column.is_parsed or number == MISSING:
            return True
        words = {spell(word) for word in _BLANKS for spell in (str.lower, str.title, str.upper)}
        tokens = pa.array(map(column.hashed, [*words, *column.flag[:1]]), pa.large_string())
        return number != UNKNOWN and number in vocabulary.ids_of(tokens)

    if isinstance(ids, Bags):
        owners, ends = np.arange(len(target)).repeat(ids.lengths), ids.lengths.cumsum()
        lengths = np.where((ids.lengths == 1) & (ids.ids[ends - 1] == MISSING), 0, ids.lengths)
        yield signs.in_numbers(lengths[labelled], clicked, "its length")
        yield signs.in_lists(ids.ids, owners, target)
        yield signs.in_ids(ids.ids[ends - 1][labelled], clicked, is_blank, "its last value")
        return
    yield signs.in_ids(ids[labelled], clicked, is_blank)
    if floats is not None and column.role == "vector":
        # The floats are standardised, so this is the one whose classes differ most.
        telling = np.abs((clicked - clicked.mean()).astype(np.float32) @ floats[labelled]).argmax()
        yield signs.in_numbers(floats[labelled, telling], clicked, f"its number {telling + 1}")
    elif floats is not None:  # A bucket's id and a position within it keep the numbers' order.
        yield signs.in_numbers((ids + floats[:, 0] / 2)[labelled], clicked)
