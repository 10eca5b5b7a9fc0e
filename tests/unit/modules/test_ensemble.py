"""`model.members`, against so many models of their own."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import QUICK, batch_of, make_rows, read_scores, result, settings
from support.reference import plain_model

import prectr as library
from prectr.pipeline.config.stage import FINETUNE

MEMBERS, ROWS = 3, 9


@pytest.mark.parametrize("name", ["dnn", "deepfm", "lr"])
def test_members_have_the_losses_and_the_mean_logit_of_separate_models(tmp_path, name):
    rows, ids, _ = make_rows(tmp_path, 100)
    batch = batch_of([[[int(own[row])] for own in ids] for row in range(ROWS)])
    given = {"model__name": name, "model__embedding_dim": 4, "model__dropout": 0}
    whole = plain_model(settings(**given, model__members=MEMBERS), FINETUNE, rows.schema)
    weights, outcomes = whole.state_dict(), []
    for number in range(MEMBERS):
        single, own = plain_model(settings(**given), FINETUNE, rows.schema), {}
        for key, like in single.state_dict().items():
            value = weights[key.replace("interaction.", f"interaction.members.{number}.")]
            own[key] = value if value.shape == like.shape else value.chunk(MEMBERS, -1)[number]
        own["objective.head.weight"] = own["objective.head.weight"] * MEMBERS
        single.load_state_dict(own)
        outcomes.append(single(batch))
    found = whole(batch)
    losses = torch.stack([own.losses["click"] for own in outcomes])
    torch.testing.assert_close(found.losses["click"], losses.mean())
    torch.testing.assert_close(found.logits, torch.stack([own.logits for own in outcomes]).mean(0))


@pytest.mark.usefixtures("no_report")
def test_an_ensemble_is_pretrained_served_and_exported_as_one_model(prectr, log, tmp_path):
    run, export = tmp_path / "run", tmp_path / "export"
    prectr("fit", log, "--label", "click", "--out", run, *QUICK, "model.members=2")
    prectr("export", run, "--out", export, "--onnx")
    prectr("predict", export, log, "--out", tmp_path / "scores.csv")
    rows, scores = pd.read_csv(log), np.array(read_scores(tmp_path / "scores.csv"))
    test = pd.read_parquet(run / "data" / "test")["row"]
    assert roc_auc_score(rows["click"][test], scores[test]) == pytest.approx(
        result(run)["test"]["auc"], abs=1e-4
    )
    inputs = library.load_encoder(export).encode(rows)
    (found,) = onnxruntime.InferenceSession(export / "model.onnx").run(["score"], inputs)
    np.testing.assert_allclose(found, scores, atol=1e-5)


def test_a_table_that_is_too_wide_is_refused(refused, log, tmp_path):
    command = ["fit", log, "--label", "click", "--out", tmp_path, "model.members=64"]
    assert "is 4,096, and a table may be" in refused(*command, "model.embedding_dim=64")
