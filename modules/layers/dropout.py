"""Dropout that is cheap on a CPU."""

import math

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """On a CPU, this dropout spends 16 random bits on an element.

    The rate is therefore rounded down to a multiple of 1/65,536. torch's dropout spends 64 bits,
    from a slower generator, which can take a sixth of a small model's step.
    """

    def forward(self, input: Tensor) -> Tensor:
        dropped = int(self.p * _LEVELS)
        eager = input.is_cpu and not torch.compiler.is_compiling()
        if not (self.training and eager and 0 < dropped < _LEVELS):
            return super().forward(input)
        # torch's generator supplies the seed, and so still decides the result.
        bits = np.random.SFC64(int(torch.randint(1 << 62, ())))
        words = bits.random_raw(math.ceil(input.numel() / 4))
        levels = torch.from_numpy(words.view(np.int16))[: input.numel()].view(input.shape)
        kept = levels.ge_(dropped - _LEVELS // 2)
        scale = torch.tensor(_LEVELS / (_LEVELS - dropped), dtype=input.dtype)
        if input.element_size() == 2:  # Writing the scale's bits saves a conversion.
            return input * kept.mul_(int(scale.view(torch.int16))).view(input.dtype)
        return input * kept.to(input.dtype).mul_(scale)
