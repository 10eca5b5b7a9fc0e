"""The report for whoever has a GPU, on commands that stand in for its tests and its benchmark."""

import json
import subprocess
import sys

import pytest
from support import ROOT

from prectr.benchmarks import gpu_report
from prectr.benchmarks.gpu_report import CommandResult, describe_benchmark, run, run_tests

TESTS = """
import pytest
pytestmark = pytest.mark.gpu
def test_right(): pass
def test_wrong(): assert 1 + 1 == 3
def test_two(): pytest.skip("needs 2 GPUs")
"""


def test_failed_and_skipped_tests_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_some.py").write_text(TESTS)
    lines, passed = run_tests(str(tmp_path), 200)
    assert not passed
    assert lines[0] == "1 passed, 1 failed, 1 skipped."
    assert {"`test_wrong` failed:", "`test_two` skipped:", "    needs 2 GPUs"} <= set(lines)


def test_a_command_that_hangs_is_stopped_and_each_side_counts_at_its_best_batch():
    def timed(ours, theirs):
        figures = {"rows_per_s": ours, "rows_per_s_range": [ours, ours], "precision": "bf16"}
        figures |= {"baseline_rows_per_s": theirs, "speedup": ours / theirs}
        return CommandResult(json.dumps(figures), None)

    hung = run([sys.executable, "-c", "import time; time.sleep(500)"], 1, {})
    lines = list(describe_benchmark({1: timed(9e5, 3e5), 2: timed(12e5, 2e5), 3: hung}))
    assert "- 1,000,000 rows a second: met, with 1,200,000." in lines
    assert "- 5 times the papers' recipe: missed, with 4.00." in lines
    assert "    It was stopped after 1 s." in lines


def test_a_machine_without_a_gpu_is_told_so(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["gpu_report"])
    with pytest.raises(SystemExit, match="2"):
        gpu_report.main()
    assert "sees no GPU" in capsys.readouterr().err


def test_make_runs_the_report_from_the_checkout_and_installs_nothing():
    dry_run = ["make", "--no-print-directory", "--always-make", "-n", "test-gpu", "BIN=absent"]
    (command,) = subprocess.check_output(dry_run, cwd=ROOT, text=True).splitlines()
    assert command.startswith(f'PYTHONPATH="{ROOT.resolve()}/src')
    assert command.endswith("python3 -m prectr.benchmarks.gpu_report")
