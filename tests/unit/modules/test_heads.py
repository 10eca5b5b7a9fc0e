"""Each head for several labels, and its loss, against the papers' formulas written as loops."""

import math
from dataclasses import replace

import pytest
import torch
from support import batch_of, schema_of
from torch import nn

from prectr.modules.backbone import Encoding
from prectr.modules.click import Click
from prectr.modules.heads import HEADS
from prectr.modules.heads.base import HeadShape, MemberHeads
from prectr.modules.heads.esmm import ESMM
from prectr.modules.objective import Sizes

SHAPE = HeadShape(q=5, labels=3, tower_hidden=(4, 3), expert_hidden=(6, 4), experts=2, levels=3)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def enlarged(module):
    """Freshly drawn weights are so small that every gate would be nearly uniform."""
    for parameter in module.parameters():
        parameter.normal_(0, 0.6)
    return module


def affine(layer, x):
    biases = [0] * layer.out_features if layer.bias is None else layer.bias.tolist()
    rows = zip(layer.weight.tolist(), biases, strict=True)
    return [sum(w * value for w, value in zip(row, x, strict=True)) + bias for row, bias in rows]


def linears(layers):
    return [layer for layer in layers if isinstance(layer, nn.Linear)]


def expert(layers, x):
    for layer in layers:
        x = [max(0, value) for value in affine(layer, x)]
    return x


def tower(head, label, x):
    *hidden, last = linears(head.towers[label])
    return sigmoid(affine(last, expert(hidden, x))[0])


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def mix(gate, x, outputs):
    odds = [math.exp(value) for value in affine(gate.linear, x)]
    return [
        sum(odd / sum(odds) * output[i] for odd, output in zip(odds, outputs, strict=True))
        for i in range(len(outputs[0]))
    ]


def shared_bottom(head, x):
    return [tower(head, label, x) for label in range(3)]


def mmoe(head, x):
    outputs = [expert(linears(layers), x) for layers in head.experts]
    assert len(outputs) == 2
    return [tower(head, label, mix(head.gates[label], x, outputs)) for label in range(3)]


def ple(head, x):
    inputs, shared_input = [x, x, x], x
    assert len(head.levels) == 3
    for level in head.levels:
        experts = list(map(linears, level.experts))
        specific = [[expert(experts[2 * k + i], inputs[k]) for i in range(2)] for k in range(3)]
        shared = [expert(layers, shared_input) for layers in experts[6:]]
        inputs = [mix(level.gates[k], inputs[k], specific[k] + shared) for k in range(3)]
        if level is not head.levels[-1]:
            every = specific[0] + specific[1] + specific[2] + shared
            shared_input = mix(level.shared_gate, shared_input, every)
    return [tower(head, label, inputs[label]) for label in range(3)]


def esmm(head, x):
    click, cart, purchase = shared_bottom(head, x)
    return [click, click * cart, click * cart * purchase]


FORMULAS = {"shared_bottom": shared_bottom, "mmoe": mmoe, "ple": ple, "esmm": esmm}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_is_its_formula(name):
    head, q = enlarged(HEADS[name](SHAPE)), torch.randn(6, 5)
    expected = torch.tensor([FORMULAS[name](head, row) for row in q.tolist()])
    assert expected.std(0).max() > 1e-3
    torch.testing.assert_close(head(q).sigmoid(), expected)


@pytest.mark.parametrize("name", HEADS)
def test_the_loss_adds_up_the_known_labels_of_each_member_by_their_weights(name):
    heads = enlarged(MemberHeads(HEADS[name], SHAPE._replace(q=10), members=2))
    objective = Click(Click.Config(), schema_of([1, 1]), Sizes(4, 10, 2), heads)
    labels = [[1, 1, 0], [1, -1, -1], [0, -1, -1], [-1, 1, -1], [0, 0, 0], [1, 1, 1]]
    weights, traffic = [0.5, 2, 1, 3, 0, 9], [0.1, 0.4, 2, 0.6, 0, 9]
    batch = replace(
        batch_of([[[0]]] * 6, padding=1),
        labels=torch.tensor(labels).float(),
        weights=torch.tensor(weights).double(),
        traffic_weights=torch.tensor(traffic).double(),
    )
    if name == "esmm":
        labels[2] = [0, 0, 0]
    q, total = torch.randn(6, 10), 0
    for row in range(5):
        for member, head in enumerate(heads.members):
            scores = FORMULAS[name](head, q[row, 5 * member : 5 * member + 5].tolist())
            for k, (label, score) in enumerate(zip(labels[row], scores, strict=True)):
                if label >= 0:
                    total -= (traffic if k else weights)[row] * math.log(abs(1 - label - score))
    before = objective(Encoding(q, q), batch)
    assert before.losses["click"].item() == pytest.approx(total / 5 / 2, rel=1e-5)
    objective.shift_first_label(1.5)
    after = objective(Encoding(q, q), batch)
    torch.testing.assert_close(after.logits[:, 0], before.logits[:, 0] + 1.5)


def test_esmm_multiplies_by_the_click_rate_before_down_sampling():
    head, q = enlarged(ESMM(SHAPE._replace(negative_rate=0.1))), torch.randn(1, 5)
    sampled, cart, _ = shared_bottom(head, q[0].tolist())
    true = sampled / (sampled + (1 - sampled) / 0.1)
    assert head(q).sigmoid()[0, :2].tolist() == pytest.approx([sampled, true * cart], rel=1e-5)


def test_esmm_stays_finite_where_its_towers_are_certain():
    head = ESMM(HeadShape(q=2, labels=2, tower_hidden=()))
    for label, (layer,) in enumerate(head.towers):
        layer.weight.copy_(torch.eye(2)[label])
        layer.bias.zero_()
    logits = head(torch.tensor([[200.0, 300], [-200, -300], [200, -300]]))
    assert logits[:, 1].tolist() == [200, -500, -300]
