"""The base class of every sequence encoder."""

from typing import NamedTuple

from torch import nn


class HistoryShape(NamedTuple):
    """The sizes that a sequence encoder is built for."""

    width: int
    """W, the width of an item: the embeddings of all lists of its history, side by side."""
    length: int
    """The most items in a row."""
    layers: int | None = None
    heads: int | None = None
    """`layers` and `heads` are the user's settings. Where one is None, the encoder chooses."""


class SequenceEncoder(nn.Module):
    """Sum up a history for one target. It is built as `Subclass(shape)`.

    `forward(items, target, real)` maps [B, L, W], [B, W] and a [B, L] mask to [B, W]. Position 0 is
    the newest item, and L is any length up to `shape.length`. Every row has a real item, and items
    that are not real are zeros, which must not change the result.
    """

    def __init__(self, shape: HistoryShape) -> None:
        super().__init__()
