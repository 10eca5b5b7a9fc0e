"""`prectr history` and folders of files on s3:// paths, against test_s3.py's moto server."""

import gzip
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import write_deltalake
from support.logs import NAMES, as_csv, decoded, log_rows
from test_s3 import bucket, client, download  # noqa: F401

from prectr.pipeline.data.readers import formats


def test_a_rerun_gives_what_a_disk_gives(prectr, client, bucket, log, tmp_path):  # noqa: F811
    flags = "--by", "site", "--order", "time", "--of", "click", "--out"
    prectr("history", log, *flags, tmp_path / "out")
    for _ in range(2):
        prectr("history", f"{bucket}/raw", *flags, f"{bucket}/raw/out")
    (written,) = download(client, bucket, tmp_path / "copy").rglob("*.parquet")
    assert written.read_bytes() == (tmp_path / "out/clicks.parquet").read_bytes()


def test_folders_and_tables_give_what_a_disk_gives(prectr, client, bucket, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    logs, table = tmp_path / "logs", pa.table(list(zip(*log_rows(), strict=True)), names=NAMES)
    write_deltalake(logs / "delta", table[:9], partition_by="site")
    write_deltalake(logs / "delta", table, mode="overwrite")
    (logs / "day=1").mkdir()
    text = as_csv([[*NAMES, "text"], *([*row, "t"] for row in log_rows(seed=1))])
    (logs / "day=1/a.csv.gz").write_bytes(gzip.compress(text))
    (logs / "b.jsonl").write_text('{"click": 1, "user": "u1"}\n' * 9 + '{"click": 0, "late": 1}\n')
    pq.write_table(table[:50].append_column("typed", [[7] * 50]), logs / "c.parquet")
    for path in filter(Path.is_file, logs.rglob("*")):
        client.upload_file(str(path), bucket.removeprefix("s3://"), str(path.relative_to(tmp_path)))
    with patch.object(formats, "open_file", wraps=formats.open_file) as fetched_for_its_columns:
        for source, out in ((logs, "local"), (f"{bucket}/logs", "remote")):
            prectr("prepare", source, "--label", "click", "--out", out)
    found = decoded(tmp_path / "remote")
    assert found == decoded(tmp_path / "local")
    assert set(found) == {"label", *NAMES[1:], "text", "day", "late", "typed"}
    assert len(found["label"]) == 660
    assert [call.args[1] for call in fetched_for_its_columns.mock_calls] == [
        f"{bucket}/logs/b.jsonl"
    ]
