"""s3:// paths, against a moto server on loopback. conftest.py points every client at it."""

import logging
import os
import uuid
from urllib.parse import urlparse

import boto3
import pytest
from moto.server import ThreadedMotoServer
from support import QUICK, fit, on_ranks, read_scores, result
from test_checkpoints import EVERY_FIVE, JOB, assert_identical, fit_until

from prectr.pipeline.errors import UserError
from prectr.pipeline.io import lock, storage


@pytest.fixture(scope="module")
def client():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    server = ThreadedMotoServer(urlparse(endpoint).hostname, urlparse(endpoint).port, verbose=False)
    server.start()
    yield boto3.client(
        "s3",
        endpoint_url=endpoint,
        region_name="us-east-1",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
    )
    server.stop()


@pytest.fixture
def bucket(client, log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = uuid.uuid4().hex
    client.create_bucket(Bucket=name)
    client.upload_file(str(log), name, "raw/clicks.csv")
    yield f"s3://{name}"
    assert not (tmp_path / "s3:").exists()


def download(client, bucket, folder):
    name = bucket.removeprefix("s3://")
    for entry in client.list_objects_v2(Bucket=name)["Contents"]:
        (folder / entry["Key"]).parent.mkdir(parents=True, exist_ok=True)
        client.download_file(name, entry["Key"], str(folder / entry["Key"]))
    return folder


def test_every_verb_gives_what_it_gives_on_a_disk(prectr, client, bucket, log, run, tmp_path):
    prectr("prepare", f"{bucket}/raw", "--label", "click", "--out", f"{bucket}/data")
    prectr("pretrain", f"{bucket}/data", "--out", f"{bucket}/backbone", *QUICK)
    tuned = f"{bucket}/tuned/"
    prectr("finetune", "--pretrained", f"{bucket}/backbone", "--out", tuned, "finetune.epochs=2")
    prectr("predict", tuned, f"{bucket}/raw/clicks.csv", "--out", f"{bucket}/scores.csv")
    prectr("predict", run, log, "--out", tmp_path / "scores.csv")
    copy = download(client, bucket, tmp_path / "copy")
    assert result(copy / "tuned") == result(run)
    assert (read_scores(copy / "scores.csv") == read_scores(tmp_path / "scores.csv")).all()
    assert prectr("evaluate", tuned).out == prectr("evaluate", copy / "tuned").out


@pytest.mark.slow
def test_two_ranks_prepare_and_resume_bit_for_bit(client, bucket, log, tmp_path):
    job = [*JOB, "tables.sharding=row_wise", "data.drop=time,brand,site,country,device"]
    on_ranks(2, fit, {"train": log}, tmp_path / "unbroken", job)
    crashes = [("pretrain", 12), ("finetune", 22), (None, 0)]
    source = f"{bucket}/raw/clicks.csv"
    on_ranks(2, fit_until, source, f"{bucket}/run", [*job, EVERY_FIVE], *crashes)
    copy = download(client, bucket, tmp_path / "copy") / "run"
    assert_identical(copy, tmp_path / "unbroken")
    local = tmp_path / "unbroken"
    names = [
        {str(path.relative_to(own)) for path in own.rglob("*") if "tfevents" not in path.name}
        for own in (copy, local)
    ]
    assert names[0] == names[1]


def test_a_live_lease_is_refused_and_a_dead_one_taken_over(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 20)
    with lock.locked(bucket), pytest.raises(UserError, match="in use by another job"):
        lock.locked(bucket).__enter__()
    assert not storage.exists(f"{bucket}/.lock")
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    storage.write_text(f"{bucket}/.lock", "process 7 on killed-host")
    with lock.locked(bucket):
        assert f"process {os.getpid()}" in storage.read_text(f"{bucket}/.lock")


def test_what_is_not_there_is_named(refused, bucket, log):
    label = ["--label", "click"]
    assert "no such file" in refused("fit", f"{bucket}/none.csv", *label, "--out", f"{bucket}/run")
    assert "NoSuchBucket" in refused("fit", log, *label, "--out", f"{bucket}x/run")
