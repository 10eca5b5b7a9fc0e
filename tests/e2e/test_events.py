"""Training straight from an event log, against each row's own history from a plain loop."""

import json
import random
from itertools import pairwise

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import on_ranks, read_scores, result, slow
from support.events import FLAGS, event_log, saved, with_lists
from support.faults import KILLED, forked, in_fresh_process, kill

import prectr as library
from prectr.benchmarks.serving.client import Client, Server
from prectr.launch.cli import main
from prectr.pipeline.data import dataset
from prectr.pipeline.data.dataset import open_splits
from prectr.pipeline.data.events import histories, packing, store
from prectr.pipeline.data.readers import files
from prectr.pipeline.serving.file_scorer import PredictRequest
from prectr.pipeline.serving.predict import predict

LAST = 40
LOG = event_log(4000)
# The newest rows hold items that training has not seen, and that recur.
LOG[3600::5] = [row | {"item": f"new{n % 3}"} for n, row in enumerate(LOG[3600::5])]
SPLITS = {"train": LOG[:3000], "valid": LOG[3000:3500], "test": LOG[3500:]}
TEST = SPLITS["test"]
LISTED = with_lists(TEST, LOG, LAST)
SETTINGS = ["pretrain.objective=none", "precision=fp32", "batch_size=256", "finetune.epochs=6"]
SETTINGS += ["model.members=2", "data.sequence_length=12", "metrics.importance_rows=256"]

pytestmark = pytest.mark.usefixtures("no_report")


def fit_arguments(folder, out, *more):
    held_out = "--valid", folder / "valid.csv", "--test", folder / "test.csv"
    flags = "--label", "click", *FLAGS, "--last", LAST, "--out", out
    return list(map(str, ("fit", folder / "train.csv", *held_out, *flags, *SETTINGS, *more)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    for name, rows in {**SPLITS, "log": LOG}.items():
        saved(folder / f"{name}.csv", rows)
    assert main(fit_arguments(folder, folder / "run")) == 0
    assert main(["export", f"{folder}/run", "--out", f"{folder}/export", "--onnx"]) == 0
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    """Each test row's score, from one call with its own lists."""
    model = library.load(folder / "run")
    return np.concatenate([model.predict([row]) for row in LISTED])


@pytest.fixture
def scored(prectr, tmp_path):
    def score(model, *arguments):
        prectr("predict", model, *arguments, "--out", tmp_path / "scores.csv")
        return read_scores(tmp_path / "scores.csv")

    return score


def assert_measures(metrics, rows, scores):
    clicks = [row["click"] for row in rows]
    assert metrics["rows"] == len(rows)
    assert metrics["logloss"] == pytest.approx(log_loss(clicks, scores), abs=1e-6)
    assert metrics["auc"] == pytest.approx(roc_auc_score(clicks, scores), abs=1e-4)


def test_training_s_windows_score_as_each_row_s_own_history(folder, expected):
    assert_measures(result(folder / "run")["test"], TEST, expected)
    assert result(folder / "run")["test"]["auc"] > 0.8  # The clicks follow gaps and repeats.
    importance = json.loads((folder / "run/review.json").read_text())["labels"][0]["importance"]
    rises = {field["field"]: field["logloss_rise"]["mean"] for field in importance}
    assert max(rises, key=rises.get) == "ts_history.counts"
    assert rises["item_history"] == pytest.approx(rises["click_history"], abs=1e-5)
    assert rises["item_history"] > 0


@pytest.mark.parametrize("encoder", ["hstu", "attention", slow("din"), slow("bst"), slow("mean")])
def test_every_encoder_and_an_extra_table_read_windows_as_lists(prectr, folder, tmp_path, encoder):
    model = "model.name=deepfm", "model.hidden=8", f"model.sequence_encoder={encoder}"
    prectr(*fit_arguments(folder, tmp_path, *model, "finetune.epochs=1", "tables.shared=true"))
    assert_measures(result(tmp_path)["test"], TEST, library.load(tmp_path).predict(LISTED))


def test_files_python_and_onnx_agree(prectr, scored, folder, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_CELLS", 16 * 150)
    monkeypatch.setattr(histories, "EVENTS_AT_ONCE", 200)
    test, log = folder / "test.csv", folder / "log.csv"
    prectr("history", test, *FLAGS, "--events", log, "--last", 100, "--out", tmp_path / "lists")
    inputs = library.load_encoder(folder / "export").encode(LISTED)
    found = [
        scored(folder / "run", test, "--events", log),
        scored(folder / "export", test, "--events", *(folder / f"{s}.csv" for s in SPLITS)),
        scored(folder / "export", log)[-len(TEST) :],
        scored(folder / "export", tmp_path / "lists/test.parquet"),
        library.load(folder / "export").predict(pd.DataFrame(LISTED)),
        onnxruntime.InferenceSession(folder / "export/model.onnx").run(["score"], inputs)[0],
    ]
    for scores in found:
        np.testing.assert_allclose(scores, expected, atol=1e-5)
    for arguments in ([test, "--events", log], [tmp_path / "lists/test.parquet"]):
        measured = json.loads(prectr("evaluate", folder / "run", *arguments).out)["test"]
        assert_measures(measured, TEST, expected)


def predict_in_chunks(context, request):
    files.CHUNK_CELLS = 16 * 150
    predict(request, context)


def test_ranks_that_share_a_file_find_their_rows_histories(folder, expected, tmp_path):
    out, events = tmp_path / "scores.csv", [str(folder / "log.csv")]
    request = PredictRequest(f"{folder}/run", [f"{folder}/test.csv"], str(out), events=events)
    on_ranks(2, predict_in_chunks, request)
    np.testing.assert_allclose(read_scores(out), expected, atol=1e-5)


@pytest.mark.parametrize("source", ["run", "export"])
def test_the_server_agrees_and_takes_one_history_for_all_candidates(folder, expected, source):
    row = max(LISTED, key=lambda row: len(row["ts_history"]))
    shared = {name: value for name, value in row.items() if name not in ("item", "kind", "ts")}
    candidates = [
        {"item": r["item"], "kind": r["kind"], "ts": row["ts"] + n} for n, r in enumerate(TEST)
    ]
    model = library.load(folder / "run")
    alone = [model.predict([shared | own])[0] for own in candidates[::25]]
    with Server(folder / source) as server:
        client = Client(server.ready())
        _, each = client.post({"rows": LISTED})
        _, once = client.post({"rows": candidates, "shared": shared})
        status, late = client.post({"rows": [row, row | {"ts": row["ts"] - 10**6}]})
    np.testing.assert_allclose(each["scores"], expected, atol=1e-5)
    np.testing.assert_allclose(once["scores"][::25], alone, atol=1e-5)
    assert (status, late["row"], late["column"]) == (422, 1, "ts")


@pytest.mark.parametrize("users", [1, 4])
def test_candidates_with_equal_lists_have_them_encoded_once(folder, users):
    model, seen = library.load(folder / "run"), []
    encoder = model._network.embedder.histories[0].encoder
    candidates = [LISTED[-1 - n % users] | {"item": f"i{n % 49}"} for n in range(500)]
    model.predict(candidates[:2])
    encoder.gate.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    scores = model.predict(candidates)
    assert len(set(scores)) > 20
    assert seen == [users]
    alone = [model.predict([row])[0] for row in candidates[::25]]
    np.testing.assert_allclose(scores[::25], alone, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_no_event_of_a_row_s_moment_or_later_changes_its_score(scored, folder, tmp_path, seed):
    draw = random.Random(seed)
    moment = draw.choice(
        [a["ts"] for a, b in pairwise(TEST) if (a["user"], a["ts"]) == (b["user"], b["ts"])]
    )
    changed = [
        row | {"click": 1 - row["click"], "item": f"i{draw.randrange(9)}"}
        if row["ts"] >= moment
        else row
        for row in LOG
    ]
    before, after = (
        scored(
            folder / "run", folder / "test.csv", "--events", saved(tmp_path / "log.parquet", log)
        )
        for log in (LOG, changed)
    )
    is_later = np.array([row["ts"] > moment for row in TEST])
    np.testing.assert_array_equal(before[~is_later], after[~is_later])
    assert (before != after)[is_later].mean() > 0.5


def test_the_user_s_id_is_an_input_only_if_it_has_a_role(prectr, folder, tmp_path):
    prectr(*fit_arguments(folder, tmp_path, "data.columns.user=category", "finetune.epochs=1"))
    assert "user" in library.load(tmp_path).columns
    assert "user" not in library.load(folder / "run").columns


def _killed_and_resumed(folder, out):
    command = fit_arguments(folder, out, "checkpoint.every_steps=5")
    assert forked(command, kill, matching="checkpoints/step-000000000020")[0] == KILLED
    return forked(command)


def test_a_killed_run_resumes_to_the_same_scores(folder, expected, tmp_path):
    assert "resuming from step 15" in in_fresh_process(_killed_and_resumed, folder, tmp_path)[1]
    np.testing.assert_allclose(library.load(tmp_path).predict(LISTED), expected, atol=1e-5)


def test_prepared_data_holds_each_event_once_in_any_number_of_parts(
    prectr, folder, tmp_path, monkeypatch
):
    def rows_of(data):
        return [
            rows.read(g).to_pylist()
            for rows in open_splits(str(data)).values()
            for g in rows.groups
        ]

    usual = rows_of(folder / "run/data")
    monkeypatch.setattr(store, "GROUP_EVENTS", 100)
    monkeypatch.setattr(store, "PART_GROUPS", 7)
    prectr("prepare", *fit_arguments(folder, tmp_path)[1:])
    assert len(pd.read_parquet(tmp_path / "events")) == sum(bool(row["user"]) for row in LOG)
    assert rows_of(tmp_path) == usual


def test_what_describes_a_user_or_an_item_is_stored_once(prectr, tmp_path, monkeypatch):
    def described(number, row):
        user, item = int((row["user"] or "u0")[1:]), int(row["item"].strip("inew"))
        of_user = {"city": f"c{user % 7}", "income": user**1.5, "noise": number * 7919 % 1000 / 7}
        of_item = {"tags": [f"t{item % 3}", f"t{item % 5}"][: item % 3], "look": [item / 9, 0.5]}
        return row | of_user | of_item | {"price": item + 0.5 + (number % 99 == 0)}

    def rows_of(data):
        flags = "--label", "click", *FLAGS, "--last", LAST, "data.columns.look=vector"
        prectr("prepare", log, *flags, "--out", data)
        splits = (rows.with_moments() for rows in open_splits(str(data)).values())
        return [rows.read(group, True).to_pylist() for rows in splits for group in rows.groups]

    log = saved(tmp_path / "log.parquet", [described(*pair) for pair in enumerate(LOG)])
    monkeypatch.setattr(dataset, "GROUP_ROWS", 700)
    packed = rows_of(tmp_path / "packed")
    monkeypatch.setattr(packing, "packed", lambda rows, _: (rows, []))
    assert packed == rows_of(tmp_path / "plain")
    stored = pd.read_parquet(tmp_path / "packed/train").count()
    schema = open_splits(f"{tmp_path}/packed")["train"].schema
    names = {field.name: key for field, key in zip(schema.fields, schema.keys, strict=True)}
    assert stored[f"{names['noise']}_dense"] == stored["row"] == 3200
    assert max(stored[names[name]] for name in ("item", "city", "tags", "price")) < 320


def test_an_update_carries_each_user_s_recent_events_over(prectr, folder, tmp_path):
    later = [row | {"ts": row["ts"] + 10**6} for row in event_log(900, seed=1)]
    parts = {"day": LOG[-200:] + later[:500], "valid": later[500:700], "test": later[700:]}
    day, valid, test = (saved(tmp_path / f"{name}.parquet", rows) for name, rows in parts.items())
    out = tmp_path / "day-1"
    prectr(
        "fit", day, "--valid", valid, "--test", test, "--init-from", folder / "run", "--out", out
    )
    scores = library.load(out).predict(with_lists(parts["test"], LOG + later, LAST))
    assert_measures(result(out)["test"], parts["test"], scores)
    carried = pd.read_parquet(out / "encoder/events.parquet")["user"].value_counts()
    counts = pd.DataFrame(LOG + later)["user"].value_counts().clip(upper=LAST)
    assert carried.to_dict() == counts.to_dict()
    assert not (folder / "export/encoder/events.parquet").exists()


def test_with_events_no_candidate_enters_a_history(prectr, refused, scored, tmp_path):
    bought = [{name: row[name] for name in ("user", "ts", "item")} for row in LOG if row["click"]]
    events, rows = saved(tmp_path / "bought.parquet", bought), saved(tmp_path / "rows.csv", LOG)
    flags, out = ("--by", "user", "--order", "ts", "--of", "item"), tmp_path / "run"
    settings = *SETTINGS, "finetune.epochs=1", "data.drop=ts"
    prectr("fit", rows, "--label", "click", *flags, "--out", out, "--events", events, *settings)
    assert result(out)["refitted"] == ["valid", "test"]
    listed = with_lists(TEST, bought, 1000, ("item", "ts"))
    found = scored(out, rows, "--events", events)[-len(TEST) :]
    np.testing.assert_allclose(found, library.load(out).predict(listed), atol=1e-5)
    assert "Give those with --events" in refused("predict", out, rows, "--out", tmp_path / "s.csv")
    later = saved(tmp_path / "later.csv", [row | {"ts": row["ts"] + 10**6} for row in LOG])
    assert "with --events" in refused("fit", later, "--init-from", out, "--out", tmp_path / "day")


def test_events_may_have_no_value_in_a_column(prectr, folder, tmp_path):
    events = saved(tmp_path / "events.csv", [row | {"kind": None} for row in LOG])
    prectr("prepare", *fit_arguments(folder, tmp_path / "data")[1:], "--events", events)
    assert sorted(pd.read_parquet(tmp_path / "data/events").filter(like="key").nunique())[:2] == [
        1,
        2,
    ]


def test_next_item_pretrains_on_a_log_of_clicks_alone(prectr, tmp_path):
    steps = np.random.default_rng(0).integers(20, size=(100, 1)) + np.arange(30)
    rows = [
        {"user": u, "ts": t, "item": f"i{steps[u, t] % 20}"} for u in range(100) for t in range(30)
    ]
    flags = "--by", "user", "--order", "ts", "--of", "item", "--out", tmp_path / "run"
    settings = "pretrain.objective=next_item", "pretrain.epochs=8", "batch_size=256"
    prectr("pretrain", saved(tmp_path / "clicks.csv", rows), *flags, *settings, "pretrain.lr=0.01")
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    # A blind guess has a loss of 5.5, and a user's first item can only be guessed.
    assert 5.5 / 30 < list(lines)[-1]["loss"] < 1.5


@pytest.mark.parametrize(
    ("rows", "events", "flags", "reason"),
    [
        ({5: {"ts": "soon"}}, None, FLAGS, 'row 6: "soon" in column "ts" cannot be ordered'),
        ({}, {"user": "person"}, FLAGS, 'events.csv has no --by column "user"'),
        ({}, {"user": "item", "item": "user"}, FLAGS, 'No value of "user" in the rows occurs in'),
        ({}, {"kind": "sort"}, FLAGS, 'has no --of column "kind"'),
        ({}, None, FLAGS[:4], "Give all three"),
        ({}, None, (*FLAGS[:5], "ts"), "--of names only the --order column"),
        ({}, None, (*FLAGS, "data.columns.kind=bag"), '"kind", which is a bag'),
        ({}, None, (*FLAGS, "--by", "ts"), "No row has an earlier event"),
    ],
)
def test_bad_input_is_refused_before_training(refused, tmp_path, rows, events, flags, reason):
    log = [row | rows.get(number, {}) for number, row in enumerate(LOG[:600])]
    arguments = [saved(tmp_path / "rows.csv", log), "--label", "click", *flags]
    if events:
        pd.DataFrame(log).rename(columns=events).to_csv(tmp_path / "events.csv", index=False)
        arguments += ["--events", tmp_path / "events.csv"]
    assert reason in refused("fit", *arguments, "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda row: {"ts_history": row["ts_history"][::-1]}, "with the oldest first"),
        (lambda row: {"item_history": row["item_history"][1:]}, "form one history"),
        (lambda row: {"ts": None}, "must hold a time after"),
        (lambda row: {"click_history": ["maybe"] * LAST}, "is not binary"),
    ],
)
def test_lists_that_are_no_history_are_refused(folder, change, reason):
    row = max(LISTED, key=lambda row: len(row["ts_history"]))
    with pytest.raises(library.UserError, match=reason):
        library.load(folder / "export").predict([LISTED[0], row | change(row)])


def test_rows_without_their_outcomes_are_not_scored_as_if_they_had_none(refused, folder, tmp_path):
    rows = saved(tmp_path / "rows.csv", pd.DataFrame(TEST).drop(columns="click"))
    assert "with --events" in refused("predict", folder / "run", rows, "--out", tmp_path / "s.csv")


def test_a_run_is_compared_row_by_row_with_one_that_has_no_histories(prectr, folder, tmp_path):
    plain = "fit", folder / "train.csv", "--label", "click", "--out", tmp_path, *SETTINGS
    prectr(*plain, "finetune.refit=false")
    files = folder / "test.csv", "--events", folder / "log.csv", "--against", tmp_path
    measured = json.loads(prectr("evaluate", folder / "run", *files).out)["test"]
    assert measured["logloss"] == pytest.approx(result(folder / "run")["test"]["logloss"], abs=1e-6)
    assert measured["auc_gain"]["low"] > 0.05
