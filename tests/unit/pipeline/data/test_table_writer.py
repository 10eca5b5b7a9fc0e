"""An output's name decides its format, or is refused."""

import bz2
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prectr.pipeline.data.table_writer import table_writer

TABLE = pa.table({"id": ["é", "007"], "score": pa.array([0.1, 0.25], pa.float32())})
CSV = "id,score\né,0.1\n007,0.25\n".encode()


def written(path):
    with table_writer(str(path), TABLE.schema) as write:
        write(TABLE[:1])
        write(TABLE[1:])
    return path.read_bytes()


def test_a_known_suffix_is_honoured(tmp_path):
    assert pq.read_table(pa.BufferReader(written(tmp_path / "o.PQ"))) == TABLE
    assert written(tmp_path / "o.tsv") == CSV.replace(b",", b"\t")
    assert gzip.decompress(written(tmp_path / "O.CSV.GZ")) == CSV
    assert bz2.decompress(written(tmp_path / "o.csv.bz2")) == CSV
    lines = gzip.decompress(written(tmp_path / "o.jsonl.gz")).splitlines()
    assert list(map(json.loads, lines)) == [{"id": "é", "score": 0.1}, {"id": "007", "score": 0.25}]


@pytest.mark.parametrize("name", ["scores", "o.txt", "o.2024-01-31", "o.json.scores"])
def test_any_other_name_gives_csv(tmp_path, name):
    assert written(tmp_path / name) == CSV


@pytest.mark.parametrize("suffix", ["json", "json.gz", "XLSX", "feather", "csv.zip", "parquet.gz"])
def test_a_format_that_is_not_written_is_refused(refused, tmp_path, suffix):
    assert f"o.{suffix}: " in refused("synth", "--out", tmp_path / "new" / f"o.{suffix}")
    assert not list(tmp_path.iterdir())
