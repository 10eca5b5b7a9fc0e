"""The tallies of large fields, in a table with a row for each id, beside their embeddings."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from prectr.modules.side_inputs.key_index import State


class ValueTallies(nn.Module):
    """The whole table, as scoring holds it."""

    layout: Tensor
    """[4, L]: each large field's cross, its place among the fields of one id, its first row and
    its count of rows."""
    tallies: Tensor
    """The coarse [rows, sums, labels] tallies."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.register_buffer("layout", state["layout"])
        self.register_buffer("tallies", state["tallies"])

    def forward(self, ids: Tensor, folds: Tensor | None) -> Tensor:
        """Map [fields of one id, B] ids to [L, B, sums x labels]."""
        return nn.functional.embedding(_rows_of(ids, self.layout), self.tallies.flatten(1))


class ShardedValueTallies(nn.Module):
    """One rank's range of the table's rows, as training holds it.

    These are no TorchRec tables, which would get optimizer state, and whose 16-bit exchange would
    round the counts. Every rank must look up equally many rows.
    """

    layout: Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        self.register_buffer("layout", state["layout"])
        self.views = state["views"]
        """The coarse [own rows, views, sums, labels] tallies: any folds' views, and then that of
        all rows. As a buffer, DistributedDataParallel would replace it by rank 0's."""
        self.exact, self.first = state["tallies"], int(state["first"])
        self.rows = int(state["layout"][3].sum())

    def forward(self, ids: Tensor, folds: Tensor | None) -> Tensor:
        """Map [fields of one id, B] ids to [L, B, sums x labels]. Training rows have folds."""
        self.views = self.views.to(ids.device)
        views, table = self.views.shape[1], self.views.flatten(0, 1).flatten(1)
        cells = _rows_of(ids, self.layout) * views + (views - 1 if folds is None else folds)
        if len(self.views) == self.rows:
            return nn.functional.embedding(cells, table)
        # All sizes are known ahead, so nothing is read back from the device.
        asked = cells.new_empty(dist.get_world_size(), *cells.shape)
        dist.all_gather_into_tensor(asked.flatten(0, 1), cells)
        asked -= self.first * views
        own = asked.clamp(0, len(table) - 1)
        answers = nn.functional.embedding(own, table) * (own == asked)[..., None]
        dist.all_to_all_single(received := torch.empty_like(answers), answers)
        return received.sum(0)


def _rows_of(ids: Tensor, layout: Tensor) -> Tensor:
    return ids.index_select(0, layout[1]) + layout[2, :, None]
