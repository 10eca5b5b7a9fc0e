"""No way of using a run reads weights whose bytes have changed."""

import json
import shutil

import pytest

import prectr as library


def overwrite(stage):
    """Change four bytes of a tensor, which leaves the file well formed."""
    (path,) = stage.glob("epoch-*/*.safetensors")
    content = bytearray(path.read_bytes())
    content[-40:-36] = bytes(byte ^ 1 for byte in content[-40:-36])
    path.write_bytes(content)


def overwrite_and_forget_digests(stage):
    overwrite(stage)
    manifest = stage / "weights.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"digests": {}}))


def delete(stage):
    next(stage.glob("epoch-*/*.safetensors")).unlink()


@pytest.mark.parametrize("damage", [overwrite, overwrite_and_forget_digests, delete])
def test_every_load_refuses_damaged_weights(refused, run, log, tmp_path, damage):
    copy = shutil.copytree(run, tmp_path / "run")
    damage(copy / "pretrain")
    damage(copy / "finetune")
    for number, command in enumerate(
        (
            ["predict", copy, log],
            ["export", copy],
            ["fit", log, "--init-from", copy],
            ["finetune", "--pretrained", copy],
        )
    ):
        assert ".safetensors is damaged" in refused(*command, "--out", tmp_path / str(number))
    assert not (tmp_path / "0").exists()
    assert ".safetensors is damaged" in refused("evaluate", copy)
    assert ".safetensors is damaged" in refused("evaluate", copy, log)
    with pytest.raises(library.UserError, match="safetensors is damaged"):
        library.load(copy)
