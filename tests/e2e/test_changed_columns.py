"""Warm starts on data whose columns have changed, and several logs in pretraining."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import ROOT, logged, on_ranks, result
from support.reference import plain_model, read_whole, without_padding
from support.shapes import saved, shuffled

import prectr as library
from prectr.launch.cli import main
from prectr.modules.embedding.unrolling import Unrolling
from prectr.modules.objective import Uncorrupted
from prectr.pipeline.checkpoint.run_dir import RunDir
from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.config.stage import PRETRAIN
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.data.dataset import open_splits
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.loader import BatchLoader
from prectr.pipeline.errors import UserError
from prectr.pipeline.jobs import train as jobs
from prectr.pipeline.serving.server.candidates import Candidates
from prectr.pipeline.serving.server.request_encoder import RequestEncoder
from prectr.pipeline.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_report")
QUICK = ["metrics.importance_rows=0", "finetune.refit=false", "precision=fp32"]
UNTRAINED = "finetune.epochs=0"
FIRST = ["visitor", "ad", "slot", "slot_history", "margin"]
KINDS = ["promo", "floor", "price", "joined", "tags", "content", "ad_history"]


def day(seed, columns, rows=3000):
    """Draw rows in which every column but the slots' history moves the click."""
    random, world = np.random.default_rng(seed), np.random.default_rng(0)

    def named(prefix, ids):
        return np.char.add(prefix, ids.astype(str)).tolist()

    log, logit = {}, 0
    for name, size in (("visitor", 100), ("ad", 30), ("slot", 6), ("promo", 40)):
        ids = random.integers(size, size=rows)
        log[name], logit = named(name[0], ids), logit + world.normal(size=size)[ids]
    for name, prefix, size in (("tags", "t", 8), ("ad_history", "a", 30)):
        ids = random.integers(size, size=(rows, 2))
        log[name], logit = named(prefix, ids), logit + world.normal(size=size)[ids].mean(1) * 1.4
    content, days = random.normal(size=(rows, 8)), random.integers(700, size=rows)
    log |= {
        "slot_history": named("s", random.integers(6, size=(rows, 3))),
        "margin": random.normal(size=rows),
        "price": random.normal(size=rows),
        "floor": random.integers(20, size=rows),
        "content": content.tolist(),
        "joined": np.datetime64("2001-01-01T12:00:00") + days.astype("m8[D]"),
    }
    logit += log["margin"] + log["price"] + content[:, 0] + (log["floor"] - 10) / 6
    logit += 2 * (days % 7 > 4)
    click = random.random(rows) < 1 / (1 + np.exp(-logit))
    return pd.DataFrame(log)[columns].assign(click=click.astype(int))


def fit(folder, name, log, start=None, *settings):
    way = ["--init-from", start] if start else ["--label", "click", "pretrain.objective=none"]
    words = [saved(log, folder / f"{name}.parquet"), "--out", folder / name, *way, *QUICK]
    assert main(["fit", *map(str, words), "data.split_by=", *settings]) == 0
    return folder / name


def scores(run, log):
    return library.load(run).predict(log)


NEXT = day(99, [*FIRST, *KINDS], 4000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prectr.launch.verbs._report", lambda _: None)
        yield tmp_path_factory.mktemp("columns")


@pytest.fixture(scope="module")
def monday(folder):
    log = day(1, FIRST).assign(cost=1.5, share=np.arange(3000) % 3 + 1)
    return fit(folder, "monday", log, None, "data.drop=cost", "data.weight=share")


@pytest.fixture(scope="module")
def tuesday(folder, monday):
    return fit(folder, "tuesday", day(2, [*KINDS, *FIRST], 12_000), monday, "data.weight=")


def test_added_columns_change_no_score_before_a_step(monday, tmp_path, capsys):
    log = day(2, [*KINDS, *FIRST]).assign(cost=np.arange(3000) % 4, share=np.arange(3000) % 5)
    run = fit(tmp_path, "run", log, monday, UNTRAINED, "data.weight=", "data.drop=")
    printed = capsys.readouterr().err
    assert 'start from: "visitor", "ad", "slot", "slot_history", "margin".' in printed
    assert f"Columns added: {', '.join(map(json.dumps, KINDS))}." in printed
    assert 'gives them a role: "cost", "share".' in printed
    assert library.load(run).columns == [*FIRST, *KINDS]
    roles = [column.role for column in Encoder.load(str(run)).columns[len(FIRST) + 2 :]]
    assert roles == ["number", "time", "bag", "vector", "sequence"]
    np.testing.assert_allclose(scores(run, NEXT), scores(monday, NEXT), atol=1e-6)


@pytest.mark.parametrize("column", KINDS)
def test_an_added_column_is_learnt(tuesday, column):
    mixed = NEXT.assign(**{column: shuffled(NEXT)[column].to_numpy()})
    whole, without = (roc_auc_score(NEXT["click"], scores(tuesday, log)) for log in (NEXT, mixed))
    assert whole > without + 0.01


def test_an_added_column_gets_its_statistics(tuesday):
    tensors = read_whole(tuesday / "finetune")
    crosses, keys, tallies = (
        tensors[f"side_inputs.statistics.{name}"] for name in ("crosses", "index.keys", "tallies")
    )
    # The fields of one id are the visitor, the ad, the slot, the margin and then the promo.
    rows = [tallies[keys >> 56 == crosses.tolist().index([n, n]), 0].sum() for n in (2, 4)]
    assert rows == pytest.approx([2400 + 9600, 9600], abs=1)


@pytest.mark.filterwarnings("ignore:.*(gone empty|is missing)")
def test_columns_go_and_come_back(tuesday, tmp_path, prectr):
    gone = ["ad", "margin", "slot_history", "promo", "floor", "joined", "tags", "content"]
    kept = [name for name in (*FIRST, *KINDS) if name not in gone]
    wednesday = fit(tmp_path, "wednesday", day(3, kept), tuesday, UNTRAINED)
    emptied = library.load(tuesday, allow_skew=True).predict(NEXT.assign(**dict.fromkeys(gone)))
    np.testing.assert_allclose(scores(wednesday, NEXT[kept]), emptied, atol=1e-6)

    night = fit(tmp_path, "night", day(4, kept), wednesday)
    back = [*kept, "margin", "promo"]
    morning = fit(tmp_path, "morning", day(5, back), night, UNTRAINED)
    np.testing.assert_allclose(scores(morning, NEXT[back]), scores(night, NEXT[kept]), atol=1e-6)
    thursday = fit(tmp_path, "thursday", day(6, back, 8000), morning)
    before, after = (roc_auc_score(NEXT["click"], scores(run, NEXT)) for run in (night, thursday))
    assert after > before + 0.03

    rows, export = NEXT[back], tmp_path / "export"
    expected, scored = scores(thursday, rows), tmp_path / "scores.parquet"
    prectr("export", thursday, "--out", export, "--onnx")
    prectr("predict", export, saved(rows, tmp_path / "rows.parquet"), "--out", scored)
    np.testing.assert_allclose(pd.read_parquet(scored)["score"], expected, atol=1e-6)
    inputs = library.load_encoder(export).encode(rows)
    session = onnxruntime.InferenceSession(export / "model.onnx")
    np.testing.assert_allclose(session.run(["score"], inputs)[0], expected, atol=1e-5)
    encoder = Encoder.load(str(export))
    request = {place: rows[name][:5].tolist() for place, name in enumerate(encoder.names)}
    served = RequestEncoder(encoder).encode(Candidates(5, request, {}), {})
    np.testing.assert_array_equal(served.single.T, inputs["ids"][:5])
    np.testing.assert_allclose(served.dense, inputs["dense"][:5])


def test_what_a_change_of_columns_must_not_hide(monday, tmp_path, refused):
    def reason(log, *settings):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        words = saved(log, out.with_suffix(".parquet")), "--init-from", monday, "--out", out
        return refused("fit", *words, "data.weight=", *settings)

    log = day(7, FIRST)
    assert "shares no column with the run to start from" in reason(day(7, KINDS))
    assert '"margin" has gone empty' in reason(log.assign(margin=np.nan))
    assert '"paid" gives the label "click" away' in reason(log.assign(paid=log["click"] * 2))
    assert 'no column "prmo"' in reason(day(7, [*FIRST, "promo"]), "data.drop=prmo")
    assert "fixes this setting" in reason(log, "data.columns.margin=category")
    frozen = reason(day(7, [*FIRST, "promo"]), "finetune.freeze=embeddings")
    assert 'random embeddings for the new field "promo"' in frozen
    grown = pd.concat([day(1, FIRST), log]).drop(columns="margin")
    assert 'without "margin" the model cannot tell which' in reason(shuffled(grown))


@pytest.mark.parametrize("columns", [[*FIRST, "promo"], FIRST[:-1]])
def test_learnt_rows_are_known_under_other_columns(monday, tmp_path, capsys, columns):
    grown = pd.concat([day(1, columns), day(8, columns)])
    fit(tmp_path, "run", grown, monday, UNTRAINED, "data.weight=")
    assert "2,400 of the 6,000 rows are among the model's training rows" in capsys.readouterr().err


def test_a_harmful_update_keeps_the_old_scores_without_its_new_columns(monday, tmp_path):
    columns = [*FIRST, "promo", "price"]
    log, valid = day(9, columns), saved(day(10, columns), tmp_path / "valid.parquet")
    wrong = log.assign(click=1 - log["click"])
    run = fit(tmp_path, "run", wrong, monday, "data.weight=", "--valid", str(valid))
    assert result(run)["best_epoch"] == 0
    np.testing.assert_allclose(scores(run, NEXT), scores(monday, NEXT), atol=1e-6)


def test_an_update_with_other_columns_resumes(monday, tmp_path, monkeypatch):
    log = day(14, [*FIRST[1:], *KINDS], 2000)
    settings = monday, "data.weight=", "checkpoint.every_steps=2"
    unbroken, begin = fit(tmp_path, "unbroken", log, *settings), Trainer._begin_step

    def breaking(trainer):
        if trainer.step == 6:
            raise UserError("The test breaks off.")
        begin(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_begin_step", breaking)
        with pytest.raises(AssertionError):
            fit(tmp_path, "broken", log, *settings)
    assert list((tmp_path / "broken").glob("finetune/checkpoints/step-*/checkpoint.json"))
    resumed = fit(tmp_path, "broken", log, *settings)
    np.testing.assert_array_equal(scores(resumed, NEXT), scores(unbroken, NEXT))


def update(context, log, source, out):
    given = read_settings(None, QUICK)
    jobs.update({"train": [str(log)]}, given, str(source), str(out), context)


def test_two_ranks_add_and_drop_as_one_does(tmp_path):
    plain = ["model.batch_norm=false", "model.dropout=0", "tables.shared=true"]
    source = fit(
        tmp_path,
        "source",
        day(1, ["visitor", "ad", "margin"], 1500),
        None,
        *plain,
        "finetune.epochs=1",
    )
    fit(tmp_path, "one", day(2, ["ad", "margin", *KINDS], 1500), source)
    on_ranks(2, update, tmp_path / "one.parquet", source, tmp_path / "two")
    one, two = (result(tmp_path / name)["test"]["logloss"] for name in ("one", "two"))
    assert one == pytest.approx(two, abs=1e-4)


LOGS = {
    "a": day(11, ["visitor", "ad", "ad_history", "margin"], 1500),
    "b": day(12, ["ad", "slot", "promo", "price", "tags", "content"], 1000),
}
LOGS["b"].loc[:49, "slot"] = None
PRETRAINING = ["pretrain.epochs=1", "precision=fp32", "model.dropout=0", "model.batch_norm=false"]


def pretrain(context, folder, name):
    paths = {"train": [str(folder / f"{log}.parquet") for log in LOGS]}
    given = read_settings(None, ["pretrain.objective=joint", *PRETRAINING])
    jobs.pretrain(paths, given, str(folder / name), context)


@pytest.fixture(scope="module")
def backbone(folder):
    files = [saved(v.drop(columns="click"), folder / f"{k}.parquet") for k, v in LOGS.items()]
    words = "pretrain", *files, "--out", folder / "backbone", "pretrain.objective=joint"
    assert main([*map(str, words), *PRETRAINING]) == 0
    return folder / "backbone"


def test_what_a_log_lacks_is_not_counted_as_empty(backbone):
    encoder = Encoder.load(str(backbone))
    counts = {field.name: field.counts for field in encoder.schema.fields}
    totals = {"visitor": 1500, "ad": 2500, "margin": 1500, "slot": 1000, "tags": 2000}
    assert {name: counts[name].sum() for name in totals} == totals
    assert {name: own[0] for name, own in counts.items() if own[0]} == {"slot": 50}
    empty = {name: column.empty for name, column in encoder.profile.columns.items()}
    assert empty == dict.fromkeys(counts, 0) | {"slot": 0.05}


def test_two_ranks_pretrain_on_several_logs_as_one_does(backbone, folder):
    on_ranks(2, pretrain, folder, "on-two")
    one, two = (logged(run, "pretrain")[-1] for run in (backbone, folder / "on-two"))
    assert one["loss"] == pytest.approx(two["loss"], abs=1e-4)


def test_each_log_is_embedded_as_pretraining_saw_it(backbone, folder, tmp_path, prectr, refused):
    files, out = [folder / f"{name}.parquet" for name in LOGS], tmp_path / "rows.parquet"
    prectr("embed", backbone, *files, "--out", out)
    written = np.stack(pd.read_parquet(out)["vector"])
    in_python = [library.load(backbone).embed(log) for log in LOGS.values()]
    np.testing.assert_allclose(written, np.concatenate(in_python), atol=1e-6)

    run = RunDir(str(backbone))
    rows = open_splits(run.data)["train"].masked()
    model = plain_model(make_config(run.settings), PRETRAIN, rows.schema).eval()
    model.load_state_dict(without_padding(read_whole(backbone / "pretrain"), model), strict=False)
    model.backbone.embedder_inputs.bags = []  # The plain tables have averaged them.
    batch = next(BatchLoader(rows, 64, seed=0).epoch(0))
    unrolled = Unrolling(rows.schema, False, Uncorrupted())(batch).unrolled
    q = model.backbone(batch.features, batch.lacking, 0, batch.dense, unrolled).q.detach()
    numbers = pd.read_parquet(f"{run.data}/train")["row"].to_numpy()[batch.numbers]
    np.testing.assert_allclose(written[numbers], q, atol=1e-5)
    without_ad = saved(LOGS["a"].drop(columns="ad"), tmp_path / "a.parquet")
    assert 'no column "ad"' in refused("embed", backbone, without_ad, "--out", out)


def test_a_backbone_is_finetuned_with_other_columns(backbone, tmp_path, prectr):
    log = day(13, ["visitor", "ad", "floor"]).replace({"visitor": {"v1": "newcomer"}})
    command = (
        "finetune",
        "--pretrained",
        backbone,
        "--label",
        "click",
        *QUICK,
        "finetune.reuse=weights",
    )
    prectr(*command, saved(log, tmp_path / "task.parquet"), "--out", tmp_path / "run")
    encoder = Encoder.load(str(tmp_path / "run"))
    assert encoder.names == ["visitor", "ad", "floor"]
    assert "newcomer" in encoder.vocabularies[0].values.to_pylist()
    mixed = NEXT.assign(floor=shuffled(NEXT)["floor"])
    aucs = [roc_auc_score(NEXT["click"], scores(tmp_path / "run", rows)) for rows in (NEXT, mixed)]
    assert aucs[0] > aucs[1] + 0.02

    # The mask vector stands for the other log's columns, and no step moves it.
    undecayed = "finetune.table_l2=0", "finetune.table_decay=0", "finetune.epochs=1"
    prectr(*command, saved(LOGS["a"], tmp_path / "a.parquet"), "--out", tmp_path / "a", *undecayed)
    tables = read_whole(tmp_path / "a" / "finetune")
    mask = read_whole(backbone / "pretrain")["backbone.mask.vector"]
    for key in ("f4", "f6", "f7"):
        assert tables[f"backbone.tables.rows.{key}"][0].equal(mask)


def test_stored_runs_with_masked_absent_and_added_columns_still_open(tmp_path, prectr):
    """`backbone` was pretrained on two logs. `run` is its finetuning, updated without `margin`."""
    stored = shutil.copytree(ROOT / "tests/stored/3/columns", tmp_path / "stored")
    rows = pd.read_parquet(stored / "rows.parquet")
    np.testing.assert_allclose(scores(stored / "run", rows), rows["score"], atol=1e-6)
    vectors = library.load(stored / "backbone").embed(rows)
    np.testing.assert_allclose(vectors, np.stack(rows["vector"]), atol=1e-6)
    log = day(15, ["ad", "slot", "promo", "margin"], 300).assign(cost=1)
    updated = fit(tmp_path, "updated", log, stored / "run", UNTRAINED)
    assert library.load(updated).columns == ["ad", "slot", "promo", "margin"]
    np.testing.assert_allclose(scores(updated, rows.assign(margin=1)), rows["score"], atol=1e-6)
