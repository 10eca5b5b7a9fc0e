"""Running commands in forked processes that are killed, or meet a full disk, at a chosen moment."""

import errno
import itertools
import os
import signal
import sys
import tempfile
import traceback

from prectr.launch.cli import main
from support import _FORKS

KILLED = -signal.SIGKILL
TINY = [
    *("model.name=dnn", "model.hidden=4", "model.embedding_dim=4", "precision=fp32"),
    *("batch_size=64", "data.drop=time,brand,site,country,device,price"),
    *("pretrain.epochs=1", "finetune.epochs=2", "checkpoint.every_steps=2"),
]
_CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")


def _serve(results, function, arguments):
    try:
        results.put((function(*arguments), None))
    except BaseException:
        results.put((None, traceback.format_exc()))


def in_fresh_process(function, *arguments):
    """Call the function in a process that has no threads, and so may call `forked`."""
    results = _FORKS.Queue()
    process = _FORKS.Process(target=_serve, args=(results, function, arguments))
    process.start()
    try:
        value, failure = results.get(timeout=600)
    finally:
        process.kill()
    assert failure is None, failure
    return value


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def count_changes(command):
    """Run a command to its end, and return how many changes it makes to files."""
    status, printed = forked(command, lambda: os.write(2, b"<change>"), at=None)
    assert status == 0, printed
    return printed.count("<change>")


def forked(command, fault=None, at=0, matching=""):
    """Run a command, and return its exit status and what it printed.

    The `fault` comes just before change number `at` to a file whose path holds `matching`, or
    before each if `at` is None.
    """
    changes = itertools.count()

    def watch(event, arguments):
        is_counted = event in _CHANGES and matching in str(arguments[event == "os.rename"])
        if is_counted and at in (next(changes), None):
            fault()

    with tempfile.TemporaryFile() as printed:
        if not (child := os.fork()):
            status = 70
            try:
                for stream in (1, 2):
                    os.dup2(printed.fileno(), stream)
                if fault:
                    sys.addaudithook(watch)
                status = main(list(map(str, command)))
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        printed.seek(0)
        return status, printed.read().decode()
