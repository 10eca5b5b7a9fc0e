"""Pretraining on several logs, in whose rows the columns of the others are masked."""

from dataclasses import replace

from torch import Tensor, nn

from prectr.modules.batch import Batch


class MaskingOfLacking(nn.Module):
    """Corrupt a batch, and then mask the fields that a row's file lacks, in all its views."""

    def __init__(self, corruption: nn.Module) -> None:
        super().__init__()
        self.corruption = corruption

    def forward(self, batch: Batch) -> Batch:
        corrupted: Batch = self.corruption(batch)
        if batch.lacking is None:
            return corrupted
        masked = batch.lacking.repeat(corrupted.features.stride() // len(batch.lacking), 1)
        if corrupted.masked is not None:
            masked = masked | corrupted.masked
        return replace(corrupted, masked=masked)


def mean_over(losses: Tensor, counted: Tensor | None) -> Tensor:
    """Average each row's [B, n] losses, or those of them that are `counted`."""
    if counted is None:
        return losses.mean(1)
    return (losses * counted).sum(1) / counted.sum(1).clamp(min=1)
