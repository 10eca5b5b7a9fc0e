"""RFD and MFP that use the first label too. A row without one takes part as in the plain forms."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.errors import Unsuitable
from prectr.modules.objective import ObjectiveOutput, Sizes
from prectr.modules.pretraining import bags
from prectr.modules.pretraining.corruption import FeatureReplacement, bags_of
from prectr.modules.pretraining.mfp import MaskedFeaturePrediction
from prectr.modules.pretraining.rfd import ReplacedFeatureDetection
from prectr.modules.pretraining.sampling import Draws
from prectr.modules.schema import Schema


class WithLabel(nn.Module):
    """Show a head the label, by a scale and a shift of q for each of its values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.changes = nn.Parameter(torch.zeros(2, 2 * width))

    def forward(self, q: Tensor, labels: Tensor) -> Tensor:
        shown = torch.stack([labels[:, 0] == 0, labels[:, 0] == 1], dim=1).float()
        scale, shift = (shown @ self.changes).to(q.dtype).chunk(2, dim=1)
        return q * (1 + scale) + shift


class LabelAwareRFD(ReplacedFeatureDetection):
    """RFD that draws from rows of the other label, and shows its head the label.

    It is the target-aware pretraining of Rubachev et al. (2022).
    """

    uses_labels = True

    def __init__(
        self, config: ReplacedFeatureDetection.Config, schema: Schema, sizes: Sizes
    ) -> None:
        super().__init__(config, schema, sizes)
        if config.replacement != "field_frequency":
            raise Unsuitable("it draws from other rows, so leave out pretrain.replacement")
        self.with_label = WithLabel(sizes.q)

    def corruption(self) -> nn.Module:
        return FromOtherLabel(self.schema, self.config.corrupt_ratio, self.config.replacement)

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        shown = self.with_label(encoding.q, batch.labels)
        return super().forward(Encoding(encoding.embeddings, shown), batch)


class FromOtherLabel(FeatureReplacement):
    """Fill each picked field from a random row of the other label on the same rank.

    A row without a label, or one whose rank has no such row, draws from all rows.
    """

    def forward(self, batch: Batch) -> Batch:
        draws, features, labels = Draws(batch, "replace"), batch.features, batch.labels[:, 0]
        fields, holds = self.pick(draws, batch.lacking)
        rows, by_label = len(labels), labels.argsort(stable=True)
        unlabelled, clicked = (labels < 0).sum(), (labels > 0).sum()
        first = torch.where(labels > 0, unlabelled, rows - clicked)
        count = torch.where(labels > 0, rows - clicked - unlabelled, clicked) * (labels >= 0)
        first, count = first * (count > 0), torch.where(count > 0, count, rows)
        donors = by_label[first[:, None] + (draws.per_row(self.count) * count[:, None]).long()]
        owner, place, position = bags.members(features, bags_of(fields).flatten())
        given = (fields * rows + donors).flatten()[owner]
        values = features.values()
        new = values[features.offsets()[given] + place % features.lengths()[given]]
        if holds is not None and batch.lacking is not None:
            new = new.where(
                (holds & ~batch.lacking[donors, fields]).flatten()[owner], values[position]
            )
        changed = self._differ(values[position], new, owner, fields.numel())
        return replace(
            batch,
            features=bags.with_values(features, values.index_put((position,), new)),
            targets={"replaced": self.mark(fields, changed.view_as(fields))},
        )


class LabelAwareMFP(MaskedFeaturePrediction):
    """MFP with the label as one more field, which the head is shown and q must recover."""

    uses_labels = True

    def __init__(
        self, config: MaskedFeaturePrediction.Config, schema: Schema, sizes: Sizes
    ) -> None:
        super().__init__(config, schema, sizes)
        self.with_label, self.recovery = WithLabel(sizes.q), LabelRecovery(sizes.q)

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        shown = self.with_label(encoding.q, batch.labels)
        masked = super().forward(Encoding(encoding.embeddings, shown), batch)
        output: ObjectiveOutput = self.recovery(masked, encoding.q, batch)
        return output


class LabelRecovery(nn.Module):
    """Add the loss of telling the label from a masked row."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 1)

    def forward(self, output: ObjectiveOutput, q: Tensor, batch: Batch) -> ObjectiveOutput:
        logits, labels = self.linear(q)[:, 0].float(), batch.labels[:, 0]
        losses = binary_cross_entropy_with_logits(logits, labels, reduction="none") * (labels >= 0)
        return ObjectiveOutput(output.losses | {"label": batch.mean(losses)})
