"""Ordinary mistakes with --out, none of which may cost the user a file."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import QUICK, ROOT, fit, on_ranks, result, snapshot
from support.faults import KILLED, TINY, forked, in_fresh_process, kill
from test_checkpoints import fit_until

from prectr.pipeline.data import scratch
from prectr.pipeline.distributed.group import SINGLE_PROCESS
from prectr.pipeline.errors import UserError
from prectr.pipeline.io import outputs, storage
from prectr.pipeline.io.record import RECORD, Record, recording
from prectr.pipeline.migrations.adoption import adopt

LABEL = "--label", "click"
STORED = ROOT / "tests" / "stored" / "1"
pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*names, content=None):
    """Make a user's files, and return a function that tells whether all are as they were."""
    files = {
        Path(name): f"The user's {name}".encode() if content is None else content for name in names
    }
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return lambda: all(path.read_bytes() == data for path, data in files.items())


def test_only_one_module_deletes_or_replaces_files():
    destructive = {"unlink", "rmdir", "removedirs", "rmtree", "rename", "renames", "rm", "mv"}
    destructive |= {"os.remove", "os.replace", "shutil.move", "delete_objects", "copy_from_local"}
    users, importers = set(), set()
    for package in ("launch", "modules", "pipeline"):
        for path in (ROOT / package).rglob("*.py"):
            name = str(path.relative_to(ROOT))
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute) and {node.attr, ast.unparse(node)} & destructive:
                    users.add(name)
                elif isinstance(node, ast.ImportFrom):
                    imported = {f"{node.module}.{alias.name}" for alias in node.names}
                    if destructive & {*imported, *(alias.name for alias in node.names)}:
                        users.add(name)
                    if any("io.deletion" in module for module in imported):
                        importers.add(name)
    assert users == {"pipeline/io/deletion.py"}
    trusted = ("record", "drafts", "lock", "storage", "probe")
    assert importers == {f"pipeline/io/{name}.py" for name in trusted}


@pytest.mark.parametrize(
    ("verb", "names"), [("prepare", ("train", "test")), ("fit", ("data", "finetune"))]
)
def test_raw_files_survive_in_the_folder_of_a_failed_command(prectr, refused, log, verb, names):
    refused(verb, log, "--label", "clik", "--out", ".")
    are_kept = put(*(f"{name}/a.csv" for name in names), content=log.read_bytes())
    assert "is an input" in refused(verb, names[0], "--test", names[1], *LABEL, "--out", ".")
    prectr(verb, log, *LABEL, "--out", ".", *(TINY if verb == "fit" else ()))
    assert are_kept()


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_predict_refuses_its_input_under_any_name(refused, run, log, make_link):
    is_kept = put("logs/a.csv", content=log.read_bytes())
    make_link("logs/a.csv", "latest.csv")
    Path("logs/old").mkdir()
    os.symlink("logs/old", "old")
    for data, out in [
        ("latest.csv", "logs/a.csv"),
        ("logs/a.csv", "latest.csv"),
        ("logs", "old/../a.csv"),
        ("logs/a.csv", "new/../logs/a.csv"),
    ]:
        assert "also an input" in refused("predict", run, data, "--out", out)
    assert is_kept()


def test_predict_refuses_its_model_s_files_and_replaces_its_earlier_scores(
    prectr, refused, run, log
):
    shutil.copytree(run, "run")
    shutil.copytree(STORED / "export", "export")
    os.symlink("run/run.json", "soft.csv")
    os.link(next(Path("run").glob("finetune/*/*.safetensors")), "hard.csv")
    before = snapshot(Path())
    for model, out in [
        *(("run", out) for out in ("soft.csv", "hard.csv", "run/encoder/vocabulary.parquet")),
        ("export", "export/encoder/vocabulary.parquet"),
    ]:
        assert "also an input" in refused("predict", model, log, "--out", out)
    assert snapshot(Path()) == before
    for _ in range(2):
        prectr("predict", "run", log, "--out", "run/scores.csv")


def test_other_verbs_compare_inputs_through_links(prectr, refused, run, log):
    shutil.copytree(run, "run")
    os.symlink("run", "latest")
    put("settings.svg", "study/best.toml", content=b"seed = 1\n")
    before = snapshot(Path())
    for out in ("latest", "latest/finetune/x"):
        assert "part of the run" in refused("export", "run", "--out", out)
    assert "lie apart" in refused("fit", log, "--init-from", "run", "--out", "latest/next")
    assert "lie apart" in refused("finetune", "--pretrained", "latest", "--out", "run")
    assert "also an input" in refused(
        "bench", "--config", "settings.svg", "--plot", "./settings.svg"
    )
    config = "--config", "study/best.toml"
    assert "is an input" in refused("tune", log, *LABEL, *config, "--out", "study")
    assert snapshot(Path()) == before
    prectr("export", "run", "--out", "latest/export")


@pytest.mark.parametrize("lock", [b"", b"mine"])
def test_a_user_s_scratch_and_lock_are_worked_around(prectr, log, lock):
    are_kept = put("out/.scratch/raw-0-0", "out/.partial-x/a", "out/.partial-y")
    is_lock_kept = put("out/.lock", content=lock)
    prectr("prepare", log, *LABEL, "--out", "out")
    assert are_kept()
    assert is_lock_kept()
    assert [path.name for path in Path("out").glob(".scratch*")] == [".scratch"]


def test_no_raw_file_is_silently_left_out(prectr, refused, log):
    put("logs/jan/a.csv", "logs/feb/a.csv", content=log.read_bytes())
    os.symlink("logs/jan", "january")
    for data, out in [("logs/jan", "logs/jan"), ("logs", "january"), ("logs/*/a.csv", "logs")]:
        assert "is read as data" in refused("prepare", data, *LABEL, "--out", out)
    assert len(snapshot(Path("logs"))) == 2
    prectr("prepare", "logs/jan/a.csv", *LABEL, "--out", "logs/jan")
    assert outputs.raw_names("logs/jan") == ["a.csv"]


@pytest.mark.parametrize("verb", ["predict", "synth"])
def test_the_next_run_removes_the_drafts_of_a_killed_one(prectr, run, log, tmp_path, verb):
    out = tmp_path / "out"
    like_names = ".partial-x/a.csv", ".partial-a.csv", f".partial-{'0' * 32}/a.csv"
    are_kept = put(*(out / name for name in like_names))
    arguments = (run, log) if verb == "predict" else ("--rows", 9)
    command = verb, *arguments, "--out", out / "a.csv"
    with storage.writing(str(out / "live.csv")) as draft:
        Path(draft).write_text("being written")
        before = set(out.iterdir())
        assert in_fresh_process(forked, command, kill, 0, str(out / "a.csv"))[0] == KILLED
        assert len(set(out.iterdir()) - before) == 1
        prectr(*command)
        assert set(out.iterdir()) - before == {out / "a.csv"}
    assert (out / "live.csv").read_text() == "being written"
    assert are_kept()


def die_with_scratch(out):
    if not (child := os.fork()):
        with scratch.scratch_beside(out, SINGLE_PROCESS) as folder:
            storage.write_text(f"{folder}/part", "scores")
            kill()
    os.waitpid(child, 0)


def test_predict_removes_the_scratch_of_killed_ranks_but_not_of_live_ones(
    prectr, run, log, tmp_path
):
    in_fresh_process(die_with_scratch, str(tmp_path / "dead.csv"))
    assert Path(".partial-dead.csv/part").exists()
    with scratch.scratch_beside("live.csv", SINGLE_PROCESS) as folder:
        storage.write_text(f"{folder}/part", "scores")
        prectr("predict", run, log, "--out", "a.csv")
        assert Path(folder, "part").exists()
    assert os.listdir() == ["a.csv"]


def test_two_ranks_train_around_files_at_paths_that_prectr_has_used(log, tmp_path):
    on_ranks(2, fit, {"train": log}, tmp_path / "unbroken", [*TINY, "batch_size=512"])
    on_ranks(2, fit_until, log, tmp_path / "run", [*TINY, "batch_size=512"], ("finetune", 8))
    steps = [f"run/finetune/checkpoints/step-{step:012d}" for step in (2, 8)]
    are_kept = put(
        *(
            f"{step}/{n}"
            for step in steps
            for n in ("checkpoint.json", "rank-00001-0000.safetensors")
        ),
        "run/finetune/epoch-2/rank-00001-0000.safetensors",
        "run/tensorboard/finetune/events.out.tfevents.1",
        "run/settings.toml",
    )
    on_ranks(2, fit, {"train": log}, tmp_path / "run", [*TINY, "batch_size=512"])
    assert are_kept()
    assert result(tmp_path / "run") == result(tmp_path / "unbroken")


@pytest.mark.parametrize("name", ["result.json", "report.html", "finetune/plan.json", "finetune"])
def test_a_file_in_the_way_is_refused_before_training(refused, log, name):
    refused("fit", log, "--label", "clik", "--out", "run")
    is_kept = put(f"run/{name}")
    assert f"holds {name}, which" in refused("fit", log, *LABEL, "--out", "run", *TINY)
    assert is_kept()


def test_a_changed_result_of_lost_weights_is_set_aside(prectr, run, log):
    shutil.copytree(run, "run")
    shutil.rmtree("run/finetune")
    Path("run/result.json").write_text("my notes")
    assert "is kept as" in prectr("fit", log, *LABEL, "--out", "run", *QUICK).err
    assert Path("run/result.json.changed").read_text() == "my notes"


def test_nothing_is_deleted_or_written_through_a_link(refused, run, log):
    shutil.copytree(run, "run")
    shutil.move("run/finetune", "elsewhere")
    Path("elsewhere/weights.json").unlink()
    os.symlink("../elsewhere", "run/finetune")
    before = snapshot(Path("elsewhere"))
    assert "holds finetune, which" in refused("fit", log, *LABEL, "--out", "run", *QUICK)
    with recording("run"):
        storage.remove("run/finetune")
        with pytest.raises(UserError, match="holds finetune, which"):
            storage.write_text("run/finetune/plan.json", "")
    assert snapshot(Path("elsewhere")) == before


def test_a_file_of_any_new_name_is_covered():
    with recording("run"):
        for text in ("first", "second"):
            storage.write_text("run/new/file", text)
        storage.remove("run/new")
        assert not Path("run/new").exists()
        is_kept = put("run/new/file", content=b"second")
        storage.remove("run/new")
        with pytest.raises(UserError, match="holds new/file, which"):
            storage.write_text("run/new/file", "third")
    assert is_kept()


def test_a_damaged_misleading_or_newer_record_costs_no_file(prectr, refused, run):
    prectr("export", run, "--out", "export")
    is_kept = put("outside")
    entry, header = (
        Path("export", RECORD, "export.json.entry"),
        Path("export", RECORD, "record.json"),
    )
    shutil.copy(entry, entry.with_name("..%2Foutside.entry"))
    prectr("export", run, "--out", "export")
    for path, content, cause in [
        (entry, "{", "is damaged"),
        (entry, json.dumps({"fingerprints": ["../outside"]}), "would replace"),
        (header, json.dumps({"format_version": 2}), "newer prectr"),
    ]:
        path.write_text(content)
        before = snapshot(Path())
        assert cause in refused("export", run, "--out", "export")
        assert snapshot(Path()) == before
    shutil.rmtree(header.parent)
    prectr("export", run, "--out", "export")
    assert is_kept()


@pytest.mark.parametrize(
    "name", ["unfinished", "run", "adamw/run", "custom/run", "export", "export-int8", "study"]
)
def test_all_that_the_release_wrote_is_adopted_and_nothing_else(name):
    folder = shutil.copytree(STORED / name, Path("theirs"))
    names = [path.relative_to(folder) for path in snapshot(folder)]
    names = [path for path in names if path.parts[0] not in ("runs", "backbones")]
    put(*("mine" / path for path in names))
    for place, is_adopted in (("theirs", True), ("mine", False)):
        adopt(record := Record(place))
        assert [path for path in names if record.owns(f"{place}/{path}") != is_adopted] == []


def test_reports_and_events_are_known_by_their_content(run):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns(RECORD))
    files = list(snapshot(Path("run")))
    adopt(record := Record("run"))
    assert {"report.html", "tensorboard"} <= set(os.listdir("run"))
    assert [path for path in files if not record.owns(str(path))] == []


def test_a_run_of_the_release_resumes_around_a_user_s_files(prectr):
    shutil.copytree(STORED / "unfinished", "run")
    step = "finetune/checkpoints/step-000000000004"
    names = f"{step}/a.txt", "finetune/epoch-1/a.txt", "finetune/epoch-best/a", "data/train/a.csv"
    are_kept = put(*(f"run/{name}" for name in (*names, "tensorboard/finetune/a", ".partial-x")))
    command = "fit", STORED / "clicks.csv", "--config", "run/settings.toml", "--out", "run"
    assert "resuming from step 4" in prectr(*command).err
    assert are_kept()
    assert os.listdir(f"run/{step}") == ["a.txt"]


def test_the_host_program_keeps_its_handler_for_s3():
    program = """
from iopath.common.file_io import PathHandler, g_pathmgr
from prectr.pipeline.io import storage

assert "s3://" not in g_pathmgr._path_handlers

class Handler(PathHandler):
    def _get_supported_prefixes(self):
        return ["s3://", "s3://special/"]

    def _exists(self, path, **_):
        return True

g_pathmgr.register_handler(Handler())
storage.S3._exists = lambda path: False
assert g_pathmgr.exists("s3://bucket/a") and not storage.exists("s3://bucket/a")
assert storage.exists("s3://special/a")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
