"""`prectr serve`: its scores over both protocols, its refusals and its metrics."""

import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tritonclient.http as triton
from support import SMALL
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import prectr as library
from prectr.benchmarks.serving.client import Client, Server, point
from prectr.launch.cli import main

LONG = 2**62
INFER = "/v2/models/ctr/infer"
SHARINGS = [
    (),
    ("user", "time", "item_history", "click_history", "tags"),
    ("item_history", "content"),
]


def draw(rows, seed, items=40):
    """Draw rows of every kind of field, with gaps. The users differ only in their last digit."""
    random, drawn = np.random.default_rng(seed), []

    def sometimes(value):
        return None if random.random() < 0.1 else value

    for _ in range(rows):
        user, length = int(random.integers(6)), random.integers(7)
        click = int(random.random() < 0.1 + user / 7)
        drawn.append(
            {
                "user": LONG + user,
                "item": int(random.integers(items)),
                "city": sometimes(str(random.choice(["Köln", "東京", "Lima", f"c{items}"]))),
                "time": f"2024-03-{random.integers(1, 29):02} {random.integers(24):02}:30:00",
                "price": sometimes(round(random.lognormal(), 3)),
                "tags": random.choice(list("abcde"), random.integers(4)).tolist(),
                "item_history": [sometimes(int(i)) for i in random.integers(items, size=length)],
                "click_history": random.integers(2, size=length).tolist(),
                "content": sometimes(random.normal(5, 2, 3).round(3).tolist()),
                "click": click,
                "buy": click * int(random.random() < 0.5),
            }
        )
    return drawn


def sharing(rows, names):
    """Give every row the values that the first full row has in these columns."""
    source = next(row for row in rows if all(row[name] for name in names))
    rows = [row | {name: source[name] for name in names} for row in rows]
    for row in rows:  # The lists of a history must stay equally long.
        row["click_history"] = [*row["click_history"], *[0] * 6][: len(row["item_history"])]
    return rows


ROWS = {names: sharing(draw(1100 if names else 300, seed=1, items=50), names) for names in SHARINGS}
GOOD = ROWS[SHARINGS[1]][0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a run, its export, and the scores that `prectr predict` gives ROWS."""
    folder = tmp_path_factory.mktemp("served")
    run, new = f"{folder}/run", [row for rows in ROWS.values() for row in rows]
    for name, rows in (("log", draw(1500, seed=0)), ("new", new)):
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
    settings = *SMALL, "pretrain.objective=none", "finetune.epochs=2", "data.columns.user=category"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prectr.launch.verbs._report", lambda _: None)
        fit = "fit", f"{folder}/log.parquet", "--label", "click,buy", "--out", run, *settings
        assert main(fit) == 0
    assert main(["export", run, "--out", f"{folder}/export", "--onnx"]) == 0
    assert main(["predict", run, f"{folder}/new.parquet", "--out", f"{folder}/scores.parquet"]) == 0
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    table, start, found = pq.read_table(folder / "scores.parquet"), 0, {}
    for names, rows in ROWS.items():
        part, start = table[start : start + len(rows)], start + len(rows)
        found[names] = {name: part[name].to_numpy() for name in table.column_names}
    return found


@pytest.fixture(scope="module")
def server(folder):
    point(folder / "current", folder / "run")
    with Server(folder / "current", "--workers", 2) as server:
        server.ready()
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def client(server):
    return Client(server.ready())


@pytest.fixture(scope="module", params=["run", "export"])
def served(request, server, folder):
    """The server has the run, which it traces, or the export, which ONNX Runtime scores."""
    client, start = Client(server.ready()), len(server.output)
    if (folder / "current").resolve().name != request.param:
        point(folder / "current", folder / request.param)
        server.wait_for("in place of", start)
    engine = {"run": "traced", "export": "onnx"}[request.param]
    assert client.metric("prectr_model_info", engine=engine) == 1
    return request.param


@pytest.mark.parametrize("names", SHARINGS, ids=" ".join)
def test_predict_gives_the_scores_of_the_command(served, client, expected, names):
    rows = ROWS[names]
    for count in (1, 2, 40, len(rows)):
        apart = [{k: v for k, v in row.items() if k not in names} for row in rows[:count]]
        shared = {name: rows[0][name] for name in names}
        for request in ({"rows": apart, "shared": shared}, {"rows": rows[:count]}):
            status, answer = client.post(request)
            assert status == 200, answer
            assert answer["model"].startswith(f"{served}-")
            found = {f"score_{label}": scores for label, scores in answer["labels"].items()}
            for name, scores in expected[names].items():
                given = found.get(name, answer["scores"])
                np.testing.assert_allclose(given, scores[:count], atol=1e-5, rtol=0)


def tensor_of(name, values):
    """Write a column as a client would: numbers as numbers, and lists padded with empty texts."""
    if name in ("user", "item"):
        return (
            np.array(values, np.int64)[:, None] if name == "item" else np.array(values, np.uint64)
        )
    if name == "price":
        return np.array(values, np.float32)
    if name == "content" and all(values):
        return np.array(values, np.float32)
    if name == "content":
        return np.array([json.dumps(value) if value else "" for value in values], object)
    if name in ("city", "time"):
        return np.array([value or "" for value in values], object)
    width = max(2, *map(len, values))
    lists = [[*map(json.dumps if "history" in name else str, v), *[""] * width] for v in values]
    return np.array([items[:width] for items in lists], object)


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize("names", SHARINGS, ids=" ".join)
def test_tritonclient_gets_the_same_scores(served, server, expected, names, binary):
    with triton.InferenceServerClient(f"127.0.0.1:{server.ready()}") as client:
        described = client.get_model_metadata("ctr")
        for count in (1, 200):
            inputs = []
            for name in (column["name"] for column in described["inputs"]):
                rows = ROWS[names][: 1 if name in names else count]
                array = tensor_of(name, [row[name] for row in rows])
                if not binary and name == "price":  # This client's JSON has no NaN.
                    array = np.array([str(row[name] or "") for row in rows], object)
                inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
                inputs[-1].set_data_from_numpy(array, binary)
            outputs = [triton.InferRequestedOutput(name, False) for name in expected[names]]
            result = client.infer(
                "ctr", inputs, outputs=None if binary else outputs, request_id="7"
            )
            assert result.get_response()["id"] == "7"
            assert [result.get_response()["model_version"]] == described["versions"]
            assert ("data" in result.get_output("score")) != binary
            for name, scores in expected[names].items():
                np.testing.assert_allclose(result.as_numpy(name), scores[:count], atol=1e-5, rtol=0)


def test_tritonclient_reads_health_metadata_and_errors(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.ready()}") as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        described = client.get_model_metadata("ctr")
        assert {"name": "content", "datatype": "FP32", "shape": [-1, 3]} in described["inputs"]
        assert [out["name"] for out in described["outputs"]] == [
            "score",
            "score_click",
            "score_buy",
        ]
        assert client.is_model_ready("ctr", described["versions"][0])
        assert not client.is_model_ready("ctr", "another")
        with pytest.raises(InferenceServerException, match='no column "user"'):
            client.infer("ctr", [])


def test_long_ids_keep_every_digit(client):
    users = [LONG + user for user in range(6)]
    assert len(set(map(float, users))) == 1
    for repeats, odd in ((1, []), (30, []), (30, [0.5]), (30, [2**70])):
        rows = [GOOD | {"user": user} for user in [*users * repeats, *odd]]
        scores = client.post({"rows": rows})[1]["scores"][:6]
        as_text = client.post({"rows": [GOOD | {"user": str(user)} for user in users]})[1]["scores"]
        assert np.diff(sorted(scores)).min() > 1e-4
        np.testing.assert_allclose(scores, as_text, atol=1e-6)


def test_a_value_that_was_kept_never_stands_for_another(client):
    def scores(*items):
        return client.post({"rows": [GOOD | {"item": item} for item in items]})[1]["scores"]

    one, unknown = scores("1", "no such item")
    assert abs(one - unknown) > 1e-4
    for item, score in ((True, unknown), (1.0, one), (1, one), (True, unknown), (1.5, unknown)):
        assert scores(item) == pytest.approx([score], abs=1e-6)
    many = scores(*range(40_000))  # These are more than a column keeps.
    assert [many[1], many[-1], *scores(1)] == pytest.approx([one, unknown, one], abs=1e-6)


def test_names_gaps_and_extra_columns_are_read_as_in_files(client):
    gap = {name: value for name, value in GOOD.items() if name != "city"}
    other = {f" {name.upper()}": value for name, value in GOOD.items()} | {"note": {"a": [1]}}
    rows = [GOOD | {"city": None}, gap, GOOD | {"city": float("nan")}, GOOD, other]
    scores = client.post({"rows": rows})[1]["scores"]
    np.testing.assert_allclose(scores, [scores[0]] * 3 + [scores[3]] * 2, atol=1e-6)
    assert client.post({"rows": [{}, {}], "shared": GOOD})[1]["scores"] == pytest.approx(scores[3:])
    assert client.post({"rows": []})[1]["scores"] == []
    assert client.ask("/predict", json.dumps({"rows": [GOOD]}).encode("utf-8-sig"))[0] == 200


def nested(depth):
    return json.loads("[" * depth + '"a"' + "]" * depth)


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("item", [1, 2], "has a list where one value belongs"),
        ("content", [1.0, 2.0], "not 3 finite numbers"),
        ("content", [1.0, 2.0, 1e300], "not 3 finite numbers"),
        ("tags", ["a"] * 4097, "The limit is 4,096"),
        ("tags", nested(17), "The limit is 16 levels"),
        ("city", "x" * 300_000, "The limit is 262,144"),
        ("city", "x" * 600_000, "512 KiB of JSON"),
        ("unused", [[]] * 200_000, "512 KiB of JSON"),
        ("click_history", [1] * 9, "form one history"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_value_is_refused_by_row_and_column(client, column, value, cause):
    for count, row in ((1, 0), (9, 4), (300, 271)):
        rows = [GOOD | {column: value} if i in (row, 299) else GOOD for i in range(count)]
        status, answer = client.post({"rows": rows})
        assert (status, answer["row"], answer["column"]) == (422, row, column)
        assert answer["error"].startswith(f"Row {row}: ")
        assert cause in answer["error"]
    status, answer = client.post({"rows": [{}, {}], "shared": GOOD | {column: value}})
    assert (status, answer["column"], "row" in answer) == (422, column, False)
    assert client.post({"rows": [GOOD | {"tags": nested(16)}]})[0] == 200


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not JSON"),
        (b'{"rows": [{"city": "\xff"}]}', 400, "not JSON"),
        (b'{"rows": [{"city": "\\ud800"}]}', 400, "not JSON"),
        (b'{"rows": [{"item": ' + b"1" * 5000 + b"}]}", 400, "out of range"),
        (b"[" * 100_000, 422, "nested too deeply"),
        ([GOOD], 422, "must be a JSON object"),
        ({"rows": GOOD}, 422, '"rows" must be a list'),
        ({"rows": [GOOD], "shared": []}, 422, '"shared" must be an object'),
        ({"rows": [GOOD], "share": {}}, 422, '"share" is not known'),
        ({"rows": [GOOD, 3]}, 422, "Row 1 must be an object"),
        ({"rows": [{"user": 1}]}, 422, 'no column "item"'),
        ({"rows": [GOOD, GOOD | {"ITEM": 1}]}, 422, 'Row 1: two columns are named "item"'),
        ({"rows": [{}, {"item": 1}], "shared": GOOD}, 422, 'Row 1: column "item" is also in'),
        ({"rows": [{}] * 50_001, "shared": GOOD}, 413, "The limit is 50,000"),
        ({"rows": [{}] * 5000, "shared": GOOD | {"tags": ["a"] * 4096}}, 413, "20,000,000"),
        (b'{"rows": [{"content": [' + b"0," * 5_000_000 + b"0]}]}", 413, "4,000,000"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_refused(client, folder, body, status, cause):
    found, answer = client.ask(
        "/predict", body if type(body) is bytes else json.dumps(body).encode()
    )
    assert found == status
    assert cause in json.loads(answer)["error"]
    assert str(folder) not in answer.decode()
    assert client.post({"rows": [GOOD]})[0] == 200


def inputs_with(**item):
    others = [name for name in GOOD if name not in ("item", "click", "buy")]
    tensors = [{"name": n, "shape": [1], "datatype": "BYTES", "data": [""]} for n in others]
    return {"inputs": [*tensors, {"name": "item", "shape": [2], "datatype": "INT32"} | item]}


@pytest.mark.parametrize(
    ("item", "binary", "status", "cause"),
    [
        ({"data": [1, 2]}, None, 200, "score_buy"),
        ({"data": [[1], [2]], "shape": [2, 1]}, None, 200, "score_buy"),
        ({"data": [1, 2, 3]}, None, 422, "3 elements, which do not fit INT32 of shape [2]"),
        ({"data": [1, "a"]}, None, 422, "Row 1: a value of column"),
        ({"data": [1, 2], "datatype": "INT128"}, None, 422, "datatype is wrong"),
        ({"data": [1, 2], "shape": [-2]}, None, 422, "shape.0 is wrong"),
        ({"data": [], "shape": [10**12, 0]}, None, 413, "The limit is 50,000"),
        ({"data": [], "shape": [0, 10**30]}, None, 413, "20,000,000"),
        ({"shape": [1, 200_000], "datatype": "INT8"}, bytes(200_000), 422, "limit is 131,072"),
        ({"data": [1, 2, 3, 4], "shape": [2, 2]}, None, 422, "Row 0: column"),
        ({"data": [1, 2], "name": "User"}, None, 422, "Two inputs"),
        ({}, None, 422, "needs a list"),
        ({"parameters": {"binary_data_size": 9}}, bytes(8), 400, "state 9 bytes"),
        ({}, bytes(7), 422, "7 bytes, which do not fit"),
        ({"datatype": "BYTES"}, struct.pack("<II", 0, 99), 422, "8 bytes, which do not fit"),
        ({"datatype": "BYTES"}, struct.pack("<IIB", 0, 1, 255), 422, "Row 1: a value"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_tensors_are_checked(client, item, binary, status, cause):
    sized = {"parameters": {"binary_data_size": len(binary)}} if binary else {}
    head = json.dumps(inputs_with(**sized | item)).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))} if binary else {}
    found, answer = client.ask(INFER, head + (binary or b""), headers)
    assert found == status
    assert cause in answer.decode()


def test_bodies_and_headers_have_limits(server, client):
    def begun(length):
        connection = Client(server.ready())
        connection.putrequest("POST", "/predict")
        connection.putheader("Content-Length", length)
        connection.endheaders()
        return connection

    assert begun((32 << 20) + 1).getresponse().status == 413  # No byte of the body has come.
    assert client.ask("/predict", (bytes(1 << 20) for _ in range(33)))[0] == 413
    assert client.ask("/predict", b"{}", {"Content-Encoding": "gzip"})[0] == 415
    assert client.ask(INFER, b"{}", {"Inference-Header-Content-Length": "3"})[0] == 400
    assert client.ask("/v2/") == (200, client.ask("/v2")[1])
    assert client.ask("/v2/repository/models/ctr/load", b"{}") == (404, b'{"error":"Not Found."}')
    with pytest.raises(ConnectionError):
        client.ask("/v2/health/ready", None, {"Filler": "x" * (32 << 20)})


def test_metrics_are_summed_over_the_workers(server, client):
    wanted = {
        "answered": ("prectr_requests_total", {"route": "predict", "status": "200"}),
        "errors": ("prectr_errors_total", {"route": "predict"}),
        "timed": ("prectr_request_duration_seconds_count", {"route": "predict"}),
        "rows": ("prectr_rows_total", {}),
        "low": ("prectr_score_bucket", {"label": "click", "le": "0.4"}),
        "sum": ("prectr_score_sum", {"label": "buy"}),
        "unknown": ("prectr_field_unknown_total", {"field": "item"}),
        "missing": ("prectr_field_missing_total", {"field": "price"}),
        "tags": ("prectr_field_values_total", {"field": "tags"}),
    }

    def read():
        return {key: client.metric(name, **labels) for key, (name, labels) in wanted.items()}

    rows = [{k: v for k, v in row.items() if k != "tags"} for row in ROWS[()][:60]]
    before = read()
    client.close()
    for worker in server.workers:  # The other one must then answer.
        worker.suspend()
        try:
            answer = Client(server.ready()).post({"rows": rows, "shared": {"tags": ["a", "b"]}})[1]
            Client(server.ready()).post({"rows": [1]})
            alone = Client(server.ready()).post({"rows": [GOOD | {"item": 1, "price": 1}]})[1]
        finally:
            worker.resume()
    clicks, buys = (answer["labels"][name] + alone["labels"][name] for name in ("click", "buy"))
    assert {key: count - before[key] for key, count in read().items()} == {
        "answered": 4,
        "errors": 2,
        "timed": 6,
        "rows": 122,
        "low": 2 * sum(score <= 0.4 for score in clicks),
        "sum": pytest.approx(2 * sum(buys)),
        "unknown": 2 * sum(row["item"] >= 40 for row in rows),
        "missing": 2 * sum(row["price"] is None for row in rows),
        "tags": 2 * (120 + len(GOOD["tags"])),
    }
    share = read()["unknown"] / client.metric("prectr_field_values_total", field="item")
    assert client.metric("prectr_field_unknown_ratio", field="item") == pytest.approx(share)
    assert 0.04 < client.metric("prectr_field_missing_validation_ratio", field="price") < 0.2


@pytest.mark.filterwarnings("ignore:rows")
@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [("price", "cheap", '"cheap" in column "price" is not a number'), ("time", "soon", "a time")],
)
def test_unreadable_cells_fare_as_in_python(server, client, folder, column, value, cause):
    model = library.load(folder / "run")
    counted = client.metric("prectr_skew_total", column=column, kind="unreadable")
    for count, row in ((1, 0), (9, 4), (300, 271), (9, 4)):
        rows = [GOOD | {column: value} if i in (row, 299) else GOOD for i in range(count)]
        status, answer = client.post({"rows": rows})
        assert status == 200
        np.testing.assert_allclose(answer["scores"], model.predict(rows), atol=1e-5)
        (warning,) = answer["warnings"]
        assert warning.startswith(f"Row {row}: ")
        assert cause in warning
    assert client.metric("prectr_skew_total", column=column, kind="unreadable") == counted + 4
    assert 1 <= server.output.count(value) <= len(server.workers)
    rows = [GOOD, *[GOOD | {column: value}] * 10]
    with pytest.raises(library.UserError, match="nor are most others"):
        model.predict(rows)
    status, answer = client.post({"rows": rows})
    assert (status, answer["row"], answer["column"]) == (422, 1, column)
    assert cause in answer["error"]
    status, answer = client.post({"rows": [{}] * 10, "shared": rows[-1]})
    assert (status, answer["column"], "row" in answer) == (422, column, False)


def test_a_changed_column_is_scored_logged_and_counted(server, client):
    rows = [row | {"price": 100 * (row["price"] or 1), "item": None} for row in ROWS[()]]

    def are_counted():
        assert client.post({"rows": rows})[0] == 200
        counts = (client.metric("prectr_skew_total", column=c, kind="changed") for c in names)
        return min(counts) > 2

    names = {"price": "has changed its unit", "item": "has gone empty"}
    server.wait_until(are_counted)
    for name, cause in names.items():
        assert 1 <= server.output.count(f'column "{name}" {cause}') <= len(server.workers)
    assert client.metric("prectr_skew_total", column="city", kind="changed") == 0


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize("gap", [None, float("nan")], ids=str)
def test_a_client_s_gaps_in_a_bytes_tensor_are_missing(server, client, binary, gap):
    names = [name for name in GOOD if name not in ("click", "buy") and "history" not in name]
    rows = [GOOD | {name: None} for name in names]
    inputs = []
    for name in (*names, "item_history", "click_history"):
        values = [json.dumps(row[name]) if type(row[name]) is list else row[name] for row in rows]
        array = np.array([gap if value is None else value for value in values], object)
        inputs.append(triton.InferInput(name, array.shape, "BYTES"))
        inputs[-1].set_data_from_numpy(array, binary)
    with triton.InferenceServerClient(f"127.0.0.1:{server.ready()}") as theirs:
        found = theirs.infer("ctr", inputs).as_numpy("score")
    np.testing.assert_allclose(found, client.post({"rows": rows})[1]["scores"], atol=1e-6)


def test_a_count_since_1970_is_a_time_whatever_its_digits_spell(client):
    times = (1704070800, "2024-01-01 01:00:00", 1704070799, "2024-01-01 00:59:59")
    answer = client.post({"rows": [GOOD | {"time": time} for time in times]})[1]
    assert "warnings" not in answer
    assert answer["scores"][::2] == pytest.approx(answer["scores"][1::2], abs=1e-6)


def test_a_large_request_is_scored_in_blocks_as_a_small_one_is(client, expected):
    rows = ROWS[()] * 30
    scores = client.post({"rows": rows})[1]["scores"]
    np.testing.assert_allclose(scores, np.tile(expected[()]["score"], 30), atol=1e-5)
    rows[8765] = rows[8765] | {"item": [1, 2]}
    assert client.post({"rows": rows})[1]["row"] == 8765


def test_the_requests_of_clients_that_left_are_not_scored(server, client):
    body = json.dumps({"rows": [{}] * 50_000, "shared": GOOD}).encode()

    def left():
        return client.metric("prectr_requests_total", status="499")

    before, rows = left(), client.metric("prectr_rows_total")
    for _ in range(4):
        leaving = Client(server.ready())
        leaving.request("POST", "/predict", body)
        leaving.close()
    server.wait_until(lambda: left() == before + 4)
    assert client.metric("prectr_rows_total") == rows
