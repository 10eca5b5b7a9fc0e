"""`prectr embed`: the vectors of rows and of a field's values, and that neighbours are alike."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from support import QUICK, ROOT, SMALL, on_ranks, slow

import prectr as library
from prectr.launch.cli import main
from prectr.pipeline.data import dataset
from prectr.pipeline.data.encoding.encoder import load_schema
from prectr.pipeline.data.readers import files
from prectr.pipeline.serving import file_scorer
from prectr.pipeline.serving.file_scorer import VECTOR, PredictRequest
from prectr.pipeline.serving.predict import embed_field, predict

STORED = ROOT / "tests" / "stored"


def grouped_log(rows, users, items, groups, strays=0.1, skew=0.0):
    """Rows in which users keep to one hidden group of items, and each item's group."""
    random = np.random.default_rng(0)
    group_of = random.permutation(items) % groups
    user, popularity = random.integers(users, size=rows), (1.0 + random.permutation(items)) ** -skew
    wanted = np.where(
        random.random(rows) < strays, random.integers(groups, size=rows), user % groups
    )
    item = np.zeros(rows, int)
    for group in range(groups):
        chances = popularity * (group_of == group)
        item[wanted == group] = random.choice(
            items, sum(wanted == group), p=chances / chances.sum()
        )
    return pd.DataFrame({"user": user, "item": item}), group_of


def with_unrelated_columns(rows):
    """Add noise, and attributes of users and of items that say nothing of the groups."""
    random = np.random.default_rng(1)
    return rows.assign(
        device=random.choice(["phone", "tablet", "desktop"], len(rows)),
        site=random.integers(100, size=len(rows)),
        city=random.integers(30, size=rows["user"].max() + 1)[rows["user"]],
        brand=random.integers(20, size=rows["item"].max() + 1)[rows["item"]],
        price=random.lognormal(size=rows["item"].max() + 1)[rows["item"]],
    )


def matrix(table):
    return np.array(table["vector"].to_pylist(), np.float32)


def share_of_like_neighbours(vectors, groups):
    cosines = vectors @ vectors.T / np.linalg.norm(vectors, axis=1)
    np.fill_diagonal(cosines, -np.inf)
    return np.mean(groups[cosines.argmax(1)] == groups)


def stored_tensors(folder):
    return {k: v for file in folder.rglob("*.safetensors") for k, v in load_file(file).items()}


@pytest.fixture
def embedded(prectr, tmp_path):
    def run(*arguments):
        prectr("embed", *arguments, "--out", tmp_path / "vectors.parquet")
        return pq.read_table(tmp_path / "vectors.parquet")

    return run


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A run without labels, in several row groups, with a column of each kind, and its log."""
    folder = tmp_path_factory.mktemp("pretrained")
    rows = with_unrelated_columns(grouped_log(1500, 100, 60, 4)[0])
    item = rows["item"]
    rows = rows.assign(
        item=item.astype("int16"),
        sku=item.astype(str),
        zip=(rows["city"] + 95).map("{:03}".format),
        is_new=item % 2 == 0,
        tags=[[n % 7, 7 + n % 5] for n in item],
        item_history=[[n, 60 + n % 3] for n in item.shift(fill_value=0)],
        size=item * 10,
    )
    rows.to_parquet(log := folder / "log.parquet")
    roles = ["data.hash.site=16", "data.columns.tags=bag", "data.columns.size=number"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "GROUP_ROWS", 400)
        assert main(["pretrain", str(log), "--out", str(folder / "run"), *QUICK, *roles]) == 0
    return folder / "run", log


@pytest.mark.parametrize(
    ("shape", "has_more_columns"),
    [
        ((3000, 300, 100, 5), False),
        ((3000, 600, 300, 10, 0.1, 0.8), True),
        slow((20_000, 4000, 1500, 50, 0.1, 0.8), False),
    ],
)
def test_nine_items_in_ten_have_a_nearest_neighbour_of_their_hidden_group(
    prectr, embedded, tmp_path, shape, has_more_columns
):
    rows, group_of = grouped_log(*shape)
    (with_unrelated_columns(rows) if has_more_columns else rows).to_csv(
        tmp_path / "log.csv", index=False
    )
    prectr("pretrain", tmp_path / "log.csv", "--out", tmp_path / "run")
    items = embedded(tmp_path / "run", "--field", "item")
    counts = rows["item"].value_counts()
    assert sorted(items["value"].to_pylist()) == sorted(counts.index[counts > 1])
    assert share_of_like_neighbours(matrix(items), group_of[items["value"].to_numpy()]) >= 0.9


def test_a_history_alone_links_items_and_the_newest_ones_have_vectors_too(
    prectr, embedded, tmp_path
):
    rows, group_of = grouped_log(2000, 100, 80, 4, strays=0)
    rows = rows.sort_values("item", key=lambda item: item >= 70, kind="stable")
    rows["item_history"] = rows.groupby("user")["item"].shift().map(lambda n: [n] * (n == n))
    rows["time"] = pd.date_range("2024-01-01", periods=len(rows), freq="s")
    rows["click"] = np.random.default_rng(0).integers(2, size=len(rows))
    rows.to_parquet(log := tmp_path / "log.parquet")
    settings = ["pretrain.epochs=1", "data.drop=user,time", "data.split_by=time"]
    prectr("pretrain", log, "--label", "click", "--out", tmp_path / "run", *settings)
    assert (tmp_path / "run" / "data" / "late-values.parquet").exists()
    items = embedded(tmp_path / "run", "--field", "item")
    values = items["value"].to_numpy()
    assert len(values) == 80
    assert share_of_like_neighbours(matrix(items), group_of[values]) >= 0.97


@pytest.mark.usefixtures("no_report")
def test_clicks_tell_the_groups_unless_they_were_kept_from_the_model(prectr, embedded, tmp_path):
    random = np.random.default_rng(0)
    user, item = random.integers(60, size=(2, 3000))
    click = random.random(3000) < np.where(user % 4 == item % 4, 0.7, 0.1)
    pd.DataFrame({"user": user, "item": item, "click": click}).to_csv(log := tmp_path / "log.csv")
    shares = []
    for fraction in (1, 0.1):
        settings = ["pretrain.objective=none", "finetune.epochs=1"]
        settings.append(f"finetune.label_fraction={fraction}")
        prectr("fit", log, "--label", "click", "--out", run := tmp_path / str(fraction), *settings)
        items = embedded(run, "--field", "item")
        shares.append(share_of_like_neighbours(matrix(items), items["value"].to_numpy() % 4))
    assert shares[0] >= 0.9
    assert shares[1] < 0.5


def test_values_have_the_type_and_the_spelling_of_the_user_s_table(embedded, pretrained):
    run, log = pretrained
    rows, model = pq.read_table(log), library.load(run)
    for name in ("user", "sku", "zip", "is_new", "device", "tags"):
        column = rows[name].combine_chunks()
        column = column.flatten() if name == "tags" else column
        found = model.embed_field(name)
        assert found["value"].type == column.type
        assert sorted(found["value"].to_pylist()) == sorted(set(column.to_pylist()))
        np.testing.assert_allclose(np.linalg.norm(matrix(found), axis=1), 1, atol=1e-6)
    items = embedded(run, "--field", "Item")
    assert items.column_names == ["value", "vector"]
    assert items["value"].type == pa.int16()
    assert sorted(items["value"].to_pylist()) == list(range(63))  # Three are only in histories.
    assert len(np.unique(matrix(items), axis=0)) == 63
    assert items == model.embed_field("item") == model.embed_field("item_history")


def test_a_column_with_two_views_gives_its_codes(prectr, embedded, tmp_path):
    rows = grouped_log(6000, 100, 600, 2)[0].rename(columns={"item": "price"})
    rows.to_csv(tmp_path / "log.csv", index=False)
    printed = prectr("pretrain", tmp_path / "log.csv", "--out", tmp_path / "run", *QUICK).err
    assert "price.code" in printed
    found = embedded(tmp_path / "run", "--field", "price")
    assert len(found) > 590
    assert found == embedded(tmp_path / "run", "--field", "price.code")


def test_what_has_no_vectors_is_refused(refused, pretrained, tmp_path):
    run, log = pretrained
    out = tmp_path / "vectors.parquet"
    for arguments, reason in (
        ((run, "--field", "itme"), 'has no field "itme". Its columns are "user", "item"'),
        ((run, "--field", "site"), "is hashed"),
        ((run, "--field", "size"), "data.columns.size=category"),
        ((STORED / "3" / "export", "--field", "item"), "holds no raw values"),
        ((tmp_path, "--field", "item"), "is not a run folder"),
        ((run,), "Give either DATA"),
        ((run, log, "--field", "item"), "Give either DATA"),
        ((run, "--field", "item", "--keep", "user"), "Give either DATA"),
        ((run, log, "--keep", "vector"), "none that is called vector"),
    ):
        assert reason in refused("embed", *arguments, "--out", out)
    assert not out.exists()
    own_file = run / "encoder" / "vocabulary.parquet"
    assert "also an input" in refused("embed", run, "--field", "item", "--out", own_file)
    assert "no finished finetune stage" in refused("predict", run, log, "--out", out)
    with pytest.raises(library.UserError, match="was only pretrained"):
        library.load(run).predict(pq.read_table(log))


def test_a_pretrained_run_embeds_a_row_as_its_stored_weights_do(prectr, embedded, tmp_path):
    rows = grouped_log(300, 10, 8, 2)[0]
    rows.to_csv(log := tmp_path / "log.csv", index=False)
    settings = [*QUICK, "model.name=dnn", "model.batch_norm=false", "data.negative_rate=0.5"]
    prectr("pretrain", log, "--out", tmp_path / "run", *settings)
    weights = stored_tensors(tmp_path / "run" / "pretrain")
    looked_up = [
        weights[f"backbone.tables.bags.embedding_bags.f{number}.weight"][rows[name].to_numpy() + 2]
        for number, name in enumerate(rows)
    ]
    layer = {k.rpartition(".")[2]: v for k, v in weights.items() if "backbone.interaction" in k}
    expected = torch.nn.functional.linear(torch.cat([own[:, :6] for own in looked_up], 1), **layer)
    found = matrix(embedded(tmp_path / "run", log))
    np.testing.assert_allclose(found, expected.relu(), atol=1e-6)
    shutil.rmtree(tmp_path / "run" / "data")
    out = tmp_path / "items.parquet"
    assert "no longer in" in prectr("embed", tmp_path / "run", "--field", "item", "--out", out).err
    table_rows = torch.nn.functional.normalize(looked_up[1][:, :6])
    np.testing.assert_allclose(matrix(pq.read_table(out))[rows["item"]], table_rows, atol=1e-6)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.usefixtures("no_report")
def test_a_finetuned_vector_ends_in_its_table_row(prectr, embedded, log, tmp_path, shared):
    run, settings = tmp_path / "run", ["finetune.epochs=1", f"tables.shared={shared}"]
    prectr(
        "fit", log, "--label", "click", "--out", run, *SMALL, *settings, "pretrain.objective=none"
    )
    number = [field.name for field in load_schema(str(run)).fields].index("item")
    vocabulary = pd.read_parquet(run / "encoder" / "vocabulary.parquet")
    known = vocabulary[vocabulary["field"] == number].dropna()
    name = f"backbone.tables.bags.embedding_bags.{'all' if shared else f'f{number}'}.weight"
    table = stored_tensors(run / "finetune")[name].numpy()[known.index if shared else known["id"]]
    expected = table / np.linalg.norm(table, axis=1, keepdims=True)
    found = embedded(run, "--field", "item")
    assert found["value"].to_pylist() == list(map(int, known["value"]))
    np.testing.assert_allclose(matrix(found)[:, table.shape[1] :] * 5**0.5, expected, atol=1e-6)
    shutil.rmtree(run / "data")
    np.testing.assert_allclose(matrix(embedded(run, "--field", "item")), expected, atol=1e-6)


def test_every_format_holds_the_vectors_that_python_gives(prectr, embedded, pretrained, tmp_path):
    run, log = pretrained
    expected = library.load(run).embed(pq.read_table(log))
    found = embedded(run, log, "--keep", "sku,item")
    assert found.drop_columns("vector") == pq.read_table(log, columns=["sku", "item"])
    np.testing.assert_allclose(matrix(found), expected, atol=1e-6)
    for name in ("rows.csv", "rows.jsonl"):
        prectr("embed", run, log, "--out", tmp_path / name)
    texts = pd.read_csv(tmp_path / "rows.csv")["vector"].map(json.loads)
    for lists in (texts, pd.read_json(tmp_path / "rows.jsonl", lines=True)["vector"]):
        np.testing.assert_allclose(np.stack(lists), expected, atol=1e-6)


def embed_in_small_parts(context, run, log, folder):
    files.CHUNK_CELLS, file_scorer._BATCH_FLOATS = 16 * 1100, 1
    request = PredictRequest(run, [log], f"{folder}/rows.parquet", ["row"], output=VECTOR)
    predict(request, context)
    embed_field(run, "item", f"{folder}/items.parquet", context)


def test_two_ranks_write_what_one_does(embedded, pretrained, tmp_path):
    run, log = pretrained
    rows = pd.concat([pd.read_parquet(log)] * 3).assign(row=range(4500))
    rows.to_parquet(log := tmp_path / "log.parquet", row_group_size=1200, index=False)
    on_ranks(2, embed_in_small_parts, str(run), str(log), str(tmp_path))
    assert pq.ParquetFile(tmp_path / "rows.parquet").num_row_groups > 4
    for name, arguments in (("rows", (log, "--keep", "row")), ("items", ("--field", "item"))):
        found, expected = pq.read_table(tmp_path / f"{name}.parquet"), embedded(run, *arguments)
        assert found.column(0) == expected.column(0)
        np.testing.assert_allclose(matrix(found), matrix(expected), atol=1e-6)


@pytest.mark.usefixtures("no_report")
def test_a_value_that_an_update_s_rows_lack_keeps_its_table_row(
    prectr, embedded, run, fresh_log, tmp_path
):
    rows = pd.read_csv(fresh_log)
    rows[rows["item"] != 1].to_csv(log := tmp_path / "day.csv", index=False)
    prectr("fit", log, "--init-from", run, "--out", tmp_path / "day")
    items = embedded(tmp_path / "day", "--field", "item")
    averages, table_rows = np.hsplit(matrix(items), 2)
    assert items["value"].filter(~averages.any(1)).to_pylist() == [1]
    assert table_rows.any(1).all()


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))
def test_stored_runs_and_exports_give_vectors(embedded, version):
    folder = STORED / version
    rows = pd.read_csv(folder / "clicks.csv")
    of_run, of_export = (embedded(folder / own, folder / "clicks.csv") for own in ("run", "export"))
    assert len(of_run) == len(rows)
    np.testing.assert_allclose(matrix(of_export), matrix(of_run), atol=1e-6)
    users = embedded(folder / "run", "--field", "user")
    assert rows["user"].isin(users["value"].to_pylist()).mean() > 0.5
    np.testing.assert_allclose(np.linalg.norm(matrix(users), axis=1), 1, atol=1e-6)
