"""Operations on a KeyedJaggedTensor, whose bags are numbered field x B + row.

No bag is empty. Where each holds one id, nothing here reads a value back from the device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torchrec.sparse.jagged_tensor import KeyedJaggedTensor


def _keyed(**parts: Any) -> KeyedJaggedTensor:
    # Objectives are listed, and their settings checked, where FBGEMM cannot load.
    from torchrec import KeyedJaggedTensor

    return KeyedJaggedTensor(**parts)


def from_columns(
    keys: list[str], values: Sequence[Tensor], lengths: Sequence[Tensor | None]
) -> KeyedJaggedTensor:
    """Build features from each field's ids in row order, and the lengths of its bags.

    A field's lengths are None if each of its bags holds one id.
    """
    rows = len(values[0] if lengths[0] is None else lengths[0])
    ones = torch.ones(rows, dtype=torch.int32, device=values[0].device)
    return _keyed(
        keys=keys,
        values=torch.cat(list(values)).long(),
        lengths=torch.cat([ones if length is None else length.int() for length in lengths]),
        stride=rows,
        length_per_key=[len(ids) for ids in values],
    )


def single_valued(keys: list[str], ids: Tensor) -> KeyedJaggedTensor:
    """Turn [F, B] ids into bags of length one."""
    rows, lengths = ids.shape[1], torch.ones(ids.numel(), dtype=torch.int32, device=ids.device)
    return _keyed(
        keys=keys,
        values=ids.flatten().long(),
        lengths=lengths,
        stride=rows,
        length_per_key=[rows] * len(keys),
    )


def with_values(features: KeyedJaggedTensor, values: Tensor) -> KeyedJaggedTensor:
    """Return bags of the same lengths, with other ids."""
    return _keyed(
        keys=features.keys(),
        values=values,
        lengths=features.lengths(),
        stride=features.stride(),
        length_per_key=features.length_per_key(),
    )


def stack(*views: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Concatenate the rows of the views, one view after another.

    Fused tables update in backward, so a lookup for each view would be as many optimizer steps.
    """
    keys = views[0].keys()
    values = zip(*(view.values().split(view.length_per_key()) for view in views), strict=True)
    lengths = torch.cat([view.lengths().view(len(keys), -1) for view in views], dim=1)
    return from_columns(keys, [torch.cat(parts) for parts in values], lengths.unbind())


def is_jagged(features: KeyedJaggedTensor) -> bool:
    """Tell whether any bag holds several ids."""
    return len(features.values()) != len(features.lengths())


class Members(NamedTuple):
    """Tensors with an element for each id in some chosen bags."""

    owner: Tensor
    """Which of the chosen bags holds the id."""
    place: Tensor
    """The id's place in that bag."""
    position: Tensor
    """The id's place in the KeyedJaggedTensor's values."""


def members(features: KeyedJaggedTensor, bags: Tensor) -> Members:
    """Locate every id of the bags whose numbers `bags` lists."""
    if not is_jagged(features):
        return Members(torch.arange(len(bags), device=bags.device), torch.zeros_like(bags), bags)
    lengths = features.lengths()[bags].long()
    owner = torch.repeat_interleave(lengths)
    place = torch.arange(len(owner), device=bags.device) - (lengths.cumsum(0) - lengths)[owner]
    return Members(owner, place, features.offsets()[bags][owner] + place)
