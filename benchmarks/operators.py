"""Counting what a GPU would see of some work: its operators, and the reads that wait for them."""

import inspect
import re
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from prectr.benchmarks.mirror import Traffic

_READS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "bincount")
_WITHOUT_KERNEL = ("empty", "new_empty", "_unsafe_view", "detach", "lift", "set_")
_HOST_READERS = re.compile("^fbgemm_gpu|SplitLookupFunction|AccumulateGrad")
"""FBGEMM reads its settings, and DDP its map of used weights, from tensors on the host."""


class Counts:
    """The operators that launch a kernel, and the host reads by the module that reads."""

    def __init__(self) -> None:
        self.operators: Counter[str] = Counter()
        self.reads: Counter[str] = Counter()

    @property
    def reads_in_torchrec(self) -> int:
        return sum(count for name, count in self.reads.items() if name.startswith("torchrec"))

    def add_read(self) -> None:
        if not _HOST_READERS.search(reader := _reader()):
            self.reads[reader] += 1


def _reader() -> str:
    """Name the running node of a backward pass, or else the nearest module outside torch."""
    if torch._C._current_graph_task_id() >= 0:
        node = torch._C._current_autograd_node()
        return str(node.name()) if node else "AccumulateGrad"  # DDP finishes after the last node.
    modules = (
        str(frame.f_globals.get("__name__"))
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return next(name for name in modules if name != __name__ and name.split(".")[0] != "torch")


def _is_read(name: str, arguments: Any, options: dict[str, Any]) -> bool:
    """Tell whether an operator's result, or its shape, depends on values on the device."""
    if name == "repeat_interleave":
        return options.get("output_size") is None
    if name == "index":
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return name in _READS


class _Operators(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if not Traffic.is_imitating and func.namespace not in ("profiler", "c10d"):
            if _is_read(name, args, kwargs):
                self._counts.add_read()
            elif not func.is_view and not name.startswith(_WITHOUT_KERNEL):
                self._counts.operators[name] += 1
        return func(*args, **kwargs)


class _Copies(TorchFunctionMode):
    """On a CPU, these reads call no operator."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self._counts.add_read()
        return func(*args, **(kwargs or {}))


@contextmanager
def counting() -> Iterator[Counts]:
    counts = Counts()
    with _Operators(counts), _Copies(counts):
        yield counts
