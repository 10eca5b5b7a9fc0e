"""Adam and row-wise Adagrad, each in a fixed number of operators for any number of tensors.

torch's and TorchRec's optimizers give the same updates, but walk their tensors in each step.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from prectr.pipeline.sharding.planner import ADAGRAD_EPS
from prectr.pipeline.training.gradients import gradient_of

_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Adam:
    """Call torch's fused kernel once, for parameters that share a weight decay."""

    def __init__(self, parameters: Sequence[Tensor], weight_decay: float, decoupled: bool) -> None:
        self.parameters = list(filter(torch.numel, parameters))
        self._weight_decay = weight_decay
        self._kernel: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
        device = self.parameters[0].device if self.parameters else None
        self._counts = torch.zeros(len(self.parameters), device=device)
        self.steps = self._counts.unbind()
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = [torch.zeros_like(parameter) for parameter in self.parameters]

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update the parameters."""
        if self.parameters:
            self._counts += 1
            gradients = list(map(gradient_of, self.parameters))
            tensors = self.parameters, gradients, self.means, self.squares
            self._kernel(*tensors, [], self.steps, lr=lr, weight_decay=self._weight_decay, **_ADAM)


class ReplicatedAdagrad:
    """Apply the fused kernel's row-wise Adagrad to tables that lie in one flat parameter."""

    def __init__(self, flat: Tensor, tables: Mapping[str, Tensor], width: int) -> None:
        self.flat, self._rows = flat, flat.detach().view(-1, width)
        self._sums = flat.new_zeros(len(self._rows), 1)
        self.sums: dict[str, Tensor] = {}
        """Each table has a sum of squared gradients for each row."""
        for name, table in tables.items():
            first = (table.storage_offset() - flat.storage_offset()) // width
            self.sums[name] = self._sums[first : first + len(table), 0]

    def step(self, lr: float) -> None:
        gradient = gradient_of(self.flat).view_as(self._rows)
        self._sums += gradient.square().mean(1, keepdim=True)
        self._rows.addcdiv_(gradient, self._sums.sqrt().add_(ADAGRAD_EPS), value=-lr)
