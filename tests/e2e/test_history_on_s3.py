"""`prectr history` on s3:// paths, against test_s3.py's moto server on loopback."""

from test_s3 import bucket, client, download  # noqa: F401


def test_a_rerun_gives_what_a_disk_gives(prectr, client, bucket, log, tmp_path):  # noqa: F811
    flags = "--by", "site", "--order", "time", "--of", "click", "--out"
    prectr("history", log, *flags, tmp_path / "out")
    for _ in range(2):
        prectr("history", f"{bucket}/raw", *flags, f"{bucket}/raw/out")
    (written,) = download(client, bucket, tmp_path / "copy").rglob("*.parquet")
    assert written.read_bytes() == (tmp_path / "out/clicks.parquet").read_bytes()
