"""Reading and mapping safetensors files, against the library that wrote them."""

import json
import os

import psutil
import pytest
import torch
from safetensors.torch import save_file

import prectr as library
from prectr.pipeline.checkpoint import tensor_files
from prectr.pipeline.checkpoint.tensor_files import (
    TYPES,
    StoredTensor,
    TensorIndex,
    mapped_tensors,
    read_rows,
)
from prectr.pipeline.errors import Damaged
from prectr.pipeline.serving import loading

TENSORS = {name: torch.arange(15).view(5, 3).to(dtype) for name, dtype in TYPES.items()}
TENSORS["empty"] = torch.zeros(0, 3)


def index_of(name):
    stored = StoredTensor(shape=TENSORS[name].shape, files={"file": (0, len(TENSORS[name]))})
    return TensorIndex(tensors={name: stored})


@pytest.mark.parametrize("first_read", [16, 1 << 16])
def test_every_type_is_read_and_mapped_as_it_was_saved(tmp_path, monkeypatch, first_read):
    monkeypatch.setattr(tensor_files, "_USUAL_HEADER", first_read)
    save_file(TENSORS, tmp_path / "file", metadata={"a": "b"})
    torch.testing.assert_close(mapped_tensors(str(tmp_path / "file")), TENSORS)
    for name, tensor in TENSORS.items():
        first, count = (1, 3) if len(tensor) else (0, 0)
        found = read_rows(str(tmp_path), index_of(name), name, first, count)
        torch.testing.assert_close(found, tensor[first : first + count])


@pytest.mark.parametrize("size", [0, 5, 40, -1])
def test_a_file_that_is_cut_short_is_damaged(tmp_path, size):
    path = tmp_path / "file"
    save_file({"F32": TENSORS["F32"]}, path)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(Damaged):
        mapped_tensors(str(path))
    with pytest.raises(Damaged):
        read_rows(str(tmp_path), index_of("F32"), "F32", 0, 5)


def test_a_file_larger_than_memory_is_mapped(tmp_path):
    rows = (psutil.virtual_memory().total + psutil.swap_memory().total) // 2
    entry = {"dtype": "F32", "shape": [rows], "data_offsets": [0, 4 * rows]}
    header = json.dumps({"rows": entry}).encode().ljust(120)
    with open(tmp_path / "file", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(4 * (rows - 1), os.SEEK_CUR)  # The hole takes no room on the disk.
        file.write(torch.tensor([1.5]).numpy().tobytes())
    assert mapped_tensors(str(tmp_path / "file"))["rows"][-2:].tolist() == [0, 1.5]
    (tmp_path / "file").unlink()


def test_a_run_larger_than_memory_is_not_called_damaged(run, monkeypatch):
    monkeypatch.setattr(loading, "usable_memory", lambda: 1024)
    with pytest.raises(library.UserError, match=r"the memory is 1.0 KiB. Use an export"):
        library.load(run)
