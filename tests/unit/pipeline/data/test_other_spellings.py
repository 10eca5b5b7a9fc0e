"""Spellings that can mean only one thing are read, whichever the training rows had."""

from datetime import UTC, datetime

import pytest

from prectr.pipeline.data.encoding.columns import Column


@pytest.mark.parametrize("written", ["%d.%m.%Y %H:%M:%S", "%d %b %Y %H:%M", "%B %d, %Y %I:%M %p"])
def test_a_date_whose_month_is_certain(written):
    moment = datetime(2024, 3, 4, 17, 5, tzinfo=UTC)
    column = Column(name="shown", role="time")
    assert column.parse(moment.strftime(written)) == moment.timestamp()


def test_full_width_digits():
    column = Column(name="price", role="number")
    assert (
        column.parse("\uff12\uff15\uff0e\uff19\uff19") == column.parse("\uff12\uff15.99") == 25.99
    )
