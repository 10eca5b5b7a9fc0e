"""The `prectr` command. Heavy libraries are imported only once a verb runs."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn, get_args

from prectr import __version__
from prectr.pipeline.config.presets import PresetName
from prectr.pipeline.distributed.hardware import GPU_GIB
from prectr.pipeline.errors import UserError, report, system_refusals
from prectr.pipeline.observability.console import logging_to_console
from prectr.pipeline.study.space import GRIDS

_NEED_DATA = ("fit", "prepare", "pretrain", "compare", "tune", "predict")
_ENCODING_HELP = "For text that is not UTF-8, add a setting such as data.encoding=cp1252."
_SETTINGS_HELP = "Settings follow as key=value, for example finetune.epochs=2 model.name=dnn."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def count(text: str) -> int:
    """1000000, 1,000,000 or 1e6."""
    number = float(text.replace(",", ""))
    if not 1 <= number <= 1e12 or number % 1:
        raise ValueError(text)
    return int(number)


def counts(text: str) -> list[int]:
    """1e6,1e7. Commas before three digits that start with 0 mark thousands, and are refused."""
    if re.search(r",0\d\d", text):
        raise ValueError(text)
    return list(map(count, text.split(",")))


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def fractions(text: str) -> list[float]:
    """0.1,1 or 10%,100%."""
    return [float(own[:-1]) / 100 if own.endswith("%") else float(own) for own in names(text)]


def _bench_flags(own: _Parser) -> None:
    own.add_argument("data", nargs="*", metavar="DIR", help="a prepared folder, or synthetic rows")
    swept = own.add_argument_group("lists, such as 1,2,4, make a sweep")
    swept.add_argument("--objective", type=names, default=["rfd"], metavar="NAME")
    swept.add_argument("--model", type=names, default=[None], metavar="NAME")
    for flag, value in (("--features", "M"), ("--batch-size", "B"), ("--ranks", "N")):
        swept.add_argument(flag, type=counts, default=[None], metavar=value)
    own.add_argument("--precision", choices=("auto", "fp32", "bf16"))
    own.add_argument("--threads", type=count, metavar="T", help="of each rank")
    own.add_argument("--rounds", type=count, default=5, help="turns that each side takes")
    own.add_argument("--steps", type=count, default=8, help="steps in a turn")
    own.add_argument("--no-baseline", action="store_true")
    own.add_argument("--peers", action="store_true", help="also time fused AdamW and torch-rechub")
    own.add_argument("--config", metavar="TOML", help="a file of settings")
    own.add_argument("--json", action="store_true", help="print one JSON object")
    own.add_argument("--plot", metavar="FILE", help=".png, .svg or .pdf")
    own.add_argument("--trace", metavar="FILE", help="a profiler trace, as JSON for Perfetto")


def _parser() -> _Parser:
    parser = _Parser(
        prog="prectr",
        description="Pretrain, finetune and score click-through-rate models.",
        epilog="To run a verb on several ranks: torchx run -s local_cwd prectr.VERB -j 1x2 -- ARGS",
    )
    parser.add_argument("--version", action="version", version=f"prectr {__version__}")
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)

    def verb(name: str, summary: str, epilog: str | None = None) -> _Parser:
        return verbs.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )

    def data_verb(name: str, summary: str, out: str) -> _Parser:
        own = verb(name, summary, _SETTINGS_HELP)
        own.add_argument(
            "data", nargs="*", metavar="DATA", help="CSV, TSV or Parquet files, or a folder"
        )
        own.add_argument("--out", required=True, metavar=out, help="the folder to write")
        own.add_argument("--label", metavar="COL", help="the column that holds the click")
        own.add_argument("--preset", metavar="NAME", help=", ".join(get_args(PresetName)))
        for split in ("valid", "test"):
            text = f"a file or folder of {split} rows (default: cut from DATA)"
            own.add_argument(f"--{split}", action="append", default=[], metavar="F", help=text)
        own.add_argument("--config", metavar="TOML", help="a file of settings")
        return own

    own = data_verb("fit", "prepare, pretrain, finetune and test", "RUN")
    own.add_argument("--init-from", metavar="RUN", help="go on from it, and grow its vocabulary")
    data_verb("prepare", "encode raw files once, for many runs", "DIR")
    data_verb("pretrain", "pretrain a backbone; needs no label", "RUN")
    own = data_verb("finetune", "finetune and test a pretrained backbone", "RUN")
    own.add_argument(
        "--pretrained", required=True, metavar="RUN", help="its data is used if DATA is left out"
    )

    own = data_verb("compare", "tell whether pretraining pays on this data", "DIR")
    for flag, text in (
        ("--objectives", "each against scratch (default: rfd,mfp,cl4ctr); rfd+cl4ctr does both"),
        ("--models", "default: model.name"),
    ):
        own.add_argument(flag, type=names, default=[], metavar="A,B", help=text)
    own.add_argument(
        "--label-fractions", type=fractions, default=[], metavar="F,G", help="as 0.1,1"
    )
    own.add_argument("--seeds", type=count, default=5, metavar="N", help="runs of each arm (5)")
    own.add_argument("--trials", type=count, default=8, metavar="N", help="to tune each arm (8)")

    own = data_verb("tune", "search for settings, on validation rows", "DIR")
    own.add_argument("--trials", type=count, metavar="N", help="default: a whole grid, or else 20")
    own.add_argument("--grid", metavar="NAME", help=f"a study of the papers: {', '.join(GRIDS)}")
    own.epilog = (
        f"{own.epilog} To vary one: search.finetune.lr=0.001..0.01 search.model.name=dnn,fm"
    )

    own = verb("evaluate", "print a run's AUC and logloss as JSON", _ENCODING_HELP)
    own.add_argument("run", metavar="RUN")
    own.add_argument("data", nargs="*", metavar="DATA", help="default: the run's own splits")
    own.add_argument("--label", metavar="COL", help="default: the run's")
    own.add_argument("--group-by", metavar="FIELD", help="also the mean AUC within its values")

    own = verb("export", "write a folder with all that scoring needs")
    own.add_argument("run", metavar="RUN")
    own.add_argument("--out", required=True, metavar="DIR", help="the folder to write")
    own.add_argument("--int8", action="store_true", help="store tables in a quarter of the bytes")
    own.add_argument("--onnx", action="store_true", help="also write model.onnx")

    own = verb("predict", "score raw rows", _ENCODING_HELP)
    own.add_argument("run", metavar="RUN_OR_EXPORT")
    own.add_argument("--keep", type=names, default=[], metavar="A,B", help="columns to copy")
    own.add_argument("--allow-import", action="store_true", help="of an export's own class")
    own.add_argument("data", nargs="*", metavar="DATA", help="rows to score; labels are ignored")
    own.add_argument("--out", required=True, metavar="FILE", help=".csv or .parquet")

    own = verb("synth", "write a synthetic click log")
    own.add_argument("--rows", type=int, default=100_000, metavar="N")
    own.add_argument("--features", type=int, default=10_000, metavar="M", help="distinct ids")
    own.add_argument("--seed", type=int, default=0)
    own.add_argument("--out", required=True, metavar="FILE", help=".csv or .parquet")

    _bench_flags(verb("bench", "time the trainer against the papers' recipe", _SETTINGS_HELP))

    own = verb("plan", "show the sharding and the memory on a given cluster", _SETTINGS_HELP)
    own.add_argument("data", nargs="*", metavar="DIR", help="a prepared folder")
    own.add_argument("--features", type=count, metavar="M", help="in place of DIR, as 1e9")
    own.add_argument("--fields", type=count, default=26, metavar="F", help="with --features")
    own.add_argument("-j", default="1x1", metavar="NxM", help="nodes x ranks on each node")
    own.add_argument(
        "--device", default="cpu", metavar="NAME", help=f"cpu, {', '.join(GPU_GIB)}, or a GPU's GiB"
    )
    own.add_argument(
        "--host-memory", type=float, metavar="GIB", help="of a node (default: as on this machine)"
    )
    own.add_argument("--config", metavar="TOML", help="a file of settings")
    own.add_argument("--json", action="store_true", help="print one JSON object")

    own = verb("list", "show the models and objectives, with their settings")
    own.add_argument("name", nargs="?", metavar="NAME", help="only this one, or my_pkg.nets:MyNet")
    own.add_argument("--json", action="store_true", help="print one JSON object")

    verb("doctor", "check that torch and FBGEMM fit each other and this machine")
    return parser


def _is_setting(word: str) -> bool:
    # A partition's path, day=1/part.parquet, looks like a setting too.
    return bool(re.match(r"[A-Za-z_][\w-]*(\.[^=/]+)?=", word)) and not os.path.exists(word)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Files, flags and settings may come in any order."""
    arguments, rest = _parser().parse_known_args(argv)
    words = [*getattr(arguments, "data", []), *(word for word in rest if word != "--")]
    arguments.settings = [word for word in words if _is_setting(word)]
    unknown = [word for word in words if word.startswith("-") or "data" not in arguments]
    if "config" not in arguments:
        unknown += [word for word in arguments.settings if not word.startswith("data.encoding=")]
    if unknown:
        raise UserError(f"Unknown argument {unknown[0]}. See `prectr {arguments.verb} --help`.")
    arguments.data = [word for word in words if not _is_setting(word)]
    if not arguments.data and arguments.verb in _NEED_DATA:
        raise UserError(f"No DATA was given. See `prectr {arguments.verb} --help`.")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    # torch's C++ would advise against the DDP setting that makes a resumed run exact.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces its start and its end
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        from prectr.launch import verbs

        with logging_to_console(always=True), system_refusals():
            verbs.run(arguments)
    except UserError as error:
        return report(error)
    except KeyboardInterrupt:
        return 130
    return 0
