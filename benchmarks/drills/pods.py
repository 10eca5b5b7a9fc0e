"""Run the two pods of a Kubernetes dry run in network namespaces. It needs root.

A pod's bare host name resolves only in that pod, and there is no default route.
"""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from prectr.benchmarks.drills.hosts import Host, two_hosts
from prectr.benchmarks.drills.processes import TORCHX, Job, ranks_of
from prectr.benchmarks.drills.rehearsal import Rehearsal, expect, new_folder

_SERVICE = ".drill"


def _containers(verb: str, arguments: Sequence[object]) -> list[dict[str, Any]]:
    scheduler = ["-s", "kubernetes", "-cfg", "queue=default", "--workspace", ""]
    job = [f"prectr.{verb}", "-j", "2x1", "--cpu", "1", "--image", "prectr", "--", *arguments]
    command = map(str, [TORCHX, "run", "--dryrun", *scheduler, *job])
    # Without a cluster's address, a dry run contacts nothing.
    env = os.environ | {"KUBECONFIG": os.devnull}
    printed = subprocess.run(list(command), env=env, capture_output=True, text=True, check=True)
    request = yaml.safe_load(printed.stdout.partition("=== SCHEDULER REQUEST ===\n")[2])
    return [task["template"]["spec"]["containers"][0] for task in request["spec"]["tasks"]]


@contextmanager
def _pods(hosts: Sequence[Host], verb: str, *arguments: object) -> Iterator[list[Job]]:
    """Start each container's command with its variables, the image's PATH and Volcano's one."""
    added = {"PATH": f"{TORCHX.parent}:/usr/bin:/bin"}
    added[f"VC_{verb.upper()}_0_HOSTS"] = hosts[0].name + _SERVICE
    added["PYTHONPATH"] = str(Path(__file__).parents[3])
    with ExitStack() as stack:
        jobs = []
        for host, container in zip(hosts, _containers(verb, arguments), strict=True):
            env = added | {entry["name"]: entry["value"] for entry in container["env"]}
            clean = ["env", "-i", *(f"{name}={value}" for name, value in env.items())]
            jobs.append(stack.enter_context(Job(host.command(*clean, *container["command"]))))
        yield jobs


def _output(jobs: Sequence[Job]) -> str:
    return "\n".join(job.output for job in jobs)


def main() -> None:
    rehearsal = Rehearsal(new_folder(__doc__), epochs=3)
    run = rehearsal.folder / "run"
    with two_hosts(rehearsal.folder, _SERVICE) as hosts:
        with _pods(hosts, "doctor", rehearsal.folder) as jobs:
            passed = [job.wait() for job in jobs] == [0, 0] and "All 2 hosts" in _output(jobs)
            expect(passed, "doctor passes on both pods", _output(jobs))
        with _pods(hosts, "fit", *rehearsal.arguments(run)) as jobs:
            jobs[0].wait_until(lambda: "pretrain  epoch 2" in _output(jobs))
            (rank,) = ranks_of(jobs[1].pid).values()
            rank.kill()
            expect([job.wait() for job in jobs] == [0, 0], "both pods finish", _output(jobs))
    expect("resuming from step" in _output(jobs), "they met again after a kill", _output(jobs))
    rehearsal.expect_unbroken(run)


if __name__ == "__main__":
    main()
