"""JSON Lines, against the same rows as Parquet and as CSV."""

import bz2
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.logs import as_csv, decoded


def events(count=400):
    draw = random.Random(0)
    return [
        {
            "click": draw.random() < 0.4,
            "user_id": 2**53 + draw.randrange(9),
            "item_id": f"{draw.randrange(9):05}",
            "a/b~c.d": draw.choice(["Köln", " 東京 ", "", None, "[1]", "\x1e[1]"]),
            "rate_id": draw.choice([0.1, 1e-7, 1e16, 17.0, -2.5]),
            "price": round(draw.uniform(1, 99), 2),
            "shown": f"2024-03-{draw.randrange(1, 29):02}T11:54:06",
            "tags": draw.sample(["a", "b|c", "d"], draw.randrange(3)),
            "seen": [draw.randrange(4), 2**60],
        }
        for _ in range(count)
    ]


def as_lines(rows, end="\n"):
    return "".join(json.dumps(row) + end for row in rows).encode()


def test_json_lines_read_as_parquet(prepare_clicks, saved, tmp_path):
    rows = events()
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected, lines = decoded(prepare_clicks(tmp_path / "a.parquet")[0]), as_lines(rows)
    assert expected["user_id"] == [str(row["user_id"]) for row in rows]
    sparse = [{key: row[key] for key in sorted(row) if row[key] is not None} for row in rows]
    for name, content in {
        "a.jsonl": lines,
        "a.JSON.GZ": gzip.compress(lines),
        "a.ndjson.bz2": bz2.compress(lines),
        "windows": b"\xef\xbb\xbf" + as_lines(rows, "\r\n \r\n"),
        "old mac": as_lines(rows, "\r"),
        "sparse": as_lines(sparse),
    }.items():
        assert decoded(prepare_clicks(saved(name, content))[0]) == expected, name


def test_late_keys_mixed_types_and_long_ids_read_as_csv(prepare_clicks, saved):
    mixed = [7, "7", "x", 2**70 + 1, True, 1.5]
    rows = [{"click": i % 2, "code": mixed[i % 6]} for i in range(30_000)]
    for row in rows[-9:]:
        row["campaign"] = "late"
    names = list(rows[-1])
    text = as_csv([names, *([row.get(name) for name in names] for row in rows)])
    found = decoded(prepare_clicks(saved("a.jsonl", as_lines(rows)))[0])
    assert found == decoded(prepare_clicks(saved("a.csv", text))[0])
    assert found["campaign"][-10:] == [None, *["late"] * 9]
    assert found["code"][:4] == ["7", "7", "x", str(2**70 + 1)]


@pytest.mark.parametrize("before", [1, 300])
@pytest.mark.parametrize("line", [b'{"click": 1', b"[1, 2]", b"7", b'{"a": "\\ud83d"}', b"{} {}"])
def test_a_bad_line_is_named(refuse_clicks, saved, before, line):
    path = saved("a.jsonl", as_lines(events(before), "\n\n") + line + b"\n" + as_lines(events(5)))
    assert f"a.jsonl, line {2 * before + 1}: not a JSON object" in refuse_clicks(path)


@pytest.mark.parametrize("line", [b"# Exported today", b"```json"])
def test_a_remark_above_the_objects_is_named(refuse_clicks, saved, line):
    path = saved("a.jsonl", line + b"\n" + as_lines(events(5)))
    assert "a.jsonl, line 1: not a JSON object" in refuse_clicks(path)


def test_a_nested_value_is_one_category_however_it_is_spaced(prepare_clicks, saved):
    rows = [{"click": i % 2, "device": {"os": f"os{i % 3}", "screen": [1.5]}} for i in range(90)]
    tight = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows[45:]).encode()
    found = decoded(prepare_clicks(saved("a.jsonl", as_lines(rows[:45]) + tight))[0])["device"]
    assert len(set(found)) == 3
    assert found == found[:3] * 30
