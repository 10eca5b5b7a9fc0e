"""Patterns, partitions, encodings, rows without labels, the split by time, and warnings."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import QUICK, on_ranks, read_scores, snapshot

from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.readers import files as raw
from prectr.pipeline.data.readers.listing import list_files
from prectr.pipeline.jobs.prepare import prepare

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def frame(log):
    return pd.read_csv(log, dtype=str)


@pytest.fixture
def prepared(prectr, tmp_path):
    def run(data, *more):
        out = tmp_path / f"prepared{len(list(tmp_path.iterdir()))}"
        printed = prectr("prepare", data, "--label", "click", "--out", out, *more).err
        return out, printed

    return run


def rows_of(folder, split):
    return pq.read_table(folder / split)["row"].to_numpy()


def counted(folder):
    encoder = Encoder.load(str(folder))
    return {
        field.name: (own.values.to_pylist(), own.counts.tolist())
        for field, own in zip(encoder.schema.fields, encoder.vocabularies, strict=True)
    }


def test_patterns_and_nested_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "a.csv",
        "[x].csv",
        "d/b.csv",
        "d/_SUCCESS",
        "d/e/c.csv",
        "d/run/.prectr-run",
        "d/run/r.csv",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for pattern, files in {
        "*.csv": ["[x].csv", "a.csv"],
        "[x].csv": ["[x].csv"],
        "d": ["d/b.csv", "d/e/c.csv"],
        "d/*.csv": ["d/b.csv"],
        "**/[bc].csv": ["d/b.csv", "d/e/c.csv"],
        f"{tmp_path}/?/e/": [f"{tmp_path}/d/e/c.csv"],
    }.items():
        assert list_files([pattern]) == files


def test_partitioned_parquet_has_its_folders_as_columns(
    prectr, prepared, frame, log, run, tmp_path
):
    frame["slot"] = np.where(frame.index % 2, frame["slot"][0], "a b/c")
    frame["device"] = frame["device"].where(frame["device"] == frame["device"].mode()[0])
    frame = frame.sort_values(["slot", "device"], key=lambda own: own.fillna("_"), kind="stable")
    frame.to_csv(tmp_path / "flat.csv", index=False)
    frame.to_parquet(tmp_path / "parts", partition_cols=["slot", "device"])
    given = "--valid", log, "--test", log
    flat = counted(prepared(tmp_path / "flat.csv", *given)[0])
    assert counted(prepared(tmp_path / "parts", *given)[0]) == flat
    assert counted(prepared(tmp_path / "parts" / "**" / "*.parquet", *given)[0]) == flat
    for name in ("flat.csv", "parts"):
        prectr("predict", run, tmp_path / name, "--out", tmp_path / f"{name}.scores")
    scores = [np.sort(read_scores(path)) for path in tmp_path.glob("*.scores")]
    np.testing.assert_allclose(*scores, atol=1e-6)


@pytest.mark.parametrize("encoding", ["cp1252", "UTF-16", "gb18030"])
def test_another_encoding_is_a_setting(prectr, prepared, refused, frame, run, tmp_path, encoding):
    frame["site"] += "é€"
    frame.to_csv(tmp_path / "plain.csv", index=False)
    frame.to_csv(other := tmp_path / "other.csv", index=False, encoding=encoding)
    setting, scoring = f"data.encoding={encoding}", ["predict", run, other, "--out", tmp_path / "s"]
    assert counted(prepared(other, setting)[0]) == counted(prepared(tmp_path / "plain.csv")[0])
    assert "data.encoding=" in refused(*scoring)
    assert "is not ascii text" in refused(*scoring, "data.encoding=ascii")
    assert "text encodings" in refused(*scoring, "data.encoding=rot13")
    prectr(*scoring, setting)


def test_predict_reads_other_spellings_or_names_them(prectr, refused, frame, run, tmp_path):
    def command(rows, name):
        rows.to_csv(tmp_path / "rows.csv", index=False, sep=";")
        return "predict", run, tmp_path / "rows.csv", "--out", tmp_path / name

    prectr(*command(frame, "clean"))
    times, prices = pd.to_datetime(frame["time"]), frame["price"].str.replace(".", ",")
    prectr(
        *command(frame.assign(price=prices, time=times.dt.strftime("%Y/%m/%dT%H:%M:%SZ")), "other")
    )
    assert (tmp_path / "other").read_text() == (tmp_path / "clean").read_text()
    reason = refused(*command(frame.assign(time=times.dt.strftime("%m/%d/%y")), "never"))
    assert '"01/01/24" in column "time" is not a time (iso), nor are most others' in reason
    frame.loc[3, "price"] = "1,250"
    assert '"1,250" in column "price" is not a number' in prectr(*command(frame, "one")).err


def test_rows_without_a_label_serve_pretraining_only(prectr, frame, tmp_path):
    (data := tmp_path / "data").mkdir()
    frame.loc[frame.index % 4 == 0, "click"] = ["", "NaN", " "] * 167
    frame.to_csv(data / "b.csv", index=False)
    frame[:99].assign(site="only here").drop(columns="click").to_csv(data / "a.csv", index=False)
    printed = prectr(
        "fit", data, "--label", "click", "--out", tmp_path / "run", *QUICK, "data.split_by="
    ).err
    folder = tmp_path / "run" / "data"
    assert sorted(rows_of(folder, "unlabelled")) == [*range(99), *range(99, 99 + 2003, 4)]
    every = np.hstack([rows_of(folder, own) for own in ("train", "valid", "test", "unlabelled")])
    assert sorted(every) == list(range(99 + 2003))
    for line in ("unlabelled: 600 rows", "rfd on 1,802 rows", "click on 1,202 rows"):
        assert line in printed
    values, counts = counted(folder)["site"]
    assert (counts[2 + values.index("only here")], sum(counts)) == (99, 1802)
    frame.assign(price=frame["price"].astype(float) + 0.01).to_csv(
        tmp_path / "other.csv", index=False
    )
    result = prectr("evaluate", tmp_path / "run", tmp_path / "other.csv")
    assert "501 rows, left out" in result.err
    assert '"rows": 1502' in result.out


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M", "%s", "%j"])
def test_a_split_by_time(prepared, frame, tmp_path, spelling):
    hours = np.random.default_rng(0).integers(0, 24 * 300, len(frame))
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    frame.assign(seen=[own.strftime(spelling) for own in times]).to_csv(
        tmp_path / "a.csv", index=False
    )
    folder, _ = prepared(tmp_path / "a.csv", "data.split_by=Seen", "data.drop=seen")
    train, valid, test = (hours[rows_of(folder, own)] for own in ("train", "valid", "test"))
    assert train.max() < valid.min() <= valid.max() < test.min()
    assert [len(train), len(valid), len(test)] == pytest.approx([1602, 200, 200], abs=8)
    assert (np.diff(rows_of(folder, "train")) < 0).mean() > 0.4  # still shuffled


def test_preparing_says_how_it_splits(prepared, log, fresh_log):
    for more, text in (
        ([], 'by time, since "time" tells when'),
        (["data.drop=time"], 'by time, since "time" tells when'),
        (["data.split_by=time"], 'by time, since data.split_by is "time"'),
        (["data.split_by="], "at random, since data.split_by= asks for it"),
        (["--valid", fresh_log, "--test", fresh_log], "come from their own files"),
    ):
        assert text in prepared(log, *more)[1]


def test_a_split_by_few_moments(prepared, refused, frame, fresh_log, tmp_path):
    def written(days):
        frame.assign(day=days).to_csv(tmp_path / "a.csv", index=False)
        return tmp_path / "a.csv", "data.split_by=day"

    days = np.minimum(frame.index // 50, 2)
    folder, _ = prepared(*written(days))
    assert [set(days[rows_of(folder, own)]) for own in ("train", "valid", "test")] == [
        {0},
        {1},
        {2},
    ]
    folder, _ = prepared(*written(days // 2), "--test", fresh_log, "data.drop=day")
    assert len(rows_of(folder, "train")) == 100
    command = "prepare", "--label", "click", "--out", tmp_path / "never"
    assert "needs 2 distinct values" in refused(*command, *written(days * 0))
    assert 'row 8: "" in column "day"' in refused(*command, *written(days.where(frame.index != 7)))


def prepare_in_pieces(context, path, out):
    raw.CHUNK_CELLS = 16 * 300 * context.size
    prepare({"train": [path]}, DataSettings(label="click", split_by="time"), out, context)


def test_ranks_agree_on_a_split_by_time_with_unlabelled_rows(prepared, frame, tmp_path):
    frame.loc[::5, "click"] = None
    frame.to_csv(tmp_path / "a.csv", index=False)
    alone, _ = prepared(tmp_path / "a.csv", "data.split_by=time")
    on_ranks(2, prepare_in_pieces, str(tmp_path / "a.csv"), str(tmp_path / "two"))
    contents = [sorted(snapshot(own).values()) for own in (alone, tmp_path / "two")]
    assert contents[0] == contents[1]


@pytest.mark.parametrize("min_count", [1, 2])
def test_doubtful_columns_are_named(prepared, frame, tmp_path, min_count):
    frame.assign(request=frame.index, same="x").to_csv(tmp_path / "a.csv", index=False)
    _, printed = prepared(tmp_path / "a.csv", f"data.min_count={min_count}")
    request, same = (line for line in printed.splitlines() if line.startswith("Warning"))
    assert '"request" has a value of its own' in request
    assert '"same" is the same in every' in same
