"""Returning looked-up rows to the ranks that asked for them, and their gradients the other way.

These are TorchRec's collectives for each sharding type. But all of them fill one buffer, from which
one gather takes the rows in their order, and all are one node of the autograd graph.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec.distributed.comm import intra_and_cross_node_pg
from torchrec.distributed.types import ParameterSharding


class _Exchange(NamedTuple):
    """The exchange of one lookup's rows: a reduce-scatter, and then an all-to-all."""

    reduce_group: Any
    all_to_all_group: Any
    """Each of the two is a process group, or None."""
    counts: list[int]
    """The number of keys that come from each rank of the all-to-all."""

    def forward(self, rows: Tensor, into: Tensor) -> None:
        """Fill the flat `into` from the [rows of all ranks, keys x width] result of a lookup."""
        if self.reduce_group is not None and rows.numel():
            size = rows.numel() // self.reduce_group.size()
            total = into if self.all_to_all_group is None else rows.new_empty(size)
            self.reduce_group._reduce_scatter_base(total, rows.view(-1)).wait()
            rows = total
        if self.all_to_all_group is not None:
            sizes = self._sizes(into)
            sent = [sizes[self.all_to_all_group.rank()]] * len(sizes)
            self.all_to_all_group.alltoall_base(into, rows.view(-1), sizes, sent).wait()

    def backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """Undo `forward` for a gradient."""
        if self.all_to_all_group is not None:
            sizes = self._sizes(gradient)
            received = [sizes[self.all_to_all_group.rank()]] * len(sizes)
            sent, gradient = gradient, gradient.new_empty(sum(received))
            self.all_to_all_group.alltoall_base(gradient, sent, received, sizes).wait()
        if self.reduce_group is not None and shape.numel():
            sent, gradient = gradient, gradient.new_empty(shape.numel())
            self.reduce_group._allgather_base(gradient, sent).wait()
        return gradient.view(shape)

    def _sizes(self, flat: Tensor) -> list[int]:
        each = len(flat) // sum(self.counts)
        return [count * each for count in self.counts]

    @property
    def is_local(self) -> bool:
        return self.reduce_group is None and self.all_to_all_group is None


def _exchange(plans: list[ParameterSharding], group: Any, device: torch.device) -> _Exchange:
    sharding = plans[0].sharding_type
    if sharding in ("data_parallel", "row_wise"):
        return _Exchange(group if sharding == "row_wise" else None, None, [len(plans)])
    within, across = intra_and_cross_node_pg(device) if sharding != "table_wise" else (None, group)
    owners = [plan.ranks[0] * across.size() // group.size() for plan in plans]
    assert owners == sorted(owners)
    return _Exchange(within, across, [owners.count(owner) for owner in range(across.size())])


class OutputRouter:
    """Join the results of a collection's lookups into this rank's embeddings."""

    def __init__(
        self,
        keys: list[str],
        plans: Mapping[str, ParameterSharding],
        answers: Sequence[list[str]],
        width: int,
        group: Any,
        device: torch.device,
    ) -> None:
        """`answers` has the keys of each sharding type, in the order of the ranks' lookups."""
        self.exchanges = [
            _exchange([plans[key] for key in answer], group, device) for answer in answers
        ]
        self.width, self.ranks, self._device = width, group.size(), device
        self._arriving = [keys.index(key) for answer in answers for key in answer]
        # A rank that holds no table must still take part in backward.
        self._anchor = torch.empty(0, device=device, requires_grad=True)
        self.orders = lru_cache(maxsize=4)(self._orders)

    def __call__(self, rows: int, results: Sequence[Tensor]) -> Tensor:
        """Return the [rows, keys x width] embeddings."""
        joined: Tensor = _ExchangeOutputs.apply(self, rows, self._anchor, *results)  # type: ignore[no-untyped-call]
        return joined

    def parts(self, buffer: Tensor) -> Sequence[Tensor]:
        """Split a buffer into the flat part of each exchange."""
        each = buffer.numel() // len(self._arriving)
        return buffer.view(-1).split_with_sizes(
            [sum(exchange.counts) * each for exchange in self.exchanges]
        )

    def _orders(self, rows: int) -> tuple[Tensor, Tensor]:
        """Return each embedding's place in the buffer, and the inverse of that."""
        wanted = torch.arange(rows * len(self._arriving)).view(rows, -1)[:, self._arriving]
        senders = wanted.split(
            [count for exchange in self.exchanges for count in exchange.counts], dim=1
        )
        inverse = torch.cat([part.flatten() for part in senders]).to(self._device)
        return inverse.argsort(), inverse


class _ExchangeOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, router: OutputRouter, rows: int, _: Tensor, *results: Tensor) -> Tensor:
        order, ctx.inverse = router.orders(rows)
        ctx.router, ctx.shapes = router, [result.shape for result in results]
        buffer = results[0].new_empty(len(order), router.width)
        for exchange, result, part in zip(
            router.exchanges, results, router.parts(buffer), strict=True
        ):
            if exchange.is_local:
                part.copy_(result.view(-1))
            else:
                exchange.forward(result, part)
        return buffer.index_select(0, order).view(rows, -1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        router = ctx.router
        buffer = gradients[0].reshape(-1, router.width).index_select(0, ctx.inverse)
        found = []
        for exchange, shape, part in zip(
            router.exchanges, ctx.shapes, router.parts(buffer), strict=True
        ):
            # A shard sums the ranks' gradients, where a replica gets their mean.
            found.append(
                exchange.backward(part if exchange.is_local else part.div_(router.ranks), shape)
            )
        return None, None, None, *found
