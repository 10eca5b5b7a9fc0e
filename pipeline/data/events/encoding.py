"""The form in which events are stored and counted, whether they come from a log or from lists.

A list's column holds keys. A known value's key is its id. A value that is out of vocabulary has a
negative hash, so that a row's new item is still counted among the user's events.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.modules.schema import UNKNOWN
from prectr.pipeline.data.encoding.columns import AROUND_ITEMS, BLANKS, Column
from prectr.pipeline.data.encoding.derived import HistoryColumn
from prectr.pipeline.data.encoding.encoder import Encoder, owners
from prectr.pipeline.data.encoding.tokens import parse_all, tokenise
from prectr.pipeline.data.events.histories import TIME, key_name, outcome_name
from prectr.pipeline.data.prepare.labels import Labels
from prectr.pipeline.data.prepare.splits.keys import text_keys
from prectr.pipeline.data.values.arrays import TEXT, distinct, texts_of
from prectr.pipeline.data.values.cells import Cells
from prectr.pipeline.data.values.numbers import Numbers
from prectr.pipeline.errors import quoted

Keys = NDArray[np.int32]

_BLANKS = pa.array(["", *BLANKS], TEXT)
_OUTCOMES = {1: 1, 0: -1, None: 0}


def distinct_items(values: pa.Array) -> tuple[NDArray[np.integer], pa.Array]:
    """Return each value's place among some texts, in which any word for a gap is null."""
    places, texts = distinct(values)
    texts = pc.utf8_trim(texts_of(texts), AROUND_ITEMS)
    return places.to_numpy(), pc.if_else(pc.is_in(pc.ascii_lower(texts), _BLANKS), None, texts)


def times_of(order: Column, values: pa.Array) -> Numbers:
    """Return the values of `--order` as numbers, with NaN for one that cannot be read."""
    places, texts = distinct_items(values)
    times = parse_all(order, texts)
    return np.where(np.isfinite(times), times, np.nan).take(places)


def history_columns(columns: Sequence[Column]) -> dict[int, HistoryColumn]:
    """Return the lists, by the numbers of their fields."""
    return {n: c for n, c in enumerate(owners(columns)) if isinstance(c, HistoryColumn)}


def encoded_events(
    encoder: Encoder, values: Mapping[int, pa.Array], times: Numbers, place: str
) -> pa.RecordBatch:
    """Encode events, which have these values in each present list, by the number of its field."""
    found: dict[str, NDArray[Any]] = {TIME: times}
    for number, column in history_columns(encoder.columns).items():
        places, texts = distinct_items(values.get(number, pa.nulls(len(times), TEXT)))
        tokens = tokenise(column.item, texts)
        keys = _keys(
            column.item, encoder.vocabularies[number].ids_of(tokens.fields[0]), tokens.fields[0]
        )
        found[key_name(number)] = keys[tokens.places][places]
        if column.positive is not None:
            where = f"{place}, column {quoted(column.name)}"
            labels = Labels(column.positive).parse(texts.to_pylist(), lambda _: where)  # noqa: B023
            found[outcome_name(number)] = np.array([_OUTCOMES[n] for n in labels], np.int8)[places]
    return pa.record_batch(found)


def own_keys(
    encoder: Encoder, cells: Sequence[Cells], ids: Mapping[int, NDArray[np.int32]]
) -> dict[int, Keys]:
    """Return the rows' keys for each list that has a target, or 0 where their id is the key.

    `cells` has those of each column, and `ids` those of each field. One cell may stand for all.
    """
    schema = encoder.schema
    by_field = [
        own for column, own in zip(encoder.columns, cells, strict=True) for _ in column.field_names
    ]
    found = {}
    for number, column in history_columns(encoder.columns).items():
        if (target := schema.events[number].target) is None:
            continue
        found[number] = np.zeros(len(ids[target]), np.int32)
        if len(rows := np.flatnonzero(ids[target] == UNKNOWN)) and not column.item.is_parsed:
            own = by_field[target]
            texts = pa.array(own, TEXT) if isinstance(own, list) else own
            tokens = tokenise(column.item, texts_of(texts.take(rows % len(texts)))).fields[0]
            found[number][rows] = _keys(column.item, ids[target][rows], tokens)
    return found


def _keys(item: Column, ids: NDArray[np.int32], tokens: pa.Array) -> Keys:
    if item.is_parsed or not len(unknown := np.flatnonzero(ids == UNKNOWN)):
        return ids
    keys = ids.astype(np.int32)
    keys[unknown] = ~(text_keys(tokens.take(unknown)) >> np.uint64(33)).astype(np.int32)
    return keys
