"""Target statistics and ranks, against dictionaries and loops."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import make_rows, schema_of
from support.statistics import added, by_loops, first_tallies, inputs

from prectr.modules.schema import UNKNOWN
from prectr.modules.side_inputs.key_index import KeyIndex, index_of
from prectr.modules.side_inputs.layer import SideInputs
from prectr.modules.side_inputs.ranks import LEVELS
from prectr.modules.side_inputs.statistics import FOLDS, TargetStatistics
from prectr.modules.side_inputs.tally_table import packed
from prectr.pipeline.training.side_inputs import keys, levels, tallies
from prectr.pipeline.training.side_inputs.crosses import choose_crosses
from prectr.pipeline.training.side_inputs.folds import Folds, choose_folds
from prectr.pipeline.training.side_inputs.sample import CountedRows, RowSample

SIZES = (4, 9, 30)
SCHEMA = schema_of(*map(np.ones, SIZES))


def drawn(rows, seed=0, labels=1):
    """Clicks follow the parity of the first two fields' sum. A fifth of the labels are missing."""
    random = np.random.default_rng(seed)
    ids = np.stack([random.integers(size, size=rows) for size in SIZES]).astype(np.int32)
    weights = random.uniform(0.5, 1.5, (labels, rows)) * (random.random((labels, rows)) > 0.2)
    clicked = random.random((labels, rows)) < 0.1 + 0.7 * ((ids[0] + ids[1]) % 2)
    return RowSample(ids, weights * clicked, weights)


@pytest.mark.parametrize("in_training", [True, False])
def test_statistics_equal_their_formula(in_training):
    sample = drawn(300, labels=2)
    state = first_tallies(sample, SCHEMA)
    found = inputs(state, sample.ids, torch.arange(300) if in_training else None)
    found[:, 4:] += state["centres"][:, :, None]
    assert [0, 1] in state["crosses"].tolist()
    for number, cross in enumerate(state["crosses"].tolist()):
        for row in range(0, 300, 23):
            seen = [n for n in range(300) if not in_training or n % FOLDS != row % FOLDS]
            for label in (0, 1):
                expected = by_loops(sample, cross, row, label, seen)
                assert found[number, label::2, row].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_row_s_label_never_reaches_its_own_statistics():
    sample, numbers = drawn(300), torch.arange(300)
    before = inputs(first_tallies(sample, SCHEMA), sample.ids, numbers)
    for row in np.flatnonzero(sample.weights[0])[:5]:
        flipped = sample.clicks.copy()
        flipped[0, row] = sample.weights[0, row] - flipped[0, row]
        state = first_tallies(sample._replace(clicks=flipped), SCHEMA)
        after = inputs(state, sample.ids, numbers)
        torch.testing.assert_close(after[:4, :, row], before[:4, :, row])
        assert not torch.allclose(after[:4, :, row + 1], before[:4, :, row + 1])


def test_in_a_log_with_times_a_row_sees_strictly_earlier_rows():
    moments = np.random.default_rng(0).integers(25, size=300) * 1.0
    sample = drawn(300)._replace(moments=moments)
    folds = choose_folds(sample, [(0, 0)], sample, None, is_timed=True)
    crosses = [(2, 2), (0, 1)]
    state = first_tallies(sample, SCHEMA, crosses=crosses, folds=folds)
    found = inputs(state, sample.ids, torch.arange(300), torch.from_numpy(moments))
    found[:, 2] += state["centres"]
    starts = np.r_[0, np.sort(moments)[30::30]]
    for row in range(0, 300, 7):
        seen = np.flatnonzero(moments < starts[starts <= moments[row]].max())
        for number, cross in enumerate(crosses):
            expected = by_loops(sample, cross, row, 0, seen)
            assert found[number, :, row].tolist() == pytest.approx(expected, abs=1e-4)
    two_days = sample._replace(moments=moments // 13)
    assert choose_folds(two_days, crosses, two_days, None, is_timed=True) == Folds()


@pytest.mark.parametrize(("members", "served"), [(1, 1), (2, 2), (4, 3), (8, 6)])
def test_every_fourth_member_goes_without_statistics(tmp_path, members, served):
    rows, *_ = make_rows(tmp_path, 400)
    sample = RowSample.of(rows)
    state = {f"statistics.{k}": v for k, v in first_tallies(sample, rows.schema).items()}
    layer = SideInputs(state, rows.schema, 2 * members, members)
    features = layer.features(torch.from_numpy(sample.ids).long())
    addend = layer.addend(features).values.unflatten(2, (members, 2))
    assert addend.any(dim=(0, 1, 3)).tolist() == [number < served for number in range(members)]


def test_rows_without_labels_add_to_the_counts_alone(tmp_path):
    rows, ids, _ = make_rows(tmp_path, 400)
    sample, rest = RowSample.of(rows.share(0.25)), CountedRows(rows, 100).sample
    assert np.array_equal(rest.ids, np.stack(ids)[:, 100:])
    states = [first_tallies(sample, rows.schema, more) for more in ([], [rest])]
    without, both = (inputs(state, sample.ids) for state in states)
    torch.testing.assert_close(both[:, :2], without[:, :2])
    counts = [np.sum(ids[0] == value) * (value != UNKNOWN) for value in sample.ids[0]]
    sizes = both[0, 2] + states[1]["centres"][0]
    assert sizes.tolist() == pytest.approx(np.log1p(counts) / 2, abs=1e-5)


def shuffled(users, clicked, moments, seed):
    """Return a sample whose last field is the user, in the random order of stored rows."""
    random = np.random.default_rng(seed)
    order, ids = random.permutation(len(users)), drawn(len(users), seed).ids
    ids[2] = users[order] + 2
    return RowSample(
        ids, clicked[None, order] * 1.0, np.ones((1, len(users))), moments[order] * 1.0
    )


def impressions(count, seed):
    """Each impression shows a user ten rows at one moment, of which the first is clicked."""
    users = np.random.default_rng(seed).integers(2000, size=count).repeat(10)
    return shuffled(users, np.arange(count * 10) % 10 == 0, np.arange(count).repeat(10), seed)


def test_rows_of_one_impression_do_not_tell_each_other_s_labels():
    sample, schema = impressions(1500, 0), schema_of(*map(np.ones, (4, 9, 2002)))
    rows = torch.arange(15_000), torch.from_numpy(sample.moments)

    def leak(state):
        return abs(roc_auc_score(sample.clicks[0], inputs(state, sample.ids, *rows)[0, 0]) - 0.5)

    at_random = first_tallies(sample, schema, crosses=[(2, 2)])
    assert leak(at_random) > 0.3
    by_later_rows = choose_folds(sample, [(2, 2)], sample, impressions(300, 1))
    by_groups = choose_folds(sample._replace(is_grouped=True), [(2, 2)], sample, None)
    for folds in (by_later_rows, by_groups):
        assert leak(first_tallies(sample, schema, (), [(2, 2)], folds)) < 0.05
        assert leak(added(tallies.emptied(at_random), schema, [sample], folds)) < 0.05


def test_a_file_that_is_sorted_by_user_keeps_folds_of_random_rows():
    def by_user(rows, seed):
        users = np.arange(200).repeat(rows)
        return shuffled(users, users % 2, np.arange(len(users)), seed)

    assert choose_folds(by_user(50, 0), [(2, 2)], by_user(50, 0), by_user(5, 1)) == Folds()


def test_an_update_adds_to_the_counts():
    days = drawn(300), drawn(200, seed=1)
    state = added(first_tallies(days[0], SCHEMA), SCHEMA, days[1:])
    sizes = inputs(state, days[1].ids)[2, 2] + state["centres"][2]
    for row, value in enumerate(days[1].ids[2]):
        count = sum(day.weights[0, day.ids[2] == value].sum() for day in days) * (value != UNKNOWN)
        assert sizes[row].item() == pytest.approx(math.log1p(count) / 2, abs=1e-5)


def test_past_the_limit_the_rarest_pairs_go_and_no_single_value(monkeypatch):
    sample = drawn(2000)
    sample.ids[:2, :500] = 3
    monkeypatch.setattr(keys, "MAX_TALLIES", 16)
    state = first_tallies(sample, SCHEMA, crosses=[(0, 0), (1, 1), (2, 2), (0, 1)])
    assert len(state["tallies"]) - 1 == 16
    assert packed(3, 3, 3) in state["index.keys"]
    assert np.flatnonzero(state["values.tallies"][:, 0, 0] == 0).tolist() == [1, 9 + 1]


def test_a_rare_value_of_a_large_field_has_statistics_in_place_of_its_embedding(monkeypatch):
    monkeypatch.setattr(keys, "MAX_TALLIES", 4 * (4 + 9))
    sample = drawn(700)
    state = first_tallies(sample, SCHEMA, crosses=[(0, 0), (1, 1), (2, 2), (0, 2)])
    kept = TargetStatistics(state, 4, 2).hosted(torch.from_numpy(sample.ids).long(), None)[1]
    kept = kept[:, :, 0].T
    rows = np.bincount(sample.ids[2], sample.weights[0])[sample.ids[2]]
    expected = (rows >= 19.5) & (sample.ids[2] != UNKNOWN)
    assert 0.1 < expected.mean() < 0.9
    assert kept[:2].all()
    assert kept[2].tolist() == expected.tolist()


def test_only_pairs_that_tell_something_are_chosen():
    crosses = choose_crosses(drawn(5000), SCHEMA)
    assert crosses == [(0, 0), (1, 1), (2, 2), (0, 1)]
    noise = drawn(5000)._replace(ids=drawn(5000, seed=1).ids)
    assert choose_crosses(noise, replace(SCHEMA, rows=5000)) == crosses[:3]


def test_pairs_that_repeat_a_telling_field_leave_room_for_one_that_adds_to_it():
    random = np.random.default_rng(0)
    ids = random.integers(2, 8, size=(11, 20_000), dtype=np.int32)
    ids[1:9] = ids[0]  # Each of their 36 pairs tells much, and all tell the same.
    rates = 0.1 * ids[0] - 0.1 + 0.1 * ((ids[9] + ids[10]) % 2)
    clicked = (random.random((1, 20_000)) < rates).astype(float)
    sample = RowSample(ids, clicked, np.ones_like(clicked))
    chosen = choose_crosses(sample, schema_of(*[np.ones(8)] * 11))
    pairs = [(left, right) for left, right in chosen if left != right]
    assert pairs[0] == (9, 10)
    assert all(right >= 9 for _, right in pairs)


def test_among_hundreds_of_pairs_none_is_chosen_for_what_it_adds_by_chance():
    """Only the user tells the label. Pairs of the user's traits tell less, and add only noise."""
    random = np.random.default_rng(0)
    user = random.integers(2, 1000, size=20_000, dtype=np.int32)
    traits = random.integers(2, 14, size=(20, 1000), dtype=np.int32)[:, user]
    clicked = (random.random((1, 20_000)) < random.beta(0.3, 6, 1000)[user]).astype(float)
    sample = RowSample(np.vstack([user, traits]), clicked, np.ones_like(clicked))
    chosen = choose_crosses(sample, schema_of(np.ones(1000), *[np.ones(14)] * 20))
    pairs = [(left, right) for left, right in chosen if left != right]
    assert sorted(pairs[:20]) == [(0, trait) for trait in range(1, 21)]


def test_a_pair_must_hold_on_later_rows():
    sample, later = drawn(5000), drawn(2000, seed=1)
    assert (0, 1) in choose_crosses(sample, SCHEMA, [later])
    turned = later._replace(clicks=later.weights - later.clicks)
    new = later._replace(ids=np.where([[True], [False], [False]], UNKNOWN, later.ids))
    assert (0, 1) not in choose_crosses(sample, SCHEMA, [turned])
    assert (0, 1) not in choose_crosses(sample, SCHEMA, [new])


@pytest.mark.parametrize("count", [0, 1, 2, 50, 40_000])
def test_the_index_finds_its_keys_and_no_others(count):
    grid = packed(*np.unravel_index(np.arange(2 * count + 5), (128, 30, 30))[::-1])
    keys, others = grid[: 2 * count : 2], np.r_[grid[1::2], 2**63 - 1]
    index = KeyIndex(index_of(keys))
    assert index(torch.from_numpy(keys)).tolist() == list(range(1, count + 1))
    assert not index(torch.from_numpy(others)).any()


@pytest.mark.parametrize("shape", [(1, 400, 400), (128, 8, 128), (40, 4000, 2), (20, 2, 4000)])
def test_the_index_stays_small_on_dense_grids_of_ids(shape):
    keys = packed(*np.indices(shape).reshape(3, -1))
    state = index_of(keys)
    assert len(state["first"]) < 1.5 * len(keys)
    assert torch.equal(KeyIndex(state)(torch.from_numpy(keys)), torch.arange(len(keys)) + 1)


def test_levels_follow_the_numbers_and_not_their_spelling():
    values = ["-3", "10", "100", "2", "2.5", "none"]
    found = levels._levels(pa.array(values), np.array([5, 5, 1, 1, 1, 1000, 1, 9])).tolist()
    assert found[:2] == [0, 0]
    assert found[-1] == 0
    ranked = [found[2 + values.index(value)] for value in ("-3", "2", "2.5", "10", "100")]
    assert ranked == sorted(set(ranked))
    assert (ranked[0], ranked[-1]) == (1, LEVELS)
