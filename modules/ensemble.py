"""Several copies of a model in one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prectr.modules.interaction import Interaction


class Ensemble(Interaction):
    """Each member reads its own columns of every table, and gives its own part of q.

    So one lookup serves them all, and one linear head over q is the mean of the members' heads.
    """

    def __init__(self, members: Sequence[Interaction]) -> None:
        first, count = members[0], len(members)
        tables = {name: width * count for name, width in first.table_widths.items()}
        super().__init__(first.output_dim * count, tables)
        self.members = nn.ModuleList(members)

    def forward(self, embeddings: Tensor, **more: Tensor) -> Tensor:
        """[B, F, members x D] -> [B, members x Q]."""
        outputs = []
        for number, member in enumerate(self.members):
            own = {name: self._part(table, number) for name, table in more.items()}
            outputs.append(member(self._part(embeddings, number), **own))
        return torch.cat(outputs, dim=1)

    def _part(self, rows: Tensor, number: int) -> Tensor:
        width = rows.shape[2] // len(self.members)
        return rows.narrow(2, number * width, width).contiguous()
