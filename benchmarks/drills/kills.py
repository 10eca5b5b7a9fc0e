"""Kill a random rank of a torchx job 25 times, in every phase, and let it finish."""

import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from prectr.benchmarks.drills.processes import Job, ranks_of
from prectr.benchmarks.drills.rehearsal import (
    STEPS_PER_EPOCH,
    Rehearsal,
    expect,
    new_folder,
    newest_checkpoint,
    step_of,
)
from prectr.pipeline.io.record import RECORD

_IN_A_STAGE = ["training", "a save", "an evaluation"] * 3
_LATEST_SECONDS = {"start-up": 3, "prepare": 0.1, "training": 0.3, "an evaluation": 0.1}
"""A kill comes at a random time up to this long after its phase has begun."""


def _moments() -> list[tuple[str, str]]:
    pretraining, finetuning = (
        [(stage, phase) for phase in [*random.sample(_IN_A_STAGE, len(_IN_A_STAGE)), "its end"]]
        for stage in ("pretrain", "finetune")
    )
    return [("", "start-up"), *[("", "prepare")] * 4, *pretraining, *finetuning]


def _sign_of(phase: str, stage: str, job: Job, run: Path) -> Callable[[], object]:
    """Return a test of whether the ranks, which have just started, are in this phase."""
    start, since = len(job.output), time.time()

    def steps() -> list[int]:
        return list(map(int, re.findall(rf"{stage}  epoch \d+  step (\d+)", job.output[start:])))

    def preparing() -> bool:
        with suppress(FileNotFoundError):
            return (run / "data" / ".scratch" / RECORD).stat().st_mtime > since
        # The earlier attempts may have finished all passes between them.
        return (run / "data" / "prepared.json").exists() and len(ranks_of(job.pid)) == 2

    return {
        "start-up": lambda: len(ranks_of(job.pid)) == 2,
        "prepare": preparing,
        "training": steps,
        "a save": lambda: steps() and any(run.glob(f"{stage}/checkpoints/*/.partial-*")),
        # An epoch's last step is logged only after its evaluation.
        "an evaluation": lambda: any((last + 1) % STEPS_PER_EPOCH == 0 for last in steps()[-1:]),
        "its end": (run / stage / "weights.json").exists,
    }[phase]


def main() -> None:
    rehearsal = Rehearsal(new_folder(__doc__), epochs=12)
    run, moments, saved = rehearsal.folder / "broken", _moments(), []
    with rehearsal.start(run, retries=len(moments)) as job:
        for number, (stage, phase) in enumerate(moments, 1):
            job.wait_until(_sign_of(phase, stage, job, run))
            time.sleep(random.uniform(0, _LATEST_SECONDS.get(phase, 0)))
            rank, process = random.choice(list(ranks_of(job.pid).items()))
            before = ranks_of(job.pid).values()
            process.kill()
            job.wait_for(f"(retry {number} of")
            job.wait_until(lambda: not any(worker.is_running() for worker in before))  # noqa: B023
            step = step_of(newest_checkpoint(run, stage)) if stage else 0
            if step and phase != "its end":
                saved.append(f"{stage}: resuming from step {step}\n")
            print(f"kill {number}: rank {rank}, {stage or 'before training'}, {phase}", flush=True)
        expect(job.wait() == 0, "the job finishes unattended", job.output)
    resumed = re.findall(r"\w+: resuming from step \d+\n", job.output)
    expect(resumed == saved, "each restart takes up the newest checkpoint", job.output)
    rehearsal.expect_unbroken(run)


if __name__ == "__main__":
    main()
