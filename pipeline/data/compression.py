"""The compressions that Arrow reads and writes, under the names that it gives them."""

import os
import re

SUFFIXES = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".br": "brotli",
}
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
}


def compression_of(start: bytes, path: str = "") -> str | None:
    """Tell a file's compression from its first bytes, since names mislead. Brotli has only that."""
    for name, signature in _SIGNATURES.items():
        if re.match(signature, start):
            return name
    return "brotli" if start and os.path.splitext(path)[1].lower() == ".br" else None
