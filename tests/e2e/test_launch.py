"""The command line, torchx and the installation check, as real processes where that matters."""

import json
import os
import pty
import shlex
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest
from support import BIN, QUICK, ROOT, torchx
from torchx.specs.finder import get_components

from prectr.launch import doctor
from prectr.launch.versions import SUPPORTED

VERBS = [
    "fit",
    "prepare",
    "pretrain",
    "finetune",
    "compare",
    "tune",
    "evaluate",
    "export",
    "predict",
    "embed",
    "history",
    "synth",
    "bench",
    "doctor",
]
HEALTHY = doctor.Stack("2.13.0+cpu", "1.8.0", "1.8.0", "cpu", has_gpu=False)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "prectr", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "duckdb", "pydantic"}
    assert all(verb in done.stdout for verb in [*VERBS, "list", "plan"])


def test_every_verb_is_a_valid_component_beside_the_built_in_ones():
    found = get_components()
    assert {name for name in found if name.startswith("prectr.")} == {f"prectr.{v}" for v in VERBS}
    assert {"dist.ddp", "utils.echo"} <= set(found)


@pytest.mark.slow
def test_fit_through_torchx(log, tmp_path):
    out = tmp_path / "a $$ ${app_id}; b"
    done = torchx(
        "prectr.fit", log, "--label", "click", "--out", out, *QUICK, "tables.sharding=row_wise"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((out / "result.json").read_text())["test"]["rows"] == 200
    assert done.stderr.count("pretrain: rfd on 1,602 rows, 2 x cpu") == 1
    # So brief a run is rightly called poor, but no library may warn.
    warned = [line for line in done.stderr.splitlines() if "warning" in line.lower()]
    assert all("Do not rely on its scores" in line for line in warned)
    assert "\x1b[2K" not in done.stderr


def test_a_mistake_through_torchx_is_one_line(log, tmp_path):
    done = torchx("prectr.fit", log, "--label", "clicked", "--out", tmp_path)
    assert done.returncode != 0
    assert done.stderr.count('no label column "clicked"') == 1
    assert "Traceback" not in done.stderr
    assert "Starting again" not in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(log, tmp_path):
    screen, terminal = pty.openpty()
    command = [BIN / "prectr", "fit", log, "--label", "click", "--out", tmp_path, *QUICK]
    shown = b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as file, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while chunk := file.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"100%" in shown


def test_doctor(prectr):
    assert "training run on sharded tables worked" in prectr("doctor").out


def test_the_package_admits_the_supported_versions_and_pip_takes_the_newest_set():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest, newest = SUPPORTED[0], SUPPORTED[-1]
    for name, low, high in zip(("torch", "torchrec", "fbgemm-gpu"), oldest, newest, strict=True):
        assert f"{name}>={low},<={high}" in project["dependencies"]
    stand_in = tomllib.loads((ROOT / "packaging/fbgemm-cpu/pyproject.toml").read_text())["project"]
    assert stand_in["dependencies"] == [f"fbgemm-gpu-cpu=={newest.fbgemm}"]
    manual = (ROOT / "docs/install.md").read_text()
    for row in SUPPORTED:
        assert doctor.Stack(*row, "cpu", has_gpu=False).fault() is None
        assert "| {} | {} | {} |".format(*row) in manual


def test_make_runs_the_tests_where_it_installed_the_oldest_set():
    dry_run = ["make", "--no-print-directory", "--always-make", "-n", "test-oldest"]
    commands = subprocess.check_output(dry_run, cwd=ROOT, text=True)
    assert f"torch=={SUPPORTED[0].torch}" in commands
    assert ".venv-oldest/bin/pytest" in commands
    assert ".venv/" not in commands


@pytest.mark.parametrize(
    ("changes", "cause", "mend"),
    [
        ({"fbgemm_build": "cuda"}, "FBGEMM is the CUDA build", "fbgemm-gpu-cpu==1.8.0"),
        ({"fbgemm": "1.9.0"}, "FBGEMM is 1.9.0", "fbgemm-gpu-cpu==1.8.0"),
        ({"torch": "2.14.1"}, "torch is 2.14.1", "torch==2.13.0"),
        ({"torch": "2.11.0"}, "FBGEMM is 1.8.0, and prectr needs 1.6.0", "torchrec==1.6.1"),
        ({"torchrec": None}, "torchrec is not installed", "torchrec==1.8.0"),
        ({"torch": "2.13.0", "has_gpu": True}, "this machine has a GPU", "fbgemm-gpu===1.8.0"),
    ],
)
def test_every_verb_that_needs_torchrec_names_the_mend(
    refused, prectr, monkeypatch, log, run, tmp_path, changes, cause, mend
):
    monkeypatch.setattr(doctor.Stack, "find", lambda: replace(HEALTHY, **changes))
    out = ["--out", tmp_path]
    for command in (
        ["fit", log, *out],
        ["pretrain", log, *out],
        ["finetune", "--pretrained", "run", *out],
        ["evaluate", "run"],
        ["bench"],
        ["doctor"],
    ):
        reason, _, remedy = refused(*command).partition("Mend it with: ")
        assert cause in reason
        assert mend in shlex.split(remedy)
    prectr("prepare", log, *out)
    prectr("predict", run, log, "--out", tmp_path / "scores.csv")


def test_a_library_that_does_not_load_names_the_mend(tmp_path):
    (tmp_path / "torchrec.py").write_text("raise OSError('undefined symbol: _ZN2at')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([BIN / "prectr", "bench"], env=env, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "undefined symbol" in line
    assert "pip install" in line
