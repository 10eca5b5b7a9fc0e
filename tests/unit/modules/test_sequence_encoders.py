"""Each sequence encoder and numeric layer against its formula, written as loops over one row."""

import math

import pytest
import torch
from torch import cat, stack
from torch.nn.functional import layer_norm, leaky_relu, silu

from prectr.modules.layers.numeric import PiecewiseLinear
from prectr.modules.sequence_encoder import HistoryShape
from prectr.modules.sequence_encoders import SEQUENCE_ENCODERS

WIDTH, LENGTH = 6, 7


def affine(layer, x):
    return layer.weight @ x + (0 if layer.bias is None else layer.bias)


def norm(layer, x):
    return layer_norm(x, x.shape, layer.weight, layer.bias)


def mean(m, items, target):
    return sum(items) / len(items)


def din(m, items, target):
    total = 0
    for item in items:
        hidden = affine(m.hidden, cat([item, item * target, target]))
        hidden = torch.where(hidden > 0, hidden, m.activation.weight * hidden)
        total = total + affine(m.weigh, hidden) * item
    return total


def attention(m, items, target):
    parts = []
    for query, biases in zip(affine(m.query, target).chunk(m.heads), m.bias, strict=True):
        weights = stack([query @ item + biases[age] for age, item in enumerate(items)]).softmax(0)
        pooled = sum(weight * item for weight, item in zip(weights, items, strict=True))
        parts += [pooled, pooled * target]
    return affine(m.output, cat(parts))


def events(m, items, target):
    """With one list, each item stands for its outcome too."""
    means = []
    for sharpness, emphasis, (slope,) in zip(m.sharpness, m.emphasis, m.bias, strict=True):
        query = target * emphasis * sharpness / 4
        scores = [query @ item + slope * math.log(1 + age) for age, item in enumerate(items)]
        pairs = zip(stack(scores).softmax(0), items, strict=True)
        means.append(
            sum(weight * cat([item * affine(m.gate, item), item]) for weight, item in pairs)
        )
    inputs = cat([*means, *(mean[:WIDTH] * target for mean in means), target])
    return affine(m.output, affine(m.hidden, inputs).relu())


def bst(m, items, target):
    states = [state + m.positions[place] for place, state in enumerate([target, *items])]
    for block in m.blocks:
        projected = [affine(block.project, state).view(3, block.heads, -1) for state in states]
        for i, (queries, _, _) in enumerate(projected):
            heads = []
            for head, query in enumerate(queries):
                scores = stack([query @ other[1, head] / len(query) ** 0.5 for other in projected])
                pairs = zip(scores.softmax(0), projected, strict=True)
                heads.append(sum(weight * other[2, head] for weight, other in pairs))
            state = norm(block.first_norm, states[i] + affine(block.merge, cat(heads)))
            fed = affine(block.contract, leaky_relu(affine(block.expand, state)))
            states[i] = norm(block.second_norm, state + fed)
    return m.output.weight[:, : WIDTH * len(states)] @ cat(states)


def hstu(m, items, target):
    states = [*reversed(items), target]  # This is the paper's order: oldest first.
    for unit in m.units:
        inputs = [norm(unit.input_norm, state) for state in states]
        u_q = [silu(affine(unit.gate_and_query, x)).view(2, unit.heads, -1) for x in inputs]
        k_v = [silu(affine(unit.key_and_value, x)).view(2, unit.heads, -1) for x in inputs]
        for i, (u, q) in enumerate(u_q):
            heads = [
                sum(
                    silu(q[head] @ k[head] + unit.bias[i - j]) / (LENGTH + 1) * v[head]
                    for j, (k, v) in enumerate(k_v[: i + 1])
                )
                for head in range(unit.heads)
            ]
            gated = norm(unit.attention_norm, cat(heads)) * u.flatten()
            states[i] = states[i] + affine(unit.output, gated)
    return states[-1]


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        parameter.data.normal_(std=0.5)
    return module.eval()


@pytest.mark.parametrize("name", SEQUENCE_ENCODERS)
@pytest.mark.parametrize("sizes", [{}, {"layers": 3, "heads": 3}], ids=str)
@pytest.mark.parametrize("padded_to", [4, LENGTH])
def test_an_encoder_equals_its_formula_whatever_the_padding(name, sizes, padded_to):
    encoder = randomised(SEQUENCE_ENCODERS[name](HistoryShape(WIDTH, LENGTH, **sizes)))
    lengths = torch.tensor([1, 4, 2, padded_to])
    real = torch.arange(padded_to) < lengths[:, None]
    items = torch.randn(4, padded_to, WIDTH).double() * real[..., None]
    targets = torch.randn(4, WIDTH).double()
    expected = [
        globals()[name](encoder, list(row[:length]), target)
        for row, length, target in zip(items, lengths, targets, strict=True)
    ]
    torch.testing.assert_close(encoder(items, targets, real), stack(expected))


def test_a_number_s_embedding_is_a_linear_map_of_its_piecewise_linear_encoding():
    layer, buckets = randomised(PiecewiseLinear(5, 3)), range(5)

    def encoded(bucket, position):
        return torch.tensor([1.0 if k < bucket else position * (k == bucket) for k in buckets])

    def formula(bucket, position):
        centre = sum(encoded(k, 0.5) for k in buckets) / 5
        return (encoded(bucket, position) - centre).double() @ layer.slopes * layer.scale

    cases = [(0, 0.0), (0, 1.0), (1, 0.0), (3, 0.25), (4, 1.0)]
    ids = torch.tensor([2 + bucket for bucket, _ in cases] + [0, 1, 7, -3])
    positions = torch.tensor([position for _, position in cases] + [0.5] * 4).double()
    found = layer(ids, positions[:, None])
    torch.testing.assert_close(found[:5], stack([formula(*case) for case in cases]))
    assert not found[5:].any()
