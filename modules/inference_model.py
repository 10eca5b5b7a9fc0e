"""A finetuned model in plain torch: its backbone, its click head and its calibration."""

from collections.abc import Mapping

from torch import Tensor, nn

from prectr.modules.embedder import Embedder
from prectr.modules.inference import Bag, InferenceBackbone, WholeTable
from prectr.modules.interaction import Interaction
from prectr.modules.schema import Schema


class InferenceModel(InferenceBackbone):
    """This model scores encoded rows, without TorchRec."""

    calibration: Tensor | None
    """The slope and the intercept that correct the head's logits, in float64."""

    def __init__(
        self,
        schema: Schema,
        tables: Mapping[str, WholeTable],
        interaction: Interaction,
        embedder: Embedder | None = None,
        calibration: Tensor | None = None,
    ) -> None:
        super().__init__(schema, tables, interaction, embedder)
        self.head = nn.Linear(interaction.output_dim, 1)
        self.register_buffer("calibration", calibration)

    def forward(self, ids: Tensor, *others: Bag) -> tuple[Tensor, Tensor]:
        """Map the inputs of `encode` to [B] logits and q [B, Q]."""
        q = self.encode(ids, *others)
        logits = self.head(q)[:, 0]
        if self.calibration is not None:  # In float32, a small slope would round logits into ties.
            logits = logits.double() * self.calibration[0] + self.calibration[1]
        return logits, q
