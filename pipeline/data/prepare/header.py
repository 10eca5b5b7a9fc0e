"""This module opens a request's files, and decides from their headers what each column is for."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from prectr.pipeline.config.labels import MAX_LABELS, label_names, possible_names
from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.prepare.staging import StagedFile
from prectr.pipeline.data.readers import libfm
from prectr.pipeline.data.readers.diagnosis import NoRows
from prectr.pipeline.data.readers.files import RawFile
from prectr.pipeline.data.readers.formats import TextFile, open_file
from prectr.pipeline.data.readers.listing import partitions
from prectr.pipeline.data.readers.parquet import Described
from prectr.pipeline.data.readers.text import NAME_THE_COLUMNS
from prectr.pipeline.data.sql import Database
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.errors import UserError, quoted

logger = logging.getLogger(__name__)

_PANDAS_INDEX = "__index_level_0__"


class Header(NamedTuple):
    """The columns of a request are named as in the first file that has labels."""

    labels: Sequence[str]
    roles: dict[str, str | None]
    """These columns are used, each with the role that was set for it, if any."""
    hashed: dict[str, int]
    role_of_moments: str | None
    """This role was set for the column that `data.split_by` names."""
    path: str
    names: Sequence[str]
    """These are all the columns of the file at `path`, and those to drop."""

    def warn_of_other_columns(self, files: Iterable[StagedFile]) -> None:
        """Name the columns that are left out because only other files have them."""
        known = set(map(same_name, ("", _PANDAS_INDEX, *self.names)))
        for file in files:
            if others := [name for name in file.names if same_name(name) not in known]:
                known.update(map(same_name, others))
                logger.warning(
                    f"{file.path} has columns that {self.path} lacks, which are left out:"
                    f" {', '.join(map(quoted, others))}. To use one, add it to every file, if only"
                    " with empty cells."
                )


class Reader:
    """A reader opens files as the settings say. With an `encoder`, it looks for its columns."""

    def __init__(self, database: Database, settings: DataSettings, encoder: Encoder | None) -> None:
        self._database, self._settings, self._encoder = database, settings, encoder
        self._described: Described = {}
        self._preset = PRESETS[settings.preset]
        self._label = settings.label or self._preset.label
        self._possible_targets = [*possible_names(self._label), *filter(None, [settings.weight])]

    @property
    def layouts(self) -> Sequence[Sequence[str]]:
        """A file without a header has one of these lists of columns."""
        if header := self._settings.header:
            targets = set(map(same_name, self._possible_targets))
            inputs = tuple(name for name in header if same_name(name) not in targets)
            return (header, inputs) if inputs and inputs != header else (header,)
        return self._encoder.layouts if self._encoder else self._preset.layouts

    def open(self, path: str) -> RawFile:
        """Open a file, or raise `NoRows` if it has none."""
        encoder, settings = self._encoder, self._settings
        known = encoder.names if encoder else [*self._preset.roles, *settings.columns]
        known = [*known, *self._possible_targets]
        file = open_file(
            self._database, path, known, self.layouts, settings.encoding, self._described
        )
        if encoder and isinstance(file, TextFile) and libfm.is_libfm(file.text.start()):
            libfm.check_fields(file.text, file.names, encoder)
        return file

    def _with_rows(self, paths: Sequence[str]) -> Iterator[RawFile]:
        for path in paths:
            with suppress(NoRows):
                yield self.open(path)

    def header(self, paths: Sequence[str], needs_label: bool, trains: bool = True) -> Header:
        settings, files = self._settings, self._with_rows(paths)
        file = next(files, None) or self.open(paths[0])
        if self._label and not self._has_first_label(file):
            file = next(filter(self._has_first_label, files), file)
        if isinstance(file, TextFile) and file.dialect and file.dialect.header_looks_like_data:
            logger.warning(
                f"The first row of {file.path} looks like data, and is taken for its header."
                f" {NAME_THE_COLUMNS}."
            )
        labels = self._labels_in(file)
        if labels and (needs_label or settings.label):
            file.index(labels[0], "label column")
        targets = self._targets(labels if self._has_first_label(file) else [])
        labels = [name for name, what in targets.items() if what == "label"]
        for name, what in targets.items():
            if trains and file.find(name) is None and not self._any_has(paths, name):
                file.index(name, f"{what} column")
        chosen = dict.fromkeys(_enclosing(file, paths), "drop") | self._chosen(file)
        of_moments = chosen.get(file.index(settings.split_by)) if settings.split_by else None
        if self._encoder:
            for name, what in targets.items():
                if same_name(name) in map(same_name, self._encoder.names):
                    setting = "--label" if what == "label" else "data.weight"
                    raise UserError(
                        f"The {what} {quoted(name)} is one of the model's inputs."
                        f" Pretrain again with {setting} or data.drop naming it."
                    )
            return Header(
                labels, dict.fromkeys(self._encoder.names), {}, of_moments, file.path, file.names
            )
        for name in (*settings.drop, *targets):
            if file.find(name) is not None or not self._any_has(paths, name):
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
        return Header(
            labels, roles, hashed, of_moments, file.path, [*file.names, *settings.drop, *targets]
        )

    def _labels_in(self, file: RawFile) -> list[str]:
        return label_names(self._label, lambda name: file.find(name) is not None)

    def _has_first_label(self, file: RawFile) -> bool:
        return any(file.find(label) is not None for label in self._labels_in(file)[:1])

    def _targets(self, labels: Sequence[str]) -> dict[str, str]:
        """Say of each column that must never be an input whether it is a label or the weight."""
        names, weight = list(map(same_name, labels)), self._settings.weight
        if len(labels) > MAX_LABELS:
            raise UserError(f"--label names {len(labels)} columns. The limit is {MAX_LABELS}.")
        if twice := [label for label in labels if names.count(same_name(label)) > 1]:
            raise UserError(f"--label names {quoted(twice[0])} twice. Name each label once.")
        if weight and same_name(weight) in names:
            raise UserError(
                f"{quoted(weight)} cannot be both a label and the weight. Change data.weight."
            )
        return dict.fromkeys(labels, "label") | ({weight: "weight"} if weight else {})

    def _any_has(self, paths: Sequence[str], name: str) -> bool:
        return any(file.find(name) is not None for file in self._with_rows(paths))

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
