"""The only calls that delete or replace a file. No module outside this package may use them.

Each caller first proves that prectr wrote the file: see `record`, `drafts` and `lock`.
"""

import os
import shutil
from contextlib import suppress

from prectr.pipeline.io.access import is_remote, manager


def delete_file(path: str) -> None:
    if is_remote(path):
        manager(path).rm(path)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)


def delete_if_empty(folder: str) -> None:
    if not is_remote(folder):
        with suppress(OSError):
            os.rmdir(folder)


def delete_tree(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def move_into_place(draft: str, path: str) -> None:
    """Give a finished local file its name, in one step."""
    if is_remote(path):
        manager(path).copy_from_local(draft, path, overwrite=True)
    else:
        os.replace(draft, path)
