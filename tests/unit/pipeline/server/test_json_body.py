"""A body that is parsed in pieces reads as the standard library reads it whole."""

import json
import random

import pytest

from prectr.pipeline.serving.server import json_body
from prectr.pipeline.serving.server.limits import Refusal

TEXTS = ("", "a", '"', "\\", '\\"', "],{", '",', "é", "\\\\")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(json_body, "MAX_VALUE_BYTES", 96)


def body(draw):
    def value():
        return draw.choice([None, 2**70, -0.5, [], {}, [[1], {"]": 2}], *TEXTS])

    def row():
        return {draw.choice(TEXTS) + str(n): value() for n in range(draw.randrange(12))}

    content = {
        "rows": [row() for _ in range(draw.randrange(9))],
        "shared": row(),
        "inputs": [{"name": "a", "data": [value() for _ in range(draw.randrange(40))]}],
    }
    text = json.dumps(content, separators=draw.choice([(",", ":"), (" ,\n", " : ")]))
    return f" {text}\n".encode()


def test_it_accepts_and_refuses_what_the_library_does():
    draw, refused = random.Random(0), 0
    for _ in range(150):
        whole = body(draw)
        assert json_body.JsonBody().parse(whole) == json.loads(whole)
        for _ in range(8):
            at = draw.randrange(len(whole))
            broken = whole[:at] + draw.choice([b"", b",", b"]", b"}", b'"']) + whole[at + 1 :]
            try:
                expected = json.loads(broken)
            except ValueError:
                with pytest.raises(Refusal):
                    json_body.JsonBody().parse(broken)
                refused += 1
            else:
                if expected.keys() != {"rows", "shared", "inputs"} or b'"data"' not in broken:
                    continue  # Nothing else may be large.
                assert json_body.JsonBody().parse(broken) == expected
    assert refused > 500


def test_an_oversized_cell_is_named_and_never_parsed(monkeypatch):
    parsed = []
    monkeypatch.setattr(json_body, "_parsed", lambda text: parsed.append(text) or json.loads(text))
    rows = [{"a": 1}] * 30 + [{"a": 1, "b": [7] * 100}]
    with pytest.raises(Refusal) as caught:
        json_body.JsonBody().parse(json.dumps({"rows": rows}).encode())
    assert (caught.value.content["row"], caught.value.content["column"]) == (30, "b")
    assert b"7" not in b"".join(parsed)
