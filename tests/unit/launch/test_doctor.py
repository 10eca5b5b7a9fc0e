"""Login nodes, old drivers and unsupported GPUs, and what `doctor` finds on several ranks."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from support import on_ranks

from prectr.launch import doctor, gpu_check
from prectr.launch.cluster_check import examine_job
from prectr.pipeline.errors import UserError

ON_A_LOGIN_NODE = """
import sys
from prectr.launch import cli, doctor
doctor.Stack.find = lambda: doctor.Stack("2.13.0", "1.8.0", "1.8.0", "cuda", has_gpu=False)
import prectr.launch.reference
prepare = ["prepare", sys.argv[1], "--label", "click", "--out", "data", "pretrain.objective=mfp"]
assert cli.main([*prepare, "pretrain.noise_samples=0"]) == 2
assert cli.main([*prepare, "pretrain.noise_samples=5"]) == 0
sys.exit(cli.main(["list", "--json"]))
"""


def test_listing_and_checking_settings_need_no_torchrec_on_a_login_node(prectr, log, tmp_path):
    for name in ("torchrec", "fbgemm_gpu"):
        (tmp_path / f"{name}.py").write_text("raise OSError('libnvidia-ml.so.1 is missing')")
    listed = subprocess.check_output([sys.executable, "-c", ON_A_LOGIN_NODE, log], cwd=tmp_path)
    assert json.loads(listed) == json.loads(prectr("list", "--json").out)


def test_plan_on_a_login_node_names_a_way_that_leaves_the_environment_alone(refused, monkeypatch):
    cuda = doctor.Stack("2.11.0", "1.6.1", "1.6.0", "cuda", has_gpu=False)
    monkeypatch.setattr(doctor.Stack, "find", lambda: cuda)
    reason = refused("plan", "--features", "1e6")
    assert reason.endswith("--no-deps --target ~/fbgemm-cpu-1.6.0 fbgemm-gpu-cpu==1.6.0")
    assert reason.count("pip install") == 1


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")


def test_an_old_driver_is_named(one_gpu, refused, monkeypatch, tmp_path):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Go")

    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.161.08 ")
    monkeypatch.setattr(gpu_check, "_DRIVER_FILE", tmp_path / "version")
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert re.search("too old.*driver is 535.161.08.*needs driver 580", refused("doctor"))


def test_a_gpu_without_kernels_is_refused_unless_fbgemm_was_built_anew(one_gpu, monkeypatch):
    for capability in ((8, 0), (8, 9), (9, 0), (10, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, own=capability: own)
        gpu_check.require_usable_gpus("1.8.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    gpu_check.require_usable_gpus("1.8.0+sm75")
    with pytest.raises(UserError, match="Some GPU, is sm_75"):
        gpu_check.require_usable_gpus("1.8.0")


def examinations(context, folder):
    """Each rank has a working directory to itself, as each node has a disk."""
    os.chdir(folder / str(context.rank))
    cases = [("a", [str(folder), "same"]), ("a", ["."]), ("a", ["other"]), ("ab"[context.rank], [])]
    found = []
    for stack, paths in cases:
        try:
            found.append("\n".join(examine_job(context, stack, paths)))
        except UserError as error:
            found.append(str(error))
    return found


def test_doctor_on_two_ranks(tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
        (tmp_path / rank / "same").write_text("1,2")
        (tmp_path / rank / "other").write_text(rank)
    before = set(tmp_path.rglob("*"))
    healthy, own_folder, own_file, mixed = on_ranks(2, examinations, tmp_path)[0]
    assert re.search(r"gloo all-reduce .* over 2 ranks .* [\d.]+ GB/s", healthy)
    assert healthy.count("storage   All ranks") == 2
    assert healthy.endswith("worked.")
    assert re.search(r"does not see what .* at \.\. ", own_folder)
    assert re.search("does not see what .* at other", own_file)
    assert "The hosts differ: a; b" in mixed
    assert set(tmp_path.rglob("*")) == before
