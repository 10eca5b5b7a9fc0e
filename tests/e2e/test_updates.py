"""`fit --init-from`."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import QUICK, fit, on_ranks, result, snapshot

import prectr as library
from prectr.pipeline.checkpoint.manifests import Weights
from prectr.pipeline.checkpoint.tensor_files import read_rows
from prectr.pipeline.config.loading import read_settings
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.jobs import train as jobs
from prectr.pipeline.training import table_growth

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def later(fresh_log, tmp_path_factory):
    """Half of its users are new, and it lacks the others' old rows."""
    rows, path = pd.read_csv(fresh_log, dtype=str), tmp_path_factory.mktemp("later") / "later.csv"
    rows.loc[rows["user"].astype(int) % 2 == 0, "user"] += "5x"
    is_dear = rows["price"].astype(float) > 20
    rows.assign(buy=(is_dear ^ (rows.index % 7 == 0)).astype(int)).to_csv(path, index=False)
    return path


def stored(run, stage="finetune"):
    weights = Weights.load(folder := str(run / stage))
    return {
        name: read_rows(folder, weights, name, 0, own.shape[0])
        for name, own in weights.tensors.items()
    }


def features(run):
    """For each field's table and for the shared one, a name for each row."""
    names = {
        f"f{field}": [
            (field, own)
            for own in (0, 1, *(vocabulary.values.to_pylist() or range(2, len(vocabulary.counts))))
        ]
        for field, vocabulary in enumerate(Encoder.load(str(run)).vocabularies)
    }
    return names | {"all": [name for own in names.values() for name in own]}


def update(context, later, old, out, overrides):
    table_growth._BLOCK_ROWS = 7
    given = read_settings(None, [*overrides, "data.drop=buy"])
    jobs.update({"train": [str(later)]}, given, str(old), str(out), context)


@pytest.mark.parametrize(
    ("ranks", "first", "second"),
    [
        (3, ["model.name=deepfm"], ["tables.sharding=row_wise"]),
        (2, ["tables.shared=true", "tables.optimizer=adamw"], ["tables.sharding=row_wise"]),
        (2, ["finetune.objective=cl4ctr", "data.hash.item=50"], []),
    ],
    ids=str,
)
def test_rows_and_optimizer_state_follow_their_values(
    context, log, later, tmp_path, ranks, first, second
):
    old, new = tmp_path / "old", tmp_path / "new"
    fit(context, {"train": log}, old, [*QUICK, "pretrain.objective=none", *first])
    on_ranks(ranks, update, later, old, new, ["finetune.epochs=0", *second])
    before, after, names = stored(old), stored(new), (features(old), features(new))
    assert len(names[1]["all"]) > len(names[0]["all"]) + 20
    assert set(before) == set(after)
    assert any(name.startswith("optimizer.backbone.tables") for name in before)
    for name, tensor in after.items():
        if name.startswith("side_inputs.") and not name.endswith(".weight"):
            continue  # These are renumbered, and the equal scores below vouch for them.
        table = next((own for own in name.split(".") if own in names[0]), None)
        if table and not name.endswith(".step"):
            places = [{own: i for i, own in enumerate(side[table])} for side in names]
            tensor = tensor[[places[1][own] for own in places[0]]]
        assert torch.equal(tensor, before[name]), name
    rows = pd.concat([pd.read_csv(own, dtype=str) for own in (log, later)])
    assert np.array_equal(library.load(old).predict(rows), library.load(new).predict(rows))


def test_rows_follow_their_values_past_evicted_ones(context, log, later, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    fit(context, {"train": log}, old, [*QUICK, "pretrain.objective=none", "tables.shared=true"])
    users = features(old)["f4"][2:]
    cap = f"data.max_vocabulary={len(users)}"
    on_ranks(2, update, later, old, new, ["finetune.epochs=0", "tables.sharding=row_wise", cap])
    evicted = {user for _, user in set(users) - set(features(new)["f4"])}
    assert len(evicted) > 10
    assert all(int(user) % 2 == 0 for user in evicted)
    rows = pd.concat([pd.read_csv(own, dtype=str) for own in (log, later)])
    masked = rows.assign(user=rows["user"].mask(rows["user"].isin(evicted), "0123456789"))
    assert np.array_equal(library.load(old).predict(masked), library.load(new).predict(rows))


def test_an_update_trains_on_and_leaves_the_rest(prectr, refused, run, later, tmp_path):
    untouched, new = snapshot(run), tmp_path / "new"
    command = "fit", later, "--init-from", run, "--out"
    assert "before the first step" in prectr(*command, new, *QUICK).err
    assert "already finished" in prectr(*command, new).err
    table = "backbone.tables.bags.embedding_bags.f4.weight"
    before, after = (
        dict(zip(features(own)["f4"][2:], stored(own)[table][2:], strict=True))
        for own in (run, new)
    )
    for (field, user), row in before.items():
        assert torch.equal(after[field, user], row) == (int(user) % 2 == 0)
    assert len({tuple(row.tolist()) for row in after.values()}) == len(after) > len(before)
    steps = [stored(own)["optimizer.objective.head.weight.step"].item() for own in (run, new)]
    assert steps[1] == steps[0] + 13 * result(new)["best_epoch"]
    prectr("fit", later, "--init-from", new, "--out", tmp_path / "third", "finetune.epochs=1")
    for more, cause in (
        ([run / "inside"], "never changed"),
        ([tmp_path / "x", "model.embedding_dim=8"], "fixes this setting: model.embedding_dim"),
        ([tmp_path / "x", "--label", "slot"], "one of the model's inputs"),
        ([tmp_path / "x", "--label", "buy", "finetune.epochs=0"], "a finished model of this label"),
        ([tmp_path / "x", "--init-from", tmp_path / "none"], "not a run folder"),
    ):
        assert cause in refused(*command, *more)
    assert snapshot(run) == untouched


def test_another_label_starts_from_the_pretrained_backbone(run, later, tmp_path):
    frozen = {"finetune": {"freeze": "interaction", "epochs": 1}}
    fitted = library.fit(later, label="buy", init_from=run, out=tmp_path, settings=frozen)
    assert fitted.test["rows"] == 200
    pretrained, new = stored(run, "pretrain"), stored(tmp_path)
    names = [name for name in new if name.startswith("backbone.interaction")]
    assert names
    assert all(torch.equal(new[name], pretrained[name]) for name in names)
