"""Typed numbers, times and vectors are encoded without their text, to what their text gives."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prectr as library
from prectr.pipeline.data.encoding.columns import Column
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.prepare.splits.keys import row_keys
from prectr.pipeline.data.readers import dataframes
from prectr.pipeline.data.values import arrays, cells
from prectr.pipeline.data.values.text import text_of
from prectr.pipeline.data.values.times import TimeReader

ROWS = 400


def draw():
    random = np.random.default_rng(0)
    start, zone = datetime(2025, 3, 1, tzinfo=UTC), timezone(timedelta(hours=-7))
    moments = [start + timedelta(seconds=s) for s in random.uniform(0, 10**7, ROWS)]
    columns = {
        "price": random.lognormal(3, 1, ROWS).round(2).tolist(),
        "rate": pa.array(random.random(ROWS), pa.float32()),
        "followers": random.lognormal(9, 1, ROWS).astype(int).tolist(),
        "shown": [moment.astimezone(zone) for moment in moments],
        "opened": [moment.replace(tzinfo=None) for moment in moments],
        "ts": [int(moment.timestamp()) for moment in moments],
        "content": pa.array(list(random.normal(size=(ROWS, 5)).astype(np.float32))),
    }
    gaps = pa.array(np.arange(ROWS), mask=np.arange(ROWS) % 50 == 7)
    return pa.table(columns).take(gaps)


@pytest.fixture
def folder(prectr, tmp_path):
    pq.write_table(draw(), tmp_path / "rows.parquet")
    prectr("prepare", tmp_path / "rows.parquet", "--out", tmp_path / "data")
    return tmp_path / "data"


def test_typed_values_need_no_text(folder, monkeypatch):
    table, encoder = draw(), Encoder.load(str(folder))

    def encode(rows):
        (columns,) = dataframes.chunks(rows, tuple(encoder.names))
        ids = encoder.encode([encoder.cells_of(*pair, "") for pair in enumerate(columns)], "").ids
        return {"ids": ids.single.T, "dense": ids.dense}

    assert [column.role for column in encoder.columns] == [
        *("number", "number", "number", "time", "time", "time", "vector")
    ]
    texts = pa.table([arrays.texts_of(column) for column in table.columns], table.column_names)
    expected = encode(texts)

    def only_missing(values):
        assert values.null_count == len(values)
        return pa.nulls(len(values), arrays.TEXT)

    monkeypatch.setattr(arrays, "_float_texts", only_missing)
    monkeypatch.setattr(cells, "text_of", lambda value: None if value is None else 1 / 0)
    monkeypatch.setattr(TimeReader, "read", None)
    monkeypatch.setattr(TimeReader, "read_alike", None)
    for rows in (table, table.to_pandas(), table.to_pylist(), table.to_pylist()[:9]):
        found = encode(rows)
        np.testing.assert_array_equal(found["ids"], expected["ids"][: len(rows)])
        np.testing.assert_allclose(found["dense"], expected["dense"][: len(rows)], atol=1e-5)


def test_a_row_has_one_key_whether_typed_or_text(folder):
    columns, table = Encoder.load(str(folder)).columns, draw()
    typed, texts = (
        row_keys(columns, [cells.as_dictionary(c, "", "", is_typed) for c in table.columns])
        for is_typed in (True, False)
    )
    assert typed.tolist() == texts.tolist()
    assert len(set(typed.tolist())) == ROWS - 7


def test_a_warehouse_s_null_is_missing_alone_and_in_a_list(prectr, tmp_path):
    rows = [{"site": site, "tags": [site, "b"]} for site in ("a", "\\N", None) * 99]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    prectr("prepare", tmp_path / "rows.parquet", "--out", tmp_path / "data")
    for count in (3, len(rows)):
        found = library.load_encoder(tmp_path / "data").encode(rows[:count])
        assert found["ids"][:3].tolist() == [[2], [0], [0]]
        assert found["f1"][:3].tolist() == [[2, 3], [3, -1], [3, -1]]


@pytest.mark.parametrize("spelling", ["%Y-%j", "%G-W%V-%u", "%Y %U %w", "%Y %W %w"])
def test_days_of_the_year_and_weeks(spelling):
    days = [datetime(2020, 12, 20, tzinfo=UTC) + timedelta(days=n) for n in range(0, 800, 3)]
    column = Column(name="day", role="time", time_format=spelling)
    assert [column.parse(day.strftime(spelling)) for day in days] == [d.timestamp() for d in days]


def test_a_sentinel_past_the_year_9999_in_utc_has_a_text():
    last = datetime(9999, 12, 31, 23, tzinfo=timezone(timedelta(hours=-5)))
    assert text_of(last) == "10000-01-01 04:00:00+00"
