"""Parsing a label's text as 1, 0 or nothing."""

import logging
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal

from prectr.pipeline.errors import UserError, quoted

logger = logging.getLogger(__name__)

Value = str | Decimal

_FLAGS = {"true": Decimal(1), "false": Decimal(0)}
_BINARY: dict[Value, int] = {
    **dict.fromkeys((Decimal(1), "yes", "t", "y"), 1),
    **dict.fromkeys((Decimal(0), Decimal(-1), "no", "f", "n"), 0),
}
_ABSENT = frozenset(("", "na", "n/a", "#n/a", "nan", "nat", "null", "\\n"))
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*|,[0-9]{1,2})?|\.[0-9]+)(e[-+]?[0-9]{1,4})?")
_SHOWN = 10


def _value(text: str) -> Value:
    """Return the form in which labels are compared, where Yes is yes, and 1.0 and true are 1."""
    text = unicodedata.normalize("NFC", text).strip().casefold()
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else _FLAGS.get(text, text)


def clicks_meant(positive: Sequence[str]) -> frozenset[Value]:
    """Return the values of `data.positive` in a form that is equal where their meaning is."""
    values = (Decimal(1) if _BINARY.get(value) else value for value in map(_value, positive))
    return frozenset(values) or frozenset([Decimal(1)])


class Labels:
    """Parse labels, and remember enough of them to check all files together at the end."""

    def __init__(self, positive: Sequence[str] | None) -> None:
        self._positive = {_value(text): text for text in positive or ()}
        self.seen: dict[Value, str] = {}
        """The place where each value first stands is kept, though only for some negative ones."""

    def parse(
        self, texts: Sequence[str | None], place_of: Callable[[int], str]
    ) -> list[int | None]:
        """Parse distinct values. `place_of` names the first row that holds one of them."""
        labels: list[int | None] = []
        for index, text in enumerate(text or "" for text in texts):
            value = _value(text)
            # Among words, such as click and buy, none is a word too.
            is_absent = value in _ABSENT or (value == "none" and not self._positive)
            if is_absent and value not in self._positive:
                labels.append(None)
                continue
            if not self._positive and value not in _BINARY:
                raise UserError(
                    f"{place_of(index)}: label {quoted(text)} is not binary. Use 0/1, -1/1,"
                    " true/false or yes/no, or name the values that mean a click in data.positive."
                )
            label = int(value in self._positive) if self._positive else _BINARY[value]
            has_room = len(self.seen) <= _SHOWN + len(self._positive)
            if value not in self.seen and (label or has_room):
                self.seen[value] = place_of(index)
            labels.append(label)
        return labels

    def check(self, seen_by_rank: Sequence[Mapping[Value, str]], trains: bool) -> None:
        """Check the values of all ranks. Rows that are only evaluated may lack a positive value."""
        seen = {value: place for of_rank in seen_by_rank[::-1] for value, place in of_rank.items()}
        if not self._positive:
            zero = seen.get(Decimal(0))
            if zero and (minus_one := seen.get(Decimal(-1))):
                raise UserError(
                    f"{minus_one}: the label is not binary: it has both -1 and 0. To take both for"
                    " no click, give data.positive=1."
                )
            return
        negative = sorted(str(value) for value in seen if value not in self._positive)
        others = ", ".join(map(quoted, negative[:_SHOWN])) + ", ..." * (len(negative) > _SHOWN)
        absent = [text for value, text in self._positive.items() if value not in seen]
        if absent and seen:
            cause = f"data.positive names {quoted(absent[0])}, which no row has as its label."
            if trains or len(absent) == len(self._positive):
                raise UserError(
                    f"{cause} The other labels are {others or 'none'}. Mend the setting."
                )
            logger.warning(cause)
        if negative:
            logger.info(f"These labels count as no click: {others}.")
