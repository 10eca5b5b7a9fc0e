"""SCARF."""

from dataclasses import replace

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn
from torch.nn.functional import normalize

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.objective import Objective, ObjectiveOutput, Sizes
from prectr.modules.pretraining import bags
from prectr.modules.pretraining.corruption import Corruption, FeatureReplacement
from prectr.modules.schema import Schema


class SCARF(Objective):
    """SCARF finds each row's corrupted copy on its rank, by InfoNCE (Bahri et al., 2021)."""

    class Config(Objective.Config, Corruption.Config):
        head_dim: PositiveInt = 32
        """The whole width of the projection head."""
        temperature: PositiveFloat = 1.0
        """The temperature by which InfoNCE divides the cosine similarities."""

    def __init__(self, config: Config, schema: Schema, sizes: Sizes) -> None:
        super().__init__()
        self.config = config
        self.schema = schema
        self.head = nn.Sequential(
            nn.Linear(sizes.q, config.head_dim),
            nn.ReLU(inplace=True),
            nn.Linear(config.head_dim, config.head_dim),
        )

    def corruption(self) -> nn.Module:
        return CleanThenReplaced(self.schema, self.config.corrupt_ratio, "field_frequency")

    def scores(self, rows: int) -> tuple[int, str]:
        return rows * rows, f"It scores all pairs of {rows:,} rows. Lower pretrain.batch_size"

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        clean, corrupted = normalize(self.head(encoding.q).float(), dim=1).chunk(2)
        logits = (clean / self.config.temperature @ corrupted.T).float()
        # Padding repeats real rows, and must not stand against them.
        diagonal = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
        logits = logits.masked_fill(~diagonal & ~batch.real, -torch.inf)
        return ObjectiveOutput({"scarf": batch.mean(logits.logsumexp(1) - logits.diagonal())})


class CleanThenReplaced(FeatureReplacement):
    """Stack the clean rows and their corrupted copies into one batch."""

    def forward(self, batch: Batch) -> Batch:
        return replace(batch, features=bags.stack(batch.features, super().forward(batch).features))
