"""MMoE, the multi-gate mixture of experts."""

from torch import Tensor, nn

from prectr.modules.heads.base import Gate, Head, HeadShape, relu_layers

_EXPERTS = 4


class MMoE(Head):
    """All labels share the experts, and each mixes them by its gate (Ma et al., KDD 2018)."""

    def __init__(self, shape: HeadShape) -> None:
        super().__init__(shape, shape.expert_hidden[-1])
        count = shape.experts or _EXPERTS
        self.experts = nn.ModuleList(
            relu_layers(shape.q, shape.expert_hidden) for _ in range(count)
        )
        self.gates = nn.ModuleList(Gate(shape.q, count) for _ in range(shape.labels))

    def forward(self, q: Tensor) -> Tensor:
        outputs = [expert(q) for expert in self.experts]
        return self.through_towers([gate(q, outputs) for gate in self.gates])
