"""The stages of a run, and what sets them apart."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    """One phase of training, which has its own settings, objective and folder."""

    name: str
    """The section of the settings, the folder in a run, and a part of every seed."""
    supervised: bool
    """A supervised stage trains on labelled rows, and keeps the epoch that validates best."""
    keeps_optimizer_state: bool
    """Whether the optimizer's state is stored with the weights, for a later warm start."""

    def __str__(self) -> str:
        return self.name


PRETRAIN = Stage("pretrain", supervised=False, keeps_optimizer_state=False)
FINETUNE = Stage("finetune", supervised=True, keeps_optimizer_state=True)
STAGES = (PRETRAIN, FINETUNE)
