"""Refusing a column that gives the label away."""

from collections.abc import Collection, Sequence

from prectr.pipeline.data.dataset import Dataset
from prectr.pipeline.data.encoding.encoder import Encoder


def refuse_leaks(
    encoder: Encoder, train: Dataset, labels: Sequence[str], with_role: Collection[str]
) -> None:
    """Refuse the columns that tell a label, but for those that the user gave a role."""
