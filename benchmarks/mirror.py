"""The first rank of a large job in one process, whose peers all do what it does."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.distributed.log_filters import quiet_libraries
from prectr.pipeline.sharding.planner import Cluster

_C10D: Any = torch._C._distributed_c10d


class Traffic:
    """Count the collectives of all mirrored groups, and the time that imitating them took."""

    calls: Counter[str] = Counter()  # noqa: RUF012
    seconds = 0.0
    is_imitating = False


def _collective(name: str) -> Callable[[Callable[..., None]], Callable[..., dist.Work]]:
    def decorate(imitate: Callable[..., None]) -> Callable[..., dist.Work]:
        @wraps(imitate)
        def call(group: dist.ProcessGroup, *arguments: Any, **_: Any) -> dist.Work:
            start, Traffic.is_imitating = time.thread_time(), True
            with torch.no_grad():
                imitate(group, *arguments)
            done: torch.futures.Future[Any] = torch.futures.Future()
            done.set_result(arguments[:1] and arguments[0])
            work: dist.Work = _C10D._create_work_from_future(done)
            Traffic.calls[name] += 1
            Traffic.is_imitating = False
            Traffic.seconds += time.thread_time() - start
            return work

        return call

    return decorate


class _Mirror(dist.ProcessGroup):
    """Each peer sends rank 0 what that sends itself. The sizes are right, and the sums are not."""

    group_name: Any = ""
    _device_types: Any = (torch.device("cpu"),)

    def _set_group_name(self, name: str) -> None:
        self.group_name = name

    def getBackendName(self) -> str:
        return "mirror"

    @_collective("all_to_all")
    def alltoall_base(
        self, output: Tensor, sent: Tensor, _: Any, sizes: list[int], *__: Any
    ) -> None:
        kept = sent[: sizes[0] if sizes else len(sent) // self.size()].flatten()
        if output.numel() == kept.numel() * self.size():
            output.view(self.size(), len(kept)).copy_(kept)
        else:  # These are looked-up rows, of which the ranks hold unequal numbers.
            output.zero_()

    @_collective("all_gather")
    def allgather(self, outputs: list[list[Tensor]], sent: list[Tensor], *_: Any) -> None:
        for output in outputs[0]:
            output.copy_(sent[0])

    @_collective("all_gather")
    def _allgather_base(self, output: Tensor, sent: Tensor, *_: Any) -> None:
        output.view(self.size(), sent.numel()).copy_(sent.flatten())

    @_collective("reduce_scatter")
    def _reduce_scatter_base(self, output: Tensor, sent: Tensor, *_: Any) -> None:
        output.copy_(sent[: len(output)])

    allreduce = _collective("all_reduce")(lambda *_: None)
    broadcast = _collective("broadcast")(lambda *_: None)
    barrier = _collective("barrier")(lambda *_: None)
    all_to_all_single, all_gather_single = alltoall_base, _allgather_base
    reduce_scatter_single = _reduce_scatter_base


@contextmanager
def mirrored(cluster: Cluster) -> Iterator[DistributedContext]:
    """Be rank 0 of the cluster, on the CPU. TorchRec keeps its groups, so a process has one try."""
    os.environ["LOCAL_WORLD_SIZE"] = str(cluster.ranks_per_node)
    mirror: Any = _Mirror
    dist.Backend.register_backend(
        "mirror", lambda _, rank, size, __: mirror(rank, size), devices=["cpu"]
    )
    with quiet_libraries():
        dist.init_process_group("mirror", store=dist.HashStore(), rank=0, world_size=cluster.ranks)
        hosts = [str(rank // cluster.ranks_per_node) for rank in range(cluster.ranks)]
        group: Any = dist.group.WORLD
        yield DistributedContext(0, hosts, ["cpu"] * cluster.ranks, group, group)
        dist.destroy_process_group()
