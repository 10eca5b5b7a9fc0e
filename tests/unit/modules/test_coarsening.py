"""What can be told of a value's rows and clicks from the coarse tallies."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from prectr.modules.schema import UNKNOWN
from prectr.modules.side_inputs import coarsening, tally_table
from prectr.modules.side_inputs.coarsening import coarsened
from prectr.modules.side_inputs.key_index import index_of
from prectr.modules.side_inputs.rare_bands import coarse_values
from prectr.modules.side_inputs.tally_table import TallyTable, packed


def table_of(tallies, cross, rate):
    """From {(left id, right id): (rows, clicks)}, with any count of unlabelled rows after them."""
    keys = np.array([packed(0, *ids) for ids in tallies])
    sums = torch.tensor([(n, clicks - n * rate, *more) for n, clicks, *more in tallies.values()])
    sums = torch.cat([torch.zeros_like(sums[:1]), sums])[..., None]
    exact = {f"index.{name}": tensor for name, tensor in index_of(keys).items()}
    exact |= {"crosses": torch.tensor([cross]), "rates": torch.tensor([rate])}
    return TallyTable(coarsened(exact | {"tallies": sums}))


def found(table, pairs):
    return list(map(tuple, table.look_up(torch.tensor(list(pairs)).T, None)[0].tolist()))


@pytest.mark.parametrize("rate", [0.003, 0.2, 0.5, 0.93])
def test_each_rare_tally_looks_like_one_of_another_count_of_rows(rate):
    exact = [(rows, clicks) for rows in range(1, 60) for clicks in range(rows + 1)]
    tallies = {(number, number): tally for number, tally in enumerate(exact, 2)}
    alike = defaultdict(set)
    for (rows, clicks), seen in zip(
        exact, found(table_of(tallies, (0, 0), rate), tallies), strict=True
    ):
        assert abs(seen[1] / seen[0] + rate - clicks / rows) < (0.17 if rows < 20 else 0.01)
        if rows < 20:
            alike[seen].add(rows)
    assert min(map(len, alike.values())) > 1


@pytest.mark.parametrize("rate", [0.003, 0.2, 0.5, 0.93])
def test_a_large_field_s_rare_tallies_stay_in_order_and_none_is_alone_in_its_band(rate):
    exact = [(rows, clicks) for rows in range(20) for clicks in range(rows + 1)]
    tallies = torch.tensor([[[rows], [clicks - rows * rate]] for rows, clicks in exact])
    coarse, alike = coarse_values(tallies, torch.tensor([rate]))[..., 0], defaultdict(set)
    for (rows, _), seen in zip(exact[1:], coarse[1:].tolist(), strict=True):
        alike[tuple(seen)].add(rows)
    assert not coarse[0].any()
    assert min(map(len, alike.values())) > 1
    smoothed = (rows[:, 1] / (rows[:, 0] + 4) for rows in (tallies[..., 0], coarse))
    assert np.corrcoef(*smoothed)[0, 1] > 0.99


def test_rare_values_share_their_pairs_and_frequent_ones_keep_theirs():
    rare, items = range(3, 43), range(2, 50)
    tallies = {(2, item): (20, 5) for item in items} | {(user, user): (1, 1) for user in rare}
    table = table_of(tallies, (0, 1), 0.25)
    assert found(table, [(2, 7), (2, 50), (UNKNOWN, 7), (900, 7)]) == [(20, 0), *[(0, 0)] * 3]
    seen_with = defaultdict(list)
    for user in rare:
        rows, _ = np.transpose(found(table, ((user, item) for item in items)))
        assert rows[user - 2]
        seen_with[tuple(rows)].append(user)
    assert set(map(len, seen_with.values())) == {4}


@pytest.mark.parametrize(("unlabelled", "sharing"), [(18, 4), (19, 1)])
def test_unlabelled_rows_make_a_value_frequent_but_never_its_tally_exact(unlabelled, sharing):
    users = range(2, 10)
    tallies = {(user, user): (1, 1, unlabelled) for user in users}
    table = table_of(tallies | {(20, item): (20, 5, 0) for item in users}, (0, 1), 0.25)
    for user in users:
        rows = np.transpose(found(table, ((user, item) for item in users)))[0]
        assert rows[user - 2]
        assert rows[rows > 0] == pytest.approx([1.9] * sharing)


def test_too_few_rare_values_to_hide_among_have_no_pairs():
    table = table_of({(2, 2): (40, 10), (3, 2): (3, 1), (4, 2): (2, 2)}, (0, 1), 0.25)
    assert found(table, [(2, 2), (3, 2), (4, 2)]) == [(40, 0), (0, 0), (0, 0)]


def test_the_aliases_of_a_large_field_stay_few(monkeypatch):
    for module in (coarsening, tally_table):
        monkeypatch.setattr(module, "ALIAS_SLOTS", 16)
    table = table_of({(1000, 2): (40, 10), (7, 2): (20, 20)}, (0, 1), 0.25)
    assert len(table.aliases) <= 2 * 17
    assert found(table, [(1000, 2), (7, 2), (1001, 2)]) == [(40, 0), (20, 15), (0, 0)]
