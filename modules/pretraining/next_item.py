"""Next-item prediction, as pretraining and as a side loss of click training."""

from dataclasses import replace

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.click import Click
from prectr.modules.errors import Unsuitable
from prectr.modules.heads.base import MemberHeads
from prectr.modules.objective import Objective, ObjectiveOutput, Sizes
from prectr.modules.schema import FIRST_VALUE, Schema

_NEWEST_ITEMS = 10


class NextItem(Objective):
    """The model sees a row's histories alone, and picks its item from those of other rows.

    The loss is a sampled softmax on cosines. The candidates are rows of the model's own table, so
    that items which follow the same histories end up close together.
    """

    class Config(Objective.Config):
        negatives: PositiveInt = 256
        """The number of rows, on the same rank, whose items stand against the true one."""
        temperature: PositiveFloat = 0.1
        """The temperature by which the softmax divides the cosines."""

    masks = True

    def __init__(self, config: Config, schema: Schema, sizes: Sizes) -> None:
        super().__init__()
        self.targets = sorted(set(_targets(schema).values()))
        self.config, self.schema = config, schema
        self.head = nn.Linear(sizes.q, len(self.targets) * sizes.width)

    def corruption(self) -> nn.Module:
        return HistoriesAlone(self.schema, self.targets)

    def scores(self, rows: int) -> tuple[int, str]:
        count = len(self.targets) * rows * min(rows, self.config.negatives)
        return count, "Lower pretrain.negatives or pretrain.batch_size"

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        guesses = self.head(encoding.q).unflatten(1, (len(self.targets), -1)).transpose(0, 1)
        items = torch.stack([encoding.embeddings[:, field] for field in self.targets])
        losses = _softmax_losses(guesses, items, batch, self.config)
        return ObjectiveOutput({"next_item": batch.mean(losses.mean(0))})


_SIDE_SOFTMAX = NextItem.Config()
"""The side loss takes pretraining's default negatives and temperature."""


class ClickAndNextItem(Click):
    """Click training, with a side loss in which a history's newest items predict the row's item.

    The guess is a linear map of those items' mean direction. The sequence encoder cannot make it,
    because in click training it is shown the item.
    """

    class Config(Objective.Config):
        next_item_weight: PositiveFloat = 0.1
        """The weight of the next-item loss."""

    shapes_embeddings = True

    def __init__(
        self, config: Config, schema: Schema, sizes: Sizes, heads: MemberHeads | None = None
    ) -> None:
        super().__init__(config, schema, sizes, heads)
        self.weight, self.targets = config.next_item_weight, _targets(schema)
        self.auxiliary = nn.ModuleList(nn.Linear(sizes.width, sizes.width) for _ in self.targets)

    def corruption(self) -> nn.Module:
        return ItemIds(list(self.targets.values()))

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        output = super().forward(encoding, batch)
        if not self.training:
            return output
        assert encoding.sequences is not None
        histories = [encoding.sequences[field].newest(_NEWEST_ITEMS) for field in self.targets]
        sums = [history.rows.sum(1) for history in histories]
        maps = zip(self.auxiliary, sums, strict=True)
        guesses = torch.stack([linear(normalize(newest, dim=1)) for linear, newest in maps])
        items = torch.stack([encoding.embeddings[:, field] for field in self.targets.values()])
        has_items = torch.stack([history.real[:, 0] for history in histories])
        losses = _softmax_losses(guesses, items, batch, _SIDE_SOFTMAX) * has_items
        output.losses["next_item"] = self.weight * batch.mean(losses.mean(0))
        return output


def _targets(schema: Schema) -> dict[int, int]:
    """Map each sequence to the field whose past values it lists, if a row has one such value."""
    targets = {
        index: field.target
        for index, field in schema.sequences.items()
        if field.target is not None and field.target in schema.single_valued
    }
    if not targets:
        raise Unsuitable("it needs a sequence of a field's past values, and the data has none")
    return targets


def _softmax_losses(
    guesses: Tensor, items: Tensor, batch: Batch, config: NextItem.Config
) -> Tensor:
    """Return the [T, B] losses of [T, B, D] guesses of the items. An unknown item has none."""
    ids, rivals = batch.targets["items"], slice(config.negatives)
    if batch.events is not None:  # Neighbouring rows are one user's.
        step = max(1, len(batch.shares) // config.negatives)
        rivals = slice(0, step * config.negatives, step)
    guesses, items = normalize(guesses.float(), dim=2) / config.temperature, normalize(items, dim=2)
    true, others = (guesses * items).sum(2), (guesses @ items[:, rivals].mT).float()
    is_known = ids >= FIRST_VALUE
    is_rival = (ids[:, :, None] != ids[:, None, rivals]) & (is_known & batch.real)[:, None, rivals]
    logits = torch.cat([true[..., None], others.masked_fill(~is_rival, -torch.inf)], dim=2)
    losses: Tensor = (logits.logsumexp(2) - true) * is_known
    return losses


class ItemIds(nn.Module):
    """Hand the ids of the fields that are to be predicted on to the loss."""

    def __init__(self, targets: list[int]) -> None:
        super().__init__()
        self.targets = targets

    def forward(self, batch: Batch) -> Batch:
        values = batch.features.values().split(batch.features.length_per_key())
        items = torch.stack([values[field] for field in self.targets])
        return replace(batch, targets={"items": items})


class HistoriesAlone(ItemIds):
    """Mask all but the sequences, since an item's other fields would give it away."""

    hidden: Tensor

    def __init__(self, schema: Schema, targets: list[int]) -> None:
        super().__init__(targets)
        hidden = [field not in schema.sequences for field in range(len(schema.fields))]
        self.register_buffer("hidden", torch.tensor(hidden), persistent=False)

    def forward(self, batch: Batch) -> Batch:
        return replace(super().forward(batch), masked=self.hidden.repeat(len(batch.shares), 1))
