"""MF4UIP, as the MAP paper uses it."""

from pydantic import PositiveInt
from torch import nn
from torch.nn.functional import cross_entropy

from prectr.modules.backbone import Encoding
from prectr.modules.batch import Batch
from prectr.modules.objective import Objective, ObjectiveOutput, Sizes
from prectr.modules.pretraining.corruption import Corruption, FeatureMasking, corrupted_fields
from prectr.modules.pretraining.lacking import mean_over
from prectr.modules.pretraining.mfp import of_masked_fields
from prectr.modules.schema import Schema


class MF4UIP(Objective):
    """MF4UIP recovers masked features by a full softmax (Lin et al., 2023, equation 6)."""

    class Config(Objective.Config, Corruption.Config):
        head_dim: PositiveInt = 32
        """The hidden width of the pretraining head, for each field."""

    masks = True

    def __init__(self, config: Config, schema: Schema, sizes: Sizes) -> None:
        super().__init__()
        self.config = config
        self.schema = schema
        self.project = nn.Linear(sizes.q, len(schema.fields) * config.head_dim)
        # Every rank needs every row at every step, so sharding this one would save nothing.
        self.output = nn.Linear(config.head_dim, schema.features)

    def corruption(self) -> nn.Module:
        return FeatureMasking(self.schema, self.config.corrupt_ratio)

    def scores(self, rows: int) -> tuple[int, str]:
        masked = rows * corrupted_fields(self.schema, self.config.corrupt_ratio)
        return masked * self.schema.features, (
            f"It scores all {self.schema.features:,} features for each of {masked:,} masked fields."
            " Lower pretrain.batch_size, or choose mfp, which samples them"
        )

    def forward(self, encoding: Encoding, batch: Batch) -> ObjectiveOutput:
        hidden = of_masked_fields(self.project(encoding.q), batch, self.config.head_dim)
        true = batch.targets["true"]
        losses = cross_entropy(self.output(hidden).float(), true.flatten(), reduction="none")
        losses = mean_over(losses.view_as(true), batch.targets.get("holds"))
        return ObjectiveOutput({"mf4uip": batch.mean(losses)})
