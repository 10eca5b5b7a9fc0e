"""Cutting rows into named slices, by the values of a field or the cells of a column."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prectr.modules.schema import FIRST_VALUE, MISSING, UNKNOWN
from prectr.pipeline.data.encoding.columns import UNREADABLE, Column
from prectr.pipeline.data.encoding.vocabulary import flat
from prectr.pipeline.data.roles.buckets import JUST_ABOVE_ZERO

RANGES = 10
EMPTY, OUT_OF_VOCABULARY, OTHERS = "(empty)", "(out of vocabulary)", "(all others)"
_VALUES_OF_A_TIME_PART = 31

Places = NDArray[np.intp]


class Slice(NamedTuple):
    name: str
    rows: Places


def wanted_ids(column: Column, ids: pa.Array, most: int) -> list[int]:
    """Return the ids that get a name. These are the `most` commonest, unless they have an order."""
    values = flat(ids).to_numpy()
    distinct, counts = np.unique(values[values >= FIRST_VALUE], return_counts=True)
    if column.role == "number":
        most = len(distinct)
    elif column.role == "time":
        most = _VALUES_OF_A_TIME_PART
    wanted: list[int] = distinct[np.argsort(-counts, kind="stable")[:most]].tolist()
    return wanted


def rows_with(ids: pa.Array, chosen: Sequence[int], invert: bool = False) -> Places:
    """Return the rows that hold one of the chosen ids. A list may hold several."""
    lengths = ids.value_lengths().to_numpy() if pa.types.is_nested(ids.type) else 1
    owners = np.arange(len(ids)).repeat(lengths)
    return np.unique(owners[np.isin(flat(ids).to_numpy(), chosen, invert=invert)])


def of_field(
    column: Column, ids: pa.Array, tokens: Mapping[int, str | None], is_asked: bool
) -> list[Slice]:
    """Slice by a field's ids, given the `tokens` of its `wanted_ids`."""
    named = [
        *_named(column, tokens, flat(ids).to_numpy(), is_asked),
        (EMPTY, [MISSING]),
        (OUT_OF_VOCABULARY, [UNKNOWN]),
    ]
    slices = [Slice(name, rows_with(ids, chosen)) for name, chosen in named]
    listed = [number for _, chosen in named for number in chosen]
    slices.append(Slice(OTHERS, rows_with(ids, listed, invert=True)))
    return [part for part in slices if len(part.rows)]


def _named(
    column: Column, tokens: Mapping[int, str | None], values: NDArray[np.int32], is_asked: bool
) -> Iterator[tuple[str, list[int]]]:
    """Yield each slice's name with its ids."""
    if not column.is_parsed:
        for number, token in tokens.items():
            yield f"(hash bucket {number - FIRST_VALUE})" if token is None else token, [number]
        return
    words = {n: token for n, token in tokens.items() if token and token.startswith(UNREADABLE)}
    ordered = sorted((int(token), n) for n, token in tokens.items() if token and n not in words)
    if column.role == "number" and ordered:
        buckets, numbers = np.array(ordered).T
        # An edge is some row's value, and a long one may be a person's number.
        edges = [-np.inf, *(column.edges if is_asked else map(_shortened, column.edges)), np.inf]
        for run in even_runs(np.bincount(values)[numbers], RANGES):
            low, high = edges[buckets[run][0]], edges[buckets[run][-1] + 1]
            yield _between(low, high), numbers[run].tolist()
    else:
        prefix = "log bucket " if column.role == "log" else ""
        yield from ((f"{prefix}{value}", [number]) for value, number in ordered)
    for number, word in words.items():
        if is_asked or word == UNREADABLE:
            yield word.removeprefix(UNREADABLE) or "(unreadable)", [number]


def _shortened(edge: float) -> float:
    return float(f"{edge:.6g}") if abs(edge) >= 1e6 else edge


def even_runs(counts: NDArray[np.intp], most: int) -> list[Places]:
    """Cut the places of ordered values into at most so many runs of about equally many rows."""
    places = np.arange(len(counts))
    if len(counts) <= most:
        return list(places[:, None])
    runs = (counts.cumsum() - counts / 2) * most // counts.sum()
    return np.split(places, np.flatnonzero(np.diff(runs)) + 1)


def number_text(number: float) -> str:
    return f"{number:.0f}" if 1e6 <= abs(number) < 1e20 else f"{number:.6g}"


def _between(low: float, high: float) -> str:
    """Name a range as an interval, such as [18, 25), or by its one value."""
    (start, is_after), (stop, is_closed) = _bound(low), _bound(high)
    return start if start == stop else f"{'[('[is_after]}{start}, {stop}{')]'[is_closed]}"


def _bound(edge: float) -> tuple[str, bool]:
    """Write an edge, and tell whether it lies just above the number that is written."""
    if 0 < edge <= JUST_ABOVE_ZERO:
        return "0", True
    text = number_text(edge)
    return text, edge == -np.inf or 0 < edge - float(text) <= abs(edge) * 1e-7


def of_cells(cells: pa.Array, most: int) -> list[Slice]:
    """Slice by a column's text, of which the `most` commonest values get a slice each."""
    encoded = cells.dictionary_encode()
    codes = encoded.indices.fill_null(-1).to_numpy()
    commonest = np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[:most].tolist()
    masks = [(encoded.dictionary[code].as_py(), codes == code) for code in commonest]
    masks += [(EMPTY, codes < 0), (OTHERS, ~np.isin(codes, [-1, *commonest]))]
    return [Slice(name, np.flatnonzero(mask)) for name, mask in masks if mask.any()]
