"""CL4CTR's three ways to perturb embeddings (Wang et al., 2023)."""

from typing import Literal

import torch
from torch import Tensor, nn

from prectr.modules.layers.dropout import Dropout
from prectr.modules.pretraining.corruption import count_of

MaskKind = Literal["random", "feature", "dimension"]


class Augmentation(nn.Module):
    """Zero a share of each row's elements, of its fields, or of its dimensions."""

    def __init__(self, kind: MaskKind, ratio: float) -> None:
        super().__init__()
        self.kind = kind
        self.ratio = ratio
        self.dropout = Dropout(ratio)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Perturb [B, F, D] embeddings, and keep their shape."""
        rows, fields, width = embeddings.shape
        if self.kind == "random":  # The authors use dropout, so this kind rescales.
            dropped: Tensor = self.dropout(embeddings)
            return dropped
        if self.kind == "dimension":
            return embeddings * (torch.rand(rows, 1, width, device=embeddings.device) >= self.ratio)
        order = torch.rand(rows, fields, 1, device=embeddings.device).argsort(1)
        return embeddings * (order >= count_of(fields, self.ratio))
