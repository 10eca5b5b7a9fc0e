"""Vectors of a fixed length, such as an item's content embedding."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from prectr.modules.fields.base import Field

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False)
class VectorField(Field):
    """A row holds standardised floats, and an id that only tells whether they are missing.

    The embedding is that id's row plus a projection of the floats. There are no features to draw
    from, so a vector is never corrupted, and serves as context for the other fields.
    """

    length: int

    is_corrupted = False

    @property
    def dense_width(self) -> int:
        return self.length

    def dense_layer(self, width: int) -> "nn.Module":
        from prectr.modules.layers.numeric import Projection

        return Projection(self.length, width)
