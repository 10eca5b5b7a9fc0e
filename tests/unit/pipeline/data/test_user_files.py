"""Files as users have them: compressed, untidy, without a header, empty, or of another format."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc
from support import QUICK, read_scores
from support.logs import NAMES, as_csv, decoded, log_rows

from prectr.pipeline.data.readers import files
from prectr.pipeline.data.readers.formats import open_file
from prectr.pipeline.data.sql import scratch_database

pytestmark = pytest.mark.usefixtures("no_report")
ROWS = log_rows()
CSV = as_csv([NAMES, *ROWS])
TABLE = pa.table(dict(zip(NAMES, zip(*ROWS, strict=True), strict=True)))
HEADER = "data.header=" + ",".join(NAMES)


@pytest.fixture
def clean(prepare_clicks, saved):
    found = decoded(prepare_clicks(saved("clean.csv", CSV))[0])
    assert found["site"] == [row[2] for row in ROWS]
    return found


def written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def packed(content, codec):
    return pa.compress(content, codec, asbytes=True)


PARQUET = written(lambda sink: pq.write_table(TABLE, sink))


def test_a_compressed_file_reads_as_the_plain_one(prepare_clicks, saved, clean):
    for name, content in {
        "UPPER.CSV.GZ": gzip.compress(CSV),
        "a.csv.bz2": bz2.compress(CSV),
        "joined.csv.BZ2": bz2.compress(CSV[:999]) + bz2.compress(CSV[999:]),
        "a.csv.Zst": packed(CSV, "zstd"),
        "a.csv.lz4": packed(CSV, "lz4"),
        "a.csv.br": packed(CSV, "brotli"),
        "no suffix": gzip.compress(CSV),
        "unpacked by a browser.csv.gz": CSV,
        "a.parquet.gz": gzip.compress(PARQUET),
    }.items():
        assert decoded(prepare_clicks(saved(name, content))[0]) == clean, name


@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd", "lz4"])
def test_a_compressed_file_that_was_cut_short_is_refused(refuse_clicks, saved, codec):
    text = as_csv([["click", "a"], *([i % 2, i * 7919] for i in range(200_000))])
    half = text.index(b"\n", len(text) // 2) + 1
    compress = bz2.compress if codec == "bz2" else lambda part: packed(part, codec)
    cut = compress(text[:half]) + compress(text[half:])[:20]
    assert "cut.csv: cannot be read" in refuse_clicks(saved("cut.csv", cut))


def zipped(*names):
    def write(sink):
        with zipfile.ZipFile(sink, "w") as archive:
            for name in names:
                archive.writestr(name, "a,b")

    return written(write)


def tarred(sink):
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


FOREIGN = {
    "a zip archive": zipped("a.csv"),
    "an Excel workbook (xlsx)": zipped("[Content_Types].xml", "xl/workbook.xml"),
    "compressed with xz": lzma.compress(CSV),
    "compressed twice": gzip.compress(gzip.compress(CSV)),
    "a tar archive": written(tarred),
    "a Feather (Arrow IPC) file": written(lambda sink: feather.write_feather(TABLE, sink)),
    "an ORC file": written(lambda sink: orc.write_table(TABLE, sink)),
    "an Avro file": b"Obj\x01\x04\x14avro.codec",
    "a pickle": pickle.dumps(ROWS),
    "libffm text (field:id:value)": "1 0:3:1 1:17:1\n0 0:4:1 1:12:0.5\n",
    "a JSON array": json.dumps(TABLE.to_pylist()),
    "indented JSON": json.dumps(TABLE.to_pylist()[0], indent=2),
    "one JSON document": TABLE.to_pandas().to_json(),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_another_format_is_refused_by_its_name(refuse_clicks, saved, kind):
    reason = refuse_clicks(saved("data.csv", FOREIGN[kind]))
    assert f"data.csv is {kind}, which prectr does not read. " in reason


@pytest.mark.parametrize("name", ["ORCID", "BZh1", "PK", "[id]", "{id}", "ARROW1"])
def test_a_header_that_starts_as_another_format_does_is_read(prepare_clicks, saved, name):
    path = saved("a.csv", as_csv([[name, "click"], *([row[1], row[0]] for row in ROWS)]))
    assert decoded(prepare_clicks(path)[0])[name] == [row[1] for row in ROWS]


@pytest.mark.parametrize("seed", range(30))
def test_line_endings_and_blank_lines_change_no_cell(saved, monkeypatch, seed):
    monkeypatch.setattr(files, "CHUNK_CELLS", 16 * 2048)
    draw = random.Random(seed)
    separator, usual = draw.choice(",;\t|"), draw.choice(["\n", "\r\n", "\r"])
    values = ["a", "b c", "1\r\n \n2", "x\ny", 'say "hi"', "p,q;r|s"]
    rows = [[str(i), *draw.choices(values, k=2)] for i in range(draw.choice([5, 7000]))]
    names = ["click", draw.choice(["b", "two\nlines"]), "c"]
    lines = [as_csv([row], delimiter=separator).decode()[:-1] + usual for row in [names, *rows]]
    for place in draw.sample(range(len(lines)), 2):
        odd = draw.choice(["\n", "\r\n", "\r", "\r\r\n", f"{usual}  {usual}", f"{usual} \t\n"])
        lines[place] = lines[place].removesuffix(usual) + odd
    title = draw.choice(["", "Clicks\r\n", '"Clicks" of today\n', "\n \n"])
    path = str(saved("a.csv", title + "".join(lines)))
    with scratch_database() as database:
        file = open_file(database, path, ["click"])
        turns = [list(file.chunks(database, names, turn=(k, 2))) for k in (0, 1)]
    found = [
        list(row)
        for chunks in turns
        for chunk in chunks
        for row in zip(*(column.to_pylist() for column in chunk), strict=True)
    ]
    assert sorted(found, key=lambda row: int(row[0])) == rows


@pytest.mark.parametrize(
    ("title", "separator", "names", "row"),
    [
        ("Clicks, of today\n", ";", ["site", "price"], ["x", "1,5"]),
        ("", ";", ["site", "price, net"], ["x", "1,5"]),
        ("", ",", ["site", "key"], ["x", "a|b|c|d"]),
        ("", "\t", ["site", "words"], ["x", "a, b, c"]),
    ],
)
def test_the_separator_is_found_without_a_known_name(saved, title, separator, names, row):
    path = saved("a.csv", title.encode() + as_csv([names, *[row] * 50], delimiter=separator))
    with scratch_database() as database:
        assert open_file(database, str(path), []).names == names


def test_a_bad_row_keeps_its_line_number_among_untidy_ones(refuse_clicks, saved):
    path = saved("a.csv", CSV + b"   \r\n\r\n1,u1\n")
    assert "line 304: ragged row: expected 4 cells, found 2" in refuse_clicks(path)


def test_a_file_without_a_header(
    prectr, refused, prepare_clicks, refuse_clicks, saved, clean, tmp_path
):
    bare, headed = saved("bare.csv", as_csv(ROWS)), saved("headed.csv", CSV)
    assert "data.header=" in refuse_clicks(bare)
    assert "expected 3 or 2 cells, found 4" in refuse_clicks(bare, "data.header=click,a,b")
    assert "looks like data" in refused("prepare", bare, "--out", tmp_path / "unlabelled")
    assert "looks like data" not in prectr("prepare", headed, "--out", tmp_path / "headed").err
    for path in (bare, headed, saved("bare.tsv", as_csv([[], *ROWS], delimiter="\t"))):
        assert decoded(prepare_clicks(path, HEADER)[0]) == clean


def test_a_model_keeps_its_header_and_its_positive_labels(prectr, saved, tmp_path):
    rows = [["buy" if row[0] == "1" else "none", *row[1:]] for row in ROWS]
    bare, run = saved("bare.csv", as_csv(rows)), tmp_path / "run"
    prectr("fit", bare, "--label", "click", HEADER, "data.positive=buy", "--out", run, *QUICK)
    prectr("export", run, "--out", tmp_path / "export")
    inputs = saved("inputs.csv", as_csv(row[1:] for row in rows))
    turned = saved("turned.csv", as_csv(row[::-1] for row in [NAMES, *rows]))
    for model in (run, tmp_path / "export"):
        prectr("predict", model, bare, inputs, turned, "--out", tmp_path / "scores.csv")
        first, *others = read_scores(tmp_path / "scores.csv").reshape(3, len(ROWS))
        np.testing.assert_allclose(others, [first, first], atol=1e-6)
    result = prectr("evaluate", run, bare).out
    other = saved("other.csv", as_csv(row[::-1] for row in ROWS))
    settings = "data.header=price,site,user,click", "data.positive="
    assert prectr("evaluate", run, other, *settings).out == result
    flipped = json.loads(prectr("evaluate", run, bare, "data.positive=none").out)
    assert flipped["test"]["auc"] == pytest.approx(1 - json.loads(result)["test"]["auc"], abs=1e-3)
    for verb, flag in (("fit", "--init-from"), ("finetune", "--pretrained")):
        prectr(verb, other, flag, run, settings[0], "data.positive=1", "--out", tmp_path / verb)
        assert decoded(tmp_path / verb / "data")["label"] == [int(row[0]) for row in ROWS]


def test_files_without_rows_are_skipped(prepare_clicks, refuse_clicks, saved, clean):
    empty = {
        "a.csv": b"",
        "b.csv": b"\xef\xbb\xbf \r\n\n",
        "c.csv.gz": gzip.compress(b""),
        "d.csv": b"other,columns\n",
        "z.parquet": written(lambda sink: pq.write_table(TABLE[:0], sink)),
    }
    for name, content in empty.items():
        folder = saved(f"logs/{name}", content).parent
    assert "a.csv is empty" in refuse_clicks(folder)
    saved("logs/m.csv", CSV)
    out, printed = prepare_clicks(folder)
    assert decoded(out) == clean
    skipped = [line for line in printed.splitlines() if line.endswith("It is skipped.")]
    assert all(name in line for name, line in zip(empty, skipped, strict=True))


def test_a_column_of_a_held_out_file_alone_is_named(prepare_clicks, saved):
    later = saved(
        "b.csv", as_csv([[*NAMES, "campaign"], *([*row, "c"] for row in log_rows(seed=1))])
    )
    given = saved("a.csv", CSV), "--test", later
    assert 'which are left out: "campaign"' in prepare_clicks(*given)[1]
    assert "campaign" not in prepare_clicks(*given, "data.drop=campaign")[1]


def libfm(rows, labels=True, order=list):
    lines = ([row[0]] * labels + [f"{i}:1" for i in order(row[1:])] for row in rows)
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)


def libfm_rows():
    draw = random.Random(0)
    ids = draw.sample(range(30), 30)
    return [[draw.randrange(2), *(draw.choice(ids[k::3]) for k in range(3))] for _ in range(300)]


def test_libfm_without_labels_or_in_another_order(prectr, refused, saved, tmp_path):
    rows, run, out = libfm_rows(), tmp_path / "run", tmp_path / "scores.csv"
    data = saved("fields.libfm", libfm(rows))
    prectr("fit", data, "--label", "label", "--out", run, *QUICK)
    prectr("predict", run, data, saved("bare.libfm", libfm(rows, labels=False)), "--out", out)
    np.testing.assert_allclose(*read_scores(out).reshape(2, -1), atol=1e-6)
    ascending = saved("sorted.libfm", libfm(rows, order=sorted))
    assert "sorted by id" in refused("predict", run, ascending, "--out", out)
    assert "sorted by id" in refused("prepare", ascending, "--out", tmp_path / "never")
    turned = saved("turned.libfm", libfm(rows[:5], order=reversed))
    assert "belongs to field3, and stands at field1" in refused("evaluate", run, turned)
    assert "belongs to field3" in refused("predict", run, turned, "--out", out)


def test_predict_takes_a_header_skips_empty_files_and_checks_its_out_first(
    prectr, refused, saved, log, run, tmp_path
):
    header, rows = log.read_text().split("\n", 1)
    paths = saved("a.csv", ""), log, saved("b.csv", rows), saved("c.csv", header)
    command = "predict", run, *paths, "--out", tmp_path / "scores.csv"
    assert "data.header=" in refused(*command)
    assert prectr(*command, f"data.header={header}").err.count("It is skipped.") == 2
    np.testing.assert_allclose(*read_scores(tmp_path / "scores.csv").reshape(2, -1), atol=1e-6)
    assert "does not write" in refused("predict", "no run", log, "--out", tmp_path / "o.json")


def test_libfm_fields_may_each_number_their_values(prectr, saved, tmp_path):
    rows = [[i % 2, i % 5, i % 7] for i in range(200)]
    prectr("prepare", saved("a.libfm", libfm(rows)), "--out", tmp_path / "out")
    assert decoded(tmp_path / "out")["field2"] == [str(row[2]) for row in rows]


def with_first_row(names, first, as_json=False):
    rows = [["1", *first], *([str(i % 2), *["v"] * len(first)] for i in range(60))]
    if as_json:
        return "".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)
    return as_csv([names, *rows])


def columns(count, as_json=False):
    names = [f"c{i}" for i in range(1, count)]
    return with_first_row(["click", *names], names, as_json)


def long_line(size, as_json=False):
    """The first row takes `size` bytes with its ending, in cells that are each short enough."""
    names = ["click", *"abcdefghij"]
    line = with_first_row(names, [""] * 10, as_json).splitlines()[not as_json]
    each, rest = divmod(size - len(line) - 1, 10)
    return with_first_row(names, ["x" * (each + rest), *["x" * each] * 9], as_json)


LIMITS = {
    "cell": (lambda n: with_first_row(["click", "a"], ["," * n]), 256 * 1024, "limit is 262,144"),
    "line": (long_line, 2_000_000, "line 2: the line is longer than the limit of 2 MB"),
    "JSON line": (lambda n: long_line(n, True), 2_000_000, "line 1: the line is longer"),
    "header": (lambda n: b"A title\n" * (n - 1) + CSV, 20, "in the first 20 lines"),
    "bag": (lambda n: with_first_row(["click", "tags"], ["a|" * n]), 4096, "limit is 4,096"),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_is_as_stated(prepare_clicks, refuse_clicks, saved, limit):
    content, most, cause = LIMITS[limit]
    roles = ["data.columns.tags=bag"] * (limit == "bag")
    assert decoded(prepare_clicks(saved("under", content(most)), *roles)[0])["label"]
    assert cause in refuse_clicks(saved("over", content(most + 1)), *roles)


@pytest.mark.parametrize("as_json", [False, True])
def test_the_limit_on_columns(prepare_clicks, refuse_clicks, saved, as_json):
    drop = "data.drop=" + ",".join(f"c{i}" for i in range(1, 1999))
    assert "c1999" in decoded(prepare_clicks(saved("under", columns(2000, as_json)), drop)[0])
    assert "The limit is 2,000" in refuse_clicks(saved("over", columns(2001, as_json)))


def test_the_limit_on_fields(refuse_clicks, saved):
    names = [f"t{i}" for i in range(500)]
    rows = ([i % 2, *["2024-01-31"] * 500, "x"] for i in range(40))
    roles = [f"data.columns.{name}=time:iso" for name in names]
    path = saved("a.csv", as_csv([["click", *names, "x"], *rows]))
    assert "make 2,001 fields. The limit is 2,000" in refuse_clicks(path, *roles)
