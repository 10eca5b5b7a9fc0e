"""Refusing the formats that prectr does not read, by name and with the way out."""

import re
from collections.abc import Collection

from prectr.pipeline.data.compression import compression_of
from prectr.pipeline.errors import UserError

_UNPACK = "Unpack it, and give the files in it"
_RECOMPRESS = "Decompress it, or compress it with gzip or zstd"
_HADOOP = "Decompress it with `hadoop fs -text`, or write it with gzip or zstd"
_SAVE = "Save the sheet as CSV"
_CONVERT = "Convert it to Parquet or CSV"
ONE_OBJECT_A_LINE = (
    "Write one object on each line, as `jq -c` does, or pandas with"
    " to_json(orient='records', lines=True)"
)

_BINARY = (
    (rb"PK\x03\x04.*(xl/worksheets/|xl/workbook|xl/_rels/)", "an Excel workbook (xlsx)", _SAVE),
    (rb"PK\x03\x04.*opendocument\.spreadsheet", "an OpenDocument spreadsheet (ods)", _SAVE),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook (xls)", _SAVE),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb".{257}ustar(\x00|  \x00)", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a", "a RAR archive", _UNPACK),
    (rb"\xfd7zXZ", "compressed with xz", _RECOMPRESS),
    (rb"\x5d\x00\x00", "compressed with lzma", _RECOMPRESS),
    (rb"\x1f\x9d", "compressed with Unix compress", _RECOMPRESS),
    (rb"\xff\x06\x00\x00sNaPpY", "compressed with Snappy", _RECOMPRESS),
    # Two lengths open a block. In UTF-32 text, which starts alike, more zeros follow them.
    (
        rb"(\x00[\x00-\x3f]..){2}(?!\x00)",
        "in a Hadoop codec's blocks (Snappy, LZ4 or LZO)",
        _HADOOP,
    ),
    (rb"\x89LZO", "compressed with lzop", _RECOMPRESS),
    (rb"\x78[\x9c\xda]|\x78\x01[^\n]*[\x00\xf8-\xff]", "compressed with zlib (deflate)", _HADOOP),
    (rb"SEQ[\x04-\x06]|RCF\x01", "a Hadoop SequenceFile or RCFile", _CONVERT),
    (rb"PARE.{0,64}[\x00]", "an encrypted Parquet file", "Write it again without encryption"),
    (rb"ARROW1\x00|FEA1\x00", "a Feather (Arrow IPC) file", _CONVERT),
    (rb"\xff\xff\xff\xff..\x00\x00", "an Arrow IPC stream", _CONVERT),
    (rb"ORC.{0,32}[\x00-\x08]", "an ORC file", _CONVERT),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"\x89HDF", "an HDF5 file", _CONVERT),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"\x80(\x02c|\x03c|[\x04\x05]\x95)", "a pickle", _CONVERT),
    (rb"SQLite format 3\x00", "an SQLite database", _CONVERT),
    (rb".{8}DUCK.\x00", "a DuckDB database", _CONVERT),
    (rb"X\n\x00\x00\x00|RD[AX][23]\n", "an R data file", _CONVERT),
    (rb"<stata_dta>", "a Stata file", _CONVERT),
    (rb"\$FL[23]@", "an SPSS file", _CONVERT),
    (rb"%PDF-", "a PDF document", "Export its table as CSV"),
)
_TEXT = (
    (
        r"([-+.0-9]+\s+)?[0-9]+:[0-9]+:[-+.e0-9]+(\s+[0-9]+:[0-9]+:[-+.e0-9]+)+$",
        "libffm text (field:id:value)",
        "Convert it to CSV, with a column for each field",
    ),
    (r"[-+.0-9]+\s+qid:", "SVMlight ranking text", _CONVERT),
    (r"[-+.0-9]+ ([^ |]+ ){0,2}\|\w+ [^ |]", "Vowpal Wabbit text", _CONVERT),
    (r'\[\s*([\[{"]|\]?$)', "a JSON array", ONE_OBJECT_A_LINE),
    (
        r'"\{\s*\\".*\}(\\n)?"$',
        "JSON with each object inside a string",
        "Unwrap them with `jq -r .`",
    ),
    (r"(?i)<(\?xml|!doctype|html)", "an XML or HTML page", _CONVERT),
    (r"(?i)@relation\s", "an ARFF file", _CONVERT),
    (r"version https://git-lfs", "a Git LFS pointer", "Fetch the data with `git lfs pull`"),
)


def refusal(path: str, kind: str, way_out: str) -> UserError:
    return UserError(f"{path} is {kind}, which prectr does not read. {way_out}.")


def is_spark_vector(keys: Collection[str]) -> bool:
    """Tell Spark ML's record of a dense or sparse vector. JSON leaves out its empty keys."""
    return {"type", "values"} <= set(keys) <= {"type", "size", "indices", "values"}


def check_bytes(path: str, start: bytes) -> None:
    """Refuse a file by its first bytes, which are already decompressed."""
    if compression_of(start):
        raise refusal(path, "compressed twice", "Decompress it once")
    for signature, kind, way_out in _BINARY:
        if re.match(signature, start, re.DOTALL):
            raise refusal(path, kind, way_out)


def check_line(path: str, first_line: str) -> None:
    """Refuse a text file by its first line that is not blank."""
    for signature, kind, way_out in _TEXT:
        if re.match(signature, first_line.strip()):
            raise refusal(path, kind, way_out)
