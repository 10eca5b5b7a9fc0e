"""What torchx starts on each node: torch's elastic agent, which restarts all but a user's mistake.

Usage: python -m prectr.launch.agent FLAGS... -- VERB ARGUMENTS...
"""

import argparse
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import api as rendezvous
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from prectr.launch import cli, doctor
from prectr.pipeline.distributed.addresses import exchange_addresses
from prectr.pipeline.distributed.group import GRACE_SECONDS, TIMEOUT, peer_timeout
from prectr.pipeline.errors import ERROR_FILE, Interruption, UserError, report

_WITHOUT_TORCHREC = ("prepare", "synth", "predict", "embed", "export", "history")
HEALTHY_SECONDS = 3600
"""Ranks that ran this long get their retries back, since a job of days meets many faults."""


def _parse(flags: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--job", required=True)
    parser.add_argument("--endpoint", required=True, help="HOST:PORT of the first node")
    parser.add_argument("--nodes", type=int, nargs=2, required=True, metavar=("MIN", "MAX"))
    parser.add_argument("--ranks", type=int, required=True, help="on this node")
    parser.add_argument("--retries", type=int, required=True)
    parser.add_argument("--timeout")
    parser.add_argument("--grace", type=int, default=GRACE_SECONDS)
    return parser.parse_args(flags)


class _Agent(LocalElasticAgent):
    def __init__(self, spec: WorkerSpec, logs: str, flags: argparse.Namespace) -> None:
        super().__init__(spec, DefaultLogsSpecs(logs))
        self.started_at: float | None = None
        self._flags = flags

    def run(self, role: str = "default") -> RunResult:
        meeting: Any = self._worker_group.spec.rdzv_handler
        try:
            result: RunResult = super().run(role)
            return result
        finally:
            # A handler that is dropped during a heartbeat makes that thread join itself, with a
            # traceback. Its public shutdown() would close the job to nodes that come back.
            meeting._stop_heartbeats()

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        super()._rendezvous(worker_group)
        # torch would send the ranks to a host name, which other nodes may not resolve.
        group: Any = worker_group
        host, _ = parse_rendezvous_endpoint(self._flags.endpoint, default_port=0)
        nodes = exchange_addresses(group.store, group.group_rank, group.group_world_size, host)
        group.master_addr = nodes[0]

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        """Give the ranks the grace period to save, less a second in which to report a miss."""
        if self._pcontext:
            deadline = time.monotonic() + self._flags.grace - 1
            self._pcontext.close(death_sig, self._flags.grace - 1)
            if time.monotonic() > deadline:
                report(
                    Interruption(
                        f"The ranks did not stop within --grace, {self._flags.grace} s, and were"
                        " killed. The newest checkpoint that was complete is whole."
                    )
                )
        super()._shutdown(death_sig)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self.started_at = time.monotonic()
        workers: dict[int, Any] = super()._start_workers(worker_group)
        return workers

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result: RunResult = super()._monitor_workers(worker_group)
        if not result.is_failed():
            return result
        retries = worker_group.spec.max_restarts
        if _mistake():
            self._remaining_restarts = 0
        elif self.started_at and time.monotonic() - self.started_at > HEALTHY_SECONDS:
            self._remaining_restarts = retries
        if self._remaining_restarts:
            retry = f"retry {retries - self._remaining_restarts + 1} of {retries}"
            report(Interruption(f"{_cause(result)}. Starting again ({retry})."))
        return result


def _mistake() -> str:
    """Return the first user's error that a rank has reported, or an empty string."""
    with open(os.environ[ERROR_FILE], encoding="utf-8") as file:
        return file.readline()


def _cause(result: RunResult) -> str:
    """Describe the failure that ended the ranks."""
    if not result.failures:
        return "A rank is stuck in the kernel"
    # Ranks that the agent stopped, or that lost a peer, are not the cause.
    rank, failure = max(
        result.failures.items(), key=lambda entry: entry[1].exitcode not in (1, -signal.SIGTERM)
    )
    if failure.exitcode < 0:
        return f"Rank {rank} was killed by {failure.signal_name()}"
    return f"Rank {rank} exited with status {failure.exitcode}"


def _new_agent(flags: argparse.Namespace, command: Sequence[str], logs: str) -> _Agent:
    name = socket.gethostname()  # It only tells the nodes apart, and need not resolve.
    meeting = rendezvous.RendezvousParameters(
        backend="c10d",
        endpoint=flags.endpoint,
        run_id=flags.job,
        min_nodes=flags.nodes[0],
        max_nodes=flags.nodes[1],
        local_addr=name,
        join_timeout=_patience(),
        read_timeout=int(max(peer_timeout(), 10)),
    )
    spec = WorkerSpec(
        role="",
        local_world_size=flags.ranks,
        entrypoint=sys.executable,
        # The agent expands $macros in a worker's arguments.
        args=("-u", "-m", "prectr.launch.worker", *(word.replace("$", "$$") for word in command)),
        rdzv_handler=get_rendezvous_handler(meeting),
        max_restarts=flags.retries,
        local_addr=name,
    )
    return _Agent(spec, logs, flags)


def _patience() -> int:
    """Return the seconds for which a node waits for the others to come, or to come back."""
    return int(max(5 * peer_timeout(), 60))


def _launch(flags: argparse.Namespace, command: Sequence[str], logs: str) -> int:
    deadline = time.monotonic() + _patience()
    while True:
        agent = None
        try:
            agent = _new_agent(flags, command, logs)
            result = agent.run()
            break
        except (rendezvous.RendezvousTimeoutError, rendezvous.RendezvousClosedError) as error:
            raise _not_met(flags) from error
        except (rendezvous.RendezvousError, DistError, Interruption) as error:
            if _mistake():  # The first node met the same mistake, and has gone.
                return 2
            if agent and agent.started_at:
                report(Interruption(f"Lost the first node, {flags.endpoint}. Waiting for it."))
                deadline = time.monotonic() + _patience()
            if time.monotonic() > deadline:
                raise _not_met(flags) from error
            time.sleep(1)
    # The result is None if the job had enough nodes without this one.
    if result is None or not result.is_failed():
        return 0
    if _mistake():
        return 2
    raise Interruption(f"{_cause(result)}, and no retry is left. The same command goes on.")


def _not_met(flags: argparse.Namespace) -> Interruption:
    return Interruption(
        f"The job's {flags.nodes[0]} nodes did not meet at {flags.endpoint} within {_patience()} s."
        " Check that all are running, and can reach that port."
    )


def main(argv: Sequence[str]) -> int:
    split = argv.index("--")
    flags, command = _parse(argv[:split]), argv[split + 1 :]
    if flags.timeout:
        os.environ[TIMEOUT] = flags.timeout
    # Restarted ranks would find the keys of the dead ones in the agent's store.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    logging.disable(logging.ERROR)  # The agent logs at length what is reported here in a line.
    try:
        if cli.parse(command).verb not in _WITHOUT_TORCHREC:
            doctor.require(load=False)
        with tempfile.TemporaryDirectory(prefix="prectr-") as folder:
            os.environ[ERROR_FILE] = os.path.join(folder, "errors")
            open(os.environ[ERROR_FILE], "x").close()
            try:
                status = _launch(flags, command, folder)
                print(_mistake(), end="", file=sys.stderr)
            finally:
                del os.environ[ERROR_FILE]
    except UserError as error:
        return report(error)
    except SignalException as stop:
        return 128 + stop.sigval
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
