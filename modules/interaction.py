"""What every CTR model is, above its embeddings."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field
from torch import nn

from prectr.modules.settings import Settings


class Interaction(nn.Module):
    """An interaction maps field embeddings [B, F, D] to q [B, Q], and sees no label or loss.

    A subclass is built as `Subclass(config, fields, width)`, and is not told the stage. It may ask
    for extra tables, as widths by name: `forward` then gets each one's [B, F, width] as a keyword
    argument.
    """

    class Config(Settings):
        dropout: float = Field(0.1, ge=0, lt=1)
        """The dropout rate in the model's MLPs, if it has any."""
        batch_norm: bool = True
        """Whether the model's MLPs, if it has any, use batch normalisation."""

    fixed_width: ClassVar[int | None] = None
    """If it is set, this width overrules `model.embedding_dim`."""

    def __init__(self, output_dim: int, tables: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self.output_dim = output_dim
        self.table_widths = dict(tables or {})
