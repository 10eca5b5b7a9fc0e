"""Running the cases on fake CUDA tensors, which have a device, a type and a shape but no values.

test_fake_cuda.py starts this program with fake_device.cpp preloaded. It writes each case's failure,
or null, to a JSON file.
"""

import gc
import json
import sys
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from cases import CASES, ROWS, batch_of, build, encoded_rows, for_scoring
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from prectr.pipeline.serving.engines import outputs
from prectr.pipeline.serving.placement import move
from prectr.pipeline.training.activations import without_tables

GPU = torch.device("cuda:0")
LEFT_OUT = {"fignn": "torch has no meta kernel for the fused GRU cell that CUDA uses"}
_ONE_TYPE = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution", "lerp"}
_ONE_TYPE |= {"index_put", "index_copy", "index_add", "scatter", "scatter_add"}


class AsStrictAsCuda(TorchDispatchMode):
    """Meta kernels let through mixed types and devices that CUDA's kernels refuse."""

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operator.overloadpacket.__name__.rstrip("_")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name in _ONE_TYPE:
            types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
            assert len(types) <= 1, f"{operator} got {types}"
        if operator is torch.ops.aten.repeat_interleave.Tensor and not kwargs.get("output_size"):
            kwargs["output_size"] = 2 * len(args[0])  # Any length will do for bags without values.
        return operator(*args, **kwargs)


def _moved(module, device):
    """Do what `Module.to` does, which cannot turn a real parameter into a fake one."""
    for part in module.modules():
        for tensors in (part._parameters, part._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                    tensors[name] = fake.requires_grad_(tensor.requires_grad)
    return module


def _generator(device, real=torch.Generator):
    assert device == GPU
    return real()


@contextmanager
def fake_gpu():
    with ExitStack() as stack:
        for target, stand_in in {
            "torch.Generator": _generator,
            "torch.nn.Module.to": _moved,
            "torch.cuda._lazy_init": lambda: None,
            "torch.cuda.is_bf16_supported": lambda *_, **__: True,
            "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        }.items():
            stack.enter_context(patch(target, stand_in))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(AsStrictAsCuda())
        yield


def step(model, schema):
    """Train in bf16 and evaluate in fp32, as the trainer does."""
    model, batch = without_tables(model), batch_of(schema)
    with fake_gpu():
        model, batch = model.to(GPU), batch.to(GPU)
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.is_autocast_enabled("cuda")
            loss = torch.stack(list(model(batch).losses.values())).sum()
        assert (loss.device, loss.dtype) == (GPU, torch.float32)
        loss.backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        assert {gradient.device for gradient in gradients} == {GPU}
        with torch.no_grad():
            assert all(loss.device == GPU for loss in model.eval()(batch).losses.values())


def score(model, schema, room):
    network = for_scoring(model, schema)
    with fake_gpu():
        assert move(network, GPU, room) == (not room)
        ((logits, _),) = outputs(network, encoded_rows(schema))
        assert (logits.device, logits.shape) == (GPU, (ROWS, len(schema.labels) or 1))


def run(case, folder):
    step(*build(case, folder))
    if case.startswith(("default", "head", "sequences", "deepfm")):
        score(*build(case, folder), room=0 if case.endswith(("din", "deepfm")) else 1e9)


def with_a_buffer_left_behind(_, folder):
    model, schema = build("default with side inputs", folder)
    ranks = model.side_inputs.ranks
    vars(ranks)["pieces"] = ranks._buffers.pop("pieces")
    step(model, schema)


def main(folder):
    gc.freeze()
    runs = {case: run for case in CASES if case not in LEFT_OUT}
    failures = {}
    for case, function in (runs | {"planted": with_a_buffer_left_behind}).items():
        try:
            failures[case] = function(case, folder)
        except Exception:
            failures[case] = traceback.format_exc()
    (folder / "failures.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
