"""A column's rules, applied to many cells at once.

Each step only finds the cells whose result is plain, or those that must share one. The rules in
`Column` decide all others.
"""

from hashlib import md5
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from prectr.pipeline.data.encoding.columns import AROUND_ITEMS, UNREADABLE, Column, check_bag
from prectr.pipeline.data.values import numbers, spellings, times
from prectr.pipeline.data.values.arrays import (
    TEXT,
    as_mask,
    content_of,
    is_moment,
    matching,
    replaced,
    texts_of,
)
from prectr.pipeline.data.values.numbers import Numbers
from prectr.pipeline.data.values.text import LIST_MARK

Indices = NDArray[np.integer]

_BOOLEANS = pa.array(spellings.BOOLEANS, TEXT)
_INITIALS = "".join(word[0] for word in spellings.BOOLEANS).encode()
_HARMLESS_BYTES = bytes(set(range(256)).difference(spellings.VARIANT_BYTES, _INITIALS))


class Tokens(NamedTuple):
    """The tokens of some cells, without most of their repeats."""

    fields: list[pa.Array]
    """An array of tokens for each field, all equally long."""
    places: Indices
    """The place in those arrays of each cell, or of each value of each bag in turn."""
    lengths: Indices | None = None
    """Each bag's number of values."""
    parsed: Numbers | None = None
    """Each cell's number or time, or NaN."""
    counts: NDArray[np.int64] | None = None
    """Each sequence's number of items, before any were cut."""
    has_unreadable: bool = False
    """Whether some cells are unreadable although none is parsed as one number."""

    def unreadable(self) -> NDArray[np.bool_] | None:
        """Return which cells are not the number or time that they should be, or None if none."""
        if self.parsed is None and not self.has_unreadable:
            return None
        if not (bad := as_mask(pc.equal(self.fields[0], UNREADABLE))).any():
            return None
        return bad[self.places]


def tokenise(column: Column, cells: pa.Array) -> Tokens:
    """Return the tokens of a column's distinct cells."""
    if column.is_parsed:
        return _parsed_tokens(column, cells)
    if column.role == "bag":
        return _bag_tokens(column, cells)
    cells = texts_of(cells)
    content = content_of(cells)
    if b"\\" in content and column.null_text:
        cells = pc.if_else(pc.equal(cells, column.null_text), None, cells)
    if LIST_MARK.encode() in content:
        cells = replaced(cells, as_mask(pc.starts_with(cells, LIST_MARK)), column.single)
    return Tokens([_hashed(column, spelt_all(column, cells))], np.arange(len(cells)))


def spelt_all(column: Column, texts: pa.Array) -> pa.Array:
    """Return `Column.spelt` of each text."""
    texts = texts_of(texts)
    if column.flag:
        return replaced(texts, as_mask(texts.is_valid()), column.spelt)
    variant = np.zeros(len(texts), np.bool_)
    if telling := content_of(texts).translate(None, _HARMLESS_BYTES):
        are_initials = not telling.translate(None, _INITIALS)
        variant = (
            as_mask(pc.is_in(texts, _BOOLEANS))
            if are_initials
            else matching(texts, spellings.VARIANT)
        )
    if column.width:
        short = as_mask(pc.less(pc.binary_length(texts), column.width))
        variant = variant | (short & as_mask(pc.ascii_is_decimal(texts)) if short.any() else short)
    return replaced(texts, variant, column.spelt)


def _hashed(column: Column, texts: pa.Array) -> pa.Array:
    """Return `Column.hashed` of each text."""
    if not column.hash_size:
        return texts
    encoded = texts.fill_null("").cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    digests = b"".join([md5(text, usedforsecurity=False).digest() for text in encoded])
    buckets = np.frombuffer(digests, "<u8")[1::2] % np.uint64(column.hash_size)
    return pa.array(buckets, mask=as_mask(texts.is_null())).cast(TEXT)


def split_all(column: Column, cells: pa.Array) -> pa.Array:
    """Return `Column.items` of each cell."""
    cells = texts_of(cells).fill_null(LIST_MARK)
    cells = replaced(cells, as_mask(pc.starts_with(cells, "[")), column.unbracketed)
    marked = as_mask(pc.starts_with(cells, LIST_MARK))
    typed = pc.split_pattern(cells.filter(marked), LIST_MARK)
    lists = pa.concat_arrays([typed, pc.split_pattern(cells.filter(~marked), column.separator)])
    order = np.r_[np.flatnonzero(marked), np.flatnonzero(~marked)]
    return lists if (np.diff(order) > 0).all() else lists.take(order.argsort())


def _bag_tokens(column: Column, cells: pa.Array) -> Tokens:
    lists = split_all(column, cells)
    items = lists.flatten().dictionary_encode()
    texts = pc.utf8_trim(items.dictionary, AROUND_ITEMS)
    places, bags = items.indices.to_numpy(), pc.list_parent_indices(lists).to_numpy()
    filled = ~as_mask(pc.is_in(texts, pa.array(["", column.null_text], TEXT)))[places]
    places, bags = places[filled], bags[filled]
    lengths = np.bincount(bags, minlength=len(cells))
    check_bag(lengths.max(initial=0))
    tokens = _hashed(column, spelt_all(column, texts))
    order = pc.sort_indices(tokens).to_numpy().astype(np.int64)
    # One sort orders every bag, by a key of its number and then of its token's rank. The rank
    # after the last is the missing value's.
    size = len(tokens) + 1
    keys = np.r_[
        bags * size + order.argsort()[places], np.flatnonzero(lengths == 0) * size + size - 1
    ]
    keys.sort()
    ranked = pa.concat_arrays([tokens.take(order), pa.nulls(1, TEXT)])
    return Tokens([ranked], keys % size, np.maximum(lengths, 1))


def parse_all(column: Column, cells: pa.Array) -> Numbers:
    """Return `Column.parse` of each cell."""
    cells = cells if column.reads_typed(cells.type) else texts_of(cells)
    if is_moment(cells.type):
        parsed = times.from_typed(cells)
    elif column.role != "time":
        parsed = numbers.read_plain(cells, "," if column.decimal_comma else ".")
    elif column.time_format in times.COUNTED:
        parsed = column.from_count(numbers.read_plain(cells))
    else:
        parsed = column.time_reader.read_alike(cells)
    rest = np.flatnonzero(np.isnan(parsed))
    parsed[rest] = list(map(column.parse, texts_of(cells.take(rest)).to_pylist()))
    return parsed


def _parsed_tokens(column: Column, cells: pa.Array) -> Tokens:
    """Group the cells that must have the same tokens, and apply the rule to one of each group."""
    parsed = parse_all(column, cells)
    if column.role == "number":
        keys = np.searchsorted(column.edges, parsed, "right").astype(np.float64)
    elif column.role == "time":
        keys = np.floor(np.floor(parsed) / 3600)
    else:
        squares = np.log(np.maximum(parsed, 2)) ** 2
        # NumPy's logarithm may differ from Python's in its last digit, which tells near an edge.
        with np.errstate(invalid="ignore"):
            clear = np.abs(squares - np.rint(squares)) > 1e-6
        keys = np.floor(np.where(parsed > 2, np.where(clear, squares, np.nan), parsed))
    alone = np.isnan(parsed) | np.isnan(keys)
    groups = pa.array(keys[~alone]).dictionary_encode()
    places = np.empty(len(cells), np.int64)
    places[~alone] = groups.indices.to_numpy()
    places[alone] = len(groups.dictionary) + np.arange(alone.sum())
    chosen = np.empty(len(groups.dictionary) + alone.sum(), np.int64)
    chosen[places] = np.arange(len(cells))
    texts = texts_of(cells.take(pa.array(chosen, mask=~np.isnan(parsed[chosen])))).to_pylist()
    found = list(map(column.parsed_tokens, texts, parsed[chosen].tolist()))
    fields = [pa.array([row[i] for row in found], TEXT) for i in range(len(column.own_fields))]
    return Tokens(fields, places, parsed=parsed)
