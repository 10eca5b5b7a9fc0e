"""The models and the requests that the measurements use. What the folder already has is kept."""

import json
import struct
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import torch
from safetensors.torch import load_file, save_file

from prectr.benchmarks.drills.processes import PRECTR
from prectr.modules.inference.backbone import MAIN
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.config.validation import make_config
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.vocabulary import Vocabulary
from prectr.pipeline.data.synth import synthesise
from prectr.pipeline.io import storage
from prectr.pipeline.serving import onnx
from prectr.pipeline.serving.export import ONNX, export
from prectr.pipeline.serving.loading import TENSORS, Export, load_network

Row = dict[str, Any]
SHARED = ("time", "user", "site", "country", "device")
"""The columns of `prectr synth` about the user and the moment. The others describe an item."""
GROWN = "site"
BRIEF = ("pretrain.objective=none", "finetune.epochs=1")


def log_in(folder: Path, rows: int = 20_000) -> Path:
    if not (log := folder / f"clicks-{rows}.csv").exists():
        folder.mkdir(parents=True, exist_ok=True)
        synthesise(str(log), rows, features=10_000, seed=0)
    return log


def rows_in(folder: Path, count: int = 5000) -> list[Row]:
    """Return rows from the same users and items as those of training."""
    options = pyarrow.csv.ConvertOptions(column_types={"time": "string"}, strings_can_be_null=True)
    table = pyarrow.csv.read_csv(log_in(folder, count), convert_options=options)
    rows: list[Row] = table.drop_columns("click").to_pylist()
    return rows


def with_shared(rows: list[Row]) -> tuple[Row, list[Row]]:
    """Return a request for the rows' items and the first row's user, and its rows written out."""
    shared = {name: rows[0][name] for name in SHARED if name in rows[0]}
    items = [{name: row[name] for name in row if name not in shared} for row in rows]
    return {"shared": shared, "rows": items}, [shared | item for item in items]


def trained(folder: Path, seed: int = 0) -> Path:
    """Return a run of the default model."""
    run = folder / f"run-{seed}"
    if not (run / "result.json").exists():
        arguments = log_in(folder), "--label", "click", "--out", run, f"seed={seed}", *BRIEF
        subprocess.run([*PRECTR, "fit", *map(str, arguments)], check=True, capture_output=True)
    return run


def exported(run: Path, with_onnx: bool) -> Path:
    out = run.with_name(f"{run.name}-{'onnx' if with_onnx else 'export'}")
    if not Export.is_in(str(out)):
        export(str(run), str(out), with_onnx=with_onnx, is_shared=False)
    return out


def grown(run: Path, features: int, with_onnx: bool = False) -> tuple[Path, pa.Array]:
    """Return an export with so many features, and the values of the field that got the new ones.

    The values and their random rows are added to a trained model, as training would take long.
    """
    source = str(exported(run, with_onnx=False))
    out = run.with_name(f"{run.name}-{features}{'-onnx' * with_onnx}")
    small = Encoder.load(source)
    field = [field.name for field in small.schema.fields].index(GROWN)
    old, count = small.vocabularies[field], features - small.schema.features
    digits = pc.utf8_lpad(pa.array(np.arange(count)).cast(pa.string()), 8, "0")
    added = pc.binary_join_element_wise(f"{GROWN}-x", digits, "").cast(pa.large_string())
    values = pa.concat_arrays([old.values, added])
    if Export.is_in(str(out)):
        return out, values
    vocabularies = list(small.vocabularies)
    vocabularies[field] = Vocabulary(values, np.r_[old.counts, np.ones(count, np.int32)])
    encoder = Encoder(small.columns, vocabularies, small.layouts, small.rows)
    encoder.save(str(out))
    tensors, name = load_file(Path(source, TENSORS)), state_names.inference_rows(MAIN)
    table, end = tensors[name], int(small.schema.offsets[field]) + len(old.counts)
    tensors[name] = torch.empty(features, table.shape[1]).uniform_(-0.01, 0.01)
    tensors[name][:end], tensors[name][end + count :] = table[:end], table[end:]
    save_file(tensors, out / TENSORS)
    changes = {
        "fingerprint": encoder.schema.fingerprint,
        "digest": storage.digest(f"{out}/{TENSORS}"),
    }
    manifest = Export.load(source).model_copy(update=changes)
    manifest.save(str(out))
    if with_onnx:
        network = load_network(str(out), make_config(manifest.settings), encoder.schema)
        graph = onnx.serialised(network, encoder.schema, str(out / TENSORS), _places(out / TENSORS))
        (out / ONNX).write_bytes(graph)
    return out, values


def _places(path: Path) -> dict[str, range]:
    """Return the bytes that each tensor takes in a safetensors file."""
    with open(path, "rb") as file:
        header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        first = file.tell()
    offsets = {name: entry["data_offsets"] for name, entry in header.items()}
    return {name: range(first + start, first + stop) for name, (start, stop) in offsets.items()}
