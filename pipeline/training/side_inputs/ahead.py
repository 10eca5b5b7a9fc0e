"""Reading training rows' side inputs ahead of their steps, which saves a CPU a third of a step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from prectr.modules.batch import Batch
from prectr.modules.side_inputs.layer import SideFeatures, SideInputs

_ROWS_AT_ONCE = 4096
_MOST_KEPT_BYTES = 1 << 29


class ReadAhead:
    """Read several small batches at once, and keep their statistics for later epochs if they fit.

    Whoever gives the side inputs other counts after a batch was read must call `forget`.
    """

    def __init__(self, layer: SideInputs, batch_rows: int, returning: int, bf16: bool) -> None:
        """`returning` counts the rows if this rank meets each in several epochs, or else is 0."""
        self._layer, self._together = layer, max(1, _ROWS_AT_ONCE // batch_rows)
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        statistics, keys = layer.statistics, len(layer.fields) + 1
        shape = (0, 0) if statistics is None else statistics.weight.shape[:2]
        size = returning * (shape[0] * shape[1] * self._dtype.itemsize + keys * 4)
        can_keep = statistics is not None and statistics.embedded_from is None
        rows = returning if can_keep and size <= _MOST_KEPT_BYTES else 0
        self._kept = torch.empty(rows, *shape, dtype=self._dtype)
        self._keys = torch.full((rows, keys), -1, dtype=torch.int32)
        """The ids and the fold with which each row was read. Hiding changes ids between epochs."""
        self.bytes = size if rows else 0

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while group := list(islice(batches, self._together)):
            (inputs, kept), first = self._read(group), 0
            for batch in group:
                rows = slice(first, first := first + len(batch.shares))
                side = SideFeatures(inputs[:, :, rows], None if kept is None else kept[rows])
                yield replace(batch, side=side)

    def forget(self) -> None:
        self._keys.fill_(-1)

    def _read(self, group: Sequence[Batch]) -> SideFeatures:
        layer = self._layer
        parts = [layer.ids(of.features.values(), of.features.length_per_key()) for of in group]
        ids, numbers = torch.cat(parts, dim=1), _joined([of.numbers for of in group])
        assert numbers is not None
        folds = layer.folds(numbers, _joined([of.moments for of in group]))
        if layer.statistics is None or int(numbers.max()) >= len(self._kept):
            return layer.features(ids, folds)
        keys = torch.cat([ids, (numbers if folds is None else folds)[None]]).T.int()
        stale = (self._keys.index_select(0, numbers) != keys).any(1).nonzero().flatten()
        if len(stale):
            read, _ = layer.statistics.hosted(
                ids[:, stale], None if folds is None else folds[stale]
            )
            by_row = read.to(self._dtype).flatten(0, 1).T.contiguous()
            self._kept.flatten(1).index_copy_(0, numbers[stale], by_row)
            self._keys.index_copy_(0, numbers[stale], keys[stale])
        inputs = self._kept.index_select(0, numbers)
        if layer.ranks is not None:  # They are one lookup away, and would double what is kept.
            inputs = torch.cat([inputs, layer.ranks.of(ids).to(self._dtype).transpose(0, 1)], 2)
        return SideFeatures(inputs.permute(1, 2, 0), None)


def _joined(parts: Sequence[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None
