"""This process's place among the ranks. A single process is a job of one rank."""

import copy
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from prectr.pipeline.distributed.addresses import LOOPBACK, exchange_addresses, gloo_bound_to
from prectr.pipeline.distributed.group import RankGroup, peer_timeout
from prectr.pipeline.distributed.hardware import (
    assign_gpus,
    keep_freed_memory,
    usable_cores,
    usable_memory,
)
from prectr.pipeline.distributed.log_filters import quiet_libraries
from prectr.pipeline.distributed.watchdog import watching
from prectr.pipeline.errors import Interruption, UserError

T = TypeVar("T")

# Healthy ranks wait this long for one that reads a large file. The watchdog finds dead ones.
_WAIT_FOR_WORK = timedelta(days=1)
_ABANDON_SECONDS = 1.0


@dataclass(frozen=True)
class DistributedContext(RankGroup):
    """A rank's device and the process groups through which it reaches others."""

    devices: list[str]
    """The device of each rank."""
    control: dist.ProcessGroup
    """A gloo group for small messages and metrics."""
    saving: dist.ProcessGroup
    """A second gloo group, for the thread that writes checkpoints."""

    @property
    def device(self) -> torch.device:
        return torch.device(self.devices[self.rank])

    @property
    def gpus(self) -> int:
        """Return the number of GPUs in the whole job."""
        return self.size if self.device.type == "cuda" else 0

    @property
    def host_memory(self) -> int:
        """Return this rank's share of its host's memory, in bytes."""
        return usable_memory() // self.ranks_on_host

    @property
    def memory(self) -> int:
        """Return the memory of this rank's device, in bytes."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return self.host_memory

    def all_gather(self, value: T) -> list[T]:
        return _gather(value, self.control)

    def add_up(self, array: Any) -> None:
        dist.all_reduce(torch.from_numpy(array), group=self.control)

    def exchange(self, rows: Any, counts: list[int]) -> Any:
        coming = torch.empty(self.size, dtype=torch.int64)
        dist.all_to_all_single(coming, torch.tensor(counts), group=self.control)
        sent = torch.from_numpy(rows).contiguous()
        received = sent.new_empty(int(coming.sum()), *sent.shape[1:])
        dist.all_to_all_single(received, sent, coming.tolist(), counts, group=self.control)
        return received.numpy()

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Return the sum of all ranks' values, as a new tensor on the CPU."""
        total = values.to("cpu", copy=True)
        dist.all_reduce(total, group=self.control)
        return total

    def uses_bf16(self, precision: str) -> bool:
        return precision == "bf16" or (precision == "auto" and has_fast_bf16(self.device))


def _gather(value: T, group: dist.ProcessGroup) -> list[T]:
    if group.size() == 1:  # One rank gets a copy as several do, but waits for no thread of gloo's.
        return [copy.deepcopy(value)]
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def has_fast_bf16(device: torch.device) -> bool:
    """Tell whether bf16 runs in hardware. Emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))


def _meet(seconds: float) -> tuple[dist.Store, int, list[str]]:
    """Return the job's store, this process's rank, and every rank's address."""
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, [LOOPBACK]
    # Ranks reach this line at different times, as fast as their hosts import torch.
    patience = timedelta(seconds=max(seconds, 60))
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=patience))
        return store, rank, exchange_addresses(store, rank, size, os.environ["MASTER_ADDR"])
    except dist.DistError as error:
        cause = str(error).partition("\n")[0]
        raise Interruption(f"Not every rank started in time: {cause}") from error


@contextmanager
def _connected(backend: str, seconds: float) -> Iterator[None]:
    if dist.is_initialized():
        raise UserError("This process has a process group already. Train in one of its own.")
    store, rank, addresses = _meet(seconds)
    # Long waits for a healthy rank are in the control group, so NCCL's means a stuck GPU or link.
    timeout = timedelta(seconds=seconds) if backend == "nccl" else None
    with gloo_bound_to(addresses[rank]):
        size = len(addresses)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        try:
            yield
        except BaseException:
            _abandon(backend)
            raise
        dist.destroy_process_group()


def _abandon(backend: str) -> None:
    """Leave the process groups without waiting for the peers, as destroying NCCL's would."""
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
        return
    abort = dist.distributed_c10d._abort_process_group
    leave = abort if backend == "nccl" else dist.destroy_process_group
    thread = threading.Thread(target=leave, daemon=True)
    thread.start()
    thread.join(_ABANDON_SECONDS)  # The error is printed only after this.


@contextmanager
def init_distributed(
    use_gpus: bool = True, owns_process: bool = True
) -> Iterator[DistributedContext]:
    """Join the ranks that torchx or torchrun started: NCCL where there is a GPU, else gloo.

    Only a job that owns its process tunes the allocator and the floating-point mode. Neither can
    be undone: glibc does not tell its old values, and the libraries' threads inherit the mode.
    """
    if owns_process:
        keep_freed_memory()
        # Rows that are never looked up decay towards denormal numbers, which are slow on a CPU.
        torch.set_flush_denormal(True)
    count, seconds = torch.cuda.device_count() if use_gpus else 0, peer_timeout()
    gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    with ExitStack() as stack:
        stack.enter_context(quiet_libraries())
        hook = sys.excepthook  # torch makes this hook name the rank, for each new process group.
        if not owns_process:
            stack.callback(setattr, sys, "excepthook", hook)
        stack.enter_context(_connected("nccl" if gpus else "gloo", seconds))
        if dist.get_world_size() > 1:
            stack.enter_context(watching(seconds))
        control, saving = (dist.new_group(backend="gloo", timeout=_WAIT_FOR_WORK) for _ in "ab")
        hosts = _gather(socket.gethostname(), control)
        devices = assign_gpus(hosts, _gather(gpus, control))
        context = DistributedContext(dist.get_rank(), hosts, devices, control, saving)
        if gpus:
            stack.enter_context(torch.cuda.device(context.device))
            torch.cuda.set_device(context.device)
        if "OMP_NUM_THREADS" not in os.environ:
            threads = torch.get_num_threads()
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(max(1, min(usable_cores(), threads) // context.ranks_on_host))
        yield context
    sys.excepthook = hook
