"""Fi-GNN."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from prectr.modules.interaction import Interaction
from prectr.modules.layers.attention import SelfAttention
from prectr.modules.layers.pairs import count_pairs


class FiGNN(Interaction):
    """A gated graph network whose nodes are the fields (Li et al., 2019)."""

    class Config(Interaction.Config):
        layers: PositiveInt = 3
        """The number of interaction layers."""
        heads: PositiveInt = 1
        """The number of attention heads."""

    def __init__(self, config: Config, fields: int, width: int) -> None:
        count_pairs(fields)
        super().__init__(output_dim=fields * width)
        self.steps = config.layers
        self.attention = SelfAttention(width, width, config.heads)
        self.edge = nn.Linear(width, 2, bias=False)  # These are the halves of w in w.[h_i, h_j].
        self.outgoing = nn.Parameter(torch.randn(fields, width, width) / width**0.5)
        self.incoming = nn.Parameter(torch.randn(fields, width, width) / width**0.5)
        self.bias = nn.Parameter(torch.zeros(width))
        self.gru = nn.GRUCell(width, width)
        self.importance = nn.Linear(fields * width, fields)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return the nodes' final states, each times its importance, as [B, F * D]."""
        # Without the residual, all nodes would start as the same mean of small embeddings.
        first = state = (self.attention(embeddings) + embeddings).relu()
        node, neighbour = self.edge(first).chunk(2, dim=2)
        loops = torch.eye(first.shape[1], dtype=torch.bool, device=first.device)
        graph = leaky_relu(node + neighbour.mT).masked_fill(loops, -torch.inf).softmax(2)
        for _ in range(self.steps):
            sent = torch.einsum("bfd,fde->bfe", state, self.outgoing)
            received = torch.einsum("bfd,fde->bfe", graph @ sent, self.incoming) + self.bias
            state = self.gru(received.flatten(0, 1), state.flatten(0, 1)).view_as(first) + first
        q: Tensor = state * self.importance(state.flatten(1)).sigmoid()[..., None]
        return q.flatten(1)
