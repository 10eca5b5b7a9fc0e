"""Random draws that are the same on any number of ranks."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from prectr.modules.batch import Batch
from prectr.modules.fields.counts import is_large, spans
from prectr.modules.schema import Schema


def derive_seed(*parts: int | str) -> int:
    """Return an independent seed for each distinct tuple of parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class Draws:
    """Draw uniform random numbers for one batch.

    Each rank draws for the whole global batch and keeps its part, so a row's numbers do not
    depend on the rank that holds it.
    """

    def __init__(self, batch: Batch, purpose: str) -> None:
        self._position = batch.position
        self._rows = len(batch.shares)
        self._device = batch.shares.device
        seed = derive_seed(batch.position.seed, purpose)
        self._generator = torch.Generator(self._device).manual_seed(seed)

    def per_row(self, count: int) -> Tensor:
        """Draw `count` numbers for each row, as [B, count]."""
        return self.per_group(1, 1, count)

    def per_group(self, items: int, size: int, count: int) -> Tensor:
        """Draw [groups, count] numbers, where a group is `size` items and a row has `items`.

        A rank's items may start inside a group. All ranks get the number of groups that the worst
        start needs, since their lookups must be equally long.
        """
        drawn = torch.rand(
            (math.ceil(self._position.total * items / size), count),
            generator=self._generator,
            device=self._device,
            dtype=torch.float64,  # float32 has fewer distinct values than a large log has rows
        )
        groups = math.ceil((self._rows * items + size - 1) / size)
        first = self._position.first * items // size
        if first + groups <= len(drawn):
            return drawn[first : first + groups]
        local_groups = torch.arange(first, first + groups, device=self._device)
        return drawn[local_groups % len(drawn)]


class FeatureSampler(nn.Module):
    """Draw training features, by frequency or uniformly, by inverting the CDF.

    The cumulative counts take 8 bytes a feature. For large data, each rank has one range of them,
    from `take_shares`, and all ranks must draw together. The draws are the same either way.
    """

    cumulative: Tensor
    offsets: Tensor
    starts: Tensor
    """Where each field's counts start. A field that shares a table still has its own counts."""
    totals: Tensor

    def __init__(self, schema: Schema, uniform: bool = False) -> None:
        super().__init__()
        self.schema, self.uniform = schema, uniform
        self.length, self.ranks = sum(schema.sizes), 1
        self.is_split = is_large(self.length)
        self.shares_tables = schema.features != self.length
        cumulative = torch.empty(0 if self.is_split else self.length, dtype=torch.int64)
        totals = torch.zeros(len(schema.fields), dtype=torch.int64)
        if not self.is_split and not cumulative.is_meta:
            totals = self._accumulate(cumulative, 0)
        self.register_buffer("totals", totals, persistent=False)
        self.register_buffer("cumulative", cumulative, persistent=False)
        self.register_buffer("offsets", torch.from_numpy(schema.offsets), persistent=False)
        starts = torch.from_numpy(np.cumsum([0, *schema.sizes[:-1]], dtype=np.int64))
        self.register_buffer("starts", starts, persistent=False)

    def within(self, fields: Tensor, uniform: Tensor) -> Tensor:
        """Draw an id from each of the fields, numbered within that field."""
        before = self.totals.cumsum(0) - self.totals
        occurrence = before[fields] + (uniform * self.totals[fields]).long()
        return self._locate(occurrence) - self.starts[fields]

    def anywhere(self, uniform: Tensor) -> Tensor:
        """Draw features from all fields, numbered from 0 to M."""
        drawn = self._locate((uniform * self.totals.sum()).long())
        if not self.shares_tables:
            return drawn
        fields = torch.searchsorted(self.starts, drawn, right=True) - 1
        return drawn + (self.offsets - self.starts)[fields]

    def _locate(self, occurrences: Tensor) -> Tensor:
        """Count the cumulative counts up to each occurrence, which is a sum over the ranges."""
        if self.ranks == 1:
            assert len(self.cumulative) == self.length, "take_shares has not been called"
            return torch.searchsorted(self.cumulative, occurrences, right=True)
        asked = occurrences.flatten()
        if any(field.is_jagged for field in self.schema.fields):
            # Ranks replace bags of different lengths, and so draw different numbers of ids.
            longest = asked.new_full((), len(asked))
            dist.all_reduce(longest, dist.ReduceOp.MAX)
            asked = nn.functional.pad(asked, (0, int(longest) - len(asked)))
        everyone = asked.new_empty(self.ranks * len(asked))
        dist.all_to_all_single(everyone, asked.repeat(self.ranks))
        below = torch.searchsorted(self.cumulative, everyone, right=True)
        dist.all_to_all_single(everyone, below)
        found = everyone.view(self.ranks, -1).sum(0)
        return found[: occurrences.numel()].view_as(occurrences)

    def _accumulate(self, cumulative: Tensor, first: int) -> Tensor:
        """Fill in the sums from feature `first` on, and return what each field adds to them."""
        totals, start, before = [0] * len(self.schema.fields), -first, 0
        for number, field in enumerate(self.schema.fields):
            for span in spans(max(0, -start), min(field.size, len(cumulative) - start)):
                counts = field.counts[span]
                sums = np.cumsum(counts > 0 if self.uniform else counts, dtype=np.int64)
                cumulative[start + span.start : start + span.stop] = torch.from_numpy(sums + before)
                totals[number] += int(sums[-1])
                before += int(sums[-1])
            start += field.size
        return torch.tensor(totals)


def _samplers(model: nn.Module) -> list[FeatureSampler]:
    return [module for module in model.modules() if isinstance(module, FeatureSampler)]


def take_shares(
    model: nn.Module, rank: int, ranks: int, all_gather: Callable[[Tensor], list[Tensor]]
) -> None:
    """Give the split samplers of a model on its device this rank's range. Equal ones share it."""
    filled: dict[bool, tuple[Tensor, Tensor]] = {}
    for sampler in _samplers(model):
        if not sampler.is_split:
            continue
        if sampler.uniform not in filled:
            first, end = (sampler.length * part // ranks for part in (rank, rank + 1))
            cumulative = sampler.cumulative.new_empty(end - first)
            totals = torch.stack(all_gather(sampler._accumulate(cumulative, first)))
            cumulative += int(totals[:rank].sum())
            filled[sampler.uniform] = cumulative, totals.sum(0).to(cumulative.device)
        sampler.cumulative, sampler.totals = filled[sampler.uniform]
        sampler.ranks = ranks


def sampler_bytes(model: nn.Module, ranks: int) -> int:
    """Return the memory that a model's cumulative counts take on each of so many ranks."""
    samplers = _samplers(model)
    shares = {s.uniform: math.ceil(s.length / ranks) for s in samplers if s.is_split}
    return 8 * (sum(shares.values()) + sum(s.length for s in samplers if not s.is_split))
