"""The layers of several MLPs side by side, and a short way to train them on a CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prectr.modules.layers.dropout import Dropout
from prectr.modules.layers.mlp import MLP


class MemberLayer(nn.Module):
    """Map [members, inputs, B] to [members, outputs, B].

    With the rows last, batch norm needs no copy between the products.
    """

    def __init__(self, config: MLP.Config, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, outputs, inputs).uniform_(-bound, bound))
        self.norm = nn.BatchNorm1d(members * outputs) if config.batch_norm else None
        self.bias = None if config.batch_norm else nn.Parameter(torch.zeros(members, outputs, 1))
        self.dropout = Dropout(config.dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = torch.bmm(self.weight, inputs)
        if self.norm is not None:
            outputs = self.norm(outputs.flatten(0, 1)[None]).view_as(outputs)
        if self.bias is not None:
            outputs = outputs + self.bias.to(outputs.dtype)
        dropped: Tensor = self.dropout(outputs.relu())
        return dropped


def trained_on_cpu(layers: Sequence[Any], embeddings: Tensor) -> Tensor:
    """Map [B, F, members x D] to [B, members x outputs], as layers with batch norm do in training.

    A small step's time goes into calling operators, and this calls a third as many.
    """
    weights = [w for layer in layers for w in (layer.weight, layer.norm.weight, layer.norm.bias)]
    q: Tensor = _Layers.apply(layers, embeddings, *weights)  # type: ignore[no-untyped-call]
    return q


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Sequence[Any], embeddings: Tensor, *_: Tensor) -> Tensor:
        rows, fields, _width = ctx.shape = embeddings.shape
        members, ctx.layers, saved = len(layers[0].weight), layers, []
        by_member = _permuted(embeddings.reshape(rows, fields, members, -1), 2, 0, 1)
        state = by_member.view(members, rows, -1).mT
        for layer in layers:
            norm, scale, weight = layer.norm, layer.dropout.scale, layer.weight.to(state.dtype)
            sums = torch.bmm(weight, state).view(1, -1, rows)
            gain = norm.weight * scale
            outputs, *moments = _normalised(norm, sums, gain, norm.bias * scale)
            saved += [state, weight, sums, gain, *moments, layer.dropout.rectify_(outputs)]
            state = outputs.view(members, -1, rows)
        ctx.save_for_backward(*saved)
        return state.view(-1, rows).T

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, fields, _ = ctx.shape
        gradient, saved, found = (
            gradients[0].T.contiguous(),
            list(ctx.saved_tensors),
            list[Tensor](),
        )
        for layer in reversed(ctx.layers):
            *saved, state, weight, sums, gain, mean, inverse, outputs = saved
            gradient = torch.ops.aten.threshold_backward.default(
                gradient.view_as(outputs), outputs, 0
            )
            gradient, *of_norm = torch.ops.aten.native_batch_norm_backward.default(
                gradient, sums, gain, None, None, mean, inverse, True, layer.norm.eps, [True] * 3
            )
            torch._foreach_mul_(of_norm, layer.dropout.scale)
            gradient = gradient.view(len(weight), -1, rows)
            found[:0] = [torch.bmm(gradient, state.mT), *of_norm]
            gradient = torch.bmm(weight.mT, gradient) if saved else torch.bmm(gradient.mT, weight)
        by_row = _permuted(gradient.view(len(gradient), rows, fields, -1), 1, 2, 0)
        return None, by_row.view(ctx.shape), *found


def _normalised(norm: Any, sums: Tensor, gain: Tensor, bias: Tensor) -> list[Tensor]:
    """Return batch norm's outputs, means and inverse deviations of [1, channels, B] sums.

    Group norm with a group for each channel gives the same, and is four times as fast on a CPU.
    """
    _, channels, rows = sums.shape
    outputs, mean, inverse = torch.native_group_norm(
        sums, gain, bias, 1, channels, rows, channels, norm.eps
    )
    mean, inverse = mean.view(-1), inverse.view(-1)
    unbiased = inverse.pow(-2).sub_(norm.eps).mul_(rows / (rows - 1))
    torch._foreach_lerp_([norm.running_mean, norm.running_var], [mean, unbiased], norm.momentum)
    norm.num_batches_tracked.add_(1)
    return [outputs, mean, inverse]


def _permuted(tensor: Tensor, *order: int) -> Tensor:
    """Copy with the first three of four dimensions in another order, 16 bytes at a time."""
    is_whole = tensor.is_contiguous() and not tensor.shape[3] * tensor.element_size() % 16
    moved = tensor.view(torch.complex128) if is_whole else tensor
    return moved.permute(*order, 3).contiguous().view(tensor.dtype)
