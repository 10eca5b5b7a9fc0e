"""`prectr serve` as a process: its start, its swaps, its overload and its end."""

import json
import os
import shutil
import signal
import socket
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pyarrow.csv
import pytest
from support import ROOT, read_scores

from prectr.benchmarks.drills.processes import PRECTR
from prectr.benchmarks.serving import load
from prectr.benchmarks.serving.client import Client, Server, point

STORED = ROOT / "tests" / "stored" / "1"
SMALL_LIMITS = """
import sys

sys.modules.update(torchrec=None, fbgemm_gpu=None)  # Importing either now raises.
sys.modules["prectr.pipeline.training"] = None
from prectr.launch.cli import main
from prectr.pipeline.serving.server import limits

limits.MAX_WAITING, limits.MAX_WAITING_BYTES, limits.BODY_SECONDS = 3, 1 << 20, 5
limits.HEAD_SECONDS = 2
sys.exit(main())
"""


@pytest.fixture(scope="module")
def rows():
    options = pyarrow.csv.ConvertOptions(column_types={"time": "string"})
    return pyarrow.csv.read_csv(STORED / "clicks.csv", convert_options=options).to_pylist()[:150]


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    link = tmp_path_factory.mktemp("models") / "current"
    point(link, STORED / "run")
    return link


@pytest.fixture(scope="module")
def server(link):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prectr.benchmarks.serving.client.PRECTR", (PRECTR[0], "-c", SMALL_LIMITS))
        server = Server(link, cwd=STORED / "custom")
    with server:
        server.ready()
        yield server


def swap(server, link, target, outcome="in place of"):
    start = len(server.output)
    point(link, target)
    server.wait_for(outcome, start)
    return server.output[start:]


def assert_scores(server, rows, folder, scores):
    status, answer = Client(server.ready()).post({"rows": rows})
    assert status == 200
    assert answer.keys() == {"scores", "model"}
    assert answer["model"].startswith(f"{folder}-")
    np.testing.assert_allclose(
        answer["scores"], read_scores(scores)[: len(rows)], atol=1e-5, rtol=0
    )


def begun(server, body, sent):
    """Return a connection whose request the server has admitted, with a part of its body."""
    client = Client(server.ready())
    client.putrequest("POST", "/predict")
    client.putheader("Content-Length", len(body))
    client.putheader("Expect", "100-continue")
    client.endheaders()
    assert client.sock.recv(100).startswith(b"HTTP/1.1 100")
    client.send(body[:sent])
    return client


def test_it_listens_on_loopback_alone(server):
    sockets = psutil.Process(server.pid).net_connections()
    assert [found.laddr.ip for found in sockets] == ["127.0.0.1"]


def test_models_of_the_release_are_served_in_turn(server, link, rows):
    for folder in ("export", "dlrm/run", "custom/run", "run"):
        swap(server, link, STORED / folder)
        scores = (STORED / folder).parent / "scores.csv"
        for count in (1, len(rows)):
            assert_scores(server, rows[:count], folder.rpartition("/")[2], scores)
    (worker,) = server.workers
    files = {mapped.path for mapped in worker.memory_maps() if ".safetensors" in mapped.path}
    assert len(files) == 1, "An earlier model is still in memory."


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def test_damaged_models_are_refused_until_they_are_whole(server, link, rows, tmp_path):
    swap(server, link, shutil.copytree(STORED / "export", tmp_path / "good"))
    refused = Client(server.ready()).metric("prectr_model_swaps_total", outcome="refused")
    for name in ("model.safetensors", "model.onnx", "encoder/vocabulary.parquet"):
        copy = shutil.copytree(STORED / "export", tmp_path / name.replace("/", "-"))
        cut(copy / name)
        assert f"{copy / name} is damaged" in swap(server, link, copy, "is refused")
    assert "--allow-import" in swap(server, link, STORED / "custom" / "export", "is refused")
    assert "no finished finetune" in swap(server, link, STORED / "unfinished", "is refused")
    half = shutil.copytree(STORED / "export", tmp_path / "half")
    (half / "export.json").unlink()
    assert "not a run folder or an export" in swap(server, link, half, "is refused")
    (tmp_path / "good" / "model.safetensors").write_bytes(b"")  # The model in use has a copy.
    assert_scores(server, rows, "good", STORED / "scores.csv")
    client, start = Client(server.ready()), len(server.output)
    assert client.metric("prectr_model_swaps_total", outcome="refused") == refused + 6
    shutil.copy(STORED / "export" / "export.json", half)
    server.wait_for("in place of", start)
    assert_scores(server, rows, "half", STORED / "scores.csv")


def test_too_many_waiting_requests_are_turned_away(server, rows):
    body, client = json.dumps({"rows": rows[:2]}).encode(), Client(server.ready())
    stalled, leaving, slow = (begun(server, body, 10) for _ in range(3))
    assert client.ask("/predict", body)[0] == 503
    assert client.ask("/v2/health/ready")[0] == 200
    leaving.close()
    slow.send(body[10:])
    assert slow.getresponse().status == 200
    assert client.ask("/predict", body + b" " * (1 << 20))[0] == 503
    assert stalled.getresponse().status == 408
    assert client.ask("/predict", body)[0] == 200
    assert client.metric("prectr_requests_total", status="499") == 1


def test_a_dead_worker_is_replaced(server, rows):
    counted = Client(server.ready()).metric("prectr_rows_total")
    server.workers[0].kill()
    server.wait_for("is replaced")
    client = Client(server.ready())
    assert client.post({"rows": rows[:3]})[0] == 200
    assert client.metric("prectr_rows_total") == counted + 3
    assert client.metric("prectr_worker_restarts_total") == 1


def test_clients_that_stall_before_their_request_is_whole_are_dropped(server):
    health = b"GET /v2/health/live HTTP/1.1\r\nHost: a\r\n\r\n"
    with ExitStack() as stack:
        clients = []
        for first, then in ((b"", b""), (b"", b"POST /pre"), (health, b"GET"), (health, b"\r\n")):
            client = socket.create_connection(("127.0.0.1", server.ready()), timeout=20)
            clients.append(stack.enter_context(client))
            client.sendall(first)
            while first and not client.recv(1000).endswith(b"}"):
                pass
            client.sendall(then)
        for client in clients:
            with suppress(ConnectionResetError):
                assert client.recv(1000) == b""


def test_it_recovers_from_the_loss_of_its_copy_or_else_exits(rows, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    model = shutil.copytree(STORED / "export", tmp_path / "export")
    with Server(model, env={"TMPDIR": str(scratch)}) as server:

        def clean_and_kill():
            server.ready()
            shutil.rmtree(*scratch.glob("prectr-*"))
            server.workers[0].kill()

        clean_and_kill()
        server.wait_for("is replaced")
        assert_scores(server, rows, "export", STORED / "scores.csv")
        shutil.rmtree(model)
        clean_and_kill()
        assert server.wait() == 2
        assert "Traceback" not in server.output


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_finishes_the_requests_in_flight(rows, tmp_path):
    body, custom = json.dumps({"rows": rows}).encode(), STORED / "custom"
    env = {"TMPDIR": str(tmp_path)}
    with Server(custom / "export", "--allow-import", cwd=custom, env=env) as server:
        client, port, workers = begun(server, body, 10), server.ready(), server.workers
        assert list(tmp_path.glob("prectr-*"))
        os.kill(server.pid, signal.SIGTERM)
        server.wait_until(lambda: is_closed(port))
        client.send(body[10:])
        scores = json.load(client.getresponse())["scores"]
        np.testing.assert_allclose(scores, read_scores(custom / "scores.csv")[:150], atol=1e-5)
        assert server.wait() == 0
    assert not any(worker.is_running() for worker in workers)
    assert not list(tmp_path.glob("prectr-*"))


@pytest.mark.filterwarnings("ignore:rows")
def test_no_request_fails_or_mixes_models_while_they_swap(rows):
    first, second = STORED / "dcn" / "run", STORED / "export"
    answers, _ = load.under_load(rows * 3, first, second, requests=300, clients=4)
    assert answers.keys() == {"run", "export", "refused"}


def test_a_start_that_cannot_work_is_one_line(refused, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refused("serve", STORED / "run", "--port", taken.getsockname()[1])
    assert "0-65535" in refused("serve", STORED / "run", "--port", 70_000)
    assert "at most 256" in refused("serve", STORED / "run", "--workers", 257)
    with Server(tmp_path) as server:
        assert server.wait() == 2
        assert server.output == f"prectr: {tmp_path} is not a run folder or an export.\n"
