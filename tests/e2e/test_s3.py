"""s3:// paths, against a moto server on loopback. conftest.py points every client at it."""

import logging
import os
import shutil
import threading
import types
import uuid
from pathlib import Path
from urllib.parse import urlparse

import boto3
import botocore.endpoint
import pytest
from moto.server import ThreadedMotoServer
from support import QUICK, fit, make_rows, on_ranks, read_scores, result
from test_checkpoints import EVERY_FIVE, JOB, assert_identical, fit_until

from prectr.benchmarks.drills.s3_proxy import Faults, faulty_proxy
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data import dataset, loader
from prectr.pipeline.errors import Interruption, UserError
from prectr.pipeline.io import lock, s3_client, storage
from prectr.pipeline.jobs.prepare import prepare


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
    as_run = "finetune.epochs=2", "finetune.refit=false", "finetune.reuse=weights"
    prectr("finetune", "--pretrained", f"{bucket}/backbone", "--out", tuned, *as_run)
    prectr("predict", tuned, f"{bucket}/raw/clicks.csv", "--out", f"{bucket}/scores.csv")
    prectr("predict", run, log, "--out", tmp_path / "scores.csv")
    copy = download(client, bucket, tmp_path / "copy")
    assert result(copy / "tuned") == result(run)
    assert (read_scores(copy / "scores.csv") == read_scores(tmp_path / "scores.csv")).all()
    assert prectr("evaluate", tuned).out == prectr("evaluate", copy / "tuned").out


@pytest.mark.slow
def test_a_task_refers_to_its_source_and_its_export_stands_alone(prectr, bucket, log, tmp_path):
    source, task, scores = f"{bucket}/source", f"{bucket}/task", tmp_path / "scores.csv"
    prectr("pretrain", log, "--out", source, *QUICK, "data.drop=click")
    printed = prectr("finetune", log, "--label", "click", "--pretrained", source, "--out", task)
    assert f"reads its source in {source}/pretrain" in printed.err
    prectr("predict", task, log, "--out", scores)
    prectr("export", task, "--out", tmp_path / "export")
    prectr("predict", tmp_path / "export", log, "--out", tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text() == scores.read_text()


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


def test_an_export_keeps_no_download_and_checks_its_room_first(
    prectr, refused, client, bucket, run, tmp_path, monkeypatch
):
    for path in filter(Path.is_file, run.rglob("*")):
        client.upload_file(str(path), bucket.removeprefix("s3://"), f"run/{path.relative_to(run)}")
    downloads = Path(storage.S3._downloads.name)
    before = set(downloads.glob("*.safetensors"))
    prectr("export", f"{bucket}/run", "--out", f"{bucket}/export")
    assert set(downloads.glob("*.safetensors")) == before
    prectr("export", run, "--out", tmp_path / "export")
    near = tmp_path / "export" / "model.safetensors"
    assert storage.digest(f"{bucket}/export/model.safetensors") == storage.digest(str(near))
    nearly = types.SimpleNamespace(free=near.stat().st_size // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly)
    assert "Make room or set TMPDIR" in refused("export", run, "--out", f"{bucket}/export")
    assert storage.exists(f"{bucket}/export/export.json")


def counted_preparation(context, bucket):
    requests = []
    storage.S3._client.meta.events.register("before-send.s3", lambda **_: requests.append(1))
    dataset.GROUP_ROWS, dataset.GROUPS_PER_PART, lock.RENEW_SECONDS = 200, 1, 600
    settings = DataSettings(label="click", drop=["time", "brand", "site", "country", "device"])
    prepare({"train": [f"{bucket}/days"]}, settings, f"{bucket}/data", context)
    return len(requests)


def test_rank_0_makes_at_most_twice_the_requests_of_another_rank(client, bucket, log):
    header, *rows = log.read_text().splitlines()
    for day in range(6):
        text = "\n".join([header, *rows[day * 250 :][:250]])
        client.put_object(Bucket=bucket.removeprefix("s3://"), Key=f"days/{day}.csv", Body=text)
    first, *others = on_ranks(3, counted_preparation, bucket)
    assert first <= 2 * min(others)
    assert not storage.exists(f"{bucket}/data/.scratch")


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


@pytest.fixture
def faults(bucket, monkeypatch):
    """The faults of a proxy through which prectr reaches the store. boto3 retries at once."""
    store, faults = urlparse(os.environ["AWS_ENDPOINT_URL"]), Faults()
    monkeypatch.setattr(botocore.endpoint, "time", types.SimpleNamespace(sleep=lambda _: None))
    with faulty_proxy((store.hostname, store.port), faults) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setitem(vars(storage.S3), "_client", s3_client.new_client())
        yield faults


def test_a_job_on_a_throttling_store_that_cuts_responses_ends_bit_for_bit(
    prectr, no_report, client, bucket, faults, log, tmp_path
):
    job = ["--label", "click", *JOB, EVERY_FIVE, "data.drop=time,brand,site,country,device"]
    job += ["pretrain.epochs=1", "finetune.epochs=1"]
    prectr("fit", log, "--out", tmp_path / "calm", *job)
    faults.throttled, faults.cut = 0.2, 0.05
    prectr("fit", f"{bucket}/raw", "--out", f"{bucket}/run", *job)
    assert faults.counts["throttled"] > 50
    assert faults.counts["cut"] > 10
    assert_identical(download(client, bucket, tmp_path / "copy") / "run", tmp_path / "calm")


def every_call(bucket):
    path = f"{bucket}/raw/clicks.csv"
    return [
        lambda: storage.S3._copy_from_local(__file__, f"{bucket}/new"),
        lambda: storage.S3.read_range(path, 3, 30_000),
        lambda: storage.S3.read_start(path, 100),
        lambda: storage.names_in(f"{bucket}/raw"),
        lambda: storage.digest(path),
    ]


@pytest.mark.parametrize("refusal", [(503, "SlowDown"), (429, "Busy"), (400, "Throttling"), None])
def test_a_store_that_stays_busy_is_never_the_users_mistake(bucket, faults, refusal):
    faults.refusal, faults.throttled, faults.cut = refusal, bool(refusal), 1
    # An answer to HEAD has no body, and so no code by which a 400 could be told from a mistake.
    for call in every_call(bucket)[: -1 if refusal == (400, "Throttling") else None]:
        with pytest.raises(Interruption):
            call()


def test_every_call_gets_all_its_attempts_however_many_were_throttled_before(bucket, faults):
    for _ in range(30):
        fates = ["throttled"] * (s3_client.ATTEMPTS - 1)
        faults.next = lambda fates=fates: fates.pop() if fates else "served"
        assert storage.S3.head(f"{bucket}/absent") is None
    faults.counts.clear()
    faults.next = lambda: "throttled"
    with pytest.raises(Interruption):
        storage.S3.head(f"{bucket}/absent")
    assert faults.counts["throttled"] == s3_client.ATTEMPTS


def test_a_refused_upload_is_the_users_mistake(bucket, faults):
    faults.refusal, faults.throttled = (403, "AccessDenied"), 1
    with pytest.raises(UserError, match="AccessDenied") as raised:
        every_call(bucket)[0]()
    assert raised.value.status == 2


def test_two_cut_responses_in_a_row_change_no_result(bucket, faults):
    for call in every_call(bucket):
        expected, fates = call(), ["cut", "cut"]
        faults.next = lambda fates=fates: fates.pop() if fates else "served"
        assert call() == expected
        assert not fates


def test_a_lease_is_kept_if_the_answer_to_its_renewal_is_lost(bucket, faults):
    path, fates = f"{bucket}/.lock", ["cut"]
    first = storage.S3.swap(path, "one", None)
    faults.next = lambda: fates.pop() if fates else "served"
    assert storage.S3.swap(path, "two", first) == storage.S3.head(path)["ETag"]
    assert storage.S3.swap(path, "three", first) is None


def test_row_groups_are_fetched_at_once_and_past_a_windows_end(
    bucket, faults, tmp_path, monkeypatch
):
    monkeypatch.setattr(dataset, "GROUP_ROWS", 16)
    monkeypatch.setattr(loader, "WINDOW_STEPS", 2)
    monkeypatch.setattr(loader, "WINDOW_ROWS", 1)
    near, far = (make_rows(folder, 16 * 8)[0] for folder in (tmp_path, f"{bucket}/data"))
    together = threading.Barrier(8, timeout=60)  # A window has only two groups.
    faults.next = lambda: together.wait() is None or "served"
    for ours, theirs in zip(
        *(loader.BatchLoader(rows, 16, 0).epoch(0) for rows in (near, far)), strict=True
    ):
        assert ours.features.values().equal(theirs.features.values())
    assert not together.broken
