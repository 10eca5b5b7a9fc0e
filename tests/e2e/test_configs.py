"""Each recipe's own command, for a few steps on a few rows of its data set."""

import gzip
import itertools
import json
import shlex

import pytest
from support import ROOT

from prectr.launch.cli import main
from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.errors import UserError

RECIPES = sorted((ROOT / "configs").glob("*/*.toml"))
FILES = {
    "avazu": "avazu/train.csv.gz",
    "frappe": "frappe/frappe.test.libfm.gz",
    "ml-tag": "ml-tag/rows.csv.gz",
    "safedriver": "safedriver/train.csv.gz",
}


@pytest.fixture(scope="module")
def few_rows(public_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    for preset, name in FILES.items():
        lines = gzip.decompress((public_data / name).read_bytes()).splitlines(keepends=True)
        (folder / preset).write_bytes(b"".join(lines[: 120 if preset == "avazu" else 600]))
    (folder / "ml-1m").mkdir()
    for file in (public_data / "ml-1m").iterdir():
        lines = file.read_bytes().splitlines(keepends=True)
        kept = lines[:600] if file.name == "ratings.dat" else lines
        (folder / "ml-1m" / file.name).write_bytes(b"".join(kept))
    avazu = ["prepare", folder / "avazu", "--preset", "avazu", "--out", folder / "prepared"]
    assert main(list(map(str, avazu))) == 0
    return {preset: folder / preset for preset in (*FILES, "ml-1m")} | {"avazu": avazu[-1]}


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_recipe(prectr, few_rows, tmp_path, recipe):
    words = shlex.split(recipe.read_text().splitlines()[1].removeprefix("#"))
    after = dict(itertools.pairwise(words))
    preset = after.get("--preset", recipe.parent.name)
    assert (words[4], ROOT / after["--config"]) == ("prectr.fit", recipe)
    brief = ["pretrain.epochs=2", "finetune.epochs=1"]
    prectr(
        "fit", few_rows[preset], "--preset", preset, "--config", recipe, "--out", tmp_path, *brief
    )
    used = json.loads((tmp_path / "run.json").read_text())["settings"]
    stem = recipe.stem.removeprefix(f"{preset}-").replace("best", "dnn")
    named = set(stem.split("-")) - {"scratch", "tenth"}
    chosen = {used[key] for key in ("model.name", "pretrain.objective", "finetune.objective")}
    assert chosen - {"none", "click"} == named


def test_extends(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "a.toml").write_text("seed = 1\nbatch_size = 1\nfinetune.lr = 1")
    (tmp_path / "base" / "b.toml").write_text('extends = "a.toml"\nbatch_size = 2')
    own = tmp_path / "own.toml"
    own.write_text('extends = ["base/a.toml", "base/b.toml"]\nseed = 3')
    assert read_settings(str(own), []) == {"seed": 3, "batch_size": 2, "finetune.lr": 1}
    (tmp_path / "base" / "a.toml").write_text('extends = "../own.toml"')
    with pytest.raises(UserError, match="extends itself"):
        read_settings(str(own), [])
