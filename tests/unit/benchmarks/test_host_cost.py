"""Bounds on what a step asks of the host on two nodes of GPUs, where the host sets the pace."""

import json

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from prectr.benchmarks.operators import counting

# Operators, reads inside TorchRec, and collectives.
BOUNDS = {"click": (115, 1, 8), "rfd": (140, 1, 10), "mfp": (215, 3, 20), "cl4ctr": (500, 1, 8)}


def test_a_step_reads_nothing_back_and_has_few_collectives(prectr):
    command = ["bench", "--host-cost", "2x8", "--objective", ",".join(BOUNDS), "--rounds", 1]
    command += ["--model", "committee", "finetune.side_inputs="]
    points = json.loads(prectr(*command, "--json").out)["points"]
    assert [point["objective"] for point in points] == list(BOUNDS)
    for point, (operators, reads, collectives) in zip(points, BOUNDS.values(), strict=True):
        assert point["host_reads"] == 0, point
        assert point["host_reads_in_torchrec"] <= reads, point
        assert 50 < point["operators"] <= operators, point
        # The ids, the rows, their gradients and the dense gradients must all travel.
        assert 4 <= point["collectives"] <= collectives, point


def test_every_way_to_read_is_counted_for_its_caller():
    values = torch.arange(4)
    features = KeyedJaggedTensor(["a"], values, lengths=torch.tensor([1, 3]))
    with counting() as counts:
        values.view(2, 2).exp()
        assert (counts.operators, counts.reads) == ({"exp": 1}, {})
        _ = values[0].item(), bool(values[1]), values.tolist(), values.numpy(), values.nonzero()
        _ = values[values > 1], values.repeat_interleave(values), values.unique()
        values.repeat_interleave(values, output_size=6)
        features.length_per_key()
    assert (counts.reads[__name__], counts.reads_in_torchrec, counts.reads.total()) == (8, 1, 9)


def test_a_read_in_backward_is_not_taken_for_torchrec_s():
    weights = torch.ones(3, requires_grad=True)
    powers = weights.exp()
    powers.register_hook(lambda gradient: gradient * gradient[0].item())
    loss = powers.sum()
    with counting() as counts:
        loss.backward()
    assert list(counts.reads) == ["ExpBackward0"]
