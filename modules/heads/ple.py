"""PLE, progressive layered extraction."""

from collections.abc import Sequence

from torch import Tensor, nn

from prectr.modules.heads.base import Gate, Head, HeadShape, relu_layers

_EXPERTS = 2


class PLE(Head):
    """Levels of experts, some shared and some for one label alone (Tang et al., 2020).

    With one level, this is the paper's customised gate control (CGC).
    """

    def __init__(self, shape: HeadShape) -> None:
        width = shape.expert_hidden[-1]
        super().__init__(shape, width)
        self.levels = nn.ModuleList(
            Extraction(shape, width if level else shape.q, is_last=level == shape.levels - 1)
            for level in range(shape.levels)
        )

    def forward(self, q: Tensor) -> Tensor:
        inputs = [q] * (len(self.towers) + 1)
        for level in self.levels:
            inputs = level(inputs)
        return self.through_towers(inputs)


class Extraction(nn.Module):
    """An extraction network: a group of experts for each label, and then a shared group.

    A label's gate mixes its experts and the shared ones. The shared gate mixes all experts, and
    the last level has none, as no tower would read it.
    """

    def __init__(self, shape: HeadShape, input_dim: int, is_last: bool) -> None:
        super().__init__()
        self.count, groups = shape.experts or _EXPERTS, shape.labels + 1
        self.experts = nn.ModuleList(
            relu_layers(input_dim, shape.expert_hidden) for _ in range(groups * self.count)
        )
        self.gates = nn.ModuleList(Gate(input_dim, 2 * self.count) for _ in range(shape.labels))
        self.shared_gate = None if is_last else Gate(input_dim, groups * self.count)

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Map each group's [B, input_dim] input to each gate's [B, H] output."""
        count = self.count
        outputs = [expert(inputs[number // count]) for number, expert in enumerate(self.experts)]
        mixed = [
            gate(inputs[label], outputs[label * count : (label + 1) * count] + outputs[-count:])
            for label, gate in enumerate(self.gates)
        ]
        if self.shared_gate is not None:
            mixed.append(self.shared_gate(inputs[-1], outputs))
        return mixed
