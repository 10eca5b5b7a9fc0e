"""A finetuned model in plain torch: its backbone, its click head and its calibration."""

from collections.abc import Mapping

from torch import Tensor, nn

from prectr.modules.embedding.embedder import Embedder
from prectr.modules.heads.base import MemberHeads
from prectr.modules.inference.backbone import Bag, InferenceBackbone, WholeTable
from prectr.modules.interaction import Interaction
from prectr.modules.schema import Schema
from prectr.modules.side_inputs.layer import SideInputs


class InferenceModel(InferenceBackbone):
    """Score encoded rows, without TorchRec."""

    calibration: Tensor | None
    """The slopes and the intercepts that correct the logits, as float64 [2] or [2, labels]."""

    def __init__(
        self,
        schema: Schema,
        tables: Mapping[str, WholeTable],
        interaction: Interaction,
        embedder: Embedder | None = None,
        calibration: Tensor | None = None,
        heads: MemberHeads | None = None,
        side_inputs: SideInputs | None = None,
    ) -> None:
        super().__init__(schema, tables, interaction, embedder, side_inputs)
        self.labels = schema.labels
        self.head = heads or nn.Linear(interaction.output_dim, 1)
        self.register_buffer("calibration", calibration)

    @property
    def score_names(self) -> list[str]:
        """Name the first label's score, and then each label's if there are several."""
        return ["score", *(f"score_{label}" for label in self.labels)]

    def forward(self, ids: Tensor, *others: Bag) -> tuple[Tensor, Tensor]:
        """Map the inputs of `encode` to [B, labels] logits and q [B, Q]."""
        q = self.encode(ids, *others)
        logits = self.head(q).mean(1) if self.labels else self.head(q)
        if self.calibration is not None:  # In float32, a small slope would round logits into ties.
            logits = logits.double() * self.calibration[0] + self.calibration[1]
            if isinstance(self.head, MemberHeads):
                logits = self.head.kind.constrained(logits)
        return logits, q
