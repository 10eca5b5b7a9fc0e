"""What every training objective is, and the model that joins one to a backbone."""

from typing import NamedTuple

from torch import Tensor, nn

from prectr.modules.backbone import Backbone
from prectr.modules.batch import Batch
from prectr.modules.settings import Settings


class Outcome(NamedTuple):
    """An objective's answer for one batch.

    It must be a tuple. DistributedDataParallel does not find tensors in a dataclass, and then
    silently leaves the dense gradients unaveraged.
    """

    losses: dict[str, Tensor]
    """Terms that add up to the loss."""
    logits: Tensor | None = None
    """[B] click logits, from an objective that predicts clicks."""


class Objective(nn.Module):
    """Makes its view of a batch, owns its head, and maps (encoding, batch) to an `Outcome`.

    A subclass is built as `Subclass(config, schema, input_dim)`. TorchRec traces the `forward` of
    an objective that has tables, so that one must leave all arithmetic to a submodule.
    """

    class Config(Settings):
        pass

    def corruption(self) -> nn.Module:
        """A new module without parameters that maps a batch to the batch the backbone sees."""
        return Uncorrupted()


class Uncorrupted(nn.Module):
    def forward(self, batch: Batch) -> Batch:
        return batch


class Model(nn.Module):
    """One step's forward pass. This is the module that DistributedModelParallel wraps."""

    def __init__(self, backbone: Backbone, objective: Objective) -> None:
        super().__init__()
        # The pipeline runs a module ahead of the step only if it lies beside the sharded ones.
        self.corruption = objective.corruption()
        self.backbone = backbone
        self.objective = objective

    def forward(self, batch: Batch) -> Outcome:
        batch = self.corruption(batch)
        outcome: Outcome = self.objective(self.backbone(batch.features, batch.masked), batch)
        return outcome
