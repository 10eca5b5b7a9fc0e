"""A request's ids are cut into the padded batches that an engine takes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prectr.modules.schema import Schema
from prectr.pipeline.data.encoding.ids import Bags
from prectr.pipeline.serving.server.engines import Engine, Inputs
from prectr.pipeline.serving.server.request_encoder import RequestIds

_BATCH_ROWS = 1024
_BATCH_ITEMS = 1 << 16
"""One long bag pads every row of its batch, which then has fewer rows."""


def scores_of(engine: Engine, ids: RequestIds) -> NDArray[np.float64]:
    """Return [rows, labels] probabilities."""
    parts = list(map(engine, batches(ids, engine.shares_bags)))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def batches(ids: RequestIds, shares_bags: bool) -> Iterator[Inputs]:
    rows = len(ids.single)
    longest = max((int(bag.lengths.max()) for bag in ids.bags), default=1)
    step = max(1, min(_BATCH_ROWS, _BATCH_ITEMS // longest))
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        inputs: list[NDArray[Any]] = [ids.single[start:stop].astype(np.int64)]
        for bag in ids.bags:
            if len(bag.lengths) > 1:
                inputs.append(_padded(bag, start, stop))
            else:
                row = bag.ids.astype(np.int64)[None]
                inputs.append(row if shares_bags else row.repeat(stop - start, 0))
        if ids.dense is not None:
            inputs.append(ids.dense[start:stop])
        yield inputs


def _padded(bag: Bags, start: int, stop: int) -> NDArray[np.int64]:
    first, lengths = int(bag.lengths[:start].sum()), bag.lengths[start:stop]
    return Bags(bag.ids[first : first + int(lengths.sum())], lengths).padded()


def random_ids(schema: Schema, rows: int, shared: bool = False) -> RequestIds:
    """Draw ids to check and warm a model with. The bags are `shared` or of uneven lengths."""
    random = np.random.default_rng(rows)
    sizes = np.array([schema.fields[field].size for field in schema.single_valued], int)
    single = random.integers(sizes, size=(rows, len(sizes))).astype(np.int32)
    lengths = random.integers(1, 4 + rows % 5, size=1 if shared else rows)
    bags = []
    for index, field in enumerate(schema.fields):
        if field.is_jagged:
            sequence = schema.sequences.get(index)
            kept = lengths.clip(max=sequence.length) if sequence else lengths
            bags.append(Bags(random.integers(field.size, size=kept.sum()).astype(np.int32), kept))
    dense = random.random((rows, schema.dense_width), np.float32) if schema.dense_width else None
    return RequestIds(single, bags, dense)
