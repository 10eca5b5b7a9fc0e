"""Products over the P = F (F - 1) / 2 pairs of fields i < j."""

import torch
from torch import Tensor, nn

from prectr.modules.errors import Unsuitable


def bi_interaction(embeddings: Tensor) -> Tensor:
    """Sum v_i * v_j over all pairs in linear time, from [B, F, D] to [B, D] (Rendle, 2010)."""
    # The difference would lose most of bf16's digits.
    wide = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    return ((wide.sum(1).square() - wide.square().sum(1)) / 2).to(embeddings.dtype)


def count_pairs(fields: int) -> int:
    if fields < 2:
        raise Unsuitable("it relates pairs of fields, and the data has one field")
    return fields * (fields - 1) // 2


class Pairs(nn.Module):
    """List the pairs of fields in the order (0, 1), (0, 2), ..., (1, 2), ..."""

    left: Tensor
    right: Tensor

    def __init__(self, fields: int) -> None:
        super().__init__()
        self.fields = fields
        self.count = count_pairs(fields)
        left, right = torch.triu_indices(fields, fields, offset=1)
        self.register_buffer("left", left, persistent=False)
        self.register_buffer("right", right, persistent=False)

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Gather each pair's i from `first` and j from `second`, from [B, F, D] to [P, B, D]."""
        first, second = (side.transpose(0, 1).contiguous() for side in (first, second))
        return first.index_select(0, self.left), second.index_select(0, self.right)

    def inner(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the [B, P] inner products between the fields of two [B, F, D] tensors."""
        return (first @ second.mT).flatten(1).index_select(1, self.left * self.fields + self.right)

    def square(self, per_pair: Tensor) -> Tensor:
        """Lay [P, ...] values out as [F, F, ...], with zeros where i >= j."""
        zeros = per_pair.new_zeros(self.fields, self.fields, *per_pair.shape[1:])
        return zeros.index_put((self.left, self.right), per_pair)


class Bilinear(nn.Module):
    """Map [B, F, D] to the [B, P, D] products (v_i W) * v_j.

    There is one W for `all` fields, for `each` field i, or for each `pair`.
    """

    def __init__(self, fields: int, width: int, kind: str = "pair") -> None:
        super().__init__()
        self.pairs = Pairs(fields)
        self.kind = kind
        count = {"all": 1, "each": fields - 1, "pair": self.pairs.count}[kind]
        self.weight = nn.Parameter(torch.randn(count, width, width) / width**0.5)

    def forward(self, embeddings: Tensor) -> Tensor:
        # With the pairs first, the product is one bmm and the gathers copy whole blocks.
        by_field = embeddings.transpose(0, 1).contiguous()
        if self.kind == "pair":
            left = by_field.index_select(0, self.pairs.left) @ self.weight
        else:
            left = (by_field[:-1] @ self.weight).index_select(0, self.pairs.left)
        return (left * by_field.index_select(0, self.pairs.right)).transpose(0, 1)
