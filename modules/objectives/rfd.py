"""Replaced feature detection."""

from pydantic import Field, PositiveInt
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.corruption import FeatureReplacement
from prectr.modules.objective import Objective, Outcome
from prectr.modules.schema import Schema


class ReplacedFeatureDetection(Objective):
    """Tells for each field whether its value was replaced (Lin et al., 2023, equation 9)."""

    class Config(Objective.Config):
        corrupt_ratio: float = Field(0.3, gt=0, lt=1)
        head_dim: PositiveInt = 32

    def __init__(self, config: Config, schema: Schema, input_dim: int) -> None:
        super().__init__()
        self.config = config
        self.schema = schema
        fields = len(schema.fields)
        self.head = nn.Sequential(
            nn.Linear(input_dim, config.head_dim * fields),
            nn.ReLU(inplace=True),
            nn.Linear(config.head_dim * fields, fields),
        )

    def corruption(self) -> nn.Module:
        return FeatureReplacement(self.schema, self.config.corrupt_ratio)

    def forward(self, encoding: Encoding, batch: Batch) -> Outcome:
        logits = self.head(encoding.q).float()
        replaced = batch.targets["replaced"].float()
        losses = binary_cross_entropy_with_logits(logits, replaced, reduction="none")
        return Outcome({"rfd": batch.mean(losses.mean(1))})
