"""`compare` and `tune`."""

import json
import shutil
import tomllib

import numpy as np
import pytest
from support import QUICK, SMALL, on_ranks, result

from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.errors import Terminated
from prectr.pipeline.jobs import finetuning
from prectr.pipeline.jobs import train as jobs
from prectr.pipeline.report.comparison_report import verdict
from prectr.pipeline.study.arms import make_groups
from prectr.pipeline.study.compare import Design, compare
from prectr.pipeline.study.eta import EtaEstimator
from prectr.pipeline.study.space import GRIDS, Range, split_search

BRIEF = [*SMALL, "batch_size=512", "pretrain.epochs=1", "finetune.epochs=1"]


def loaded(path):
    return json.loads(path.read_text())


def test_compare_tunes_alike_reuses_backbones_and_resumes(
    prectr, refused, log, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    command = ["compare", log, "--label", "click", "--out", out, "--objectives", "RFD", *BRIEF]
    command += ["--seeds", 2, "--trials", 2, "--label-fractions", "50%,1"]
    stages, run_stage = [], jobs.run_stage

    def counted(trainer, *arguments, **named):
        stages.append(trainer.stage.name)
        if len(stages) == 6:
            raise Terminated("Stopped.")
        run_stage(trainer, *arguments, **named)

    for module in (jobs, finetuning):
        monkeypatch.setattr(module, "run_stage", counted)
    with pytest.raises(AssertionError, match="Stopped"):
        prectr(*command)
    printed = prectr(*command)
    assert " left)" in printed.err
    del stages[5]
    assert stages.count("pretrain") == 2
    assert 4 * 3 <= stages.count("finetune") <= 4 * 5  # a run-off adds one or two
    report = loaded(out / "report.json")
    assert [group["label_fraction"] for group in report["groups"]] == [0.5, 1]
    for group in report["groups"]:
        scratch, rfd = group["arms"]
        for arm in (scratch, rfd):
            assert sorted(len(own["settings"]) for own in arm["trials"]) == [0, 4]
        aucs = [[result(out / run)["test"]["auc"] for run in arm["runs"]] for arm in (rfd, scratch)]
        assert rfd["gain"]["mean"] == pytest.approx(np.subtract(*aucs).mean())
        assert rfd["gain"]["low"] < rfd["gain"]["mean"] < rfd["gain"]["high"]
        assert rfd["valid_auc"]["seeds"][0] in [own["auc"] for own in rfd["trials"]]
        assert rfd["seconds"] > rfd["pretrain_seconds"] > scratch["pretrain_seconds"] == 0
        assert group["verdict"] in printed.out
        assert group["verdict"] in (out / "report.html").read_text()
    assert len(list((out / "runs").iterdir())) == 4 * 2  # beaten trials leave no weights
    prectr("predict", out / rfd["runs"][0], log, "--out", tmp_path / "scores.csv")
    assert "other data (data.min_count" in refused(*command, "data.min_count=3")
    assert (out / "report.html").exists()
    assert [group["labelled_rows"] for group in report["groups"]] == pytest.approx(
        [801, 1602], abs=3
    )
    assert "When pretraining pays" in (out / "report.html").read_text()


def test_a_blend_is_compared_with_one_of_an_untrained_backbone(prectr, log, tmp_path):
    flags = "--objectives", "rfd", "--seeds", "2", "--trials", "1"
    printed = prectr(
        "compare",
        log,
        "--label",
        "click",
        "--out",
        tmp_path,
        *flags,
        *QUICK,
        "finetune.reuse=blend",
    )
    scratch, rfd, control = loaded(tmp_path / "report.json")["groups"][0]["arms"]
    assert (control["objective"], control["settings"]["pretrain.epochs"]) == ("untrained", 0)
    assert "untrained" in printed.out
    added = rfd["test_auc"]["mean"] - control["test_auc"]["mean"]
    assert rfd["over_control"]["mean"] == pytest.approx(added)
    run = tmp_path / rfd["runs"][0]
    assert result(run)["reuse"]["scratch_auc"] == pytest.approx(scratch["test_auc"]["seeds"][0])
    assert rfd["trials"][0]["auc"] == pytest.approx(result(run)["valid"]["auc"], abs=1e-5)
    # The trial links to the backbone's tables, and has no copy of them.
    assert {file.stat().st_nlink > 1 for file in run.glob("sources/**/*.safetensors")} == {True}


def compare_on(context, log, out):
    settings = ["data.label=click", *BRIEF, "search.finetune.lr=0.01,1e30", "finetune.encoder=dnn"]
    design = Design(objectives=["mfp+cl4ctr"], seeds=2)
    return compare({"train": [log]}, read_settings(None, settings), out, design, context)


@pytest.mark.slow
def test_compare_on_two_ranks_outlives_a_trial_that_diverges(log, tmp_path):
    first, second = on_ranks(2, compare_on, str(log), str(tmp_path))
    assert first == second
    for arm in first["groups"][0]["arms"]:
        assert [own["auc"] is None for own in arm["trials"]] == [False, True]
        assert arm["settings"]["finetune.lr"] == 0.01
    assert arm["objective"] == "mfp+cl4ctr"


def test_tune_needs_no_test_row_and_fit_repeats_its_best(prectr, run, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    shutil.copytree(run / "data", data, ignore=shutil.ignore_patterns("test"))
    command = ["tune", data, "--out", out, *BRIEF, "search.finetune.lr=0.001..0.1"]
    command += ["search.finetune.dropout=0,0.5", "search.model.hidden=8,4/16"]
    prectr(*command, "--trials", 2)
    before = loaded(out / "trials.json")["trials"]
    printed = prectr(*command, "--trials", 3)
    trials = loaded(out / "trials.json")["trials"]
    assert printed.err.count("validation AUC") == 1
    assert all(trial in trials for trial in before)
    assert [own["auc"] for own in trials] == sorted({own["auc"] for own in trials}, reverse=True)
    assert tomllib.loads((out / "best.toml").read_text())["batch_size"] == 512
    prectr("fit", run / "data", "--config", out / "best.toml", "--out", tmp_path / "best")
    assert result(tmp_path / "best")["valid"]["auc"] == trials[0]["auc"]


def test_a_grid_is_run_whole_on_one_backbone(prectr, run, tmp_path):
    prectr("tune", run / "data", "--out", tmp_path, "--grid", "freezing", *BRIEF)
    tried = {
        own["settings"]["finetune.freeze"] for own in loaded(tmp_path / "trials.json")["trials"]
    }
    assert tried == {"none", "embeddings", "interaction", "both"}
    assert len(list((tmp_path / "backbones").iterdir())) == 1


@pytest.mark.parametrize("name", GRIDS)
def test_every_value_of_a_grid_counts(name):
    fixed, space = split_search({}, name)
    for key, values in space.items():
        assert [resolve(fixed | {key: own}).config.flat()[key] for own in values] == values


def test_spaces_from_the_command_line_and_from_toml(tmp_path):
    (tmp_path / "a.toml").write_text(
        'seed = 1\n[search]\nmodel.hidden = [[8, 8], [4]]\nfinetune.lr = "1e-3..0.1"\n'
    )
    given = read_settings(str(tmp_path / "a.toml"), ["search.batch_size=64..256"])
    space = {
        "model.hidden": [[8, 8], [4]],
        "finetune.lr": (1e-3, 0.1),
        "batch_size": Range(64, 256),
    }
    assert split_search(given) == ({"seed": 1}, space)


def test_arms_keep_only_the_settings_that_suit_them():
    given = {"model.hidden": "8", "finetune.freeze": "embeddings", "pretrain.objective": "MFP"}
    (fm_scratch, fm_mfp), (dnn_scratch, _) = make_groups(given, ["FM", "dnn", "fm"], [], [])
    assert (fm_scratch.name, fm_mfp.name) == ("fm scratch", "fm mfp")
    assert set(given) & set(fm_mfp.overrides) == {"finetune.freeze", "pretrain.objective"}
    assert set(given) & set(dnn_scratch.overrides) == {"model.hidden", "pretrain.objective"}


def test_the_time_left_follows_each_kind_of_job():
    clock = EtaEstimator()
    for kind, jobs_of_it in (("quick", 3), ("slow", 2), ("new", 1)):
        clock.expect(kind, jobs_of_it)
    assert clock.seconds_left() is None
    clock.finish("quick", 10)
    clock.finish("slow", 100)
    assert clock.seconds_left() == 2 * 10 + 100 + 55


def test_verdicts_in_words():
    def arm(name, said, mean):
        gain = {"mean": mean, "low": mean - 0.002, "high": mean + 0.002}
        return {"objective": name, "verdict": said, "gain": gain, "seconds": 30}

    scratch, worse = {"seconds": 10}, arm("mfp", "loss", -0.01)
    assert verdict([scratch, worse, arm("rfd", "gain", 0.005)]) == (
        "It pays: rfd gains 0.0050 AUC (+0.0030 to +0.0070) over training from scratch, in 3.0"
        " times the time. Training from scratch beats mfp."
    )
    assert verdict([scratch, arm("rfd", "no detectable gain", 0.001)]) == (
        "There is no detectable gain over training from scratch. One of up to 0.0030 AUC is not"
        " ruled out."
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["compare", "--seeds", "1"], "One seed shows no spread"),
        (["compare", "--objectives", "rfd+mfp"], "a pair such as rfd+cl4ctr"),
        (["compare", "--objectives", "scratch"], "something to compare"),
        (["compare", "--models", "dnn,lr"], "cl4ctr does not go with model.name=lr"),
        (["compare", "--label-fractions", "2"], "label_fraction cannot be"),
        (["compare", "search.pretrain.lr=0.1,0.2"], "Use `prectr tune`"),
        (["compare", "metrics.group_by=nobody"], "Cannot group by"),
        (["tune", "--grid", "nothing"], "Choose from corruption"),
        (["tune", "--trials", "1e6"], "trials at most"),
        (["tune", "search.finetune.lr=0.1..0.01"], "A range is LOW..HIGH"),
        (["tune", "search.finetune.lrr=0.1,0.2"], "Did you mean finetune.lr?"),
        (["tune", "search.finetune.dropout=0..1"], "dropout cannot be"),
        (["tune", "search.finetune.epochs=1.5..4"], "epochs cannot be"),
        (["tune", "search.finetune.alpha=1,2"], "has no effect"),
        (["tune", "search.seed=1,2"], "cannot be searched"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_any_training(refused, run, tmp_path, arguments, cause):
    assert cause in refused(*arguments, run / "data", "--out", tmp_path)
