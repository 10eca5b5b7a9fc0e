"""The order in which the sources of settings overrule each other, and what may change later."""

import pytest

from prectr.pipeline.config.changes import on_resume, on_warm_start
from prectr.pipeline.config.defaults import DataSize
from prectr.pipeline.config.loading import over_earlier_run, read_settings
from prectr.pipeline.config.resolver import resolve
from prectr.pipeline.config.schema import OnResume, OnWarmStart
from prectr.pipeline.errors import UserError


def test_each_source_overrules_those_before_it_and_is_remembered(tmp_path):
    base, top = tmp_path / "base.toml", tmp_path / "top.toml"
    base.write_text("[finetune]\nlr = 0.2\ntable_lr = 0.2\nwarmup_steps = 2\n")
    top.write_text('extends = "base.toml"\n[finetune]\ntable_lr = 0.3\nwarmup_steps = 3\n')
    earlier = {"finetune.epochs": 1, "finetune.lr": 0.1}
    chosen = read_settings(str(top), ["finetune.warmup_steps=4"])
    resolution = resolve(over_earlier_run("old", earlier, chosen)).with_data(DataSize(100_000))
    values = resolution.config.flat()
    expected = {
        "finetune.schedule": ("cosine", "the built-in defaults"),
        "finetune.batch_size": (512, "the data"),
        "finetune.epochs": (1, "the run old"),
        "finetune.lr": (0.2, str(base)),
        "finetune.table_lr": (0.3, str(top)),
        "finetune.warmup_steps": (4, "the command"),
    }
    assert {key: (values[key], resolution.origin(key).name) for key in expected} == expected


@pytest.mark.parametrize("line", ["seed = -1", "sede = 1", "model.hidden = 0", "pretrain.alfa = 1"])
def test_a_mistake_in_a_file_names_the_file(tmp_path, line):
    (tmp_path / "base.toml").write_text(line)
    (tmp_path / "top.toml").write_text('extends = "base.toml"')
    with pytest.raises(UserError, match=r"It is set in \S+base\.toml\.$"):
        resolve(read_settings(str(tmp_path / "top.toml"), []))


@pytest.mark.parametrize(
    ("key", "resume", "warm_start"),
    [
        ("seed", "FIXED", "FREE"),
        ("log.every_steps", "FREE", "FREE"),
        ("tables.placement.user.id", "FREE", "FREE"),
        ("tables.communication", "FIXED", "FREE"),
        ("tables.optimizer", "FIXED", "FREE_IF_HEAD_IS_NEW"),
        ("finetune.alpha", "FREE_BEFORE_FINETUNING", "FREE"),
        ("model.hidden", "FIXED", "FIXED"),
        ("model.dropout", "FIXED", "FREE"),
        ("data.label", "FIXED", "FREE"),
        ("data.columns.label", "FIXED", "FIXED"),
        ("data.min_count", "FIXED", "FREE_IF_VOCABULARY_GROWS"),
        ("train files", "FIXED", "FREE"),
    ],
)
def test_a_key_takes_the_mark_of_its_field_or_else_of_its_section(key, resume, warm_start):
    assert (on_resume(key), on_warm_start(key)) == (OnResume[resume], OnWarmStart[warm_start])


@pytest.mark.parametrize(
    "line",
    [
        *(f"prepare {wrong}" for wrong in ("tables.optimiser=adamw", "tables.optimizer=sgd")),
        *(f"prepare {section}.depth=1" for section in ("model", "pretrain", "finetune")),
        "prepare data.preset=other",
        "tune --label click --grid depth",
    ],
)
def test_a_mistake_is_refused_before_the_data_is_read(refused, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    verb, *arguments = line.split()
    assert "absent.csv" in refused(verb, "absent.csv", "--label", "click", "--out", "out")
    assert "absent.csv" not in refused(verb, "absent.csv", "--out", "out", *arguments)
