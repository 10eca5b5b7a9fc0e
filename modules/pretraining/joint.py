"""MFP and RFD together."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor, nn

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.objective import Objective, ObjectiveOutput, Sizes
from prectr.modules.pretraining import bags
from prectr.modules.pretraining.mfp import MaskedFeaturePrediction
from prectr.modules.pretraining.rfd import ReplacedFeatureDetection
from prectr.modules.schema import Schema


class Joint(Objective):
    """A weighted sum of MFP and RFD, on separate views (Lin et al., 2023, equation 12)."""

    class Config(ReplacedFeatureDetection.Config, MaskedFeaturePrediction.Config):
        mfp_weight: float = Field(0.1, gt=0, lt=1)
        """The weight of MFP's loss. RFD's loss has 1 minus this weight."""

    masks = True

    def __init__(self, config: Config, schema: Schema, sizes: Sizes) -> None:
        super().__init__()
        self.weight = config.mfp_weight
        self.mfp = MaskedFeaturePrediction(config, schema, sizes)
        self.rfd = ReplacedFeatureDetection(config, schema, sizes)

    def corruption(self) -> nn.Module:
        return MaskedThenReplaced(self.mfp.corruption(), self.rfd.corruption())

    def scores(self, rows: int) -> tuple[int, str]:
        return self.mfp.scores(rows)

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        views = encoding.q.chunk(2)
        mfp = self.mfp(Encoding(encoding.embeddings, views[0]), batch).losses["mfp"]
        rfd = self.rfd(Encoding(encoding.embeddings, views[1]), batch)
        losses = {"mfp": self.weight * mfp, "rfd": (1 - self.weight) * rfd.losses["rfd"]}
        return ObjectiveOutput(losses, rates=rfd.rates)


class MaskedThenReplaced(nn.Module):
    """Stack MFP's masked view and RFD's replaced view into one batch."""

    def __init__(self, masking: nn.Module, replacement: nn.Module) -> None:
        super().__init__()
        self.masking = masking
        self.replacement = replacement

    def forward(self, batch: Batch) -> Batch:
        first, second = self.masking(batch), self.replacement(batch)
        masked: Tensor = first.masked
        return replace(
            batch,
            features=bags.stack(first.features, second.features),
            masked=torch.cat([masked, torch.zeros_like(masked)]),
            candidates=first.candidates,
            targets=first.targets | second.targets,
        )
