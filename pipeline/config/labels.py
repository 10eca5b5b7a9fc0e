"""`data.label` names one column or several, with commas between them."""

from collections.abc import Callable, Sequence

MAX_LABELS = 32


def label_names(setting: str | None, is_column: Callable[[str], bool]) -> list[str]:
    """Split the setting at its commas, but for those inside the name of a column."""
    parts, names = setting.split(",") if setting else [], []
    while parts:
        counts = range(len(parts), 1, -1)
        count = next((count for count in counts if is_column(",".join(parts[:count]))), 1)
        names.append(",".join(parts[:count]).strip())
        del parts[:count]
    return [name for name in names if name]


def possible_names(setting: str | None) -> list[str]:
    """Return the names that the setting may stand for, before any header is known."""
    return [setting, *label_names(setting, lambda _: False)] if setting else []


def positive_values(positive: Sequence[str], labels: Sequence[str]) -> list[list[str]]:
    """Deal out `data.positive` to the labels. With several, `LABEL:VALUE` is for one alone.

    A label that has such values takes none of the others.
    """
    if len(labels) < 2:
        return [list(positive)]
    named: list[list[str]] = [[] for _ in labels]
    common = []
    for text in positive:
        for label, values in zip(labels, named, strict=True):
            if text[: len(label) + 1].casefold() == f"{label.casefold()}:":
                values.append(text[len(label) + 1 :])
                break
        else:
            common.append(text)
    return [values or common for values in named]
