"""Sending ids to the ranks that hold their rows, where every bag holds one id.

TorchRec exchanges sizes, then lengths, then ids, for each kind of sharding, and reads the sizes
back from the device. Here all sizes follow from the plan, so one all-to-all of the ids is enough.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.types import ParameterSharding
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

Arrival = Callable[[], KeyedJaggedTensor]
"""Calling this waits for the ids of one lookup."""


class LookupKeys(NamedTuple):
    """The keys that this rank's kernel for one sharding type looks up."""

    sharding: str
    keys: list[str]


class Router:
    """Turn a rank's features into those of each of its lookups."""

    def __init__(
        self,
        keys: list[str],
        plans: Mapping[str, ParameterSharding],
        lookups: Sequence[LookupKeys],
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        """`keys` are the features' in order, and `plans` has the plan of each one's table."""
        self._keys, self._lookups, self._group = keys, lookups, group
        rank, ranks = group.rank(), group.size()
        self._local = [ranks == 1 or lookup.sharding == "data_parallel" for lookup in lookups]
        rows_of = {key: rows_by_rank(plans[key]) for key in keys}
        wanted = [[key for key in keys if peer in rows_of[key]] for peer in range(ranks)]
        self._sent = torch.tensor([keys.index(k) for of in wanted for k in of], device=device)
        self._sent_counts, self._received_count = list(map(len, wanted)), len(wanted[rank])
        self._picks: list[Tensor] = []
        self._bounds: list[Sequence[Tensor] | None] = []
        for (sharding, held), local in zip(lookups, self._local, strict=True):
            bounds = None
            if local:
                picks = [keys.index(key) for key in held]
            else:
                picks = [
                    sender * self._received_count + wanted[rank].index(key)
                    for key in held
                    for sender in _senders(plans[key], ranks)
                ]
                if held and sharding != "table_wise":
                    bounds = torch.tensor([rows_of[k][rank] for k in held], device=device).chunk(
                        2, 1
                    )
            self._picks.append(torch.tensor(picks, dtype=torch.int64, device=device))
            self._bounds.append(bounds)

    def send(self, features: KeyedJaggedTensor) -> list[Arrival]:
        """Start the exchange, if there is one. Every rank must have equally many rows."""
        ids, rows = features.values().view(len(self._keys), -1), features.stride()
        received, work = ids, None
        if not all(self._local):
            ranks = self._group.size()
            received = ids.new_empty(ranks * self._received_count, rows)
            counts = [self._received_count] * ranks, self._sent_counts
            sent = ids.index_select(0, self._sent)
            work = self._group.alltoall_base(received, sent, *counts)

        def arrival(number: int) -> KeyedJaggedTensor:
            keys, picks = self._lookups[number].keys, self._picks[number]
            if self._local[number]:
                picked = ids if keys == self._keys else ids.index_select(0, picks)
                return _one_each(keys, picked, rows)
            assert work is not None
            work.wait()
            picked, all_rows = received.index_select(0, picks), rows * self._group.size()
            if (bounds := self._bounds[number]) is None:
                return _one_each(keys, picked, all_rows)
            return _within(keys, picked.view(len(keys), all_rows), bounds)

        return [partial(arrival, number) for number in range(len(self._lookups))]


def rows_by_rank(plan: ParameterSharding) -> dict[int, tuple[int, int]]:
    """Return the first row and the number of rows of each rank's shard. A replica is no shard."""
    shards = plan.sharding_spec.shards if plan.sharding_spec else []
    return {part.placement.rank(): (part.shard_offsets[0], part.shard_sizes[0]) for part in shards}


def _senders(plan: ParameterSharding, ranks: int) -> list[int]:
    """Return the order of the ranks' rows in a lookup, as the exchange of its results expects it.

    A table that is split within a node is summed there first, for the ranks of one place.
    """
    node = len(plan.ranks) if plan.sharding_type == "table_row_wise" else 1
    return [sender for place in range(node) for sender in range(place, ranks, node)]


def _one_each(keys: list[str], ids: Tensor, rows: int) -> KeyedJaggedTensor:
    offsets = torch.arange(len(keys) * rows + 1, device=ids.device)
    return KeyedJaggedTensor(
        keys, ids.view(-1), offsets=offsets, stride=rows, length_per_key=[rows] * len(keys)
    )


def _within(keys: list[str], ids: Tensor, bounds: Sequence[Tensor]) -> KeyedJaggedTensor:
    """Keep those of the [keys, rows] ids that lie in this rank's shards, and leave empty bags."""
    ids = ids - bounds[0]
    held = ((ids >= 0) & (ids < bounds[1])).view(-1)
    lengths, rows = held.long(), ids.shape[1]
    # The kernel must be told how many ids there are, so TorchRec reads that from the device.
    counts = KeyedJaggedTensor(keys, ids.view(-1), lengths=lengths, stride=rows).length_per_key()
    values = ids.take(held.nonzero_static(size=sum(counts)).view(-1))
    return KeyedJaggedTensor(keys, values, lengths=lengths, stride=rows, length_per_key=counts)
