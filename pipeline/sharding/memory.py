"""The memory that every rank needs beside its share of the tables."""

from typing import NamedTuple

from prectr.modules.embedding.tables import named_tables
from prectr.modules.fields.counts import stays_stored
from prectr.modules.objective import TrainingModel
from prectr.modules.pretraining.sampling import sampler_bytes
from prectr.modules.schema import Schema

BYTES_PER_WEIGHT = 20
"""A weight is held in fp32, with its gradient, the copy that ranks exchange and two moments."""
_BYTES_PER_SCORE = 16
"""A score is held in fp32, before and after its softmax, each time with a gradient."""


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


class MemoryEstimate(NamedTuple):
    """A rank's bytes. It leaves the libraries' memory to `tables.reserve`."""

    dense: int
    scores: int
    activations: int
    samplers: int
    counts: int
    """The counts of the fields that are kept whole, which stay in the host's memory."""

    @classmethod
    def of(
        cls, model: TrainingModel, schema: Schema, rows: int, ranks: int, activations: int
    ) -> "MemoryEstimate":
        """Estimate the memory of a rank that takes `rows` rows in a step."""
        in_tables = sum(
            p.numel() for tables in named_tables(model).values() for p in tables.parameters()
        )
        sizes = schema.sizes
        return cls(
            dense=(sum(p.numel() for p in model.parameters()) - in_tables) * BYTES_PER_WEIGHT,
            scores=model.objective.scores(rows)[0] * _BYTES_PER_SCORE,
            activations=activations,
            samplers=sampler_bytes(model, ranks),
            counts=sum(4 * size for size in sizes if not stays_stored(size, sum(sizes))),
        )

    @property
    def on_device(self) -> int:
        return self.dense + self.scores + self.activations + self.samplers
