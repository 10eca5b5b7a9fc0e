"""What torchx starts on each node: torchrun, with a user's mistake shown as one line.

Usage: python -m prectr.launch.agent TORCHRUN_FLAGS... -m prectr VERB ARGUMENTS...
"""

import logging
import os
import sys
import tempfile
from collections.abc import Sequence

from prectr.launch import cli, doctor
from prectr.pipeline.errors import UserError


def _launch(flags: Sequence[str], command: Sequence[str]) -> int:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import elastic_launch
    from torch.distributed.run import config_from_args, parse_args

    # Our arguments go round torchrun's parser, which would take some for its own. It also
    # expands $macros in them.
    arguments = parse_args(flags)
    arguments.training_script_args = [word.replace("$", "$$") for word in command]
    if arguments.nnodes == "1":
        arguments.local_addr = "localhost"  # a laptop's own name often does not resolve
    # torchrun would give each worker one thread. Left unset, workers share the cores out.
    chosen = "OMP_NUM_THREADS" in os.environ
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    config, program, program_arguments = config_from_args(arguments)
    if not chosen:
        del os.environ["OMP_NUM_THREADS"]
    # This would log a failure that the exception below describes in full.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as errors:
        os.environ[cli.ERROR_FILE] = errors.name
        try:
            elastic_launch(config, program)(*program_arguments)
        except ChildFailedError:
            if not (line := errors.readline()):
                raise
            print(line, end="", file=sys.stderr)
            return 2
    return 0


def main(argv: Sequence[str]) -> int:
    split = argv.index("-m") + 2
    try:
        if cli.parse(argv[split:]).verb not in ("prepare", "synth"):
            doctor.require(load=False)
    except UserError as error:
        return cli.report(error)
    return _launch(argv[:split], argv[split:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
