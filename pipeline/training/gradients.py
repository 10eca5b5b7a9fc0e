"""Averaging the gradients of what every rank holds a copy of."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def gradient_of(parameter: Tensor) -> Tensor:
    """A weight that a step did not use has a gradient of zero, as another rank may have used it."""
    gradient = parameter.grad
    return torch.zeros_like(parameter) if gradient is None else gradient


class GradientAverage:
    """Average all gradients in one all-reduce, whose order of summing never changes.

    All ranks start from the first rank's weights.
    """

    def __init__(self, parameters: list[Tensor], in_bf16: bool) -> None:
        self._parameters, self._in_bf16 = parameters, in_bf16
        self._group: Any = dist.group.WORLD
        sizes = [parameter.numel() for parameter in parameters]
        self._flat = parameters[0].new_empty(sum(sizes))
        self._views = [
            part.as_strided(parameter.shape, parameter.stride())
            for part, parameter in zip(self._flat.split(sizes), parameters, strict=True)
        ]
        with torch.no_grad():
            torch._foreach_copy_(self._views, parameters)
            dist.broadcast(self._flat, 0)
            torch._foreach_copy_(parameters, self._views)

    @torch.no_grad()
    def __call__(self) -> None:
        torch._foreach_copy_(self._views, list(map(gradient_of, self._parameters)))
        self._flat.div_(self._group.size())
        sent = self._flat.bfloat16() if self._in_bf16 else self._flat
        self._group.allreduce([sent]).wait()
        if self._in_bf16:
            self._flat.copy_(sent)
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.grad = view
