"""MAP's corruption layers (Lin et al., 2023, sections 3.2.1 and 3.3.1).

They have no parameters, so TorchRec's pipeline runs them a step ahead, with the exchange of ids.
Ids count from the start of the field that holds them. A feature of another field is therefore an id
outside the field's range, which `SharedNumbering` turns into the right row.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from prectr.modules.batch import Batch
from prectr.modules.errors import Unsuitable
from prectr.modules.pretraining import bags
from prectr.modules.pretraining.sampling import Draws, FeatureSampler
from prectr.modules.schema import Schema
from prectr.modules.settings import Settings

if TYPE_CHECKING:
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

Strategy = Literal["field_frequency", "field_uniform", "global_frequency", "global_uniform"]


def count_of(fields: int, ratio: float) -> int:
    """Return the number of fields to corrupt: floor(F x ratio), and at least one."""
    return max(1, int(fields * ratio + 1e-9))  # 100 x 0.29 is 28.999... in floating point


def corrupted_fields(schema: Schema, ratio: float) -> int:
    """Return m, the fields of a row to corrupt. It is a share of those whose kind allows it."""
    if not (candidates := sum(field.is_corrupted for field in schema.fields)):
        raise Unsuitable("it corrupts fields, and the data has only vectors, which it cannot")
    return count_of(candidates, ratio)


def bags_of(fields: Tensor) -> Tensor:
    """Return the numbers of the bags of each row's [B, m] fields."""
    return fields * len(fields) + torch.arange(len(fields), device=fields.device)[:, None]


class Corruption(nn.Module):
    """Pick distinct fields of each row to corrupt."""

    class Config(Settings):
        corrupt_ratio: float = Field(0.3, gt=0, lt=1)
        """The share of a row's fields to corrupt, rounded down, and at least one."""

    spared: Tensor

    def __init__(self, schema: Schema, ratio: float, uniform: bool = False) -> None:
        super().__init__()
        self.fields, self.ratio = len(schema.fields), ratio
        self.count = corrupted_fields(schema, ratio)
        spared = [not field.is_corrupted for field in schema.fields]
        self.spares = any(spared)
        self.register_buffer("spared", torch.tensor(spared), persistent=False)
        self.sampler = FeatureSampler(schema, uniform)

    def pick(self, draws: Draws, lacking: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the [B, m] numbers of the picked fields.

        A row that is `lacking` fields has the ratio of its others corrupted. So then a [B, m] mask
        tells which of the picks hold.
        """
        lots = draws.per_row(self.fields)
        if lacking is None:
            lots = lots.masked_fill(self.spared, -1) if self.spares else lots
            return lots.topk(self.count).indices, None
        # There is nothing to draw from a field that only held-out rows have.
        spared = lacking | self.spared | (self.sampler.totals == 0)
        best, fields = lots.masked_fill(spared, -1).topk(self.count)
        wanted = ((~spared).sum(1, keepdim=True).double() * self.ratio + 1e-9).floor().clamp(min=1)
        return fields, (torch.arange(self.count, device=lots.device) < wanted) & (best >= 0)

    def mark(self, fields: Tensor, marks: Tensor) -> Tensor:
        """Spread [B, m] marks over [B, F], with false in the fields that were not picked."""
        return marks.new_zeros(len(fields), self.fields).scatter(1, fields, marks)


class FeatureReplacement(Corruption):
    """Draw each value of the picked fields anew. A bag keeps its length."""

    def __init__(self, schema: Schema, ratio: float, strategy: Strategy) -> None:
        super().__init__(schema, ratio, uniform=strategy.endswith("uniform"))
        self.is_global = strategy.startswith("global")
        self.features = schema.features

    def forward(self, batch: Batch) -> Batch:
        draws = Draws(batch, "replace")
        replacing = self._in_bags if bags.is_jagged(batch.features) else self._single_ids
        values, replaced = replacing(batch.features, *self.pick(draws, batch.lacking), draws)
        features = bags.with_values(batch.features, values)
        return replace(batch, features=features, targets={"replaced": replaced})

    def _draw(self, homes: Tensor, uniform: Tensor) -> Tensor:
        if self.is_global:
            return self.sampler.anywhere(uniform) - self.sampler.offsets[homes]
        return self.sampler.within(homes, uniform)

    def _single_ids(
        self, features: KeyedJaggedTensor, fields: Tensor, holds: Tensor | None, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        """Return what `_in_bags` does, for bags of one id each."""
        old = features.values().view(self.fields, -1)
        drawn = self._draw(fields, draws.per_row(self.count))
        if holds is not None:
            drawn = drawn.where(holds, old.T.gather(1, fields))
        new = old.scatter(0, fields.T, drawn.T)
        return new.view(-1), (new != old).T

    def _in_bags(
        self, features: KeyedJaggedTensor, fields: Tensor, holds: Tensor | None, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        """Return the new values, and a [B, F] mask of the bags that changed."""
        owner, place, position = bags.members(features, bags_of(fields).flatten())
        # Two numbers give a bag of any length pairwise independent draws, on any rank count.
        start, stride = (draws.per_row(self.count).flatten()[owner] for _ in range(2))
        new = self._draw(fields.flatten()[owner], (start + place * stride).frac())
        values = features.values()
        if holds is not None:
            new = new.where(holds.flatten()[owner], values[position])
        # A draw can equal the original, and then nothing was replaced.
        changed = self._differ(values[position], new, owner, fields.numel())
        return values.index_put((position,), new), self.mark(fields, changed.view_as(fields))

    def _differ(self, old: Tensor, new: Tensor, owner: Tensor, count: int) -> Tensor:
        """Tell for each bag whether it changed, whatever the order of its ids."""
        if len(owner) == count:
            return old != new
        old, new = ((ids + owner * 2 * self.features).sort().values for ids in (old, new))
        return owner.new_zeros(count).index_add(0, owner, (old != new).long()) > 0


class FeatureMasking(Corruption):
    """Mask the picked fields. A bag's target is one of its ids, chosen at random."""

    def forward(self, batch: Batch) -> Batch:
        draws, features = Draws(batch, "mask"), batch.features
        fields, holds = self.pick(draws, batch.lacking)
        if bags.is_jagged(features):
            picked = bags_of(fields)
            place = (draws.per_row(self.count) * features.lengths()[picked]).long()
            true = features.values()[features.offsets()[picked] + place]
        else:
            true = features.values().view(self.fields, -1).T.gather(1, fields)
        true = true + self.sampler.offsets[fields]
        targets = {"fields": fields, "true": true} | ({} if holds is None else {"holds": holds})
        marks = torch.ones_like(fields, dtype=torch.bool) if holds is None else holds
        return replace(batch, masked=self.mark(fields, marks), targets=targets)


class SharedNumbering(nn.Module):
    """Corrupt a batch, and then number all fields' ids as rows of one table."""

    offsets: Tensor

    def __init__(self, schema: Schema, corruption: nn.Module) -> None:
        super().__init__()
        self.corruption = corruption
        self.register_buffer("offsets", torch.from_numpy(schema.offsets), persistent=False)

    def forward(self, batch: Batch) -> Batch:
        corrupted: Batch = self.corruption(batch)
        features, values = corrupted.features, corrupted.features.values()
        counts = features.lengths().view(len(self.offsets), -1).sum(1)
        values = values + self.offsets.repeat_interleave(counts, output_size=len(values))
        return replace(corrupted, features=bags.with_values(features, values))
