"""Scoring and exporting work where TorchRec and FBGEMM cannot load, as on a login node."""

import subprocess
import sys

import numpy as np
import pytest
from support import QUICK, read_scores

PROGRAM = """
import sys

sys.modules.update(torchrec=None, fbgemm_gpu=None)  # Importing either now raises.
import pyarrow.csv

import prectr
from prectr.launch.cli import main

run, log = sys.argv[1:]
assert main(["export", run, "--out", "export", "--onnx"]) == 0
assert main(["predict", run, log, "--out", "of-run.csv"]) == 0
assert main(["predict", "export", log, "--out", "of-export.csv"]) == 0
print("score", *prectr.load(run).predict(pyarrow.csv.read_csv(log)), sep="\\n")
assert not [name for name in sys.modules if name.startswith("prectr.pipeline.training")]
"""


@pytest.mark.parametrize("model", ["dcn", "dlrm"])
def test_scoring_needs_no_torchrec(prectr, no_report, log, tmp_path, model):
    run, expected = tmp_path / "run", tmp_path / "expected.csv"
    prectr("fit", log, "--label", "click", "--out", run, f"model.name={model}", *QUICK)
    prectr("predict", run, log, "--out", expected)
    with open(tmp_path / "of-python.csv", "w") as printed:
        command = [sys.executable, "-c", PROGRAM, run, log]
        subprocess.run(command, cwd=tmp_path, stdout=printed, check=True)
    for way in ("run", "export", "python"):
        scores = read_scores(tmp_path / f"of-{way}.csv")
        np.testing.assert_allclose(scores, read_scores(expected), atol=1e-6)
