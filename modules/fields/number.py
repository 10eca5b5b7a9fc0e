"""Numbers whose embeddings keep their order."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from prectr.modules.fields.base import Field

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, eq=False)
class NumberField(Field):
    """A row holds its bucket as an id, in ascending order, and how far into that bucket it lies.

    The embedding is the bucket's row plus a piecewise-linear function of the number. Replacement
    draws another bucket, and keeps the position within it.
    """

    buckets: int
    """The buckets have the first ids of values. Any others are words, such as "none given"."""

    @property
    def dense_width(self) -> int:
        return 1

    def dense_layer(self, width: int) -> "nn.Module":
        from prectr.modules.layers.numeric import PiecewiseLinear

        return PiecewiseLinear(self.buckets, width)
