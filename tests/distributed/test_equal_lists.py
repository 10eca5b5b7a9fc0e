"""Rows with equal lists have them encoded once, which changes no loss and no score."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import QUICK, on_ranks, read_scores, settings, stage_of
from support.events import saved

import prectr as library
from prectr.launch.cli import main
from prectr.modules.seats import Seats
from prectr.modules.sequence_encoder import Windows
from prectr.pipeline.data.dataset import open_splits
from prectr.pipeline.training.trainer import Trainer

USERS = 6
EXACT = {"precision": "fp32", "model__dropout": 0, "model__batch_norm": False, "batch_size": 161}
EXACT |= {"model__name": "deepfm", "model__hidden": 8}
CASES = [
    ("click", {"tables__sharding": "row_wise"}),
    ("click", {"model__sequence_encoder": "hstu", "tables__shared": True}),
    ("click", {"model__sequence_encoder": "din"}),
    ("rfd", {}),
    ("mfp", {}),
]
WITH_DROPOUT = ("click", {"model__sequence_encoder": "bst", "model__dropout": 0.2})


def candidates():
    """Each pair of users has the same items with other clicks. No two rows have the same shops."""
    random = np.random.default_rng(0)
    items = [[f"i{n}" for n in random.integers(30, size=size)] for size in (0, 3, 7)]
    rows = []
    for user in random.integers(USERS, size=600):
        seen = items[user // 2]
        row = {"item": f"i{random.integers(30)}", "item_history": seen}
        row |= {"click": int(random.random() < user / USERS)}
        row |= {"click_history": [int(user % 2 or n % 2) for n in range(len(seen))]}
        shops = [f"s{n}" for n in random.integers(30, size=6)]
        rows.append(row | {"shop": shops[0], "shop_history": shops[1:]})
    return rows


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("lists") / "log.parquet", candidates())


@pytest.fixture(scope="module")
def rows(log):
    assert main(["prepare", str(log), "--label", "click", "--out", f"{log.parent}/data"]) == 0
    return open_splits(f"{log.parent}/data")["train"]


@pytest.fixture
def encoded(monkeypatch):
    """The number of lists that the encoders were given, by the lists' greatest length."""
    counts, of_lists = {7: [], 5: []}, Windows.of_lists

    def counted(items, *others):
        counts[items.shape[1]].append(len(items))
        return of_lists(items, *others)

    monkeypatch.setattr(Windows, "of_lists", counted)
    return counts


def losses_of(context, rows, cases, shares=True):
    found = []
    for objective, own in cases:
        stage = stage_of(objective)
        config = settings(**EXACT | own, **{f"{stage}__objective": objective})
        trainer = Trainer(config, stage, rows.schema, len(rows), context)
        batches = [*trainer.loader(rows).epoch(0), *trainer.loader(rows).epoch(1)]
        assert all(len(batch.seats) == 1 for batch in batches)
        given = batches if shares else [replace(batch, seats={}) for batch in batches]
        losses = torch.stack(list(trainer.train(iter(given))))
        found.append((context.all_reduce_sum(losses) / context.size).tolist())
    return found


def test_losses_are_those_of_a_list_for_each_row_on_any_number_of_ranks(rows, context):
    plain = losses_of(context, rows, [*CASES, WITH_DROPOUT], shares=False)
    np.testing.assert_allclose(losses_of(context, rows, [*CASES, WITH_DROPOUT]), plain, atol=2e-5)
    np.testing.assert_allclose(on_ranks(3, losses_of, rows, CASES)[0], plain[:-1], atol=1e-4)


@pytest.mark.parametrize("encoder", ["attention", "hstu", "bst"])
def test_training_and_files_encode_equal_lists_once(prectr, log, tmp_path, encoded, encoder):
    run, model = tmp_path / "run", ("model.name=deepfm", f"model.sequence_encoder={encoder}")
    quick = *QUICK, "pretrain.objective=none", "metrics.importance_rows=0"
    prectr("fit", log, "--label", "click", "--out", run, *quick, *model)
    prectr("predict", run, log, "--out", tmp_path / "scores.csv")
    lists = [own for own, shops in zip(encoded[7], encoded[5], strict=True) if shops > 50]
    assert len(lists) > 8
    assert max(lists) < 3 * USERS
    scorer = library.load(run)
    alone = [scorer.predict([row])[0] for row in candidates()[::10]]
    np.testing.assert_allclose(read_scores(tmp_path / "scores.csv")[::10], alone, atol=1e-6)


def test_values_that_occur_once_do_not_keep_training_from_sharing(prectr, tmp_path, encoded):
    rows = candidates()
    tags = np.random.default_rng(0).integers(len(rows), size=len(rows))
    tagged = [row | {"tag": f"tag-{tag}"} for row, tag in zip(rows, tags, strict=True)]
    log = saved(tmp_path / "log.parquet", tagged)
    quick = *QUICK, "pretrain.objective=none", "metrics.importance_rows=0"
    prectr("fit", log, "--label", "click", "--out", tmp_path / "run", *quick)
    assert open_splits(str(tmp_path / "run" / "data"))["train"].schema.fields[-1].has_rare
    lists = [own for own, shops in zip(encoded[7], encoded[5], strict=True) if shops > 50]
    assert len(lists) > 8
    assert max(lists) < 3 * USERS


@pytest.mark.parametrize("seed", range(5))
def test_only_equal_lists_share_a_window(seed):
    random = np.random.default_rng(seed)
    kinds = [[1, 2, 3], [2, 1, 3], [3, 3], [0, 3, 3], [3]]  # Four have one sum and one last item.
    lists = [kinds[n] for n in random.choice(5, 200, p=random.dirichlet(np.ones(5)))]
    seats = Seats.of_equal([(np.concatenate(lists), np.array(list(map(len, lists))))])
    assert seats.rows.flatten()[seats.places].tolist() == list(range(200))
    assert all(lists[row] == lists[window[0]] for window in seats.rows for row in window)
    assert Seats.of_equal([(np.arange(200), np.ones(200, np.int64))]) is None
