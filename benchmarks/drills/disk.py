"""Fill a job's disk and truncate its newest checkpoint. It needs root for a tmpfs."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from prectr.benchmarks.drills.rehearsal import (
    Rehearsal,
    expect,
    new_folder,
    newest_checkpoint,
    step_of,
)


def _drill(rehearsal: Rehearsal, disk: Path) -> None:
    run, ballast = disk / "run", disk / "ballast"
    with rehearsal.start(run, retries=3) as job:
        job.wait_for("pretrain  epoch 2")
        while job.running:  # This also fills the room that pruning frees.
            with suppress(OSError), ballast.open("ab") as file:
                file.write(bytes(shutil.disk_usage(disk).free))
            with suppress(subprocess.TimeoutExpired):
                job.wait(0.02)
    said = len(re.findall(r"No space left on device.*\. Make room", job.output)) == 1
    expect(said and "Traceback" not in job.output, "a full disk is one line", job.output)
    ballast.unlink()
    newest = newest_checkpoint(run, "pretrain")
    assert newest
    shard = max(newest.glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size // 2)
    with rehearsal.start(run) as job:
        expect(job.wait() == 0, "the same command finishes once there is room", job.output)
    resumed = f"resuming from step {step_of(newest) - 15}\n" in job.output
    expect(resumed, "a truncated checkpoint gives way to the one before", job.output)
    rehearsal.expect_unbroken(run)


def main() -> None:
    rehearsal = Rehearsal(new_folder(__doc__), epochs=3)
    disk = rehearsal.folder / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    try:
        _drill(rehearsal, disk)
    finally:
        subprocess.run(["umount", disk], check=True)


if __name__ == "__main__":
    main()
