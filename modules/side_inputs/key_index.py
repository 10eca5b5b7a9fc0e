"""An exact index of integer keys, whose lookup is a few gathers and so runs in ONNX too.

It is a cuckoo hash table (Pagh and Rodler, 2004): a key lies in one of two slots.
"""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

State = dict[str, Tensor]
"""A module's tensors, by their names in its state dict."""

_PRIME, _STRIDE = 1_610_612_741, 2_654_435_761
_SLOTS_PER_KEY = 1.25
_MOST_ROUNDS = 500


def within(state: State, module: str) -> State:
    """Return the tensors of one submodule, by their names within it."""
    prefix = f"{module}."
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def _slots(keys: Any, sizes: Sequence[int]) -> list[Any]:
    """Return the keys' slots in tables of these sizes, by arithmetic that cannot overflow.

    The product breaks up runs of neighbouring keys. One factor depends on the size, so keys that
    collide in one table do not in another.
    """
    shared = keys % _PRIME + 1
    return [shared * (keys % (_PRIME - size * _STRIDE % 2**29)) % size for size in sizes]


class KeyIndex(nn.Module):
    """Give each key its place in `keys`. Place 0 stands for every other key."""

    keys: Tensor
    first: Tensor
    second: Tensor

    def __init__(self, state: State) -> None:
        super().__init__()
        for name in ("keys", "first", "second"):
            self.register_buffer(name, state[name])

    def forward(self, keys: Tensor) -> Tensor:
        wanted = keys.flatten()
        tables, places = (self.first, self.second), []
        homes = _slots(wanted, [int(table.shape[0]) for table in tables])
        for table, slots in zip(tables, homes, strict=True):
            # ONNX Runtime takes several times as long over `index_select` and `where`.
            found = table.gather(0, slots).long()
            places.append(found * (self.keys.gather(0, found) == wanted))
        return torch.maximum(*places).view_as(keys)


def index_of(keys: NDArray[np.int64]) -> State:
    """Index distinct keys that are not negative. They get the places 1, 2 and so on."""
    size = int(len(keys) * _SLOTS_PER_KEY)
    while True:
        sizes = _prime_above(size), _prime_above(_prime_above(size))
        if tables := _placed(_slots(np.r_[0, keys], sizes), sizes):
            first, second = map(torch.from_numpy, tables)
            return {"keys": torch.from_numpy(np.r_[-1, keys]), "first": first, "second": second}
        size = int(sizes[1] * 1.1)


def _placed(
    homes: list[NDArray[np.int64]], sizes: tuple[int, int]
) -> list[NDArray[np.int32]] | None:
    """Let the keys without a slot take one in each table in turn, until none is left over."""
    tables = [np.zeros(size, np.int32) for size in sizes]
    homeless = np.arange(1, len(homes[0]), dtype=np.int32)
    for turn in range(_MOST_ROUNDS):
        table = tables[turn % 2]
        slots, winners = np.unique(homes[turn % 2][homeless], return_index=True)
        evicted, table[slots] = table[slots], homeless[winners]
        homeless = np.r_[np.delete(homeless, winners), evicted[evicted > 0]]
        if not len(homeless):
            return tables
    return None


def _prime_above(number: int) -> int:
    candidates = count(max(2, number + 1))
    return next(n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
