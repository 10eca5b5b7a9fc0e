"""An iopath handler for s3:// paths, set up by boto3's usual variables and files.

iopath's S3PathHandler does not serve: it reports a failed upload as a return value, takes a
refusal for a missing file, and caches files of different buckets under one name.
"""

import hashlib
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from iopath.common.file_io import PathHandler

from prectr.pipeline.errors import Interruption, UserError

PREFIX = "s3://"
_ABSENT = ("404", "NoSuchKey")
_OVERTAKEN = ("PreconditionFailed", "ConditionalRequestConflict", *_ABSENT)


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.removeprefix(PREFIX).partition("/")
    return {"Bucket": bucket, "Key": key}


class S3Handler(PathHandler):  # type: ignore[misc]
    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        return boto3.Session().client("s3", config=Config(retries={"mode": "standard"}))

    @cached_property
    def _downloads(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="prectr-")

    @contextmanager
    def _asking(self, path: str, harmless: tuple[str, ...] = ()) -> Iterator[Any]:
        """Yield the client. An error with a harmless code only ends the block."""
        try:
            from boto3.exceptions import Boto3Error
            from botocore import exceptions
        except ImportError as error:
            raise UserError(f"{path}: S3 needs boto3. Run: pip install boto3") from error
        try:
            yield self._client
        except exceptions.ClientError as error:
            if error.response["Error"].get("Code") not in harmless:
                passing = error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
                raise (Interruption if passing else UserError)(f"{path}: {error}") from error
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise Interruption(f"{path}: {error}") from error
        except (exceptions.BotoCoreError, Boto3Error) as error:
            raise UserError(f"{path}: {error}") from error

    def _get_supported_prefixes(self) -> list[str]:
        return [PREFIX]

    def head(self, path: str) -> Any:
        """Return the object's headers, or None if there is no such object."""
        if _address(path)["Key"]:
            with self._asking(path, _ABSENT) as client:
                return client.head_object(**_address(path))
        return None

    def _names(self, path: str) -> Iterator[str]:
        bucket, prefix = _address(path.rstrip("/") + "/").values()
        with self._asking(path) as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
                keys = [entry["Key"] for entry in page.get("Contents", [])]
                keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
                yield from filter(None, (key.removeprefix(prefix).rstrip("/") for key in keys))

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
        # The name's ending tells a reader of the compression.
        local = os.path.join(self._downloads.name, f"{version[:32]}-{os.path.basename(path)}")
        if not os.path.exists(local):
            with self._asking(path) as client:
                client.download_file(Filename=local, **_address(path))
        return local

    def _open(self, path: str, mode: str = "rb", buffering: int = -1, **_: Any) -> io.RawIOBase:
        if mode != "rb":
            raise io.UnsupportedOperation(mode)
        if (head := self.head(path)) is None:
            raise UserError(f"{path}: no such file.")
        return _Ranges(self, path, head["ContentLength"])

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        with self._asking(path) as client:
            answer = client.get_object(Range=f"bytes={start}-{stop - 1}", **_address(path))
            content: bytes = answer["Body"].read()
        return content

    def read_start(self, path: str, count: int) -> tuple[int, bytes] | None:
        """Return an object's size and its first bytes in one request, or None if it is absent."""
        with self._asking(path, _ABSENT) as client:
            try:
                answer = client.get_object(Range=f"bytes=0-{count - 1}", **_address(path))
            except client.exceptions.ClientError as error:
                if error.response["Error"].get("Code") != "InvalidRange":
                    raise
                return 0, b""  # S3 refuses any range of an empty object.
            size = answer.get("ContentRange", f"/{answer['ContentLength']}").rpartition("/")[2]
            return int(size), answer["Body"].read(count)
        return None

    def files_under(self, path: str) -> Iterator[str]:
        """Yield the object at the path, and all below it."""
        bucket, key = _address(path.rstrip("/")).values()
        with self._asking(path) as client:
            for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key):
                for name in (entry["Key"] for entry in page.get("Contents", [])):
                    is_below = not key or f"{name}/".startswith(f"{key}/")
                    if is_below and not name.endswith("/"):
                        yield f"{PREFIX}{bucket}/{name}"

    def swap(self, path: str, text: str, version: str | None) -> str | None:
        """Write only if the object is at this version, or absent, and return the new version."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._asking(path, _OVERTAKEN) as client:
            return str(client.put_object(Body=text.encode(), **_address(path), **condition)["ETag"])
        return None


class _Ranges(io.RawIOBase):
    """A remote file that downloads only the bytes that are read."""

    def __init__(self, handler: S3Handler, path: str, size: int) -> None:
        self._handler, self._path, self._size, self._place = handler, path, size, 0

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
        return self._handler.read_range(self._path, start, stop) if stop > start else b""
