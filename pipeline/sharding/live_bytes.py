"""Measuring the memory that each row adds to a computation."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def bytes_per_row(step: Callable[[int], object], rows: int) -> int:
    """Take a step on so many rows and on twice as many. The difference leaves out the weights."""
    timelines: list[list[int]] = []
    for count in (rows, 2 * rows):
        with _LiveBytes() as meter:
            step(count)
        timelines.append(meter.timeline)
    few, many = timelines
    return max(more - fewer for fewer, more in zip(few, many, strict=False)) // rows


class _LiveBytes(TorchDispatchMode):
    """Lists, after each operator, the bytes that operators made and that still live."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.timeline: list[int] = []
        self._live = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # To skip it, torch would import it, which takes seconds.

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        self.timeline.append(self._live)
        return result

    def _add(self, size: int) -> None:
        self._live += size


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return {id(storage): storage for storage in storages}
