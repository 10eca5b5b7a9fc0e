"""Seeded columns of every Arrow type, and awkward texts, for the tests of the encoder."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa

WORDS = [
    *("a", " a ", "", "17", "17.0", "-3.0", "1.50", "x.0", "True", "FALSE", "true", "é", "e\u0301"),
    *("NULL", "a,b", "it's", 'q"', "a\\b", "{x}", "a=b", "日本", "\xa0b", "1e5", "-0", "a b", "?"),
]


def typed_columns(seed, rows):
    """Each column has a dozen or more distinct values, and some nulls."""
    random, size = np.random.default_rng(seed), 24
    small, seconds = random.integers(-99, 99, size), random.integers(10**9, 2 * 10**9, size)
    floats = np.r_[random.normal(size=size - 8) * 10.0 ** random.integers(-7, 5, size - 8)]
    floats = np.r_[floats, 0.1, 0.7, -0.0, 17, 1e-4, 1e-5, 0.5, 1024]
    words = [WORDS[i] for i in random.permutation(len(WORDS))[:size]]
    decimals = [Decimal(int(n)) / 100 for n in small]
    lists = [[int(n) for n in random.integers(9, size=i % 4)] for i in range(size)]
    pools = {
        "bool": pa.array(small > 0),
        "int8": pa.array(small, pa.int8()),
        "int64": pa.array(seconds * 1000),
        "uint32": pa.array(seconds, pa.uint32()),
        "float16": pa.array(floats.astype(np.float16)),
        "float32": pa.array(floats.astype(np.float32)),
        "float64": pa.array(np.r_[floats[5:], 1e16, 1e23, 1.5e30, np.inf, 2.0**40 + 0.5]),
        "decimal": pa.array(decimals, pa.decimal128(9, 2)),
        "decimal_fraction": pa.array(decimals, pa.decimal128(2, 2)),
        "decimal_fine": pa.array([d / 10**7 for d in decimals], pa.decimal128(38, 9)),
        "decimal32": pa.array(decimals, pa.decimal32(5, 2)),
        "decimal256": pa.array(decimals, pa.decimal256(20, 2)),
        "string": pa.array(words),
        "large_string": pa.array(words, pa.large_string()),
        "string_view": pa.array(words),
        "binary": pa.array([word.encode() + random.bytes(1) for word in words]),
        "fixed_binary": pa.array([random.bytes(3) for _ in words], pa.binary(3)),
        "uuid": pa.array([uuid.UUID(bytes=random.bytes(16)).bytes for _ in words], pa.uuid()),
        "date32": pa.array(np.r_[seconds[1:] // 86_400, 2_932_896].astype(np.int32), pa.date32()),
        "date64": pa.array(seconds // 86_400 * 86_400_000, pa.date64()),
        "time32": pa.array((seconds % 86_400).astype(np.int32), pa.time32("s")),
        "time64": pa.array(seconds % 86_400 * 10**6 + abs(small) * 1000, pa.time64("us")),
        "timestamp_s": pa.array(seconds, pa.timestamp("s")),
        "timestamp_ms": pa.array(seconds * 1000 + small, pa.timestamp("ms")),
        "timestamp_ns": pa.array(seconds * 10**9 + small, pa.timestamp("ns")),
        "zoned": pa.array(seconds * 10**6 + small, pa.timestamp("us", "Asia/Kolkata")),
        "duration_s": pa.array(small * 1000, pa.duration("s")),
        "duration_ms": pa.array(small * 100, pa.duration("ms")),
        "duration_ns": pa.array(seconds, pa.duration("ns")),
        "dictionary": pa.array(words).dictionary_encode(),
        "dictionary_int": pa.array(small).dictionary_encode(),
        "struct": pa.StructArray.from_arrays(
            [
                pa.array(words),
                pa.array(small, mask=small % 5 == 0),
                pa.array(floats.astype(np.float32)),
                pa.array(small > 0),
                pa.array([datetime.date(2024, 1, 1 + i) for i in range(size)]),
                pa.array(lists),
            ],
            ["word", "it's", "size", "on", "day", "parts"],
        ),
        "map": pa.array(
            [[(words[n] or "k", n) for n in sorted(set(items))] for items in lists],
            pa.map_(pa.string(), pa.int32()),
        ),
        "list": pa.array(lists),
        "list_float32": pa.array([[n / 10 for n in v] for v in lists], pa.list_(pa.float32())),
        "list_string": pa.array(
            [[*(words[n] for n in v), *[None] * (len(v) % 2)] for v in lists],
            pa.large_list(pa.string()),
        ),
        "list_duration": pa.array(lists, pa.list_(pa.duration("ms"))),
        "list_fixed": pa.array([[n % 3, n % 5] for n in range(size)], pa.list_(pa.int8(), 2)),
        "list_nested": pa.array([[items, [7]] for items in lists]),
        "list_struct": pa.array([[{"n": n} for n in items] for items in lists]),
        "null": pa.nulls(size),
    }
    columns = {}
    for name, pool in pools.items():
        gaps = random.random(rows) < 0.05 * (name != "list_fixed")
        columns[name] = pool.take(pa.array(random.integers(len(pool), size=rows), mask=gaps))
    columns["string_view"] = columns["string_view"].cast(pa.string_view())
    return pa.table(columns)


NUMBERS = [
    *("0", "-0", "1", "2", "2.5", "3", "-3.5", "007", "+1", "+-1", "1.", ".5", "1e3", "1E-2", "1e"),
    *("1_000", "1,5", "1,500", "-1,500", "0,500", "1.196", "1,234.5", "1.234,5", "1 234", "$1.37"),
    *("1.3%", "(5)", "inf", "-Infinity", "nan", "NA", "\\N", "1e999", "-1e30", "0x10", "\u0661"),
    *("true", "V57", "", "\t4", "9" * 30, "0.1", "0.10000000149011612", "7.38905609893065"),
]
TIMES = [
    *("2024-1-2", "2024/01/02", "2024-01/02", "2024-01-02T03", "2024-01-02 03:04", "2024-02-30"),
    *("2024-01-02 3:4:5", "2024-01-02 23:59:59.9999999", "2024-01-02 24:00:00", "0000-01-01"),
    *("2024-01-02 23:59:60", "2024-01-02T03:04Z", "2024-01-02T01:04+02:00", "2024-01-02 03:"),
    *("2024-01-02 03:04:05+0230", "2024-01-02 03:04:05 +02:00", "2024-01-02 03:04:05+2"),
    *("2024-01-02 03:04:05 UTC", "2024-07-02 03:04:05 PST", "2024-07-02 03:04:05 CEST"),
    *("2024-10-27 02:30:00 Europe/Paris", "2024-03-31 02:30:00 europe/paris", "1500-03-01"),
    *("2024-01-02 03:04:05 GMT+2", "2024-01-02 03:04:05 PM", "9999-12-31 23:59:59.999999"),
    *("9999-12-31 23:59:59-05", "1.2.2024", "1.2.24", "13.12.2024 07:08", "31.4.2024", "epoch"),
    *("1/2/2024 12:04 am", "12/31/9999 1:04 PM", "1/2/2024 13:04 PM", "3 JAN 2024", "3 June 2024"),
    *("14102100", "1410210", "14102124", "14102100.0", "1700000000", "1700000000000", "-1.5"),
    *("1700002799.9999996", "1e12", "1e15", "infinity", "NaT", "", "soon"),
]
TIME_FORMATS = [
    *("iso", "epoch_s", "epoch_ms", "%d.%m.%Y", "%d.%m.%y", "%d.%m.%Y %H:%M", "%y%m%d%H"),
    *("%m/%d/%Y %I:%M %p", "%d %b %Y", "%d %B %Y", "%Y-%d-%m", "%x %X%z"),
]
BAGS = ["b|a", " c | a|", "|", "", "7.0|True|7", "[1, 2]", "['a', 'b']", "[a]|[b]", "é|e\u0301|B"]
