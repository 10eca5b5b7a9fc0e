"""Whatever verbs run, fail or are killed in a folder, the user's files in it do not change."""

import os
import random
import re
import tempfile
from collections import Counter
from pathlib import Path

import boto3
import pytest
from support import slow
from support.faults import KILLED, TINY, count_changes, fill_disk, forked, in_fresh_process, kill
from test_s3 import bucket, client  # noqa: F401

from prectr.pipeline.data.synth import synthesise
from prectr.pipeline.io import lock
from prectr.pipeline.report import charts

EVERYWHERE = [".lock", ".partial-x", ".partial-y/x", ".scratch/raw-0-0", "encoder/encoder.json"]
OF_DATA = ["train/part-00000.parquet", "train/a.csv", "test/a.csv", ".preparing", "prepared.json"]
OF_RUN = [
    *("result.json", "report.html", "report.json", "metrics.jsonl", "settings.toml", "run.json"),
    *("data/.scratch/raw-0-0", "data/train/a.csv", "tensorboard/finetune/events.out.tfevents.1"),
    *("finetune/plan.json", "finetune/weights.json", "finetune/epoch-notes/a.txt", ".prectr-run"),
    *(f"finetune/epoch-{epoch}/rank-00000-0000.safetensors" for epoch in (1, 2)),
    *(f"finetune/checkpoints/step-{step:012d}/checkpoint.json" for step in (2, 4)),
    *(f"pretrain/checkpoints/step-{step:012d}/rank-00000-0000.safetensors" for step in (2, 4)),
]
NAMES = {
    "prepare": OF_DATA,
    "fit": OF_RUN,
    "export": ["model.safetensors", "model.onnx", "export.json", ".prectr-export"],
    "tune": ["runs/a/result.json", "scores/a/score.json", "best.toml", "trials.json", "study.json"],
    "predict": [".partial-scores.csv", ".partial-0123456789abcdef0123456789abcdef/scores.csv"],
}


class Disk:
    def __init__(self, folder):
        self.folder = folder

    def names(self):
        files = (path for path in Path(self.folder).rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)) for path in files}

    def read(self, name):
        return Path(self.folder, name).read_bytes()

    def put(self, name, content):
        Path(self.folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(self.folder, name).write_bytes(content)

    def take_away(self, name):
        (path := Path(self.folder, name)).unlink()
        while (path := path.parent) != Path(self.folder) and not any(path.iterdir()):
            path.rmdir()


class Bucket:
    def __init__(self, folder):
        self.folder = folder
        self._bucket, _, prefix = folder.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/"
        self._client = boto3.client(
            "s3",
            endpoint_url=os.environ["AWS_ENDPOINT_URL"],
            region_name="us-east-1",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
        )

    def names(self):
        listed = self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix)
        return {entry["Key"].removeprefix(self._prefix) for entry in listed.get("Contents", [])}

    def read(self, name):
        return self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"].read()

    def put(self, name, content):
        self._client.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=content)

    def take_away(self, name):
        self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)


class User:
    """A user who keeps files in --out, and moves one away only when a refusal names it."""

    def __init__(self, store, draws):
        self.store, self.draws, self.files, self.seen = store, draws, {}, set()

    def put_files(self, names):
        present = self.store.names()
        self.seen |= {name for name in present if not re.search(r"\.prectr-(files|writer)", name)}
        deleted = sorted(name for name in self.seen - present if ".partial-" not in name)
        beside = sorted({os.path.join(os.path.dirname(name), "notes.txt") for name in present})
        for pool in (names, EVERYWHERE, deleted, beside):
            for name in self.draws.sample(pool, min(len(pool), self.draws.randint(0, 2))):
                overlaps = (
                    f"{a}/".startswith(f"{b}/") for x in present for a, b in ((x, name), (name, x))
                )
                if not any(overlaps) and not os.path.isdir(os.path.join(self.store.folder, name)):
                    self.files[name] = self.draws.randbytes(self.draws.randint(1, 40))
                    self.store.put(name, self.files[name])
                    present.add(name)

    def check(self, context):
        present = self.store.names()
        for name, content in self.files.items():
            assert name in present, f"{name} is gone: {context}"
            assert self.store.read(name) == content, f"{name} has changed: {context}"

    def heed(self, refusal):
        """Move away the files at or below the place that the refusal names, and count them."""
        text = refusal.replace(f"{self.store.folder} holds ", f"{self.store.folder}/")
        text = re.sub(r"(?<=\S) holds (?=\S+, which)", "/", text)
        places = re.findall(re.escape(self.store.folder) + r"/([^\s,:]+)", text)
        named = [n for n in self.files if any(f"{n}/".startswith(f"{p}/") for p in places)]
        for name in named:
            self.store.take_away(name)
            del self.files[name]
        return len(named)


def command_of(verb, out, log, run):
    data = log, "--label", "click", "--out", out
    return {
        "prepare": ["prepare", *data],
        "fit": ["fit", *data, *TINY],
        "tune": ["tune", *data, *TINY, "pretrain.objective=none", "search.finetune.lr=0.01,0.1"],
        "export": ["export", run, "--out", out],
        "predict": ["predict", run, log, "--out", f"{out}/scores.csv"],
        "synth": ["synth", "--rows", 20, "--out", f"{out}/rows.csv"],
    }[verb]


def live_through(verb, seed, out, run, home):
    """Run the verb and others with faults, and then until it finishes. Count what happened."""
    tempfile.tempdir, log = home, f"{home}/clicks.csv"
    lock.LEASE_SECONDS, lock.RENEW_SECONDS = 0.01, 0.5
    charts.of_runs = lambda _: []  # The report is written without them, and much sooner.
    import prectr.pipeline.report.run_report
    import prectr.pipeline.serving.predict
    import prectr.pipeline.study.tune  # noqa: F401

    synthesise(log, rows=320, features=30, seed=seed)
    draws, events = random.Random(f"{verb} {seed}"), Counter()
    user = User((Bucket if "://" in out else Disk)(out), draws)

    changes = {"synth": 4, verb: count_changes(command_of(verb, f"{out}-unbroken", log, run))}

    def attempt(verb, fault):
        command = command_of(verb, out, log, run)
        while True:
            at = draws.randrange(changes[verb] * 3 // 4) if fault else 0
            status, printed = forked(command, fault, at)
            context = f"{verb}, {fault and fault.__name__} at {at}:\n{printed}"
            user.check(context)
            assert status in (0, 2, KILLED), context
            assert "Traceback" not in printed, context
            events[status] += 1
            if status != 2 or not user.heed(printed.splitlines()[-1]):
                return status, context

    if seed % 2:
        user.put_files(NAMES[verb])
    forked([*command_of(verb, out, log, run), "--label", "clik"])
    for fault in (kill, fill_disk, kill):
        attempt(verb, fault)
        user.put_files(NAMES[verb])
        if verb == "predict":
            attempt("synth", kill)
    status, context = attempt(verb, None)
    assert status == 0, context
    user.put_files(NAMES[verb])
    attempt(draws.choice(["prepare", "export", "synth", verb]), None)
    return events, len(user.files)


@pytest.mark.parametrize(
    ("verb", "seed"),
    [
        *((verb, 0) for verb in ("prepare", "fit", "export", "predict")),
        slow("tune", 0),
        *(slow(verb, seed) for verb in NAMES for seed in (1, 2, 3)),
    ],
)
def test_on_a_disk(run, tmp_path, verb, seed):
    (out := tmp_path / "out").mkdir()
    events, kept = in_fresh_process(live_through, verb, seed, str(out), str(run), str(tmp_path))
    assert events[KILLED]
    assert kept


@pytest.mark.parametrize(("verb", "seed"), [("prepare", 0), ("export", 1), slow("fit", 0)])
def test_on_s3(run, bucket, tmp_path, verb, seed):  # noqa: F811
    out = f"{bucket}/out"
    events, kept = in_fresh_process(live_through, verb, seed, out, str(run), str(tmp_path))
    assert events[KILLED]
    assert kept
