"""Putting a model on a GPU, to score files."""

import logging

import torch
from torch import Tensor

from prectr.modules.inference.backbone import InferenceBackbone, WholeTable, whole_tables
from prectr.pipeline.distributed.group import RankGroup

logger = logging.getLogger(__name__)

_TABLES_SHARE = 0.75
"""Tables may take this share of a GPU's free memory. The rest is for layers and activations."""


class _HostTable(WholeTable):
    """Stays in the host's memory, and sends a GPU the rows that it looks up."""

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids.cpu()).to(ids.device)


def place(network: InferenceBackbone, group: RankGroup) -> None:
    """Move a model to this rank's GPU, if there is one. Ranks share those that they outnumber."""
    if not torch.cuda.is_available():
        return
    gpus = torch.cuda.device_count()
    on_host = group.hosts[: group.rank].count(group.hosts[group.rank])
    device = torch.device("cuda", on_host % gpus)
    sharing = len(range(device.index, group.ranks_on_host, gpus))
    stay = move(network, device, _TABLES_SHARE * torch.cuda.mem_get_info(device)[0] / sharing)
    logger.info(f"Scoring on {device}{', with the tables in host memory' * stay}.")


def move(network: InferenceBackbone, device: torch.device, room: float) -> bool:
    """Move a model, and tell whether its tables stayed since they take more bytes than `room`."""
    tables = whole_tables(network)
    stay = sum(buffer.nbytes for table in tables.values() for buffer in table.buffers()) > room
    for path in tables if stay else ():
        network.set_submodule(path, torch.nn.Identity())
    network.to(device)
    for path, table in tables.items() if stay else ():
        network.set_submodule(path, _HostTable(table.rows, table.scales))
    return stay
