"""Start a Slurm cluster of two hosts, and run a job with `torchx run -s slurm`.

It needs root, and Debian's slurm-wlm, slurmdbd, mariadb-server and iproute2: torchx asks Slurm's
accounting for a job's state. The daemons run in the hosts' namespaces, and write only in OUT.
"""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

from prectr.benchmarks.drills.hosts import Host, two_hosts
from prectr.benchmarks.drills.processes import TORCHX, Job, ranks_of
from prectr.benchmarks.drills.rehearsal import Rehearsal, expect, new_folder

# Nothing outside the two hosts can reach them, so they need no authentication.
_CLUSTER = """
ClusterName=drill
SlurmctldHost=node0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1
SlurmdParameters=config_overrides
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=node0
NodeName=node[0-1] CPUs=1 RealMemory=4096
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_ACCOUNTING = """
AuthType=auth/none
DbdHost=node0
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def _start_cluster(stack: ExitStack, folder: Path, hosts: tuple[Host, Host]) -> None:
    folder.mkdir()
    # The plugin for cgroup v2 needs systemd. That for v1 does nothing until it is used.
    files = {"slurm": _CLUSTER, "slurmdbd": _ACCOUNTING, "cgroup": "CgroupPlugin=cgroup/v1\n"}
    for name, text in files.items():
        (folder / f"{name}.conf").touch(0o600)
        (folder / f"{name}.conf").write_text(text.format(folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

    def start(host: Host, ready: str, *command: str) -> None:
        stack.enter_context(Job(host.command(*command), cwd=folder)).wait_for(ready)

    database = "--no-defaults", "--user=root", f"--datadir={folder}/database"
    subprocess.run(["mariadb-install-db", *database], check=True, stdout=subprocess.DEVNULL)
    serving = "--skip-grant-tables", "--bind-address=127.0.0.1", f"--socket={folder}/socket"
    start(hosts[0], "ready for connections", "mariadbd", *database, *serving)
    start(hosts[0], "started", "slurmdbd", "-D")
    start(hosts[0], "Running as primary", "slurmctld", "-D")
    for host in hosts:
        (folder / host.name).mkdir()
        start(host, "started on", "slurmd", "-D")


def main() -> None:
    rehearsal = Rehearsal(new_folder(__doc__), epochs=3)
    folder, run = rehearsal.folder, rehearsal.folder / "run"
    with two_hosts(folder) as hosts, ExitStack() as stack:
        _start_cluster(stack, folder / "slurm", hosts)
        launch = [TORCHX, "run", "--wait", "-s", "slurm", "--workspace", "", "prectr.fit"]
        launch += ["-j", "2x1", "--cpu", "1", "--memMB", "4000", "--", *rehearsal.arguments(run)]
        with Job(hosts[0].command(*launch), cwd=folder) as job:

            def logs() -> str:
                return "".join(path.read_text() for path in sorted(folder.glob("slurm-*.err")))

            job.wait_until(lambda: "pretrain  epoch 2" in logs())
            (rank,) = ranks_of(*hosts[1].processes()).values()
            rank.kill()
            finished = job.wait() == 0 and "SUCCEEDED" in job.output
            expect(finished, "Slurm finishes a job on two nodes", job.output + logs())
    expect("resuming from step" in logs(), "a rank that was killed on node1 came back", logs())
    rehearsal.expect_unbroken(run)


if __name__ == "__main__":
    main()
