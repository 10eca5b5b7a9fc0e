"""The small job that the drills break, and what an unbroken run of it leaves."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from prectr.benchmarks.drills.processes import TORCHX, Job
from prectr.pipeline.data.synth import synthesise

STAGES = ("pretrain", "finetune")
STEPS_PER_EPOCH = 40
_SETTINGS = (
    *("model.hidden=64", "batch_size=1000", "pretrain.objective=mfp", "tables.sharding=row_wise"),
    *("log.every_steps=1", "checkpoint.every_steps=15", "finetune.patience=99"),
)


def parse_with_folder(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, and make its folder `out`."""
    parser.add_argument("out", metavar="OUT", type=Path, help="a new folder to work in")
    given = parser.parse_args()
    given.out = given.out.absolute()
    if given.out.exists():
        parser.error(f"{given.out} exists")
    given.out.mkdir(parents=True)
    return given


def new_folder(description: str | None) -> Path:
    return Path(parse_with_folder(argparse.ArgumentParser(description=description)).out)


def expect(holds: object, claim: str, evidence: str = "") -> None:
    if not holds:
        sys.exit(f"{evidence}\nFAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def newest_checkpoint(run: Path, stage: str) -> Path | None:
    return max(
        (file.parent for file in run.glob(f"{stage}/*/step-*/checkpoint.json")), default=None
    )


def step_of(checkpoint: Path | None) -> int:
    return int(checkpoint.name.removeprefix("step-")) if checkpoint else 0


class Rehearsal:
    def __init__(self, folder: Path, epochs: int) -> None:
        self.folder, self.epochs = folder, epochs
        for name, rows in (("train", STEPS_PER_EPOCH * 1000), ("valid", 60_000)):
            synthesise(str(folder / f"{name}.csv"), rows, 20_000, seed=0)
        with self.start(folder / "unbroken") as job:
            expect(job.wait() == 0, "an unbroken run finishes", job.output)

    def arguments(self, run: Path | str) -> list[str]:
        train, valid = (str(self.folder / f"{name}.csv") for name in ("train", "valid"))
        data = [train, "--valid", valid, "--test", valid, "--label", "click", "--out", str(run)]
        return [*data, *_SETTINGS, *(f"{stage}.epochs={self.epochs}" for stage in STAGES)]

    def start(self, run: Path | str, retries: int = 0) -> Job:
        launch = [TORCHX, "run", "-s", "local_cwd", "prectr.fit", "-j", "1x2", "--cpu", 2]
        return Job([*launch, "--max_retries", retries, "--", *self.arguments(run)])

    def expect_unbroken(self, run: Path) -> None:
        same = _outcome(run) == _outcome(self.folder / "unbroken")
        expect(same, "every loss, weight and metric is bit for bit that of the unbroken run")


def _outcome(run: Path) -> list[Any]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [
        [(line["stage"], line["step"], line["loss"]) for line in lines],
        [json.loads((run / stage / "weights.json").read_text())["digests"] for stage in STAGES],
        json.loads((run / "result.json").read_text()),
    ]
