"""The memory that every rank needs beside its share of the tables."""

from typing import NamedTuple

from prectr.modules.objective import Model
from prectr.modules.schema import Schema
from prectr.modules.tables import named_tables

BYTES_PER_WEIGHT = 20
"""In fp32, with its gradient, the copy that ranks exchange, and AdamW's two moments."""
_BYTES_PER_SCORE = 16
"""In fp32, before and after its softmax, each with a gradient."""


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


class MemoryEstimate(NamedTuple):
    """In bytes. Activations are left to `tables.reserve`."""

    dense: int
    scores: int
    samplers: int
    counts: int
    """These stay in the host's memory."""

    @classmethod
    def of(cls, model: Model, schema: Schema, rows: int) -> "MemoryEstimate":
        """For so many rows on a rank in a step."""
        in_tables = sum(p.numel() for own in named_tables(model).values() for p in own.parameters())
        return cls(
            dense=(sum(p.numel() for p in model.parameters()) - in_tables) * BYTES_PER_WEIGHT,
            scores=model.objective.scores(rows)[0] * _BYTES_PER_SCORE,
            samplers=sum(buffer.nbytes for buffer in model.corruption.buffers()),
            counts=sum(field.counts.nbytes for field in schema.fields),
        )

    @property
    def on_device(self) -> int:
        return self.dense + self.scores + self.samplers
