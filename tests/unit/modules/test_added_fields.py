"""Every interaction takes fields that it was not built for."""

from dataclasses import replace

import pytest
import torch
from support import schema_of, settings

from prectr.modules.interactions import INTERACTIONS
from prectr.pipeline.config.registry import build_interaction


@pytest.mark.parametrize("name", INTERACTIONS)
def test_added_fields_change_nothing_until_a_step(name):
    config, schema = settings(model__name=name, model__members=2), schema_of(*[[1, 1, 1]] * 7)
    own, added = schema.fields[:5], [replace(field, is_added=True) for field in schema.fields[5:]]
    old = build_interaction(config, replace(schema, fields=own)).eval()
    new = build_interaction(config, replace(schema, fields=(*own, *added))).eval()
    assert not new.load_state_dict(old.state_dict(), strict=False).unexpected_keys
    rows = torch.randn(9, 7, config.model.table_width, requires_grad=True)
    extras = {table: torch.randn(9, 7, width) for table, width in old.table_widths.items()}
    q = new(rows, **extras)
    assert torch.allclose(
        q, old(rows[:, :5], **{k: v[:, :5] for k, v in extras.items()}), atol=1e-6
    )

    (q * torch.randn_like(q)).sum().backward()
    torch.optim.SGD(new.added_fields.parameters(), lr=0.01).step()
    first_member = new(rows, **extras).chunk(2, dim=1)[0]
    (gradient,) = torch.autograd.grad(first_member.square().sum(), rows)
    of_first, of_second = gradient[:, 5:].chunk(2, dim=2)
    assert of_first.any()
    assert not of_second.any()
