"""Finding prectr's files in a folder that it marked but that has no record, as 0.1.0 left them.

A name proves nothing. A file is adopted only if it lies where prectr writes one, and its content
shows that prectr wrote it.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w

from prectr.pipeline.config.keys import flatten
from prectr.pipeline.io import access, storage
from prectr.pipeline.io.record import Record

_STAGE, _SPLIT = "(pretrain|finetune|refit)", "(train|valid|test|unlabelled)"
_SEARCHED_FOLDERS = re.compile(f"{_STAGE}|{_SPLIT}|data|encoder|scores|tensorboard")
_MODEL_PARTS = ("backbone.", "objective.", "side_inputs.")
_LARGEST_TEXT, _LARGEST_HEADER = 1 << 28, 1 << 22


def adopt(record: Record) -> None:
    """Enter in the record each file of its folder that is provably prectr's."""
    folder = storage.join(record.folder, "")
    for path in _candidates(folder):
        name = path.removeprefix(folder)
        for pattern, is_proven in _PROOFS.items():
            if re.fullmatch(pattern, name) and _holds(is_proven, path):
                record.adopt(path, is_log=is_proven in (_is_metrics, _is_events))


def _candidates(folder: str) -> Iterator[str]:
    for name in storage.names_in(folder):
        path = storage.join(folder, name)
        yield from storage.files_under(path) if _SEARCHED_FOLDERS.fullmatch(name) else [path]


def _holds(is_proven: Callable[[str], bool], path: str) -> bool:
    try:
        return access.read_start(path, 1) is not None and is_proven(path)
    except (ValueError, KeyError, TypeError, AttributeError, OSError, pa.ArrowException):
        return False


def _bytes(path: str, count: int = _LARGEST_TEXT) -> bytes:
    found = access.read_start(path, count)
    return found[1] if found else b""


def _json(path: str) -> Any:
    return json.loads(_bytes(path))


def _beside(path: str, name: str) -> str:
    return storage.join(os.path.dirname(path), name)


def _json_with(*keys: str) -> Callable[[str], bool]:
    return lambda path: _json(path).keys() >= {"format_version", *keys}


def _parquet_with(key: bytes, *columns: str) -> Callable[[str], bool]:
    def is_proven(path: str) -> bool:
        with storage.open_binary(path) as file:
            schema = pq.read_schema(file)
        return key in schema.metadata and set(schema.names) >= set(columns)

    return is_proven


def _is_metrics(path: str) -> bool:
    *lines, unfinished = _bytes(path).split(b"\n")
    keys = {"stage", "step", "epoch", "loss", "rows_per_s"}
    is_cut_short = b'{"stage": "'.startswith(unfinished[:11])
    return is_cut_short and all(json.loads(line).keys() >= keys for line in lines)


def _is_events(path: str) -> bool:
    """Unlike TensorBoard's writers, prectr starts with an event that holds only the version."""
    return _bytes(path, 27)[12:] == b"\x1a\rbrain.Event:2"


def _generated_toml(text: str) -> dict[str, Any]:
    """Parse settings, and refuse those that have a comment or a layout of someone's choosing."""
    settings = tomllib.loads(text)
    if tomli_w.dumps(settings) != text:
        raise ValueError("The file was edited.")
    return flatten(settings)


def _is_settings(path: str) -> bool:
    stored = _json(_beside(path, "run.json"))["settings"]
    return _generated_toml(_bytes(path).decode()) == flatten(stored)


def _is_best(path: str) -> bool:
    heading, _, text = _bytes(path).decode().partition("\n")
    _generated_toml(text)
    return bool(re.fullmatch(r"# The best of \d+ trials, with a validation AUC of [\d.]+", heading))


def _tensors_named(*prefixes: str) -> Callable[[str], bool]:
    """Prove a safetensors file by its header, since a kill may come before its manifest."""

    def is_proven(path: str) -> bool:
        start = _bytes(path, _LARGEST_HEADER)
        header = json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])
        return bool(header) and all(name.startswith(prefixes) for name in header)

    return is_proven


def _is_exported_model(path: str) -> bool:
    if storage.exists(manifest := _beside(path, "export.json")):
        return bool(storage.digest(path) == _json(manifest)["digest"])
    return _tensors_named("tables.", "interaction.", "head.")(path)


def _is_exported_graph(path: str) -> bool:
    graph = _bytes(path)
    return b"model.safetensors" in graph and b"network.tables." in graph


_PROOFS: dict[str, Callable[[str], bool]] = {
    r"\.preparing|\.prectr-(run|study|export)": lambda path: not _bytes(path, 1),
    r"(data/)?prepared\.json": _json_with("fingerprint", "splits", "request"),
    rf"(data/)?{_SPLIT}/part-\d+\.parquet": _parquet_with(b"fingerprint", "f0", "label", "row"),
    r"(data/)?encoder/encoder\.json": _json_with("fingerprint", "columns", "sizes"),
    r"(data/)?encoder/vocabulary\.parquet": _parquet_with(b"fingerprint", "field", "id", "count"),
    r"(data/)?encoder/carryover\.parquet": _parquet_with(b"fingerprint", "field", "value", "age"),
    r"(data/)?held-out\.parquet": _parquet_with(b"whole", "column", "split", "number", "text"),
    rf"(data/|{_STAGE}/)?rows\.parquet": _parquet_with(b"chance", "key", "label", "state"),
    r"(data/)?late-values\.parquet": _parquet_with(b"format_version", "field", "bits"),
    r"run\.json": _json_with("settings", "inputs", "data", "versions"),
    r"settings\.toml": _is_settings,
    r"metrics\.jsonl": _is_metrics,
    rf"tensorboard/{_STAGE}/events\.out\.tfevents\.\d+": _is_events,
    rf"{_STAGE}/plan\.json": _json_with("ranks", "tables"),
    rf"{_STAGE}/weights\.json": _json_with("tensors", "digests", "fingerprint"),
    rf"{_STAGE}/checkpoints/step-\d+/checkpoint\.json": _json_with("digests", "step", "progress"),
    rf"{_STAGE}/(epoch|checkpoints/step)-\d+/rank-\d+-\d+\.safetensors": _tensors_named(
        *_MODEL_PARTS, *(f"optimizer.{part}" for part in _MODEL_PARTS), "statistics."
    ),
    r"finetune/calibration\.json|profile\.json": _json_with(),
    r"result\.json": _json_with("valid", "test", "best_epoch"),
    r"review\.json": _json_with("labels"),
    r"test-sample\.parquet": _parquet_with(b"format_version", "number", "logit", "rarity"),
    r"report\.json": lambda path: (
        _json_with("result", "settings")(path) or _json_with("seeds", "groups")(path)
    ),
    r"report\.html": lambda path: (
        re.search(rb"<title>(prectr run|Does pretraining pay\?) ", _bytes(path, 1024)) is not None
    ),
    r"study\.json": _json_with("inputs"),
    r"scores/[^/]+/score\.json": _json_with("run", "auc", "logloss"),
    r"trials\.json": _json_with("trials"),
    r"best\.toml": _is_best,
    r"export\.json": _json_with("settings", "fingerprint", "digest"),
    r"model\.safetensors": _is_exported_model,
    r"model\.onnx": _is_exported_graph,
}
