"""This module opens a request's files, and decides from their headers what each column is for."""

from collections.abc import Sequence
from typing import NamedTuple

from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.features.cells import same_name
from prectr.pipeline.data.features.encoder import Encoder
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.readers.formats import open_file
from prectr.pipeline.data.readers.listing import partitions
from prectr.pipeline.data.sql import Database
from prectr.pipeline.errors import UserError, quoted

_PANDAS_INDEX = "__index_level_0__"


class Header(NamedTuple):
    """The columns of a request are named as in the first file that has labels."""

    label: str | None
    roles: dict[str, str | None]
    """These columns are used, each with the role that was set for it, if any."""
    hashed: dict[str, int]
    role_of_moments: str | None
    """This role was set for the column that `data.split_by` names."""


class Reader:
    """A reader opens files as the settings say. With an `encoder`, it looks for its columns."""

    def __init__(self, database: Database, settings: DataSettings, encoder: Encoder | None) -> None:
        self._database, self._settings, self._encoder = database, settings, encoder
        self._preset = PRESETS[settings.preset]
        self._label = settings.label or self._preset.label

    def open(self, path: str) -> RawFile:
        encoder, settings = self._encoder, self._settings
        layouts = encoder.layouts if encoder else self._preset.layouts
        known = encoder.names if encoder else [*self._preset.roles, *settings.columns]
        known = [*known, self._label] if self._label else known
        return open_file(self._database, path, known, layouts, settings.encoding)

    def header(self, paths: Sequence[str], needs_label: bool) -> Header:
        settings, label, file = self._settings, self._label, self.open(paths[0])
        if label:
            labelled = (each for each in map(self.open, paths) if each.find(label) is not None)
            file = next(labelled, file)
            if needs_label or settings.label:
                file.index(label, "label column")
            label = None if file.find(label) is None else label
        chosen = dict.fromkeys(_enclosing(file, paths), "drop") | self._chosen(file)
        of_moments = chosen.get(file.index(settings.split_by)) if settings.split_by else None
        if self._encoder:
            if label and same_name(label) in map(same_name, self._encoder.names):
                raise UserError(
                    f"The label {quoted(label)} is one of the model's inputs."
                    " Pretrain again with --label or data.drop naming it."
                )
            return Header(label, dict.fromkeys(self._encoder.names), {}, of_moments)
        for name in (*settings.drop, *([label] if label else [])):
            chosen[file.index(name)] = "drop"
        roles = {
            name: chosen.get(index)
            for index, name in enumerate(file.names)
            # A column without a name is a data frame's index, or a separator at the line's end.
            if name and name != _PANDAS_INDEX and chosen.get(index, "").strip().lower() != "drop"
        }
        if not roles:
            raise UserError(f"{file.path} has no column left to learn from.")
        hashed = {file.names[file.index(name)]: size for name, size in settings.hash.items()}
        return Header(label, roles, hashed, of_moments)

    def _chosen(self, file: RawFile) -> dict[int, str]:
        """Return the roles that the preset and the user have set, by the column's position."""
        set_roles = [*self._preset.roles.items(), *self._settings.columns.items()]
        return {
            file.index(name): role
            for name, role in set_roles
            if (role != "drop" and not self._encoder) or file.find(name) is not None
        }


def _enclosing(file: RawFile, paths: Sequence[str]) -> set[int]:
    """Find the columns that only stand for a folder, such as day=1, that holds all the files."""
    shared = set.intersection(*(set(partitions(path).items()) for path in paths))
    stored = file.source.kinds or file.names
    added = set(file.names).difference(stored)
    return {file.index(name) for name, _ in shared if name in added}
