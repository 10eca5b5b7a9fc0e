"""The refit on sharded tables, and after a kill."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import fit, on_ranks, result, shapes
from support.faults import KILLED, forked, in_fresh_process, kill

import prectr as library

EXACT = ["precision=fp32", "model.dropout=0", "model.batch_norm=false", "model.hidden=8"]
JOB = [*EXACT, "pretrain.epochs=1", "finetune.epochs=2", "metrics.importance_rows=0"]


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    log = shapes.stories(0, per_day=120)
    return log, shapes.saved(log, tmp_path_factory.mktemp("stories") / "log.csv")


@pytest.mark.parametrize("shared", ["false", "true"])
def test_sharded_tables_hand_over_what_was_measured(stories, tmp_path, shared):
    (log, file), tables = stories, ["tables.sharding=row_wise", f"tables.shared={shared}"]
    on_ranks(2, fit, {"train": file}, tmp_path, [*JOB, *tables, "finetune.refit=false"])
    rows = log.iloc[pd.read_parquet(tmp_path / "data" / "test")["row"]]
    model = library.load(tmp_path)
    scores = model.predict(rows)
    assert roc_auc_score(rows["click"], scores) == pytest.approx(result(tmp_path)["test"]["auc"])
    is_late = ~rows["story"].isin(log["story"][: int(0.82 * len(log))])
    never_seen = model.predict(rows[is_late].assign(story="another"))
    assert is_late.sum() > 100
    np.testing.assert_allclose(scores[is_late], never_seen, atol=1e-6)


def test_two_ranks_refit_as_one_does(stories, context, tmp_path):
    log, file = stories
    fit(context, {"train": file}, tmp_path / "one", JOB)
    on_ranks(2, fit, {"train": file}, tmp_path / "two", [*JOB, "tables.sharding=row_wise"])
    one, two = (library.load(tmp_path / name).predict(log[-500:]) for name in ("one", "two"))
    np.testing.assert_allclose(one, two, atol=2e-3)


def _killed_in_the_refit(file, folder):
    def command(name):
        return [
            "fit",
            file,
            "--label",
            "click",
            "--out",
            folder / name,
            *JOB,
            "checkpoint.every_steps=3",
        ]

    assert forked(command("whole"))[0] == 0
    assert (
        forked(command("broken"), kill, matching="refit/checkpoints/step-000000000009")[0] == KILLED
    )
    refusal = forked(["predict", folder / "broken", file, "--out", folder / "scores.csv"])
    return refusal, forked(command("broken"))


def test_a_killed_refit_resumes_and_is_not_scored_before(stories, tmp_path):
    log, file = stories
    refusal, resumed = in_fresh_process(_killed_in_the_refit, file, tmp_path)
    assert refusal[0] == 2
    assert "has not yet learnt its newest rows" in refusal[1]
    assert resumed[0] == 0
    assert "refit: resuming from step 6" in resumed[1]
    whole, broken = (
        library.load(tmp_path / name).predict(log[-500:]) for name in ("whole", "broken")
    )
    assert (whole == broken).all()
    assert result(tmp_path / "whole") == result(tmp_path / "broken")
