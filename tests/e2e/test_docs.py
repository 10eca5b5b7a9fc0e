"""The manual: its commands and code run, its links lead somewhere, and its settings are current."""

import json
import re
import shlex
import subprocess

import pandas as pd
import pytest
import torch
from support import ROOT, on_ranks
from torchrec.distributed import DistributedModelParallel
from torchrec.modules.embedding_modules import EmbeddingBagCollection

from prectr.benchmarks.serving.client import Client, Server
from prectr.launch import components, reference
from prectr.launch.cli import parse

PAGES = {
    path.name: path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
}
BRIEF = ["pretrain.epochs=1", "finetune.epochs=1", "model.hidden=8"]
FEWER = {"compare": ["--seeds", "2", "--trials", "1", "finetune.encoder=dnn"]}


def blocks(page, kind):
    return re.findall(f"```{kind}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page):
    """prectr's arguments, whether it is called by itself or through torchx."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True) if line.startswith(("prectr", "torchx")) else []
        if words[:1] == ["prectr"]:
            yield words[1:]
        elif words[:2] == ["torchx", "run"]:
            verb = next(own for own in words if own.startswith("prectr.")).removeprefix("prectr.")
            assert hasattr(components, verb)
            yield [verb, *words[words.index("--") + 1 :]]


def ask_as_shown(folder, page):
    """Send a server the requests that the page and `make demo` show for curl."""
    dry_run = ["make", "--no-print-directory", "-n", "-o", "install", "demo"]
    demo = subprocess.check_output(dry_run, cwd=ROOT, text=True)
    printed = subprocess.check_output(demo[demo.index("printf") :], shell=True, text=True)
    assert "prectr serve runs/demo/run" in printed
    bodies = re.findall(r"curl \S+/predict -d '(.*?)'", printed + page, re.DOTALL)
    assert bodies
    with Server(folder) as server:
        for request in map(json.loads, bodies):
            status, answer = Client(server.ready()).post(request)
            assert status == 200, answer
            assert len(answer["scores"]) == len(request["rows"])


def test_the_guides_run_in_turn(prectr, log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = pd.read_csv(log)
    rows.to_csv("clicks.csv", index=False)
    rows[:50].drop(columns="click").to_csv("new_rows.csv", index=False)
    buys = rows["click"] * (rows.index % 2)
    rows.assign(user=rows["user"] + 1, buy=buys).to_csv("monday.csv", index=False)
    rows[:1400].drop(columns="click").to_csv("log.csv", index=False)
    rows[1400:].to_csv("labelled.csv", index=False)
    for page in ("README.md", "serving.md", "comparing.md"):
        assert list(commands(page))
        for verb, *words in commands(page):
            if verb == "serve":
                ask_as_shown(words[0], PAGES[page])
                continue
            brief = BRIEF if verb in ("fit", "pretrain", "finetune", "compare", "tune") else []
            prectr(verb, *words, *brief, *FEWER.get(verb, []))
        for code in blocks(page, "python"):
            exec(code, names := {})
            assert names["scores"].shape == (50,)
    prectr(*list(commands("reuse.md"))[-1])  # The README has run the others.
    for verb, *words in commands("vectors.md"):
        prectr(verb, *words, *(BRIEF if verb == "pretrain" else []))
    exec(blocks("vectors.md", "python")[0], names := {})
    assert len(names["vectors"]) == 50
    assert set(names["items"]["value"]) <= set(rows["item"])


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_links_resolve(page):
    for words in commands(page):  # most of which need a cluster or public data
        assert parse(words).verb == words[0]
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        folder = ROOT if page == "README.md" else ROOT / "docs"
        path = folder / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings
            ]


def test_the_settings_page_is_current():
    assert PAGES["settings.md"] == reference.page() + "\n", "Run `make docs`."


def own_loop():
    exec(blocks("extending.md", "python")[1], names := {"__name__": "own"})
    return names


@pytest.mark.parametrize(("masked", "blind"), [(False, 0.62), (True, 4.2)])
def test_the_objectives_learn_in_a_loop_of_one_s_own(masked, blind):
    torch.manual_seed(0)
    names = own_loop()
    model = names["Pretraining"](masked)
    assert names["train"](model, steps=1) > 0.9 * blind
    assert names["train"](model) < 0.5 * blind
    assert all(own.grad.abs().sum() > 0 for own in model.parameters())


def sharded_loop(context):
    torch.manual_seed(context.rank)
    names = own_loop()
    model = DistributedModelParallel(names["Pretraining"](True, "meta"), device=context.device)
    assert not any(isinstance(own, EmbeddingBagCollection) for own in model.modules())
    return names["train"](model, steps=1), names["train"](model, steps=30)


def test_mfp_shards_in_a_loop_of_one_s_own():
    for first, last in on_ranks(2, sharded_loop):
        assert last < first / 2
