"""A finetuned model in plain torch: whole tables, the interaction and the click head."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from prectr.modules.interaction import Interaction
from prectr.modules.schema import Schema

MAIN = "embeddings"
"""The name of the main table. An interaction's extra tables have `more_` before their names."""


def table_widths(width: int, interaction: Interaction) -> dict[str, int]:
    """Return the width of the main table and of each extra table, by name."""
    return {MAIN: width} | {
        f"more_{name}": extra for name, extra in interaction.table_widths.items()
    }


class Jagged(NamedTuple):
    """These are a multi-hot field's ids in row order, with the length of each row's bag."""

    ids: Tensor
    lengths: Tensor


Bag = Jagged | Tensor
"""A multi-hot field is either jagged, or a [B, longest bag] tensor that is padded with -1."""


class WholeTable(nn.Module):
    """This table holds the rows of all fields in turn. An int8 row is multiplied by its scale."""

    rows: Tensor
    scales: Tensor | None

    def __init__(self, rows: Tensor, scales: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("rows", rows)
        self.register_buffer("scales", scales)

    def forward(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.rows)
        return rows if self.scales is None else rows * nn.functional.embedding(ids, self.scales)

    def mean(self, bag: Bag, offset: int) -> Tensor:
        """Average the embeddings in each bag of the field whose rows start at `offset`."""
        if isinstance(bag, Jagged):
            return torch.segment_reduce(self(bag.ids + offset), "mean", lengths=bag.lengths)
        real = (bag >= 0).float()[..., None]
        mean: Tensor = (self(bag.clamp(min=0) + offset) * real).sum(1) / real.sum(1)
        return mean


class InferenceModel(nn.Module):
    """This model scores encoded rows, without TorchRec."""

    offsets: Tensor
    order: Tensor
    calibration: Tensor | None
    """The slope and the intercept that correct the head's logits, in float64."""

    def __init__(
        self,
        schema: Schema,
        tables: Mapping[str, WholeTable],
        interaction: Interaction,
        calibration: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("calibration", calibration)
        self.tables = nn.ModuleDict(tables)
        self.interaction = interaction
        self.head = nn.Linear(interaction.output_dim, 1)
        is_bag = torch.tensor([field.is_bag for field in schema.fields])
        offsets = torch.from_numpy(schema.offsets)
        self.bag_offsets: list[int] = offsets[is_bag].tolist()
        self.register_buffer("offsets", offsets[~is_bag], persistent=False)
        self.register_buffer("order", is_bag.argsort(stable=True).argsort(), persistent=False)

    def forward(self, ids: Tensor, *bags: Bag) -> tuple[Tensor, Tensor]:
        """Map [B, one-hot fields] ids and the multi-hot fields to [B] logits and q [B, Q]."""
        main, *extras = (self._look_up(table, ids, bags) for table in self.tables.values())
        q = self.interaction(main, **dict(zip(self.interaction.table_widths, extras, strict=True)))
        logits = self.head(q)[:, 0]
        if self.calibration is not None:  # In float32, a small slope would round logits into ties.
            logits = logits.double() * self.calibration[0] + self.calibration[1]
        return logits, q

    def _look_up(self, table: nn.Module, ids: Tensor, bags: Sequence[Bag]) -> Tensor:
        assert isinstance(table, WholeTable)
        embeddings: Tensor = table(ids + self.offsets)
        if not bags:
            return embeddings
        means = [
            table.mean(bag, offset)[:, None]
            for bag, offset in zip(bags, self.bag_offsets, strict=True)
        ]
        return torch.cat([embeddings, *means], dim=1).index_select(1, self.order)
