"""An iopath handler for s3:// paths, set up by boto3's usual variables and files.

iopath's S3PathHandler does not serve: it reports a failed upload as a return value, takes a
refusal for a missing file, and caches files of different buckets under one name.
"""

import hashlib
import io
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from iopath.common.file_io import PathHandler

from prectr.pipeline.errors import UserError

PREFIX = "s3://"
_ABSENT = ("404", "NoSuchKey")
_OVERTAKEN = ("PreconditionFailed", "ConditionalRequestConflict", *_ABSENT)
_TAIL_BYTES = 1 << 16
"""Opening a file fetches this much of its end, which is Arrow's first read of a Parquet file."""


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.removeprefix(PREFIX).partition("/")
    return {"Bucket": bucket, "Key": key}


class S3Handler(PathHandler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._first_use = threading.Lock()

    @cached_property
    def _client(self) -> Any:
        from prectr.pipeline.io.s3_client import new_client

        return new_client()

    @cached_property
    def _downloads(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="prectr-")

    def reconnect(self) -> None:
        """Drop the client, whose connections a forked child must not share with its parent."""
        self.__dict__.pop("_client", None)

    @contextmanager
    def _asking(self, path: str, harmless: tuple[str, ...] = ()) -> Iterator[Any]:
        """Yield the client. An error with a harmless code only ends the block."""
        try:
            from prectr.pipeline.io import s3_client
        except ImportError as error:
            raise UserError(f"{path}: S3 needs boto3. Run: pip install boto3") from error
        try:
            with self._first_use:
                client = self._client
            yield client
        except s3_client.ERRORS as error:
            if s3_client.code_of(error) not in harmless:
                raise s3_client.explained(path, error) from error

    def _get_supported_prefixes(self) -> list[str]:
        return [PREFIX]

    def head(self, path: str) -> Any:
        """Return the object's headers, or None if there is no such object."""
        if _address(path)["Key"]:
            with self._asking(path, _ABSENT) as client:
                return client.head_object(**_address(path))
        return None

    def _names(self, path: str) -> Iterator[str]:
        return filter(None, (name.rstrip("/") for name in self.entries(path)))

    def entries(self, path: str) -> Iterator[str]:
        """Yield the names in a folder. Those of folders end in a slash."""
        bucket, prefix = _address(path.rstrip("/") + "/").values()
        with self._asking(path) as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
                keys = [entry["Key"] for entry in page.get("Contents", [])]
                keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
                yield from (key.removeprefix(prefix) for key in keys)

    def _isfile(self, path: str, **_: Any) -> bool:
        return not path.endswith("/") and self.head(path) is not None

    def _isdir(self, path: str, **_: Any) -> bool:
        return any(self._names(path))

    def _exists(self, path: str, **_: Any) -> bool:
        return self._isfile(path) or self._isdir(path)

    def _ls(self, path: str, **_: Any) -> list[str]:
        return list(self._names(path))

    def _mkdirs(self, path: str, **_: Any) -> None:
        """A folder is there once it holds a file."""

    def _rm(self, path: str, **_: Any) -> None:
        with self._asking(path) as client:
            client.delete_object(**_address(path))

    def _copy_from_local(self, local_path: str, dst_path: str, **_: Any) -> bool:
        with self._asking(dst_path) as client:
            client.upload_file(local_path, **_address(dst_path))
        return True

    def _get_local_path(self, path: str, **_: Any) -> str:
        version = hashlib.sha256(f"{path} {self.head(path)['ETag']}".encode()).hexdigest()
        with self._first_use:
            folder = self._downloads.name
        # The name's ending tells a reader of the compression.
        local = os.path.join(folder, f"{version[:32]}-{os.path.basename(path)}")
        if not os.path.exists(local):
            with self._asking(path) as client:
                client.download_file(Filename=local, **_address(path))
        return local

    def _open(self, path: str, mode: str = "rb", buffering: int = -1, **_: Any) -> io.RawIOBase:
        if mode != "rb":
            raise io.UnsupportedOperation(mode)
        if (end := self._read_part(path, f"-{_TAIL_BYTES}")) is None:
            raise UserError(f"{path}: no such file.")
        return _Ranges(self, path, *end)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        with self._asking(path) as client:
            answer = client.get_object(Range=f"bytes={start}-{stop - 1}", **_address(path))
            content: bytes = answer["Body"].read()
        return content

    def read_start(self, path: str, count: int) -> tuple[int, bytes] | None:
        """Return an object's size and its first bytes in one request, or None if it is absent."""
        found = self._read_part(path, f"0-{count - 1}")
        return found and (found[0], found[1][:count])

    def _read_part(self, path: str, part: str) -> tuple[int, bytes] | None:
        with self._asking(path, _ABSENT) as client:
            try:
                answer = client.get_object(Range=f"bytes={part}", **_address(path))
            except client.exceptions.ClientError as error:
                if error.response["Error"].get("Code") != "InvalidRange":
                    raise
                return 0, b""  # S3 refuses any range of an empty object.
            size = answer.get("ContentRange", f"/{answer['ContentLength']}").rpartition("/")[2]
            return int(size), answer["Body"].read()
        return None

    def sizes_under(self, path: str) -> Iterator[tuple[str, int]]:
        """Yield the object at the path, and all below it, each with its size."""
        bucket, key = _address(path.rstrip("/")).values()
        with self._asking(path) as client:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
                for name, size in ((of["Key"], of["Size"]) for of in page.get("Contents", [])):
                    is_below = not key or f"{name}/".startswith(f"{key}/")
                    if is_below and not name.endswith("/"):
                        yield f"{PREFIX}{bucket}/{name}", size

    def swap(self, path: str, text: str, version: str | None) -> str | None:
        """Write only if the object is at this version, or absent, and return the new version.

        No other write may have the same text.
        """
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._asking(path, _OVERTAKEN) as client:
            return str(client.put_object(Body=text.encode(), **_address(path), **condition)["ETag"])
        # If the answer to a write was lost, its retry is refused because of that very write.
        with self._asking(path, _ABSENT) as client:
            answer = client.get_object(**_address(path))
            if answer["Body"].read() == text.encode():
                return str(answer["ETag"])
        return None


class _Ranges(io.RawIOBase):
    """A remote file that downloads only the bytes that are read."""

    def __init__(self, handler: S3Handler, path: str, size: int, tail: bytes) -> None:
        self._handler, self._path, self._size, self._place = handler, path, size, 0
        self._tail = tail

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._place = (0, self._place, self._size)[whence] + offset
        return self._place

    def read(self, size: int = -1, /) -> bytes:
        start, stop = self._place, self._size if size < 0 else min(self._place + size, self._size)
        self._place = max(start, stop)
        if start >= (tail_start := self._size - len(self._tail)):
            return self._tail[start - tail_start : stop - tail_start]
        return self._handler.read_range(self._path, start, stop) if stop > start else b""
