"""Sequences, numbers and vectors, from a user's file to every way of scoring."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import EVERY_OBJECTIVE, QUICK, logged, on_ranks, read_scores, result, slow, stage_of
from support import fit as fit_on_ranks
from support.reference import read_whole

import prectr as library
from prectr.modules.schema import FIRST_VALUE, MISSING
from prectr.modules.sequence_encoders import SEQUENCE_ENCODERS
from prectr.pipeline.data.encoding.encoder import Encoder

pytestmark = pytest.mark.usefixtures("no_report")
SCRATCH = [*QUICK, "pretrain.objective=none"]
EXACT = [*QUICK, "model.dropout=0", "model.batch_norm=false", "log.every_steps=1"]


def draw(rows, seed=0, items=40):
    """Draw rows that have every kind of field, with gaps in each."""
    random, drawn = np.random.default_rng(seed), []
    for _ in range(rows):
        length = random.integers(7)
        history = [
            None if random.random() < 0.05 else int(i) for i in random.integers(items, size=length)
        ]
        drawn.append(
            {
                "item_history": history,
                "item": int(random.integers(items)),
                "click_history": random.integers(2, size=length).tolist(),
                "tags": random.choice(list("abcde"), random.integers(3)).tolist(),
                "price": None if random.random() < 0.1 else round(random.lognormal(), 3),
                "content": None
                if random.random() < 0.1
                else random.normal(5, 2, 3).round(4).tolist(),
                "click": int(random.random() < 0.4),
            }
        )
    return drawn


def save(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    return save(tmp_path_factory.mktemp("rich") / "log.parquet", draw(1000))


def test_prepared_rows_follow_the_rules_written_out(prectr, rich, tmp_path):
    printed = prectr(
        "prepare", rich, "--label", "click", "--out", tmp_path, "data.sequence_length=4"
    )
    assert "The rows are split at random" in printed.err
    encoder, rows = Encoder.load(str(tmp_path)), draw(1000)
    roles = [column.role for column in encoder.columns]
    assert roles == ["sequence", "category", "sequence", "bag", "number", "vector"]
    assert list(encoder.schema.tables) == ["f1", "f2", "f3", "f4", "f5"]
    assert {field.history for field in encoder.schema.sequences.values()} == {0}
    stored = pq.read_table(tmp_path / "train").to_pylist()
    sources = [rows[row["row"]] for row in stored]
    vectors = np.array([row["content"] for row in sources if row["content"]])
    price = encoder.columns[4]
    knots = [price.low, *price.edges, price.high]

    def ids(field, values):
        known = encoder.vocabularies[field].values.to_pylist()
        return [
            MISSING if v is None else FIRST_VALUE + known.index(str(v)) for v in values or [None]
        ]

    for row, source in zip(stored, sources, strict=True):
        assert row["f0"] == ids(1, source["item_history"][-4:])
        assert row["f2"] == ids(2, source["click_history"][-4:])
        if source["price"] is None:
            assert (row["f4"], row["dense"][0]) == (MISSING, 0)
        else:
            along = np.interp(source["price"], knots, range(len(knots)))
            assert row["f4"] - FIRST_VALUE + row["dense"][0] == pytest.approx(along, abs=1e-4)
        standard = (
            (source["content"] - vectors.mean(0)) / vectors.std(0) if source["content"] else 0
        )
        np.testing.assert_allclose(row["dense"][1:], standard, atol=1e-5)
    for field in (0, 1):
        found = np.bincount(np.hstack([row[f"f{field}"] for row in stored]))
        np.testing.assert_array_equal(encoder.schema.fields[field].counts, found)


@pytest.mark.parametrize(
    "settings",
    [
        *([f"model.sequence_encoder={name}"] for name in SEQUENCE_ENCODERS),
        ["model.name=deepfm", "tables.shared=true", "model.members=2", "data.hash.item=30"],
    ],
    ids=" ".join,
)
def test_every_way_of_scoring_agrees_with_training(prectr, rich, tmp_path, settings):
    run, export, rows = tmp_path / "run", tmp_path / "export", draw(1000)
    prectr("fit", rich, "--label", "click", "--out", run, *SCRATCH, *settings)
    model, tested = library.load(run), pq.read_table(run / "data" / "test")["row"].to_numpy()
    scores = model.predict(rows)
    logits = pq.read_table(run / "test-sample.parquet")["logit"].to_numpy()
    np.testing.assert_allclose(scores[tested], 1 / (1 + np.exp(-logits)), atol=1e-5)
    # A row alone has no padding, and its label is no input.
    alone = [model.predict([row | {"click": 1 - row["click"]}])[0] for row in rows[:20]]
    np.testing.assert_allclose(alone, scores[:20], atol=1e-6)
    prectr("export", run, "--out", export, "--onnx")
    prectr("export", run, "--out", tmp_path / "int8", "--int8")
    for folder, tolerance in ((export, 1e-6), (tmp_path / "int8", 0.01)):
        prectr("predict", folder, rich, "--out", tmp_path / "scores.csv")
        np.testing.assert_allclose(read_scores(tmp_path / "scores.csv"), scores, atol=tolerance)
    session, encoder = (
        onnxruntime.InferenceSession(export / "model.onnx"),
        library.load_encoder(export),
    )
    for count in (1, 1000):
        (found,) = session.run(["score"], encoder.encode(rows[:count]))
        np.testing.assert_allclose(found, scores[:count], atol=1e-5)


def test_lists_are_read_alike_however_they_are_written(prectr, rich, tmp_path):
    rows, lists = draw(1000), ("item_history", "click_history", "content")
    prectr("prepare", rich, "--label", "click", "--out", tmp_path / "parquet")
    (tmp_path / "lines.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spellings = {"json": json.dumps, "python": str}
    for mark, gap in (("|", ""), (",", ""), (" ", "NA")):
        spellings[f"mark{ord(mark)}"] = lambda cell, mark=mark, gap=gap: mark.join(
            gap if value is None else str(value) for value in cell
        )
    paths = [tmp_path / "lines.jsonl"]
    for name, spell in spellings.items():
        table = pd.DataFrame(rows).assign(tags=["|".join(row["tags"]) for row in rows])
        for column in lists:
            table[column] = [None if row[column] is None else spell(row[column]) for row in rows]
        table.loc[[row["item_history"] == [None] for row in rows], "item_history"] = "[null]"
        table.to_csv(tmp_path / f"{name}.csv", index=False)
        paths.append(tmp_path / f"{name}.csv")
    expected = pq.read_table(tmp_path / "parquet" / "train").to_pydict()
    for path in paths:
        out = tmp_path / path.stem
        prectr("prepare", path, "--label", "click", "--out", out, "data.columns.content=vector")
        assert pq.read_table(out / "train").to_pydict() == expected, path.name
        inputs = library.load_encoder(out).encode
        if path.suffix == ".csv":
            cells = pd.read_csv(path, dtype=str, keep_default_na=False)
            few, many = inputs(cells[:100]), inputs(cells)
            for key, values in few.items():
                np.testing.assert_allclose(values, many[key][:100], atol=1e-6)


@pytest.mark.parametrize(
    ("objective", "sharding"),
    [
        (name, sharding) if name in ("joint", "cl4ctr") else slow(name, sharding)
        for name, sharding in zip(
            EVERY_OBJECTIVE, ["data_parallel", "row_wise", "auto"] * 4, strict=False
        )
        # These draw on the rows of one rank.
        if name not in ("scarf", "next_item", "label_rfd", "click_next_item")
    ],
)
def test_losses_do_not_depend_on_the_rank_count(rich, tmp_path, objective, sharding):
    stage = stage_of(objective)
    settings = [*EXACT, f"{stage}.objective={objective}", f"tables.sharding={sharding}"]
    settings += ["finetune.alpha=0", "finetune.alignment=false", "finetune.scope=table"]
    losses = []
    for ranks in (1, 2):
        on_ranks(ranks, fit_on_ranks, {"train": rich}, tmp_path / str(ranks), settings)
        losses.append([line["loss"] for line in logged(tmp_path / str(ranks), stage.name)])
    np.testing.assert_allclose(*losses, rtol=2e-3)


def test_the_next_item_side_loss_changes_the_weights_and_adds_none(rich, tmp_path):
    weights = []
    for objective in ("click", "click_next_item"):
        settings = [*SCRATCH, f"finetune.objective={objective}", "tables.sharding=row_wise"]
        on_ranks(2, fit_on_ranks, {"train": rich}, tmp_path / objective, settings)
        weights.append(read_whole(tmp_path / objective / "finetune"))
    plain, with_loss = weights
    assert {k: v.shape for k, v in with_loss.items()} == {k: v.shape for k, v in plain.items()}
    assert not with_loss["backbone.tables.rows.f1"].equal(plain["backbone.tables.rows.f1"])
    assert np.isfinite(library.load(tmp_path / "click_next_item").predict(draw(20))).all()


@pytest.mark.parametrize(
    "settings",
    [
        ["pretrain.objective=scarf", "finetune.freeze=both", "precision=bf16"],
        [
            "pretrain.replacement=global_uniform",
            "tables.optimizer=adamw",
            "model.sequence_encoder=din",
        ],
    ],
    ids=" ".join,
)
def test_an_update_grows_the_shared_table_and_changes_no_score(prectr, rich, tmp_path, settings):
    old, new, rows = tmp_path / "old", tmp_path / "new", draw(600, seed=1, items=110)
    prectr("fit", rich, "--label", "click", "--out", old, *QUICK, *settings)
    later = save(tmp_path / "later.parquet", rows)
    prectr("fit", later, "--init-from", old, "--out", new, "finetune.epochs=0")
    assert len(Encoder.load(str(new)).vocabularies[1].values) > 100
    with pytest.warns(UserWarning, match="unknown to the model"):
        before = library.load(old).predict(rows)
    np.testing.assert_allclose(library.load(new).predict(rows), before, atol=1e-6)


def test_the_model_learns_what_only_a_history_or_a_vector_tells(prectr, tmp_path):
    rows, random = draw(4000), np.random.default_rng(1)
    for row in rows:
        seen = [item for item in row["item_history"] if item is not None]
        if seen and random.random() < 0.5:
            row["item"] = int(random.choice(seen))
    rules = {
        "history": lambda row: row["item"] in row["item_history"],
        "vector": lambda row: bool(row["content"]) and row["content"][0] > row["content"][2],
    }
    for name, rule in rules.items():
        log = save(tmp_path / f"{name}.parquet", [row | {"click": int(rule(row))} for row in rows])
        prectr("fit", log, "--label", "click", "--out", tmp_path / name, "pretrain.objective=none")
        assert result(tmp_path / name)["test"]["auc"] > 0.96


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (
            {"content": [1.5, 2.5]},
            ["content=vector"],
            'row 8: column "content" has a cell that is not 3',
        ),
        ({"content": [1.5, np.inf, 2]}, ["content=vector"], "not 3 finite numbers"),
        (
            {"item_history": [1, 2, 3], "click_history": [1]},
            ["item_history=sequence:item", "click_history=sequence:click"],
            'row 8: columns "item_history" and "click_history" form one history, but have 3 and 1',
        ),
        ({}, ["item_history=sequence:itme"], 'a sequence of "itme", which is no input'),
        ({}, ["item_history=sequence:tags"], "which is a bag"),
    ],
)
def test_bad_lists_are_refused_only_in_roles_that_were_set(
    prectr, refused, tmp_path, change, settings, cause
):
    rows = draw(300)
    rows[7] |= change
    command = "prepare", save(tmp_path / "log.parquet", rows), "--label", "click", "--out"
    assert cause in refused(*command, tmp_path / "set", *(f"data.columns.{s}" for s in settings))
    prectr(*command, tmp_path / "inferred")


@pytest.mark.parametrize("name", ["hist_item_id", "recentItems", "item_seq", "seen_tags", "items"])
def test_a_list_of_a_column_s_values_is_its_history_under_any_name(prectr, tmp_path, name):
    rows = [{name: r["item_history"], "item": r["item"], "click": r["click"]} for r in draw(300)]
    command = "prepare", save(tmp_path / "log.parquet", rows), "--label", "click", "--out"
    assert "sequence of item" in prectr(*command, tmp_path / "inferred").err
    assert "sequence" not in prectr(*command, tmp_path / "bag", f"data.columns.{name}=bag").err


def test_a_model_refuses_lists_that_do_not_fit_it(prectr, rich, tmp_path):
    prectr("prepare", rich, "--label", "click", "--out", tmp_path)
    encode = library.load_encoder(tmp_path).encode
    for count in (3, 300):
        for change, cause in (
            ({"content": [1.0]}, "row 3: .* not 3 finite"),
            ({"item_history": [], "click_history": [1]}, "row 3: .* have 0 and 1 items"),
        ):
            rows = draw(count)
            rows[2] |= change
            with pytest.raises(library.UserError, match=cause):
                encode(rows)
