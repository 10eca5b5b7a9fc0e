"""Each rank's range of the large fields' tallies: reading it, and moving rows between ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prectr.modules.side_inputs.key_index import State
from prectr.modules.side_inputs.layer import SideInputs
from prectr.modules.side_inputs.rare_bands import coarse_values
from prectr.modules.side_inputs.value_tallies import ShardedValueTallies
from prectr.pipeline.checkpoint.local_shards import Shard
from prectr.pipeline.checkpoint.state_names import VALUE_TALLIES
from prectr.pipeline.checkpoint.tensor_files import TensorIndex, read_rows
from prectr.pipeline.data.encoding.id_map import IdMap
from prectr.pipeline.distributed.group import RankGroup

BLOCK_ROWS = 1 << 15
_READ_ROWS = 1 << 22


def _bounds(rows: int, ranks: RankGroup) -> NDArray[np.int64]:
    return np.arange(ranks.size + 1) * rows // ranks.size


def own_rows(rows: int, ranks: RankGroup) -> range:
    return range(*_bounds(rows, ranks)[ranks.rank :][:2])


def dealt(
    places: NDArray[np.int64], records: NDArray[np.float64], rows: int, ranks: RankGroup
) -> NDArray[np.float64]:
    """Send each record to the rank that has its place among the `rows`. Places must be sorted."""
    counts = np.diff(places.searchsorted(_bounds(rows, ranks)))
    return np.asarray(ranks.exchange(records.astype(np.float64), counts.tolist()))


def shard_state(layout: Tensor, exact: Tensor, views: Tensor, ranks: RankGroup) -> State:
    """Return the state of `ShardedValueTallies`, by its names within the statistics."""
    first = torch.tensor(own_rows(int(layout[3].sum()), ranks).start)
    state = {"layout": layout, "tallies": exact, "views": views, "first": first}
    return {f"values.{name}": tensor for name, tensor in state.items()}


def exact_tallies(side_inputs: SideInputs | None) -> list[Shard]:
    """Return what this rank adds to a model's weights, beside their state dict."""
    values = side_inputs and side_inputs.statistics and side_inputs.statistics.values
    if not isinstance(values, ShardedValueTallies):
        return []
    shape = values.rows, *values.exact.shape[1:]
    return [Shard(VALUE_TALLIES, values.exact, values.first, shape, False)]


def read_shard(
    folder: str, weights: TensorIndex, statistics: State, maps: Sequence[IdMap], ranks: RankGroup
) -> State:
    """Read this rank's rows. Any maps, one for each field of one id, give them their new ids."""
    old = statistics["values.layout"]
    layout = old.clone()
    if maps:
        layout[3] = torch.tensor([maps[field].new_size for field in old[1].tolist()])
        layout[2] = layout[3].cumsum(0) - layout[3]
    own = own_rows(int(layout[3].sum()), ranks)
    exact = torch.zeros(len(own), *weights.tensors[VALUE_TALLIES].shape[1:])

    def read(first: int, count: int) -> Tensor:
        return read_rows(folder, weights, VALUE_TALLIES, first, count)

    def fill() -> None:
        if not maps:
            exact.copy_(read(own.start, len(own)))
            return
        for was, (_, field, start, size) in zip(old[2].tolist(), layout.T.tolist(), strict=True):
            low, high = max(0, own.start - start), min(size, own.stop - start)
            for old_ids, new_ids in maps[field].blocks(low, high, _READ_ROWS) if low < high else ():
                first, last = old_ids[[0, -1]].tolist()
                block = read(was + first, last + 1 - first)
                exact[new_ids + start - own.start] = block[old_ids - first]

    ranks.on_all_ranks(fill)
    views = [coarse_values(block, statistics["rates"]) for block in exact.split(BLOCK_ROWS)]
    return shard_state(layout, exact, torch.cat(views)[:, None], ranks)
