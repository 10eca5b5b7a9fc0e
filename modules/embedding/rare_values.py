"""Values that are too rare for an embedding of their own, but not for target statistics."""

from dataclasses import replace

from torch import nn

from prectr.modules.batch import Batch
from prectr.modules.pretraining.bags import with_values
from prectr.modules.schema import UNKNOWN


class RareAsUnknown(nn.Module):
    """Read the negated ids, by which a batch marks rare values, as out of vocabulary."""

    def __init__(self, corruption: nn.Module) -> None:
        super().__init__()
        self.corruption = corruption

    def forward(self, batch: Batch) -> Batch:
        ids = batch.features.values()
        features = with_values(batch.features, ids.masked_fill(ids < 0, UNKNOWN))
        corrupted: Batch = self.corruption(replace(batch, features=features))
        return corrupted
