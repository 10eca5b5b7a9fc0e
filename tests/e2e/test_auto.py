"""`pretrain.objective=auto`, against runs that name their objective."""

import json
import shutil
import tomllib
from unittest.mock import patch

import pytest
import torch
from support import fit, logged, on_ranks, reference, result, snapshot
from support.faults import TINY

from prectr.launch.cli import main
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.config import gpu_batch
from prectr.pipeline.config.defaults import DataSize
from prectr.pipeline.config.schema import Config, PretrainSettings
from prectr.pipeline.distributed.context import DistributedContext
from prectr.pipeline.jobs import choice, trial
from prectr.pipeline.observability.metrics_logger import MetricsLogger
from prectr.pipeline.study.arms import make_groups

pytestmark = pytest.mark.usefixtures("no_report")

PLAIN = [word for word in TINY if not word.startswith(("pretrain.", "checkpoint.", "batch_size"))]
PLAIN += ["batch_size=1024", "data.split_by=", "finetune.reuse=weights"]
AUTO = [*PLAIN, "pretrain.objective=auto", "pretrain.epochs=2", "finetune.label_fraction=0.7"]


class Crash(BaseException):
    pass


def manifest(run):
    return json.loads((run / "run.json").read_text())


def assert_same_model(run, other):
    assert result(run) == result(other)
    assert manifest(run)["settings"] | _unused(run) == manifest(other)["settings"] | _unused(run)
    losses = ([line["loss"] for line in logged(own, "finetune")] for own in (run, other))
    assert next(losses) == next(losses)
    weights = [reference.read_whole(own / "finetune") for own in (run, other)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def _unused(run):
    """A run that does not pretrain may hold any values for pretraining's other settings."""
    if manifest(run)["settings"]["pretrain.objective"] != "none":
        return {}
    return {f"pretrain.{key}": 0 for key in PretrainSettings.model_fields if key != "objective"}


def favouring(objective):
    """Rig a trial, since on so few rows either arm may win."""
    return patch.object(trial, "_kept_auc", lambda arm: float(arm.folder.endswith(objective)))


@pytest.fixture
def command(prectr, log):
    return lambda out, *more: prectr("fit", log, "--label", "click", "--out", out, *more).err


@pytest.fixture(scope="module")
def named(log, tmp_path_factory):
    runs = {objective: tmp_path_factory.mktemp(objective) for objective in ("rfd", "none")}
    for objective, out in runs.items():
        arguments = "--label", "click", "--out", str(out), *AUTO, f"pretrain.objective={objective}"
        assert main(["fit", str(log), *arguments]) == 0
    return runs


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"finetune.lr": 0.1, "model.name": "fm"}, True),
        ({"pretrain.objective": "AUTO", "pretrain.epochs": 1, "finetune.freeze": "none"}, True),
        ({"pretrain.epochs": 1}, False),
        ({"pretrain.corrupt_ratio": 0.5}, False),
        ({"finetune.freeze": "embeddings"}, False),
        ({"pretrain.objective": "auto", "finetune.freeze": "both"}, False),
        ({"pretrain.objective": "none"}, False),
    ],
)
def test_a_setting_that_needs_pretraining_leaves_no_choice(overrides, expected):
    assert choice.is_automatic(overrides) == expected


@pytest.mark.parametrize(
    ("labelled", "unlabelled", "tries"),
    [(9_999, 0, True), (10_000, 0, False), (10**6, 499_999, False), (10**6, 500_000, True)],
)
def test_only_few_labels_or_many_unlabelled_rows_get_a_trial(labelled, unlabelled, tries):
    objective, _ = choice.by_size(Config(), DataSize(labelled, unlabelled))
    assert objective == (None if tries else "none")


def test_a_comparison_takes_auto_for_no_objective():
    (arms,) = make_groups({"pretrain.objective": "auto"}, [], [], [])
    assert [arm.objective for arm in arms] == ["scratch", "rfd", "mfp", "cl4ctr", "untrained"]


def test_a_trial_keeps_the_run_that_validates_better(command, named, tmp_path):
    aucs = {
        objective: max(line["valid_auc"] for line in logged(run, "finetune"))
        for objective, run in named.items()
    }
    better = max(aucs, key=aucs.get)
    printed = command(tmp_path, *AUTO)
    why = f"the validation AUC is {aucs['rfd']:.4f} with rfd, and {aucs['none']:.4f} from scratch"
    assert f"auto chose {better}: {why}" in printed
    assert printed.count("finetune: click on") == 2
    assert_same_model(tmp_path, named[better])
    assert not (tmp_path / "finetune" / "trial").exists()
    assert len(list((tmp_path / "tensorboard" / "finetune").iterdir())) == 1
    before = snapshot(tmp_path)
    assert why in command(tmp_path, *AUTO)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("winner", ["rfd", "none"])
def test_a_trial_resumes_from_any_part_of_it(command, refused, log, named, tmp_path, winner):
    save = Weights.save

    def crash_before_the_end(self, folder):
        if folder == str(tmp_path / "finetune"):
            raise Crash
        save(self, folder)

    job = [*AUTO, "checkpoint.every_steps=2"]
    stored = "--config", tmp_path / "settings.toml"
    with favouring(winner):
        for arguments in (job, stored, job):  # These crash in pretraining, and then in each arm.
            with crashing_at_step_3(), pytest.raises(Crash):
                command(tmp_path, *arguments)
        other = "fit", log, "--label", "click", "--out", tmp_path, *job, "finetune.lr=0.5"
        assert "checkpoints of another command" in refused(*other)
        with patch.object(Weights, "save", crash_before_the_end), pytest.raises(Crash):
            command(tmp_path, *stored)
    with favouring("neither"):
        printed = command(tmp_path, *AUTO)
    assert f"auto chose {winner}" in printed
    assert "  step " not in printed
    assert_same_model(tmp_path, named[winner])


def crashing_at_step_3():
    """Crash only in a stage that this command began, and not in one that it resumed."""
    advance, fresh = MetricsLogger.advance, set()

    def watched(self, step):
        if step == 1:
            fresh.add(self)
        if step == 3 and self in fresh:
            raise Crash
        advance(self, step)

    return patch.object(MetricsLogger, "advance", watched)


def test_two_ranks_hold_a_trial(log, tmp_path):
    first, second = on_ranks(2, fit, {"train": log}, tmp_path, [*AUTO, "tables.sharding=row_wise"])
    assert first == second == result(tmp_path)
    chosen = manifest(tmp_path)["choice"]
    assert f"{first['valid']['auc']:.4f}" in chosen["reason"]
    assert chosen["objective"] == manifest(tmp_path)["settings"]["pretrain.objective"]


def test_many_labels_cost_no_pretraining_until_a_backbone_is_needed(
    command, prectr, log, tmp_path, monkeypatch
):
    run, rfd, few = tmp_path / "run", tmp_path / "rfd", "finetune.label_fraction=0.3"
    with monkeypatch.context() as patched:
        patched.setattr(choice, "FEW_LABELS", 1000)
        assert "auto chose none: 1,603 training rows have a label" in command(run, *PLAIN)
    assert not (run / "pretrain").exists()
    assert tomllib.loads((run / "settings.toml").read_text())["pretrain"]["objective"] == "none"
    assert "auto chose none" in command(run, *PLAIN)

    frozen = few, "finetune.freeze=embeddings"
    before = snapshot(run)
    command(rfd, *PLAIN, *frozen)
    prectr("finetune", "--pretrained", run, "--out", tmp_path / "late", *PLAIN, *frozen)
    assert_same_model(tmp_path / "late", rfd)
    assert snapshot(run) == before

    prectr("fit", log, "--init-from", run, "--out", tmp_path / "next", frozen[1])
    shutil.rmtree(run / "data")
    assert "are gone" in prectr("finetune", log, "--pretrained", run, "--out", tmp_path / "new").err


def test_a_backbone_that_lost_its_trial_still_finetunes(command, prectr, named, tmp_path):
    with favouring("none"):
        command(tmp_path / "run", *AUTO)
    settings = [word for word in AUTO if word.startswith("finetune.")]
    again = tmp_path / "again"
    printed = prectr("finetune", "--pretrained", tmp_path / "run", "--out", again, *settings).err
    assert "pretrain: rfd on" not in printed
    assert_same_model(again, named["rfd"])


def test_saved_work_without_a_choice_goes_on_with_rfd(command, prectr, log, tmp_path):
    prectr("pretrain", log, "--label", "click", "--out", tmp_path, *PLAIN)
    printed = command(tmp_path, *PLAIN)
    assert "pretrain: already finished" in printed
    assert "auto" not in printed.replace(str(tmp_path), "")
    assert manifest(tmp_path)["settings"]["pretrain.objective"] == "rfd"


def test_a_trial_on_gpus_takes_their_batch(command, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_batch, "_MIN_STEPS_PER_EPOCH", 2)
    monkeypatch.setattr(DistributedContext, "gpus", 2)
    with favouring("none"):
        command(tmp_path, *(word for word in AUTO if not word.startswith("batch_size")))
    stored = manifest(tmp_path)
    assert stored["settings"]["finetune.batch_size"] == 2 * 256
    assert stored["choice"]["pretraining"]["pretrain.batch_size"] == 2 * 384
