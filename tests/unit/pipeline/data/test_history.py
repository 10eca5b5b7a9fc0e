"""`prectr history`, against a naive loop and on logs as users keep them."""

import csv
import datetime
import decimal
import gzip
import json
import os
import random
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.history import windows
from prectr.pipeline.data.prepare.header import Reader
from prectr.pipeline.data.readers import files
from prectr.pipeline.data.sql import scratch_database

FLAGS = ("--by", "user", "--order", "ts", "--of", "item,click")
NAMES = ("user", "ts", "item", "click")
LOG = "user,ts,item,click\n1,2,b,0\n1,1,a,1\n"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save(tmp_path):
    """Saves text, or rows in the format that the name asks for, and returns the name."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif name.endswith(".parquet"):
            table = (
                pa.Table.from_pylist(content) if isinstance(content, list) else pa.table(content)
            )
            pq.write_table(table, path)
        elif name.endswith(".jsonl"):
            path.write_text("".join(json.dumps(row) + "\n" for row in content))
        else:
            with (gzip.open if name.endswith(".gz") else open)(path, "wt", newline="") as file:
                writer = csv.DictWriter(file, content[0], delimiter="\t" if ".tsv" in name else ",")
                writer.writeheader()
                writer.writerows(content)
        return name

    return write


def read(name):
    return pq.ParquetFile(name).read()


def column(name, of="item_history"):
    return read(f"out/{name}.parquet")[of].to_pylist()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_int(value):
    return None if value is None else int(decimal.Decimal(value))


def naive(log, row, last):
    earlier = [
        other
        for other in log
        if row["user"] is not None and other["user"] == row["user"] and other["ts"] < row["ts"]
    ]
    return sorted(earlier, key=lambda other: other["ts"])[-last:]


def random_log(draw, rows):
    users, moments = draw.choice([1, 3, 20]), draw.choice([2, 10, 1000])
    start = draw.choice([-5, 1_700_000_000 * 10**9])

    def or_gap(count):
        return None if draw.random() < 0.1 else draw.randrange(count)

    values = (
        (or_gap(users), start + draw.randrange(moments), or_gap(30), or_gap(2)) for _ in range(rows)
    )
    return [dict(zip(NAMES, row, strict=True)) for row in values]


def spelt(rows, kind):
    """Return the rows with users and items of this type, as different programs save them."""
    return [
        row | {name: kind(row[name]) for name in ("user", "item") if row[name] is not None}
        for row in rows
    ]


@pytest.mark.parametrize("seed", range(12))
def test_histories_equal_a_naive_loop(prectr, save, monkeypatch, seed):
    # Users, ties and lists then run across batches at every step.
    monkeypatch.setattr(windows, "SORTED_BATCH_ROWS", 13)
    monkeypatch.setattr(windows, "LIST_BYTES", 3000)
    monkeypatch.setattr(files, "CHUNK_CELLS", 16 * 23)
    draw = random.Random(seed)
    last, parts, paths = draw.choice([1, 3, 50]), {}, []
    for name in "abcd"[: draw.randint(1, 4)]:
        parts[name] = random_log(random.Random(seed), 240)[len(paths) :: 4][: draw.randint(1, 60)]
        suffix = draw.choice(["csv", "tsv.gz", "jsonl", "parquet", "parquet"])
        paths.append(save(f"{name}.{suffix}", spelt(parts[name], draw.choice([int, float, str]))))
    draw.shuffle(paths)
    prectr("history", *paths, *FLAGS, "--last", last, "--out", "out")
    log = [row for rows in parts.values() for row in rows]
    for name, rows in parts.items():
        found = read(f"out/{name}.parquet").to_pylist()
        assert [{key: as_int(row[key]) for key in NAMES} for row in found] == rows
        for of in ("item", "click", "ts"):
            expected = [[other[of] for other in naive(log, row, last)] for row in rows]
            assert [list(map(as_int, row[f"{of}_history"])) for row in found] == expected


@pytest.mark.parametrize("seed", range(3))
def test_labels_change_neither_their_moments_lists_nor_any_order(prectr, save, seed):
    log = [row | {"ts": i % 5} for i, row in enumerate(random_log(random.Random(seed), 80))]
    flipped = [row | {"click": int(not row["click"])} if row["ts"] == 2 else row for row in log]
    found = []
    for rows in (log, flipped):
        prectr("history", save("log.csv", rows), *FLAGS, "--last", 20, "--out", "out")
        found.append(read("out/log.parquet").to_pylist())
    pairs = list(zip(*found, strict=True))
    assert all(a["item_history"] == b["item_history"] for a, b in pairs)
    changed = {int(a["ts"]) for a, b in pairs if a["click_history"] != b["click_history"]}
    assert min(changed) == 3


def test_one_user_and_item_are_spelt_alike_in_every_format(prectr, save):
    save("log/a.csv", "user,ts,item,click\n17.0,1,5.0,True\n017,1,005,False\n")
    save("log/b.jsonl", [{"user": "17", "ts": 2.0, "item": 5, "click": False}])
    save("log/c.parquet", {"USER": [17], "ts": [3], "item": [5.0], "click": [True]})
    prectr("history", "log", *FLAGS, "--out", "out")
    assert column("c") == [["5", "5"]]
    assert column("c", "click_history") == [["true", "false"]]
    assert column("a", "item") == ["5.0", "005"]


def test_by_takes_several_columns(prectr, save):
    rows = "a,b,ts,item\n1,11,1,p\n11,1,2,q\n1,,3,r\n1,11,4,s\n1,,5,t\n"
    flags = "--by", "a,b", "--order", "ts", "--of", "item"
    prectr("history", save("log.csv", rows), *flags, "--out", "out")
    assert column("log") == [[], [], [], ["p"], []]


def test_rows_to_score_need_no_label(prectr, save):
    save("new.csv", "user,ts,item\n1,3,c\n1,4,d\n")
    printed = prectr("history", "new.csv", save("log.csv", LOG), *FLAGS, "--out", "out")
    assert 'new.csv has no column "click"' in printed.err
    assert read("out/new.parquet").column_names[2:] == [
        "item",
        *(f"{name}_history" for name in ("item", "click", "ts")),
    ]
    assert column("new", "click_history") == [["1", "0"], ["1", "0", None]]


def test_parquet_keeps_its_types(prectr, save):
    day = datetime.datetime(2024, 1, 1)
    table = pa.table(
        {
            "user": pa.array(["u"] * 3).dictionary_encode(),
            "ts": pa.array([2**60 + 2, 2**60, 2**60 + 1], pa.timestamp("ns")),
            "item": pa.array([1, 2**64 - 1, None], pa.uint64()),
            "click": [True, False, None],
            "price": pa.array([0.5, 0.1, 3], pa.float32()),
            "cost": [decimal.Decimal("1.50"), None, decimal.Decimal("2.00")],
            "day": [day.date()] * 3,
            "seen": pa.array([day] * 3, pa.timestamp("us")),
            "local": pa.array([day] * 3, pa.timestamp("ms", "Asia/Tokyo")),
            "vector": pa.array([[1, 2]] * 3, pa.list_(pa.float32(), 2)),
            "tags": [["a", "b"], ["c", "d"], None],
            "nested": [{"a": 1}] * 3,
        }
    )
    typed = ["ts", "item", "click", "price", "cost", "day", "seen"]
    listed = ",".join([*typed, "local", "tags"])
    prectr("history", save("log.parquet", table), *FLAGS, "--of", listed, "--out", "out")
    found = read("out/log.parquet")
    assert found.select(table.column_names).equals(read("log.parquet"))
    for name in typed:
        assert found[f"{name}_history"][0].values.equals(table[name].chunk(0)[1:]), name
    assert found["local_history"][0].as_py() == table["local"].to_pylist()[1:]
    assert found["tags_history"][0].as_py() == ["c", "d"]


def test_an_output_scores_as_its_input_does(prectr, run, log, save, tmp_path):
    with open(log) as file:
        rows = list(csv.DictReader(file))[:300]
    flags = "--by", "site", "--order", "time", "--of", "click"
    prectr("history", save("a.csv", rows), save("b.jsonl", rows), *flags, "--out", "out")
    prectr("predict", run, "a.csv", "b.jsonl", "--out", "before.csv")
    prectr("predict", run, "out", "--out", "after.csv")
    assert (tmp_path / "after.csv").read_text() == (tmp_path / "before.csv").read_text()


def test_text_keeps_its_zeros_its_index_and_its_lists(prectr, save):
    save("a.csv", ',user,ts,item,click,zip,\n7,1,1,"x,\ny",1,00501,\n')
    rows = [{"user": 1, "ts": 2, "item": "b", "click": 0, "tags": tags} for tags in (["p", 1], [])]
    prectr("history", "a.csv", save("b.jsonl", rows), *FLAGS, "--out", "out")
    assert column("a", "zip") == ["00501"]
    assert column("a", "__index_level_0__") == ["7"]
    assert column("b", "tags") == [["p", "1"], []]
    assert column("b") == [["x,\ny"]] * 2


def test_settings_say_how_to_read(prectr, save, tmp_path):
    (tmp_path / "a.txt").write_bytes("1;1;é;1\n".encode("cp1252"))
    settings = "data.encoding=cp1252", "data.header=user,ts,item,click", "data.label=click"
    prectr("history", "a.txt", save("b.txt", "1;2;x\n"), *FLAGS, *settings, "--out", "out")
    assert column("b") == [["é"]]


@pytest.mark.parametrize(
    ("moments", "settings"),
    [
        (["-3", "2.5", "9", "10", "1e3"], []),
        (["1,25", "1,5", "10"], []),
        ([str(2**64 + step) for step in range(3)], []),
        (["1700000000.000000001", "1700000000.000000002", "1700000000.1"], []),
        (["2024-01-01T12:00:00+09:00", "2024-01-01 04:00", "2024-01-01T00:00:00-05:00"], []),
        (
            [
                "2024-01-01 00:00:00.0000006",
                "2024-01-01 00:00:00.000000999",
                "2024-01-01 00:00:00.000001",
            ],
            [],
        ),
        (["02/01/2024", "31/01/2024", "01/02/2024", "2024-02-02"], []),
        (["01/02/2024", "02/01/2024"], ["data.columns.ts=time:%m/%d/%Y"]),
        (["1704067200000000001", "2024-01-01 00:00:00.000000002", "1704067200000000003"], []),
        (["1704067199000", "1704067200", "1704067200000001"], []),
        (["20231231", "2024-01-01", "20240102"], []),
        (["1704067199", "2024-01-01", "1704067201"], []),
    ],
)
def test_numbers_and_times_are_ordered_by_value(prectr, save, moments, settings):
    rows = [{"user": 1, "ts": ts, "item": f"i{i}", "click": 0} for i, ts in enumerate(moments)]
    prectr("history", save("log.csv", rows[::-1]), *FLAGS, *settings, "--out", "out")
    assert column("log")[::-1] == [[row["item"] for row in rows[:i]] for i in range(len(rows))]


@pytest.mark.parametrize(
    "moments",
    [
        ["1700000000000000000", "1.7e18", "1700000000000000000.0"],
        ["2024-01-01", "2024-01-01T01:00:00.000000000+01:00", "1704067200"],
        ["2024-01-01 00:00:00.123", "1704067200123", "1704067200.123"],
    ],
)
def test_one_moment_in_several_spellings_is_a_tie(prectr, save, moments):
    rows = [{"user": 1, "ts": ts, "item": "a", "click": 0} for ts in moments]
    prectr("history", save("log.csv", rows), *FLAGS, "--out", "out")
    assert column("log") == [[], [], []]


def test_files_keep_their_paths_and_their_partitions(prectr, save, tmp_path):
    for day in (9, 10):
        save(f"log/ts={day}/p{day}.parquet", {"user": [1], "item": [day], "click": [1]})
    save("log/empty.csv", "user,ts,item,click\n")
    assert "skipped" in prectr("history", "log", *FLAGS, "--out", "out").err
    assert column("ts=10/p10") == [[9]]
    assert pq.read_table("out")["ts"].to_pylist() == [10, 9]
    prectr("history", "log/ts=*/*.parquet", *FLAGS, "--out", "matched")
    assert read("matched/ts=10/p10.parquet").equals(read("out/ts=10/p10.parquet"))
    prectr("history", "log/ts=9", "log/ts=10", save("x.2024-01", LOG), *FLAGS, "--out", "flat")
    assert read("flat/p10.parquet")["ts"].to_pylist() == ["10"]
    assert (tmp_path / "flat/x.2024-01.parquet").exists()


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (LOG + "1,soon,c,0\n", [], 'b.csv, row 3: "soon" in column "ts" cannot be ordered'),
        (LOG + "1,yes,c,0\n", [], 'b.csv, row 3: "yes" in column "ts" cannot be ordered'),
        (LOG + "1,inf,c,0\n", [], 'b.csv, row 3: "inf" in column "ts" cannot be ordered'),
        (LOG + "1,2024-01-01,c,0\n", [], 'a.csv, row 1: "2" in column "ts" cannot be ordered'),
        (LOG + "1,,c,0\n", [], 'b.csv, row 3: column "ts" is empty'),
        (LOG + "1,01/02/2024,c,0\n", [], "could be day or month first"),
        (LOG + "1,3\n", [], "b.csv, line 4: ragged row"),
        (LOG.replace("user", "uid"), [], 'b.csv has no --by column "user"'),
        (LOG.replace("ts", "time"), [], 'b.csv has no --order column "ts"'),
        (LOG.replace("click", "Item_History"), [], 'b.csv already has a column "item_history"'),
        (LOG, ["--of", "itme"], 'has no --of column "itme". Its columns are "user", "ts"'),
        (LOG, ["--of", "item,Item"], '--of names "item" twice'),
        (LOG, ["--by", "user,"], "--by has an empty name"),
        (LOG, ["--last", 4097], "Choose 1 to 4,096"),
        (LOG, ["--last", 0], "--last"),
        (LOG, ["./a.csv"], "./a.csv is named twice"),
        (LOG, ["more"], "a.csv and more/a.tsv would both be written to a.parquet"),
        (LOG, ["model.name=fm"], "Unknown argument model.name=fm"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(refused, save, tmp_path, text, flags, cause):
    save("more/a.tsv", LOG)
    inputs = save("a.csv", LOG), save("b.csv", text)
    assert cause in refused("history", *inputs, *FLAGS, *flags, "--out", "out")
    assert not list(tmp_path.rglob("*.parquet"))


def test_a_rerun_replaces_only_what_it_wrote(prectr, refused, save, tmp_path):
    save("out/notes.txt", "mine")
    prectr("history", save("a.csv", LOG), save("b.csv", LOG), *FLAGS, "--out", "out")
    reason = refused("history", "a.csv", *FLAGS, "--out", "out")
    assert "out/b.parquet is from an earlier run" in reason
    assert column("b") == [["a", "a"], []]
    prectr("history", "a.csv", save("b.csv", ""), *FLAGS, "--out", "out")
    assert column("a") == [["a"], []]
    assert not (tmp_path / "out/b.parquet").exists()
    save("b.csv", LOG)
    save("out/b.parquet", {"mine": [1]})
    before = contents(tmp_path)
    assert "out holds b.parquet" in refused("history", "a.csv", "b.csv", *FLAGS, "--out", "out")
    assert "is an input" in refused("history", "out/a.parquet", *FLAGS, "--out", "out")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["log", "log/out"])
def test_a_rerun_does_not_read_its_output_as_input(prectr, save, tmp_path, out):
    save("log/a.csv", LOG)
    for _ in range(2):
        prectr("history", "log", *FLAGS, "--out", out)
    assert list(tmp_path.rglob("*.parquet")) == [tmp_path / out / "a.parquet"]


def test_it_needs_no_torch(save):
    command = [sys.executable, "-X", "importtime", "-m", "prectr", "history", save("log.csv", LOG)]
    done = subprocess.run([*command, *FLAGS, "--out", "out"], capture_output=True, text=True)
    assert column("log") == [["a"], []]
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_run_is_no_place_for_histories(refused, run, save):
    assert "holds a run" in refused("history", save("log.csv", LOG), *FLAGS, "--out", run)


def test_parquet_may_be_compressed_as_a_whole(prectr, save, tmp_path):
    save("log.parquet", {"user": [1, 1], "ts": [2, 1], "item": [8, 7], "click": [0, 1]})
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress((tmp_path / "log.parquet").read_bytes()))
    prectr("history", "a.parquet.gz", *FLAGS, "--out", "out")
    assert column("a") == [[7], []]


def test_training_learns_the_order_from_the_output(prectr, save):
    save("b.parquet", {"user": [1], "TS": [5], "item": ["c"], "click": [1]})
    prectr("history", save("a.csv", LOG), "b.parquet", *FLAGS, "--out", "out")
    with scratch_database() as database:
        reader = Reader(database, DataSettings(label="click"), None)
        assert reader.header({"train": ["out/a.parquet", "out/b.parquet"]}, True).order == "ts"
        assert reader.header({"train": ["a.csv"], "test": ["out/a.parquet"]}, True).order is None


def test_anonymous_rows_have_no_history_and_need_no_order(prectr, save):
    nobody = ["", "\\N", "null", "NULL", "NA", "None", "undefined", "0" * 32]
    users = [*nobody, "Nat", "0"]
    lines = [f"{user},{ts},{item},1\n" for ts, item in ((1, "\\N"), (2, "b")) for user in users]
    text = "user,ts,item,click\n" + "".join(lines) + ",,,\n\\N,\\N,c,0\n"
    assert (
        "18 rows name no user"
        in prectr("history", save("log.csv", text), *FLAGS, "--out", "out").err
    )
    assert column("log") == [*[[]] * 18, [None], [None], [], []]
    assert column("log", "item") == [*[None] * 10, *["b"] * 10, None, "c"]


@pytest.mark.parametrize(
    ("times", "odd"),
    [
        *((["1704067200000", "1704153600"], odd) for odd in ("0", "-1", "20240101", "45292.5")),
        *((["1704067200", "1704153600"], odd) for odd in ("0", "2147483647", "9999999999")),
        (["1704067200", "1704153600"], "4294967295"),
        (["1704067200000", "1704153600000"], "253402300799000"),
        *((["20240101", "20240102"], odd) for odd in ("0", "19000101", "20240101120000")),
        *((["2024-01-01", "2024-01-02"], odd) for odd in ("1970-01-01", "9999-12-31", "0")),
    ],
)
def test_a_placeholder_or_another_kind_of_count_is_refused(refused, save, times, odd):
    rows = [{"user": 1, "ts": ts, "item": "a", "click": 0} for ts in (*times, odd)]
    inputs = save("a.csv", rows[:1]), save("b.csv", rows[1:])
    assert f'b.csv, row 2: "{odd}" in column "ts"' in refused(
        "history", *inputs, *FLAGS, "--out", "out"
    )


@pytest.mark.parametrize(
    ("moments", "settings"),
    [
        ([0, *(int(1.5**power) for power in range(2, 75))], []),
        (["1965-03-01", "1970-01-01", "1984-05-05", "2020-01-01"], []),
        ([0, 1704067200], ["data.columns.ts=number"]),
    ],
)
def test_counters_and_old_dates_are_no_placeholders(prectr, save, moments, settings):
    rows = [{"user": 1, "ts": ts, "item": f"i{i}", "click": 0} for i, ts in enumerate(moments)]
    prectr("history", save("log.csv", rows[::-1]), *FLAGS, *settings, "--last", 99, "--out", "out")
    assert column("log")[0] == [row["item"] for row in rows[:-1]]


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.parquet"])
def test_the_history_of_a_bag_lists_its_values(prectr, save, name):
    draw = random.Random(0)
    log = [
        {"user": i % 7, "ts": i, "tags": draw.sample("abcdef", draw.randrange(4))}
        for i in range(200)
    ]
    rows = [row | {"tags": "|".join(row["tags"])} for row in log] if "csv" in name else log
    prectr("history", save(name, rows), *FLAGS, "--of", "tags", "--last", 3, "--out", "out")
    expected = [[tag for other in naive(log, row, 3) for tag in other["tags"]] for row in log]
    assert column("log", "tags_history") == expected


def test_nulls_in_lists_stay_nulls(prectr, save):
    cells = [([0.5, None], [1, None]), ([], "x"), (None, None)]
    rows = [{"user": 1, "ts": ts, "v": v, "mixed": m} for ts, (v, m) in enumerate(cells)]
    prectr("history", save("log.jsonl", rows), *FLAGS, "--of", "v", "--out", "out")
    assert column("log", "v") == [["0.5", None], [], None]
    assert column("log", "mixed") == ['["1", null]', "x", None]
    assert column("log", "v_history") == [[], ["0.5", None], ["0.5", None]]


def test_partitions_of_text_are_columns(prectr, save):
    for day in (9, 10):
        save(f"log/ts={day}/p{day}.csv", f"user,item,click\n1,i{day},1\n")
    prectr("history", "log/ts=9", "log/ts=10", *FLAGS, "--out", "out")
    assert (column("p10", "ts"), column("p10")) == (["10"], [["i9"]])


STOPPED = """
import os, signal, sys
from prectr.launch.cli import main
from prectr.pipeline.data.history import sorting

sorting.Windows = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
main(sys.argv[1:])
"""


def test_sigterm_leaves_no_copy_of_the_log(save, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", STOPPED, "history", save("a.csv", LOG), *FLAGS, "--out", "out"]
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(scratch)}, capture_output=True)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, b"")
    assert not list(scratch.iterdir())
