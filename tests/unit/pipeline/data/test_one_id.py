"""A value has one id, in any container and among any number of rows."""

import hashlib
import json
import os
import shutil
import signal
import threading
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from support import values as awkward

import prectr as library
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding import tokens
from prectr.pipeline.data.encoding.columns import MAX_BAG, Column
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.prepare.preparation import Preparation
from prectr.pipeline.data.readers.formats import open_file
from prectr.pipeline.data.sql import scratch_database
from prectr.pipeline.data.values import arrays, text
from prectr.pipeline.data.values.cells import FEW_ROWS, MAX_CELL_BYTES
from prectr.pipeline.migrations.values import Version1Column

STORED = Path(__file__).parents[3] / "stored" / "1" / "values"
"""Version 0.1.0 wrote this encoder, and computed `ids.parquet` from `rows.parquet`."""

pytestmark = pytest.mark.filterwarnings("ignore:rows. ")


def prepared(path, out, encoder=None, grows=False, **settings):
    chosen = DataSettings(min_count=1, **settings)
    # The stored encoder's counts are not those of its rows.
    files = {"train": [str(path)]}
    Preparation(files, chosen, False, encoder, grows=grows, allow_skew=grows).write(str(out))
    return out


def by_name(encoder, columns):
    names = [field.name for field in encoder.schema.fields]
    return {
        name: column.to_pylist() for name, column in zip(names, columns[: len(names)], strict=True)
    }


def ids_of_file(folder, path):
    encoder = Encoder.load(str(folder))
    with scratch_database() as database:
        file = open_file(database, str(path), encoder.names)
        (cells,) = file.chunks(database, encoder.names, typed=len(encoder.names))
    return by_name(encoder, encoder.encode(cells, "file").ids.to_columns(encoder.schema))


def ids_of_rows(folder, *batches):
    encoder, fields = library.load_encoder(folder), Encoder.load(str(folder)).schema.fields
    found = {field.name: [] for field in fields}
    for inputs in map(encoder.encode, batches):
        single = iter(inputs["ids"].T.tolist())
        for number, field in enumerate(fields):
            if field.is_jagged:
                found[field.name] += [row[row >= 0].tolist() for row in inputs[f"f{number}"]]
            else:
                found[field.name] += next(single)
    return found


def differing(found, expected, rows=None):
    return [name for name in found if found[name] != expected[name][:rows]]


def containers(table):
    frame = table.to_pandas()
    typed = table.to_pandas(types_mapper=pd.ArrowDtype)
    return {
        "arrow": pa.concat_tables([table[:3], table[3:]]),
        "pandas": frame,
        "pandas on arrow": typed,
        "dicts": table.to_pylist(),
        "records": frame.to_dict("records"),
    }


def singly(rows, count):
    return [rows[row : row + 1] for row in range(count)]


@pytest.fixture(scope="module", params=["inferred", "category", "hashed"])
def typed(request, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("typed"), 10_000 if request.param == "category" else 500
    table = awkward.typed_columns(7, rows)
    pq.write_table(table, folder / "rows.parquet")
    single = [name for name in table.column_names if not name.startswith("list")]
    settings = {
        "inferred": {},
        "category": {"columns": dict.fromkeys(single, "category")},
        "hashed": {"hash": dict.fromkeys(table.column_names, 1009)},
    }[request.param]
    out = prepared(folder / "rows.parquet", folder / "data", **settings)
    stored = pq.read_table(out / "train").sort_by("row").columns[:-2]
    return table, out, by_name(Encoder.load(str(out)), stored), settings


def test_every_type_has_its_prepared_ids_in_every_container(typed):
    table, folder, expected, _ = typed
    assert not differing(ids_of_file(folder, folder.parent / "rows.parquet"), expected)
    assert not any(1 in ids for ids in expected.values())
    assert sum(len(set(map(str, ids))) > 2 for ids in expected.values()) >= table.num_columns - 3
    for name, rows in containers(table).items():
        assert (name, differing(ids_of_rows(folder, rows), expected)) == (name, [])
        assert (name, differing(ids_of_rows(folder, *singly(rows, 10)), expected, 10)) == (name, [])


def test_text_files_give_the_ids_of_the_types_that_they_can_hold(typed, tmp_path):
    table, _, _, settings = typed

    def check(path, names):
        chosen = {key: {n: v for n, v in by.items() if n in names} for key, by in settings.items()}
        pq.write_table(table.select(names)[:500], tmp_path / "rows.parquet")
        folder = prepared(tmp_path / "rows.parquet", tmp_path / f"{path.name}-data", **chosen)
        expected = ids_of_file(folder, tmp_path / "rows.parquet")
        assert (path.name, differing(ids_of_file(folder, path), expected)) == (path.name, [])

    kinds = ("bool", "int", "uint", "float32", "float64", "string", "large", "dictionary", "null")
    plain = [name for name in table.column_names if name.startswith(kinds) and "view" not in name]
    dated = [name for name in table.column_names if name.startswith(("date", "time", "zoned"))]
    lists = ["list", "list_string", "list_float32", "list_fixed"]
    pyarrow.csv.write_csv(table.select([*plain, *dated, "decimal"])[:500], tmp_path / "arrow.csv")
    check(tmp_path / "arrow.csv", [*plain, *dated, "decimal"])
    names = [*plain, *dated, "list", "list_fixed", "duration_s", "duration_ns"]
    table.select(names)[:500].to_pandas().to_csv(tmp_path / "pandas.csv", index=False)
    check(tmp_path / "pandas.csv", names)
    names = [*plain, *dated, *lists, "decimal", "uuid", "list_nested", "list_struct"]
    lines = (json.dumps(row, default=str) for row in table.select(names)[:500].to_pylist())
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    check(tmp_path / "rows.jsonl", names)


def test_version_1_keeps_the_ids_that_the_release_gave_for_a_file():
    expected = pq.read_table(STORED / "ids.parquet").to_pydict()
    table = pq.read_table(STORED / "rows.parquet")
    assert not differing(ids_of_file(STORED, STORED / "rows.parquet"), expected)
    for name, rows in containers(table).items():
        found = ids_of_rows(STORED, *singly(rows, len(table) // 2))
        assert (name, differing(found, expected, len(table) // 2)) == (name, [])


def test_a_vocabulary_of_version_1_grows_by_its_old_rules(tmp_path):
    old = Encoder.load(str(STORED))
    kept = [i for i, column in enumerate(old.columns) if not column.name.startswith("text_")]
    vocabularies = [vocabulary for i in kept for vocabulary in old.by_column[i]]
    Encoder([old.columns[i] for i in kept], vocabularies, [], old.rows).save(str(tmp_path))
    before = Encoder.load(str(tmp_path))
    shutil.copy(STORED / "rows.parquet", tmp_path)
    drop = set(pq.read_schema(STORED / "rows.parquet").names) - set(before.names)
    grown = prepared(tmp_path / "rows.parquet", tmp_path / "grown", before, True, drop=tuple(drop))
    assert Encoder.load(str(grown)).schema.fingerprint == before.schema.fingerprint
    found = by_name(before, pq.read_table(grown / "train").sort_by("row").columns[:-2])
    assert not differing(found, pq.read_table(STORED / "ids.parquet").to_pydict())


def test_arrow_s_casts_write_the_text_of_each_value():
    random = np.random.default_rng(0)
    bits = random.integers(2**63, size=4000)
    scaled = random.normal(size=4000) * 10.0 ** random.integers(-6, 20, 4000)
    floats = [bits.view(np.float64), bits.view(np.float32), scaled, scaled.astype(np.float32)]
    lists = pa.array([[1, None], None, [], [2]] * 2, pa.list_view(pa.int8()))
    runs = pa.RunEndEncodedArray.from_arrays([3, 5], ["a", None])
    for column in (*map(pa.array, floats), lists, runs, *awkward.typed_columns(3, 99).columns):
        expected = list(map(text.text_of, arrays.values_of(column[1:])))
        assert arrays.texts_of(column[1:]).to_pylist() == expected


def all_columns():
    for kind in (Version1Column, Column):
        rules = [{"role": "time", "time_format": name} for name in awkward.TIME_FORMATS]
        rules += [{"role": "time", "time_format": "epoch_s", "any_epoch_unit": kind is Column}]
        rules += [{"role": "log"}, {"role": "number", "edges": (0, 0.1, 1.2, 900)}]
        rules += [{"role": "log", "decimal_comma": True, "thousands": "."}]
        for role in ("category", "bag"):
            rules += [{"role": role}, {"role": role, "hash_size": 50}, {"role": role, "width": 4}]
        rules += [{"role": "category", "flag": ("No", "Yes")}, {"role": "bag", "separator": " "}]
        rules += [{"role": role, "null_text": "\\N"} for role in ("category", "bag")]
        rules += [{"role": "time", "time_format": "excel"}] * (kind is Column)
        yield from (kind(name="c", **rule) for rule in rules)


def test_the_steps_for_many_cells_equal_the_rules_for_one():
    random = np.random.default_rng(0)
    pool = [*awkward.WORDS, *awkward.NUMBERS, *awkward.TIMES, *awkward.BAGS, "(0, 1]", "5\x1es"]
    varied = [
        "".join(
            random.choice(list("0123")) if c.isdigit() and random.random() < 0.3 else c for c in t
        )
        for t in pool * 20
    ]
    cells = [cell.strip(" \xa0") or None for cell in (*pool, *varied)]
    for column in all_columns():
        for some in (cells, ["TRUE", "17", "a", None]):
            found = tokens.tokenise(column, pa.array(some, pa.large_string()))
            fields = [field.take(found.places).to_pylist() for field in found.fields]
            if column.is_parsed:
                parsed = list(map(column.parse, some))
                np.testing.assert_array_equal(found.parsed, parsed)
                assert list(zip(*fields, strict=True)) == list(
                    map(column.parsed_tokens, some, parsed)
                )
            elif column.role == "bag":
                bags = list(map(column.bag, some))
                assert found.lengths.tolist() == list(map(len, bags))
                assert fields[0] == [token for bag in bags for token in bag]
            else:
                assert fields[0] == list(map(column.category, some))


@pytest.mark.parametrize("size", [0, 1, 1024, 1025, 5000])
def test_a_lookup_equals_a_dictionary_s(size):
    pool = [
        hashlib.md5(bytes(n)).hexdigest()[: 4 + n % 9] + "é😀\uffff"[n % 3] for n in range(6000)
    ]
    known = sorted(set(pool[:size]), key=str.encode)
    vocabulary = Vocabulary(pa.array(["", *known], pa.large_string())[1:], np.ones(2 + len(known)))
    ids, wanted = {None: 0} | {v: i for i, v in enumerate(known, 2)}, [*pool, " ", "~", None]
    expected = [ids.get(token, 1) for token in wanted]
    assert list(map(vocabulary.id_of, wanted)) == expected
    assert vocabulary.ids_of(pa.array(wanted, pa.large_string())).tolist() == expected


def test_pandas_types_and_numpy_scalars(tmp_path):
    numbers = np.random.default_rng(0).integers(0, 9, 200)
    frame = pd.DataFrame(
        {
            "band": pd.cut(numbers, [0, 2.5, 5, 9]),
            "count": pd.array([n or None for n in numbers], "Int64"),
            "seen": pd.array([bool(n % 2) if n else None for n in numbers], "boolean"),
            "rate": pd.array([n / 7 if n else None for n in numbers], "Float32"),
            "word": pd.array([f"w{n}" if n else None for n in numbers], "string"),
            "month": pd.period_range("2024-01", periods=9, freq="M")[numbers],
        }
    )
    frame.assign(band=frame["band"].astype("interval")).to_parquet(tmp_path / "rows.parquet")
    folder = prepared(tmp_path / "rows.parquet", tmp_path / "data")
    expected = ids_of_file(folder, tmp_path / "rows.parquet")
    assert [len(set(ids)) for ids in expected.values()] == [4, 9, 3, 9, 9, 9]
    scalars = [{name: frame[name][row] for name in frame} for row in range(len(frame))]
    for rows in (frame, frame.astype(object), frame.to_dict("records"), scalars, pa.table(frame)):
        assert not differing(ids_of_rows(folder, rows), expected)
        assert not differing(ids_of_rows(folder, rows[:65]), expected, 65)
    frame.assign(month=frame["month"].array.asi8).to_csv(tmp_path / "rows.csv", index=False)
    assert not differing(ids_of_file(folder, tmp_path / "rows.csv"), expected)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    row = {"site": "a", "price": 1.5, "time": "2024-01-02", "tags": ["a", "b"]}
    pq.write_table(pa.Table.from_pylist([row, row | {"site": "b"}]), folder / "rows.parquet")
    return prepared(folder / "rows.parquet", folder / "data"), row


@pytest.mark.parametrize("count", [1, FEW_ROWS + 1])
def test_a_refused_call_names_its_cause_and_spoils_nothing(plain, tmp_path, count):
    folder, row = plain
    encoder, expected = library.load_encoder(folder), ids_of_rows(folder, [row] * count)
    longest, fullest = "é" * (MAX_CELL_BYTES // 2), ["a"] * MAX_BAG
    for change, cause in (
        *(({name: [row[name]]}, f'"{name}" has a list') for name in ("site", "price", "time")),
        ({"site": longest + "x"}, f"a cell of {MAX_CELL_BYTES + 1:,} bytes"),
        ({"tags": [*fullest, "a"]}, f"a cell of {MAX_BAG + 1:,} values"),
        ({"tags": "|".join([*fullest, "a"])}, f"a cell of {MAX_BAG + 1:,} values"),
    ):
        table = pa.Table.from_pylist([row | change] * count)
        pq.write_table(table, tmp_path / "bad.parquet")
        for rows in (table, table.to_pandas(), table.to_pylist()):
            with pytest.raises(library.UserError, match=cause):
                encoder.encode(rows)
        with pytest.raises(library.UserError, match=cause):
            ids_of_file(folder, tmp_path / "bad.parquet")
    for value, cause in (([], "a list"), ("\ud800", "as text"), (10**5000, "as text")):
        with pytest.raises(library.UserError, match=cause):
            encoder.encode([row | {"site": value}] * count)
    at_limits = encoder.encode([row | {"site": longest, "tags": fullest}] * count)
    assert (at_limits["ids"][0, 0], at_limits["f6"].shape) == (1, (count, MAX_BAG))
    assert encoder.encode([row] * count)["ids"][:, 0].tolist() == expected["site"]


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()  # This starts the threads that a child will lack.
    yield
    torch.set_num_threads(before)


def test_a_fork_while_another_thread_scores_does_not_hang(run, log, two_threads):
    model, frame, stop = library.load(run), pd.read_csv(log)[:300], threading.Event()
    forms = [frame, frame[:1].to_dict("records")]
    expected = list(map(model.predict, forms))

    def score():
        while not stop.is_set():
            list(map(model.predict, forms))

    scorer, statuses = threading.Thread(target=score), []
    scorer.start()
    try:
        for _ in range(6):
            with warnings.catch_warnings(action="ignore"):
                child = os.fork()
            if not child:
                status = 1
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    found = map(model.predict, forms)
                    status = int(not all(map(np.allclose, found, expected)))
                finally:
                    os._exit(status)
            statuses.append(os.waitpid(child, 0)[1])
    finally:
        stop.set()
        scorer.join()
    assert statuses == [0] * 6
