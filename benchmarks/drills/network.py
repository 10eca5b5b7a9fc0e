"""Run a job on two hosts, cut the cable between them, and mend it. It needs root."""

import time
from contextlib import ExitStack

from torchx.specs import macros
from torchx.specs.finder import get_component

from prectr.benchmarks.drills.hosts import two_hosts
from prectr.benchmarks.drills.processes import Job
from prectr.benchmarks.drills.rehearsal import Rehearsal, expect, new_folder

_TIMEOUT = 10


def main() -> None:
    rehearsal = Rehearsal(new_folder(__doc__), epochs=3)
    run = rehearsal.folder / "broken"
    fit = get_component("prectr.fit").fn
    (role,) = fit(*rehearsal.arguments(run), j="2x1", cpu=1, timeout=_TIMEOUT).roles
    # As a scheduler does, start the component's command on each node.
    role = macros.Values(img_root="", app_id="drill", replica_id="", rank0_env="FIRST").apply(role)
    with two_hosts(rehearsal.folder) as hosts, ExitStack() as stack:
        env = role.env | {"FIRST": hosts[0].name}
        commands = (host.command(role.entrypoint, *role.args) for host in hosts)
        jobs = [stack.enter_context(Job(command, env)) for command in commands]

        def output() -> str:
            return "\n".join(job.output for job in jobs)

        for stage, outage in (("pretrain", 0), ("finetune", 3 * _TIMEOUT)):
            jobs[0].wait_until(lambda: f"{stage}  epoch 2" in output())  # noqa: B023
            seen, cut_at = [len(job.output) for job in jobs], time.monotonic()
            hosts[1].set_link("down")
            for job, start in zip(jobs, seen, strict=True):
                job.wait_for("prectr: ", start)
            waited = time.monotonic() - cut_at
            claim = f"with a timeout of {_TIMEOUT} s, both hosts notice the cut in {waited:.0f} s"
            expect(waited < _TIMEOUT + 5, claim, output())
            time.sleep(outage)
            hosts[1].set_link("up")
        expect([job.wait() for job in jobs] == [0, 0], "the job finishes unattended", output())
    expect(output().count("resuming from step") == 2, "it resumed after each cut", output())
    rehearsal.expect_unbroken(run)


if __name__ == "__main__":
    main()
