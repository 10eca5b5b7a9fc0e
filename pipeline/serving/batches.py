"""Cutting ids into batches of a bounded number of bytes. A bag of one row stands for all rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import Schema
from prectr.pipeline.data.encoding.ids import Bags, Ids

_LIMITS = {"cpu": (1024, 64 << 20), "cuda": (8192, 2 << 30)}
"""The rows and the bytes of a batch."""


class Footprint(NamedTuple):
    """The bytes that scoring takes for each row, and for each item of a bag."""

    row: int = 0
    item: int = 0


def batches(ids: Ids, footprint: Footprint, device: str = "cpu") -> Iterator[Ids]:
    most_rows, room = _LIMITS[device]
    items = sum(int(bag.lengths.max()) for part in (ids, *ids.sources) for bag in part.bags)
    step = max(1, min(most_rows, room // (1 + footprint.row + items * footprint.item)))
    if ids.rows <= step:
        yield ids
        return
    for own, *sources in zip(*(_cut(part, step) for part in (ids, *ids.sources)), strict=True):
        yield own._replace(sources=tuple(sources))


def _cut(ids: Ids, step: int) -> Iterator[Ids]:
    offsets = [np.r_[0, bag.lengths.cumsum()] for bag in ids.bags]
    for start in range(0, ids.rows, step):
        rows = slice(start, stop := min(start + step, ids.rows))
        bags = [
            Bags(bag.ids[at[start] : at[stop]], bag.lengths[rows]) if len(at) > 2 else bag
            for bag, at in zip(ids.bags, offsets, strict=True)
        ]
        yield Ids(ids.single[:, rows], bags, None if ids.dense is None else ids.dense[rows])


def padded(ids: Ids, shares_bags: bool = True) -> list[NDArray[Any]]:
    """Return the inputs of a graph: the ids, each bag filled up with -1, and any floats."""
    inputs: list[NDArray[Any]] = [ids.single.T.astype(np.int64, order="C")]
    for bag in ids.bags:
        rows = bag.padded() if len(bag.lengths) > 1 else bag.ids.astype(bag.wide_type)[None]
        inputs.append(rows if shares_bags else rows.repeat(ids.rows // len(rows), 0))
    inputs += [] if ids.dense is None else [ids.dense]
    return inputs + [part for source in ids.sources for part in padded(source, shares_bags)]


def input_names(schema: Schema) -> list[str]:
    bags = (key for key, field in zip(schema.keys, schema.fields, strict=True) if field.is_jagged)
    others = (f"source{n}_{name}" for n, of in schema.sources.items() for name in input_names(of))
    floats = ["gaps"] * bool(schema.events) + ["dense"] * bool(schema.dense_width)
    return ["ids", *bags, *floats, *others]


def random_ids(schema: Schema, rows: int, shared: bool = False) -> Ids:
    """Draw ids to check and warm a model with. The bags are `shared` or of uneven lengths."""
    random = np.random.default_rng(rows)
    sizes = np.array([schema.fields[field].size for field in schema.single_valued], int)
    single = random.integers(sizes, size=(rows, len(sizes))).astype(np.int32)
    lengths = 4 - np.arange(1 if shared else rows) % 4
    bags = []
    for index, field in enumerate(schema.fields):
        if field.is_jagged:
            sequence = schema.sequences.get(index)
            kept = lengths.clip(max=sequence.length) if sequence else lengths + rows % 5
            bags.append(Bags(random.integers(field.size, size=kept.sum()).astype(np.int32), kept))
    for field in list(schema.events.values())[:1]:
        kept = lengths.clip(max=field.length)
        bags.append(Bags(random.random(kept.sum(), np.float32), kept))
    dense = random.random((rows, schema.dense_width), np.float32) if schema.dense_width else None
    sources = tuple(random_ids(source, rows, shared) for source in schema.sources.values())
    return Ids(single.T, bags, dense, sources=sources)
