"""Opening a request's files, and deciding from their headers what each column is for."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import NamedTuple

import pyarrow as pa

from prectr.pipeline.config.labels import MAX_LABELS, label_names
from prectr.pipeline.config.presets import PRESETS
from prectr.pipeline.config.schema import DataSettings
from prectr.pipeline.data.encoding.absent import staged
from prectr.pipeline.data.encoding.derived import list_name
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.prepare.staging import StagedFile
from prectr.pipeline.data.readers import libfm
from prectr.pipeline.data.readers.diagnosis import NoRows
from prectr.pipeline.data.readers.files import MAX_COLUMNS, PANDAS_INDEX, RawFile
from prectr.pipeline.data.readers.formats import open_file, preview
from prectr.pipeline.data.readers.layouts import layouts_of, possible_targets
from prectr.pipeline.data.readers.listing import shared_partitions
from prectr.pipeline.data.readers.text_files import TextFile
from prectr.pipeline.data.sql import Database
from prectr.pipeline.data.values.cells import same_name
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.errors import UserError, quoted
from prectr.pipeline.io import storage
from prectr.pipeline.io.threads import in_threads, threads_for

logger = logging.getLogger(__name__)


class Header(NamedTuple):
    """The columns of a request: those of all its training files that have labels."""

    labels: Sequence[str]
    roles: dict[str, str | None]
    """The columns that are used, each with the role that was set for it, if any."""
    hashed: dict[str, int]
    role_of_moments: str | None
    """The role that was set for the column that `data.split_by` names."""
    path: str
    """The first of the files."""
    names: Sequence[str]
    """All the columns, and those to drop."""
    order: str | None = None
    """The `--order` column, of the settings or else of the `history` that wrote the files."""
    types: Mapping[str, pa.DataType] = {}
    """The types of the first file's columns, if its format has types."""
    refused: Sequence[str] = ()
    """The labels, the weight and the columns to drop."""
    left_out: Sequence[str] = ()
    """The columns that would be new inputs, had the run to start from not excluded them."""

    def warn_of_other_columns(self, files: Iterable[StagedFile]) -> None:
        """Name the columns that are left out because no row to learn from has them."""
        known = set(map(same_name, ("", PANDAS_INDEX, *self.names)))
        for file in files:
            if others := [name for name in file.names if same_name(name) not in known]:
                known.update(map(same_name, others))
                logger.info(
                    f"{file.path} has columns that no labelled training file has, which are left"
                    f" out: {', '.join(map(quoted, others))}."
                )


class Reader:
    """Opens files as the settings say. With an `encoder`, it looks for that model's columns."""

    def __init__(self, database: Database, settings: DataSettings, encoder: Encoder | None) -> None:
        self._database, self._settings, self._encoder = database, settings, encoder
        self._preset = PRESETS[settings.preset]
        self._label = settings.label_or_preset
        known = [*self._preset.roles, *settings.columns]
        if encoder:
            known = [column.name for column in staged(encoder.columns)]
        self._expected = [*known, *possible_targets(settings)]
        self._opened: dict[str, RawFile] = {}
        self._surveyed: dict[str, RawFile | None] = {}

    @property
    def layouts(self) -> Sequence[Sequence[str]]:
        """A file without a header has one of these lists of columns."""
        if self._encoder and not self._settings.header:
            return self._encoder.layouts
        return layouts_of(self._settings)

    def open(self, path: str) -> RawFile:
        """Open a file, or raise `NoRows` if it has none."""
        if path in self._opened:
            return self._opened.pop(path)
        encoder, encoding = self._encoder, self._settings.encoding
        file = open_file(self._database, path, self._expected, self.layouts, encoding)
        if encoder and isinstance(file, TextFile) and libfm.is_libfm(file.text.start()):
            libfm.check_fields(file.text, file.stored, encoder)
        return file

    def survey(self, paths: Sequence[str], group: RankGroup) -> None:
        """Share the work of finding many files' columns, on which `header` then decides."""

        def columns_of(path: str) -> RawFile | None:
            file = self._for_columns(path)
            return file and RawFile(**{f.name: getattr(file, f.name) for f in fields(RawFile)})

        found = group.map_sharded(columns_of, paths, threads_for(paths))
        self._surveyed = dict(zip(paths, found, strict=True))

    def _with_rows(self, paths: Sequence[str]) -> Iterator[RawFile]:
        return filter(None, in_threads(self._for_columns, paths, threads_for(paths)))

    def _for_columns(self, path: str) -> RawFile | None:
        """Open a file if it has rows. A remote one can only be asked for its columns."""
        if path in self._surveyed:
            return self._surveyed[path]
        with suppress(NoRows):
            if storage.is_remote(path):
                encoding = self._settings.encoding
                return preview(self._database, path, self._expected, self.layouts, encoding)
            return self._opened.setdefault(path, self.open(path))
        return None

    def columns(self, paths: Sequence[str]) -> RawFile:
        """Return the first of some training files, with the columns of all."""
        return _union(self._deciding(paths, trains=True))

    def header(self, splits: Mapping[str, Sequence[str]], needs_label: bool) -> Header:
        """Decide by the training files, or without any by the first file that has labels."""
        settings, trains = self._settings, "train" in splits
        paths = [path for of_split in splits.values() for path in of_split]
        files = self._deciding(splits.get("train", paths), trains)
        file = _union(files)
        labels = self._labels_in(file)
        if labels and (needs_label or settings.label):
            file.index(labels[0], "label column")
        targets = self._targets(labels if self._has_first_label(file) else [])
        labels = [name for name, what in targets.items() if what == "label"]
        for name, what in targets.items():
            if trains and file.find(name) is None and not self._any_has(paths, name):
                file.index(name, f"{what} column")
        chosen = dict.fromkeys(map(file.index, _enclosing(files)), "drop") | self._chosen(file)
        of_moments = chosen.get(file.index(settings.split_by)) if settings.split_by else None
        order = settings.order or _order(files)
        if settings.order:
            order = file.names[file.index(settings.order, "--order column")]
        # A model that leans on a user's id, and not on the history, fails with new users.
        asked = [*settings.hash, *(self._encoder.names if self._encoder else ())]
        for name in settings.by or ():
            if same_name(name) not in map(same_name, asked) and file.find(name) is not None:
                chosen.setdefault(file.index(name), "drop")
        # `history` writes the times for a model that was trained with --by.
        for name in filter(None, (order, *(settings.of or ()))):
            if (index := file.find(list_name(name))) is not None:
                chosen[index] = "drop" if settings.by else chosen.get(index, "drop")
        if self._encoder:
            check_no_input(self._encoder, targets)
        if self._encoder and not trains:
            inputs: dict[str, str | None] = {c.name: None for c in staged(self._encoder.columns)}
            for name in inputs:
                file.index(name)
            return Header(labels, inputs, {}, of_moments, file.path, file.names, order)
        refused, met = [*settings.drop, *targets], self._met
        for name in refused:
            if file.find(name) is not None or not (
                same_name(name) in met or self._any_has(paths, name)
            ):
                chosen[file.index(name)] = "drop"
        roles = {
            name: chosen.get(index)
            for index, name in enumerate(file.names)
            # A column without a name is a data frame's index, or a separator at the line's end.
            if name and name != PANDAS_INDEX and chosen.get(index, "").strip().lower() != "drop"
        }
        left_out: list[str] = []
        if self._encoder:
            roles, left_out = beside_source(self._encoder, file, roles, settings)
        if not roles:
            raise UserError(f"{file.path} has no column left to learn from.")
        hashed = {
            file.names[file.index(name)]: size
            for name, size in settings.hash.items()
            if file.find(name) is not None or same_name(name) not in met
        }
        _check_inputs(files, roles)
        names = [*file.names, *refused]
        return Header(
            labels,
            roles,
            hashed,
            of_moments,
            file.path,
            names,
            order,
            file.types,
            refused,
            left_out,
        )

    @property
    def _met(self) -> set[str]:
        """The columns that earlier runs have met, which inherited settings may name."""
        if not (encoder := self._encoder):
            return set()
        return {*encoder.excluded, *(same_name(column.name) for column in encoder.columns)}

    def _deciding(self, paths: Sequence[str], trains: bool) -> list[RawFile]:
        files = []
        for file in self._with_rows(paths):
            files.append(file)
            if not trains and self._has_first_label(file):
                break
        return list(filter(self._has_first_label, files)) or files or [self.open(paths[0])]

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


def check_no_input(encoder: Encoder, targets: Mapping[str, str]) -> None:
    """Refuse a label or a weight that an earlier model reads."""
    for name, what in targets.items():
        if same_name(name) in map(same_name, encoder.names):
            setting = "--label" if what == "label" else "data.weight"
            raise UserError(
                f"The {what} {quoted(name)} is one of the model's inputs."
                f" Pretrain again with {setting} or data.drop naming it."
            )


def beside_source(
    source: Encoder, file: RawFile, roles: Mapping[str, str | None], settings: DataSettings
) -> tuple[dict[str, str | None], list[str]]:
    """Return the source's columns that stay and then the new ones, and those that stay out."""
    dropped = [name for name, role in settings.columns.items() if role.strip().lower() == "drop"]
    usable = set(map(same_name, file.names)) - set(map(same_name, (*settings.drop, *dropped)))
    if not (shared := [c.name for c in staged(source.columns) if same_name(c.name) in usable]):
        raise UserError(
            f"{file.path} shares no column with the run to start from, which reads"
            f" {', '.join(map(quoted, source.names[:10]))}{' and more' * (len(source.names) > 10)}."
            " Give the columns those names, or train a new model."
        )
    old = set(map(same_name, shared))
    new = {name: role for name, role in roles.items() if same_name(name) not in old}
    left_out = [name for name in new if same_name(name) in source.excluded and not new[name]]
    return dict.fromkeys(shared) | {n: new[n] for n in new if n not in left_out}, left_out


def _union(files: Sequence[RawFile]) -> RawFile:
    """Return the first file with all files' columns."""
    union = files[0]
    for file in files[1:]:
        union = union.with_constants(dict.fromkeys(file.names))
        if len(union.names) > max(MAX_COLUMNS, len(files[0].names)):
            raise UserError(
                f"{file.path} brings the files to {len(union.names):,} columns. The limit is"
                f" {MAX_COLUMNS:,}."
            )
    return union


def _order(files: Sequence[RawFile]) -> str | None:
    """Return the column by which the files' histories were built, unless they disagree."""
    orders = [file.order for file in files if file.order and file.find(file.order) is not None]
    return orders[0] if len(set(map(same_name, orders))) == 1 else None


def _enclosing(files: Sequence[RawFile]) -> set[str]:
    """Find the columns that only stand for a folder, such as day=1, that holds all the files."""
    shared = shared_partitions(file.path for file in files)
    return {name for name, _ in shared if all(name in file.constants for file in files)}


def _check_inputs(files: Sequence[RawFile], roles: Mapping[str, str | None]) -> None:
    """Refuse a column that would teach nothing as it is stored, and name those that files lack."""
    for name, role in roles.items():
        holder = next((file for file in files if name in file.spark_vectors), None)
        if holder and role in (None, "vector"):
            raise UserError(
                f"{holder.path}: column {quoted(name)} holds Spark ML vectors, which prectr does"
                " not read. Write it with pyspark.ml.functions.vector_to_array, or name it in"
                " data.drop."
            )
        if lacking := [file.path for file in files if file.find(name) is None]:
            logger.info(
                f"Column {quoted(name)} is missing in the rows of {len(lacking):,} of"
                f" {len(files):,} files, such as {lacking[0]}."
            )
