"""Sending each distinct id of a step once, to the rank that holds its row, and looking it up once.

Rows come back unpooled, and their gradients are summed before they are sent. The sizes of the
messages depend on the ids, which a GPU's host would have to wait for, so this runs on CPUs alone.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchrec.distributed.types import ParameterSharding
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from prectr.pipeline.sharding.routing import LookupKeys, rows_by_rank

Ints = NDArray[np.int64]
Lookup = Callable[[KeyedJaggedTensor], Tensor]
_TABLE_BITS = 40
"""An id is joined with the number of its table, which lies above this many bits."""


class DistinctRouter:
    """Look up a collection's features. A replicated table is a shard that this rank holds."""

    def __init__(
        self,
        tables: Mapping[str, str],
        plans: Mapping[str, ParameterSharding],
        held: Sequence[LookupKeys],
        width: int,
        group: Any,
    ) -> None:
        """`tables` and `plans` have the name and the plan of each key's table."""
        names = list(dict.fromkeys(tables.values()))
        self._table_of = {key: names.index(name) for key, name in tables.items()}
        self._held, self._width, self._group = held, width, group
        self._shape = group.size(), len(names)
        slots = {
            (table << _TABLE_BITS) + first: rank * len(names) + table
            for key, table in self._table_of.items()
            for rank, (first, _) in (rows_by_rank(plans[key]) or {group.rank(): (0, 0)}).items()
        }
        self._starts, self._slots = np.array(sorted(slots.items())).T
        # A rank that holds no table must still take part in backward.
        self._anchor = torch.empty(0, width, requires_grad=True)

    def __call__(self, features: KeyedJaggedTensor, lookups: Sequence[Lookup]) -> Tensor:
        """Return the [rows, keys x width] sums of the bags."""
        ids, sent, places = self._distinct(features)
        each = [self._shape[1]] * self._shape[0]
        received = _exchanged(torch.from_numpy(sent).flatten(), each, each, self._group).numpy()
        sizes = sent.sum(1).tolist(), received.reshape(self._shape).sum(1).tolist()
        asked = _exchanged(torch.from_numpy(ids), *sizes, self._group)
        tables = np.tile(np.arange(self._shape[1]), self._shape[0]).repeat(received)
        found = self._looked_up(asked, tables, lookups)
        rows = _ReturnRows.apply(found, *sizes, self._group)  # type: ignore[no-untyped-call]
        return _pooled(rows, places, features)

    def _distinct(self, features: KeyedJaggedTensor) -> tuple[Ints, Ints, Ints]:
        """Return the ids within shards, their [ranks, tables] counts, and each value's place."""
        tables = np.array([self._table_of[key] for key in features.keys()])  # noqa: SIM118
        joined = features.values().numpy() + (tables << _TABLE_BITS).repeat(
            features.length_per_key()
        )
        encoded = pa.array(joined).dictionary_encode()
        distinct = encoded.dictionary.to_numpy()
        shards = self._starts.searchsorted(distinct, "right") - 1
        order = _stable_order(self._slots[shards])
        counts = np.bincount(self._slots[shards], minlength=np.prod(self._shape))
        ids = (distinct - self._starts[shards])[order]
        return ids, counts.reshape(self._shape), _inverse(order)[encoded.indices.to_numpy()]

    def _looked_up(self, ids: Tensor, tables: Ints, lookups: Sequence[Lookup]) -> Tensor:
        """Deal each table's ids to the bags of its keys, one each, and return the ids' rows."""
        by_table = np.split(
            _stable_order(tables), np.bincount(tables, minlength=self._shape[1]).cumsum()
        )
        parts, order = [self._anchor], [by_table[-1]]
        for lookup, (sharding, keys) in zip(lookups, self._held, strict=True):
            if not keys:
                continue
            of_key = np.array([self._table_of[key] for key in keys])
            firsts = np.flatnonzero(np.diff(of_key, prepend=-1))
            wanted = [by_table[table] for table in of_key[firsts]]
            counts = np.array(list(map(len, wanted)))
            stride = int(np.ceil(counts / np.diff(firsts, append=len(keys))).max(initial=1))
            bags = np.arange(counts.sum()) + (firsts * stride - counts.cumsum() + counts).repeat(
                counts
            )
            lengths = np.bincount(bags, minlength=len(keys) * stride)
            order.append(np.concatenate(wanted))
            values = ids[torch.from_numpy(order[-1])]
            dealt = KeyedJaggedTensor(
                keys, values, lengths=torch.from_numpy(lengths), stride=stride
            )
            places = torch.from_numpy(bags % stride * len(keys) + bags // stride)
            parts.append(lookup(dealt).view(-1, self._width).index_select(0, places))
            if sharding != "data_parallel" and parts[-1].requires_grad:
                # A shard sums the ranks' gradients, where a replica gets their mean.
                parts[-1].register_hook(lambda gradient: gradient / self._shape[0])
        return torch.cat(parts).index_select(0, torch.from_numpy(_inverse(np.concatenate(order))))


def _stable_order(numbers: Ints) -> Ints:
    """NumPy sorts narrow integers by radix."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0))).argsort(kind="stable")


def _inverse(order: Ints) -> Ints:
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def _pooled(rows: Tensor, places: Ints, features: KeyedJaggedTensor) -> Tensor:
    """Sum each bag's rows, of which `places` has one for each value, key after key."""
    lengths, count = features.lengths().numpy(), features.stride()
    if lengths.max() > 1:
        bags = np.arange(len(lengths)).reshape(count, -1).T.ravel().repeat(lengths)
        sums = rows.new_zeros(len(lengths), rows.shape[1])
        values = rows.index_select(0, torch.from_numpy(places))
        return sums.index_add_(0, torch.from_numpy(bags), values).view(count, -1)
    of_bag = np.full(len(lengths), len(rows))
    of_bag[lengths > 0] = places
    with_empty = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    by_row = torch.from_numpy(of_bag.reshape(-1, count).T.ravel())
    return with_empty.index_select(0, by_row).view(count, -1)


def _exchanged(values: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    arrived = values.new_empty(sum(received), *values.shape[1:])
    group.alltoall_base(arrived, values.contiguous(), received, sent).wait()
    return arrived


class _ReturnRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, asked: list[int], answered: list[int], group: Any
    ) -> Tensor:
        ctx.way_back = asked, answered, group
        return _exchanged(rows, answered, asked, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _exchanged(gradients[0], *ctx.way_back), None, None, None
