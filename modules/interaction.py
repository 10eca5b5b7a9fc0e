"""What every CTR model is, above its embeddings."""

from pydantic import Field
from torch import nn

from prectr.modules.settings import Settings


class Interaction(nn.Module):
    """Field embeddings [B, F, D] -> q [B, Q]. It never sees a label, a loss or a stage.

    A subclass is built as `Subclass(config, fields, width)`.
    """

    class Config(Settings):
        dropout: float = Field(0.1, ge=0, lt=1)
        batch_norm: bool = True

    def __init__(self, output_dim: int) -> None:
        super().__init__()
        self.output_dim = output_dim
