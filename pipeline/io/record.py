"""The record of the files that prectr wrote in a folder. It may delete or replace no others.

Before a file gets its name, its fingerprint is entered in the record. A file is prectr's only
while it matches its entry, so a user's file at a path that prectr once used is not. Each file has
an entry to itself, so ranks and threads never write the same one, and S3 needs no appending.
Entries are looked up from the files that are found, so no entry can lead outside the folder.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from prectr.pipeline.errors import Damaged, UserError
from prectr.pipeline.io import access, deletion, drafts
from prectr.pipeline.io.access import join
from prectr.pipeline.migrations.manifests import check_version

RECORD = ".prectr-files"
VERSION = 1
SAMPLE_BYTES = 1 << 18
"""A fingerprint covers a file's path, its size and this many of its first bytes."""
LOG_BYTES = 128
"""A log grows, so its fingerprint covers only its path and this many of its first bytes."""
_HEADER = "record.json"
_ENTRY = ".entry"


@dataclass(frozen=True)
class Record:
    """The record of one folder. Its methods take paths that were joined onto `folder`."""

    folder: str

    def header(self) -> dict[str, Any] | None:
        """Return what `begin` stored, or None if the folder has no record."""
        header = self._read(_HEADER, "format_version", int)
        if header:
            check_version(join(self.folder, RECORD), header["format_version"], VERSION)
        return header

    def begin(self, holds_data: bool = False) -> None:
        """Store the header. It says whether the user keeps raw data in this folder too."""
        self._write(_HEADER, {"format_version": VERSION, "holds_data": holds_data}, durable=True)

    def owns(self, path: str) -> bool:
        """Tell whether the path holds a file that prectr wrote, as it wrote it."""
        return not self.link_on_way_to(path) and bool(self._matching(path, self._entered(path)))

    def lists(self, path: str) -> bool:
        """Tell whether prectr has an entry for the path, whatever the path holds now."""
        return access.exists(join(self.folder, RECORD, self._entry_name(path)))

    def link_on_way_to(self, path: str) -> str | None:
        """Return the first symbolic link between the folder and the path, which may be it."""
        place = self.folder
        for name in filter(None, self._relative(path).split("/")):
            if os.path.islink(place := join(place, name)):
                return place
        return None

    def in_the_way(self, path: str) -> UserError:
        return UserError(
            f"{self.folder} holds {self._relative(path)}, which this command would replace."
            " Move it, or choose another --out."
        )

    def publish(self, draft: str, path: str, durable: bool, is_log: bool = False) -> None:
        """Enter a draft and move it to `path`, unless a file that is not prectr's lies there."""
        earlier = self._matching(path, self._entered(path))
        if earlier is None and not access.is_remote(path) and os.path.lexists(path):
            raise self.in_the_way(path)
        if earlier == []:
            raise self.in_the_way(path)
        # The earlier file stays entered, since a kill may come before it is replaced.
        self._enter(path, draft, earlier or [], durable, is_log)
        deletion.move_into_place(draft, path)

    def adopt(self, path: str, is_log: bool = False) -> None:
        """Enter a file that prectr is proven to have written before the folder had a record."""
        self._enter(path, path, [], True, is_log)

    def remove(self, path: str) -> None:
        """Delete prectr's files at or below the path, and the folders that this leaves empty."""
        if self.link_on_way_to(path):
            return
        self.sweep(path)
        for file in list(access.files_under(path)):
            if self._relative(file).startswith(f"{RECORD}/"):
                continue
            try:
                is_owned = self.owns(file)
            except Damaged:
                continue
            if is_owned:
                self._delete(file)

    def set_aside(self, path: str) -> str:
        """Move a file that prectr wrote and someone changed to a free name, and return that."""
        aside = next(name for name in numbered(f"{path}.changed") if not access.is_taken(name))
        with drafts.drafting(aside) as draft, access.open_binary(path) as file:
            Path(draft).write_bytes(file.read())
            drafts.flush(draft)
            deletion.move_into_place(draft, aside)
        self._delete(path)
        return aside

    def sweep(self, path: str) -> None:
        """Delete the drafts that dead processes left below the path."""
        if not self.link_on_way_to(path):
            for folder, names, _ in list(os.walk(path)):
                if any(map(drafts.is_draft_folder, names)):
                    drafts.sweep(folder)
                    self._prune(folder)

    def erase(self) -> None:
        """Delete the record, once its files are gone, and the folder if that leaves it empty."""
        place = join(self.folder, RECORD)
        drafts.sweep(place)
        for name in access.names_in(place):
            if name.endswith(_ENTRY) and self._parse(name, "fingerprints", list):
                deletion.delete_file(join(place, name))
        if self.header():
            deletion.delete_file(join(place, _HEADER))
        deletion.delete_if_empty(place)
        deletion.delete_if_empty(self.folder)

    def _delete(self, path: str) -> None:
        deletion.delete_file(path)
        deletion.delete_file(join(self.folder, RECORD, self._entry_name(path)))
        self._prune(os.path.dirname(path))

    def _prune(self, folder: str) -> None:
        relative = self._relative(folder)
        while relative:
            deletion.delete_if_empty(join(self.folder, relative))
            relative = os.path.dirname(relative)

    def _relative(self, path: str) -> str:
        folder, inside = (join(access.absolute(place), "") for place in (self.folder, path))
        assert inside.startswith(folder), f"{path} lies outside {self.folder}"
        return inside.removeprefix(folder).rstrip("/")

    def _entry_name(self, path: str) -> str:
        # A file's name may have 255 bytes.
        return quote(os.fsencode(self._relative(path)), safe="")[-240:] + _ENTRY

    def _fingerprints(self, path: str, content: str) -> tuple[str, str] | None:
        """Return what the file `content` would be entered as at `path`: whole, and as a log."""
        if (found := access.read_start(content, SAMPLE_BYTES)) is None:
            return None
        (size, start), name = found, os.fsencode(self._relative(path))
        whole = hashlib.sha256(b"%b\0%d\0%b" % (name, size, start))
        log = hashlib.sha256(b"%b\0log\0%b" % (name, start[:LOG_BYTES]))
        return whole.hexdigest(), log.hexdigest()

    def _matching(self, path: str, entered: list[str]) -> list[str] | None:
        """Return the entered fingerprints that the file has, or None if there is no plain file."""
        if (found := self._fingerprints(path, path)) is None:
            return None
        return [fingerprint for fingerprint in found if fingerprint in entered]

    def _entered(self, path: str) -> list[str]:
        entry = self._read(self._entry_name(path), "fingerprints", list)
        return list(entry["fingerprints"]) if entry else []

    def _enter(
        self, path: str, content: str, earlier: list[str], durable: bool, is_log: bool
    ) -> None:
        found = self._fingerprints(path, content)
        assert found, f"{content} was not written"
        if (fingerprint := found[is_log]) not in earlier:
            entry = {"fingerprints": [*earlier, fingerprint]}
            self._write(self._entry_name(path), entry, durable)

    def _parse(self, name: str, key: str, kind: type) -> dict[str, Any] | None:
        try:
            return self._read(name, key, kind)
        except Damaged:
            return None

    def _read(self, name: str, key: str, kind: type) -> dict[str, Any] | None:
        path = join(self.folder, RECORD, name)
        if link := self.link_on_way_to(path):
            raise self.in_the_way(link)
        if (found := access.read_start(path, 1 << 12)) is None:
            return None
        try:
            content: dict[str, Any] = json.loads(found[1])
            if isinstance(content[key], kind):
                return content
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise Damaged(
            f"{path} is damaged, or was not written by prectr. Move {RECORD} out of the folder,"
            " and prectr will know its files by their content."
        )

    def _write(self, name: str, content: dict[str, Any], durable: bool) -> None:
        path = join(self.folder, RECORD, name)
        with drafts.drafting(path) as draft:
            Path(draft).write_text(json.dumps(content) + "\n", encoding="utf-8")
            if durable and not access.is_remote(path):
                drafts.flush(draft)
            deletion.move_into_place(draft, path)


_ACTIVE: list[Record] = []


@contextmanager
def recording(folder: str) -> Iterator[Record]:
    """Put all that this process writes below the folder, on any thread, under its record."""
    _ACTIVE.append(record := Record(folder))
    try:
        yield record
    finally:
        _ACTIVE.remove(record)


def record_of(path: str) -> Record | None:
    """Return the innermost record that this process keeps for the path."""
    place = join(access.absolute(path), "")
    records = {join(access.absolute(record.folder), ""): record for record in tuple(_ACTIVE)}
    return records.get(max(filter(place.startswith, records), key=len, default=""))


def numbered(path: str) -> Iterator[str]:
    """Yield the path, and then the names to use in its place when it is taken."""
    yield path
    for number in range(2, 1 << 31):
        yield f"{path}-{number}"
