"""Folders, tables and files as Spark, Hive and their kin write them."""

import json
import random
import struct
import sys
import zlib
from decimal import Decimal
from unittest.mock import patch
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from support import read_scores
from support.logs import NAMES, as_csv, decoded, log_rows

from prectr.pipeline.data import dataset
from prectr.pipeline.data.prepare import fitting, parts
from prectr.pipeline.data.readers import dataframes, files
from prectr.pipeline.data.readers.formats import open_file
from prectr.pipeline.data.readers.listing import list_files
from prectr.pipeline.data.sql import scratch_database

ROWS = log_rows()
CSV = as_csv([NAMES, *ROWS])
TABLE = pa.table(dict(zip(NAMES, zip(*ROWS, strict=True), strict=True)))


def write(path, rows, form, missing=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif form == "json":
        sparse = ({key: value for key, value in row.items() if value is not None} for row in rows)
        path.write_text("".join(json.dumps(row) + "\n" for row in sparse))
    else:
        cells = ([missing if value is None else value for value in row.values()] for row in rows)
        path.write_bytes(as_csv([rows[0], *cells]))
    return path


def cells(paths, names):
    """Return the rows of all files that the paths stand for."""
    with scratch_database() as database:
        return [
            row
            for path in list_files(list(map(str, paths)))
            for chunk in open_file(database, path, names).chunks(database, names)
            for row in zip(*(column.to_pylist() for column in chunk), strict=True)
        ]


def events(draw):
    """Only the rows of the last day have a campaign."""
    sites = [*draw.sample(["news", "a b/c", "50%", "é=1", "x:y"], 3), None]
    return [
        {
            "click": draw.randrange(2),
            "key": f"k{number}",
            "user": draw.choice([None, *range(9)]),
            "price": draw.choice([None, round(draw.uniform(1, 99), 2)]),
            "site": draw.choice(sites),
            "day": (day := draw.randrange(3)),
            "campaign": draw.choice(["c1", "c2"]) if day == 2 else None,
        }
        for number in range(300)
    ]


def without(row, *names):
    return {name: value for name, value in row.items() if name not in names}


def partitioned(folder, rows, form, draw):
    parts = {}
    for row in rows:
        site = quote(row["site"] or "__HIVE_DEFAULT_PARTITION__", safe="")
        name = f"day={row['day']}/site={site}/{draw.choice(['', 'batch/'])}part"
        stored = without(row, "site", "day", *["campaign"] * (row["day"] < 2))
        parts.setdefault(name, []).append(stored)
    for name, part in parts.items():
        write(folder / name, part, form)
    (folder / "_SUCCESS").touch()
    return folder


def delta_with_rewrites(folder, rows, draw):
    table = pa.Table.from_pylist(rows)
    is_old = np.array(table["day"]) < 2
    old = table.filter(is_old).drop_columns("campaign")
    by = draw.choice([None, ["site"], ["day", "site"]])
    write_deltalake(folder, old[:50], partition_by=by)
    write_deltalake(
        folder, pa.concat_tables([old, old[:9].set_column(1, "key", [["x"] * 9])]), mode="overwrite"
    )
    DeltaTable(folder).delete("key = 'x'")
    if draw.random() < 0.5:
        DeltaTable(folder).create_checkpoint()
    write_deltalake(folder, table.filter(~is_old), mode="append", schema_mode="merge")
    if draw.random() < 0.5:
        DeltaTable(folder).optimize.compact()
    return folder


@pytest.mark.parametrize("seed", range(4))
def test_the_same_rows_have_the_same_ids_however_they_are_laid_out(prepare_clicks, tmp_path, seed):
    draw = random.Random(seed)
    rows = events(draw)
    held_out = write(tmp_path / "held_out.csv", events(random.Random(99)), "csv")

    def ids(data):
        given = "--valid", held_out, "--test", held_out, "data.columns.key=category"
        out, _ = prepare_clicks(data, *given, "data.min_count=1")
        stored = pq.read_table(out / "train").to_pydict()
        columns = ["label", *(f"f{number}" for number in range(len(stored)))]
        named = dict(zip(decoded(out), map(stored.get, columns), strict=False))
        return {
            name: dict(zip(named["key"], found, strict=True)) for name, found in named.items()
        }, len(named["key"])

    expected = ids(write(tmp_path / "one.csv", rows, "csv"))
    assert (set(expected[0]), expected[1]) == ({"label", *without(rows[0], "click")}, len(rows))
    for form in ("csv", "json", "parquet"):
        assert ids(partitioned(tmp_path / form, rows, form, draw)) == expected, form
    assert ids(delta_with_rewrites(tmp_path / "delta", rows, draw)) == expected


def test_hive_s_null_is_an_empty_cell_in_every_role(prepare_clicks, tmp_path):
    draw = random.Random(0)

    def or_none(value):
        return None if draw.random() < 0.2 else value

    rows = [
        row
        | {
            "click": or_none(row["click"]),
            "session": or_none(f"s{number // 3}"),
            "tags": or_none("|".join(draw.sample("abcde", 2))),
            "vector": or_none(str([draw.random(), draw.random()])),
            "site_history": or_none("|".join(draw.choices(["news", "50%"], k=3))),
        }
        for number, row in enumerate(events(draw))
    ]
    found = []
    for name, missing in (("empty", ""), ("hive", "\\N")):
        path = write(tmp_path / name, rows, "csv", missing)
        out, _ = prepare_clicks(path, "data.split_group=session", "data.drop=key")
        found.append({file.relative_to(out): file.read_bytes() for file in out.rglob("*.parquet")})
    assert [name for name in found[0] if found[0][name] != found[1][name]] == []
    assert decoded(out)["site"] == [row["site"] for row in rows]


def test_any_part_of_a_delta_table_has_only_live_rows(refuse_clicks, tmp_path):
    folder = tmp_path / "a table #é"
    write_deltalake(folder, pa.table({"day": [1, 2], "a": ["x", "x"]}), partition_by="day")
    (removed,) = folder.glob("day=1/*")
    write_deltalake(folder, pa.table({"day": [1, 2], "a": ["p", "q"]}), mode="overwrite")
    write_deltalake(folder, pa.table({"day": [3], "b": ["r"]}), mode="append", schema_mode="merge")
    rows = [("1", "p", None), ("2", "q", None), ("3", None, "r")]
    for path, count in (
        (folder, 3),
        (tmp_path, 3),
        (folder / "*/*.parquet", 3),
        (removed.parent, 1),
    ):
        assert cells([path], ["day", "a", "b"]) == rows[:count]
    assert "no live file of its Delta table" in refuse_clicks(removed)
    next(folder.glob("day=3/*")).unlink()
    assert "missing from its Delta table" in refuse_clicks(folder)


def commit(folder, *actions):
    path = folder / "_delta_log" / f"{1:020}.json"
    path.write_text("".join(json.dumps(action) + "\n" for action in actions))


def z85(data):
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.iter_unpack(">I", data + bytes(-len(data) % 4))
    return "".join(
        digits[word // 85**power % 85] for (word,) in words for power in range(4, -1, -1)
    )


def test_what_a_delta_table_hides_is_refused(refuse_clicks, tmp_path, monkeypatch):
    vectors, mapped = tmp_path / "vectors", tmp_path / "mapped"
    write_deltalake(vectors, TABLE, configuration={"delta.enableDeletionVectors": "true"})
    assert len(cells([vectors], NAMES)) == len(ROWS)
    log = map(json.loads, next(vectors.glob("_delta_log/*.json")).read_text().splitlines())
    (added,) = (action["add"] for action in log if "add" in action)
    # A roaring bitmap that holds row 3.
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 3)
    vector = {
        "storageType": "i",
        "pathOrInlineDv": z85(bitmap),
        "sizeInBytes": len(bitmap),
        "cardinality": 1,
    }
    removal = {"path": added["path"], "dataChange": True}
    commit(vectors, {"remove": removal}, {"add": added | {"deletionVector": vector}})
    assert "with deletion vectors, which prectr does not read" in refuse_clicks(vectors)
    write_deltalake(mapped, TABLE, configuration={"delta.columnMapping.mode": "name"})
    assert "with column mapping" in refuse_clicks(mapped)
    commit(mapped, {"protocol": 7})
    assert "its Delta log cannot be read" in refuse_clicks(mapped)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "pip install 'prectr[delta]'" in refuse_clicks(mapped)


@pytest.mark.parametrize(
    ("marker", "rows", "kind"),
    [
        ("metadata/00001-ab.metadata.json", "data/day=1", "an Iceberg table"),
        (".hoodie/hoodie.properties", "day=1", "a Hudi table"),
    ],
)
def test_other_tables_are_refused_by_name(refuse_clicks, tmp_path, marker, rows, kind):
    folder = tmp_path / "table"
    file = write(folder / rows / "a.parquet", TABLE.to_pylist(), "parquet")
    write(folder / marker, [{}], "json")
    for path in (folder, file.parent, file, folder / "**/*.parquet"):
        assert f"table is {kind}, which" in refuse_clicks(path)


def test_only_training_files_may_lack_a_column(prepare_clicks, refuse_clicks, saved):
    early = saved("a.csv", CSV)
    later = saved("b.csv", as_csv([[*NAMES, "ad"], *([*row, "c"] for row in log_rows(seed=1))]))
    out, printed = prepare_clicks(early, later)
    assert decoded(out)["ad"] == [None] * 300 + ["c"] * 300
    assert 'Column "ad" is missing in the rows of 1 of 2 files' in printed
    assert 'a.csv has no column "ad"' in refuse_clicks(later, "--test", early)
    other = saved("users.csv", "name,age\nann,30\n")
    assert 'users.csv has no column "user"' in refuse_clicks(early, other)


def test_a_row_of_empty_cells_gets_its_score(prectr, run, log, tmp_path):
    header, *lines = log.read_text().splitlines()[:60]
    names = header.split(",")
    rows = [dict(zip(names, line.split(","), strict=True)) for line in lines]
    for place in (0, 45, 61):
        rows.insert(place, dict.fromkeys(names))
    paths = [write(tmp_path / form, rows, form) for form in ("parquet", "json", "csv")]
    text = paths[-1].read_text()
    for name, content in {
        "tabs and a line of spaces": text.replace(",", "\t") + " \n",
        "no header": text.partition("\n")[2],
    }.items():
        paths.append(tmp_path / name)
        paths[-1].write_text(content)
    prectr("predict", run, *paths, f"data.header={header}", "--out", tmp_path / "scores.csv")
    first, *others = read_scores(tmp_path / "scores.csv").reshape(len(paths), len(rows))
    np.testing.assert_allclose(others, [first] * len(others), atol=1e-6)


def test_decimals_in_split_byte_streams_are_read(tmp_path):
    prices = [Decimal(cents) / 100 for cents in range(1, 40_000, 2)]
    table = pa.table({"price": pa.array(prices, pa.decimal128(9, 2))})
    pq.write_table(table, tmp_path / "a", use_dictionary=False, column_encoding="BYTE_STREAM_SPLIT")
    assert cells([tmp_path / "a"], ["price"]) == [(str(price),) for price in prices]


@pytest.mark.parametrize("form", ["parquet", "json"])
def test_spark_s_vectors_are_refused(prepare_clicks, refuse_clicks, tmp_path, form):
    rows = [
        row | {"v": {"type": 1, "values": [i / 7, 0.5]}} for i, row in enumerate(TABLE.to_pylist())
    ]
    path = write(tmp_path / "a", rows, form)
    assert 'column "v" holds Spark ML vectors' in refuse_clicks(path)
    assert "v" not in decoded(prepare_clicks(path, "data.drop=v")[0])


@pytest.mark.parametrize("first", [0, 9000])
@pytest.mark.parametrize("title", ['27" screen, black', 'say "hi"', '27"', '"a","b"'])
def test_spark_s_escaped_quotes_are_read(saved, monkeypatch, first, title):
    monkeypatch.setattr(files, "CHUNK_CELLS", 16 * 2048)
    rows = [
        (str(i), title if i >= first and i % 50 == 0 else "cable", "C:\\x") for i in range(9200)
    ]

    def written(cell):
        return '"' + cell.replace('"', '\\"') + '"' if '"' in cell else cell

    text = "".join(",".join(map(written, row)) + "\n" for row in [("n", "title", "path"), *rows])
    assert cells([saved("a.csv", text)], ["n", "title", "path"]) == rows


def test_hive_s_own_text_is_read(prepare_clicks, refuse_clicks, saved):
    rows = [[*row[:2], row[2].replace('"', ""), row[3]] for row in ROWS]
    path = saved("table/000000_0", "".join("\x01".join(row) + "\n" for row in rows))
    assert "data.header=" in refuse_clicks(path.parent)
    out, _ = prepare_clicks(path.parent, "data.header=" + ",".join(NAMES))
    assert decoded(out) == decoded(prepare_clicks(saved("a.csv", as_csv([NAMES, *rows])))[0])


def hadoop_block(content, codec):
    packed = pa.compress(content, codec, asbytes=True)
    return struct.pack(">II", len(content), len(packed)) + packed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (hadoop_block(CSV, "snappy"), "in a Hadoop codec's blocks"),
        (hadoop_block(CSV[:50], "lz4_raw"), "in a Hadoop codec's blocks"),
        (zlib.compress(CSV), "compressed with zlib"),
        (b"SEQ\x06!org.apache.hadoop.io.LongWritable", "a Hadoop SequenceFile"),
        (
            (json.dumps(json.dumps({"click": 1, "a": "b"})) + "\n") * 9,
            "each object inside a string",
        ),
        (CSV.decode().encode("utf-32-be"), "data.encoding="),
    ],
    ids=range(6),
)
def test_other_forms_are_refused_for_their_true_cause(refuse_clicks, saved, content, cause):
    assert cause in refuse_clicks(saved("part-0", content))


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
def test_chunks_are_sized_in_bytes(tmp_path, monkeypatch, form):
    monkeypatch.setattr(files, "CHUNK_BYTES", limit := 1 << 16)
    monkeypatch.setattr(files, "BATCH_ROWS", 4)
    lists = [["a long and repeated name"] * max(0, n - 700) for n in range(1000)]
    rows = [
        {"n": n, "seen": "|".join(own) if form == "csv" else own} for n, own in enumerate(lists)
    ]
    with scratch_database() as database:
        file = open_file(database, str(write(tmp_path / "a", rows, form)), ["n"])
        chunks = list(file.chunks(database, ["n", "seen"]))
    assert [int(n) for chunk in chunks for n in chunk[0].to_pylist()] == list(range(1000))
    sizes = [chunk[1].dictionary.nbytes for chunk in chunks]
    assert max(sizes) < 3 * limit < sum(sizes) / 5


def test_rows_in_memory_are_chunked_by_their_bytes(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 1 << 16)
    table = pa.table({"seen": [[n] * 100 for n in range(1000)]})
    for rows in (table, table.to_pandas(), table.to_pylist()):
        sizes = [len(values) for (values,) in dataframes.chunks(rows, ("seen",))]
        assert (sum(sizes), max(sizes)) == (1000, 82)


def test_long_histories_are_sampled_and_ordered_in_fewer_rows(
    prepare_clicks, tmp_path, monkeypatch
):
    draw = random.Random(0)
    items = [f"i{number}" for number in range(50)]
    rows = [
        {
            "click": draw.randrange(2),
            "item": draw.choice(items),
            "item_history": draw.choices(items, k=40),
        }
        for _ in range(1000)
    ]
    path = write(tmp_path / "a", rows, "parquet")
    monkeypatch.setattr(dataset, "GROUP_ROWS", 100)
    whole, _ = prepare_clicks(path)
    monkeypatch.setattr(fitting, "SAMPLE_BYTES", 16_000)
    monkeypatch.setattr(parts, "_PART_VALUES", 9000)
    with patch.object(fitting.Sample, "of", wraps=fitting.Sample.of) as sampled:
        bounded, _ = prepare_clicks(path)
    sizes = [call.args[1].nbytes for call in sampled.mock_calls if call.args[0] == "item_history"]
    assert 8000 < sizes[0] < 20_000
    assert [len(list(out.glob("train/*"))) for out in (whole, bounded)] == [1, 4]
    assert pq.read_table(bounded / "train") == pq.read_table(whole / "train")
