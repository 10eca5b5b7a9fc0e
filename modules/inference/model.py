"""A finetuned model in plain torch: its backbone, its click head and its calibration."""

from collections.abc import Mapping

from torch import Tensor, nn

from prectr.modules.embedding.embedder import Embedder
from prectr.modules.heads.base import MemberHeads
from prectr.modules.inference.backbone import Bag, InferenceBackbone, WholeTable
from prectr.modules.inference.blend import Blend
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
        self.blend: Blend | None = None

    @property
    def vector_width(self) -> int:
        return super().vector_width + (self.blend.width if self.blend else 0)

    @property
    def score_names(self) -> list[str]:
        """Name the first label's score, and then each label's if there are several."""
        return ["score", *(f"score_{label}" for label in self.labels)]

    def logits(self, q: Tensor) -> Tensor:
        logits: Tensor = self.head(q)
        return logits.mean(1) if self.labels else logits

    def forward(self, ids: Tensor, *others: Bag) -> tuple[Tensor, Tensor]:
        """In a blend, the inputs of the sources follow the model's own."""
        if self.blend is None:
            logits, q = super().forward(ids, *others)
        else:
            own = super().forward(ids, *others[: self.blend.own_inputs - 1])
            logits, q = self.blend(*own, (ids, *others))
        if self.calibration is not None:  # In float32, a small slope would round logits into ties.
            logits = logits.double() * self.calibration[0] + self.calibration[1]
        if isinstance(self.head, MemberHeads) and (self.blend or self.calibration is not None):
            logits = self.head.kind.constrained(logits)
        return logits, q
