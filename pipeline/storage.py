"""Every path goes through here, and so through iopath and the handlers registered with it."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from iopath.common.file_io import g_pathmgr
from pydantic import BaseModel, ValidationError

from prectr.pipeline.errors import UserError

join = os.path.join


def _checked(path: str) -> str:
    # Without a handler, iopath takes s3://bucket for a local folder named "s3:".
    if "://" in path and not any(map(path.startswith, g_pathmgr._path_handlers)):
        raise UserError(f"{path}: no iopath handler is registered for this kind of path.")
    return path


def exists(path: str) -> bool:
    return bool(g_pathmgr.exists(_checked(path)))


def is_folder(path: str) -> bool:
    return bool(g_pathmgr.isdir(_checked(path)))


def names_in(folder: str) -> list[str]:
    return sorted(g_pathmgr.ls(folder)) if is_folder(folder) else []


def absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def local(path: str) -> str:
    """A path on this machine from which the file can be read."""
    if not exists(path):
        raise UserError(f"{path}: no such file.")
    return str(g_pathmgr.get_local_path(path))


def digest(path: str) -> str:
    with open(local(path), "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: str) -> None:
    """Delete a file, or a folder, if there is one."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)  # iopath removes only files
    elif "://" in path and is_folder(path):
        for name in names_in(path):
            remove(join(path, name))
    elif exists(path):
        g_pathmgr.rm(path)


@contextmanager
def writing(path: str) -> Iterator[str]:
    """Yield a local path to write. It becomes `path` only if the block ends without an error."""
    remote = "://" in _checked(path)
    if not remote and os.path.islink(path):
        path = os.path.realpath(path)
    if exists(path) and not g_pathmgr.isfile(path):
        raise UserError(f"Cannot write {path}: it is not a plain file. Choose another --out.")
    folder, name = os.path.split(path)
    try:
        g_pathmgr.mkdirs(folder or ".")
        scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=None if remote else folder)
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(
            f"Cannot write in {folder or '.'}: {cause}. Choose another --out."
        ) from error
    with scratch:
        draft = join(scratch.name, name)
        yield draft
        if remote:
            g_pathmgr.copy_from_local(draft, path, overwrite=True)
        else:
            os.replace(draft, path)


def claim(folder: str, contents: Collection[str], marker: str) -> None:
    """Check that `folder` can be written, and that any of `contents` in it is ours to replace.

    It is ours if the file `marker` is there, which this creates.
    """
    names = names_in(folder)
    if marker not in names and (foreign := sorted(set(names).intersection(contents))):
        raise UserError(
            f"{folder} holds {foreign[0]}, which this command would replace. Choose another --out."
        )
    path = join(folder, marker)
    write_text(path, read_text(path) if marker in names else "")


def read_text(path: str) -> str:
    return Path(local(path)).read_text(encoding="utf-8-sig")


def write_text(path: str, text: str) -> None:
    with writing(path) as draft:
        Path(draft).write_text(text, encoding="utf-8")


def append_line(path: str, line: str) -> None:
    with g_pathmgr.open(path, "a") as file:
        file.write(line + "\n")


def write_json(path: str, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


class Manifest(BaseModel):
    """A versioned JSON file. It is written last, so it also marks its folder as complete."""

    FILE: ClassVar[str]
    VERSION: ClassVar[int] = 1

    @classmethod
    def is_in(cls, folder: str) -> bool:
        return exists(join(folder, cls.FILE))

    def save(self, folder: str) -> None:
        content = {"format_version": self.VERSION, **self.model_dump(mode="json")}
        write_json(join(folder, self.FILE), content)

    @classmethod
    def load(cls, folder: str) -> Self:
        path = join(folder, cls.FILE)
        try:
            content = json.loads(read_text(path))
            if content["format_version"] > cls.VERSION:
                raise UserError(f"{path} was written by a newer prectr. Upgrade to read it.")
            return cls.model_validate(content)
        except (json.JSONDecodeError, KeyError, TypeError, ValidationError) as error:
            raise UserError(f"{path} is damaged, or was not written by prectr.") from error
