"""Whether torch, FBGEMM and TorchRec fit each other and this machine, and how to mend them."""

import json
import logging
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module, metadata, util
from pathlib import Path

from prectr import __version__
from prectr.launch.versions import Versions, fits, for_torch
from prectr.pipeline.errors import UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stack:
    """What is installed, as far as shows without loading a library that may crash."""

    torch: str | None
    torchrec: str | None
    fbgemm: str | None
    fbgemm_build: str | None
    has_gpu: bool

    @classmethod
    def find(cls) -> "Stack":
        # Both FBGEMM builds write the same files, so only the files tell which was last.
        spec = util.find_spec("fbgemm_gpu")
        build: dict[str, str] = {}
        if spec and spec.origin:
            note = Path(spec.origin).parent / "docs" / "target.default.json.py"
            build = json.loads(note.read_text()) if note.exists() else {}
        return cls(
            torch=_version("torch"),
            torchrec=_version("torchrec"),
            fbgemm=build.get("version"),
            fbgemm_build=build.get("variant"),
            has_gpu=_has_gpu(),
        )

    @property
    def cpu_torch(self) -> bool:
        return (self.torch or "").endswith("+cpu")

    @property
    def wanted_build(self) -> str:
        return "cuda" if self.has_gpu and not self.cpu_torch else "cpu"

    @property
    def wanted(self) -> Versions:
        return for_torch(self.torch)

    @property
    def is_for_other_nodes(self) -> bool:
        """Tell whether this is a whole CUDA installation, seen from a machine without a GPU."""
        is_cuda = self.fbgemm_build == "cuda" and not self.cpu_torch
        return is_cuda and not self.has_gpu and replace(self, has_gpu=True).fault() is None

    def fault(self) -> str | None:
        """Describe the first mismatch among the libraries and this machine, if there is one."""
        for name, found, wanted in self._versions():
            if not fits(found, wanted):
                return f"{name} is {found or 'not installed'}, and prectr needs {wanted}"
        if self.fbgemm_build != self.wanted_build:
            reason = "this machine has a GPU" if self.has_gpu else "this machine has no GPU"
            reason = "torch is the CPU build" if self.cpu_torch else reason
            return f"FBGEMM is the {str(self.fbgemm_build).upper()} build, but {reason}"
        return None

    def remedy(self, everything: bool = False) -> str:
        """Return the pip command that mends the installation."""
        pip = f"{shlex.quote(sys.executable)} -m pip install"
        wanted = self.wanted
        # === keeps pip from taking the empty package that stands in for the CUDA build.
        fbgemm = "fbgemm-gpu===" if self.wanted_build == "cuda" else "fbgemm-gpu-cpu=="
        # Without --no-deps, torchrec would bring the CUDA FBGEMM.
        pins = f"{fbgemm}{wanted.fbgemm} torchrec=={wanted.torchrec}"
        steps = [f"{pip} --force-reinstall --no-deps {pins}"]
        if everything or not fits(self.torch, wanted.torch):
            steps.insert(0, f"{pip} --force-reinstall torch=={wanted.torch}")
        return " && ".join(steps)

    def _versions(self) -> list[tuple[str, str | None, str]]:
        return [
            ("torch", self.torch, self.wanted.torch),
            ("FBGEMM", self.fbgemm, self.wanted.fbgemm),
            ("torchrec", self.torchrec, self.wanted.torchrec),
        ]


def _has_gpu() -> bool:
    """Tell whether this machine has an NVIDIA GPU, by the same test as the Makefile."""
    probe = "test -e /dev/nvidiactl || nvidia-smi -L"
    return subprocess.run(probe, shell=True, capture_output=True).returncode == 0


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def require(load: bool = True) -> None:
    """Stop, with the command that mends it, unless the libraries fit and load."""
    stack = Stack.find()
    if stack.is_for_other_nodes:
        version = stack.wanted.fbgemm
        raise UserError(
            "FBGEMM is the CUDA build, which cannot load without a GPU. Run this on a GPU node. Or"
            f" put PYTHONPATH=~/fbgemm-cpu-{version} before the command, after you have made that"
            f" folder, which leaves the environment alone: {shlex.quote(sys.executable)} -m pip"
            f" install --no-deps --target ~/fbgemm-cpu-{version} fbgemm-gpu-cpu=={version}"
        )
    if fault := stack.fault():
        raise UserError(f"{fault}. Mend it with: {stack.remedy()}")
    if not load:
        return
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.ERROR))  # FBGEMM logs a failure before raising it.
    try:
        for name in ("torch", "fbgemm_gpu", "torchrec"):
            import_module(name)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0]
        remedy = stack.remedy(everything=name == "torch")
        raise UserError(f"{name} does not load ({cause}). Mend it with: {remedy}") from error
    finally:
        logging.disable(disabled)
    if stack.has_gpu and stack.cpu_torch:
        logger.info(
            "This machine has a GPU, but torch is the CPU build. To use the GPU, run:"
            f" {shlex.quote(sys.executable)} -m pip install --force-reinstall"
            f" 'torch==={stack.wanted.torch}' 'fbgemm-gpu==={stack.wanted.fbgemm}'"
        )
    from prectr.launch.gpu_check import require_usable_gpus

    require_usable_gpus(_version("fbgemm-gpu") or str(stack.fbgemm))


def examine(paths: Sequence[str] = ()) -> Iterator[str]:
    """Describe the installation, and prove it on all ranks. Each must take every line."""
    stack = Stack.find()
    yield f"prectr    {__version__}, Python {platform.python_version()}"
    yield f"torch     {stack.torch}"
    yield f"torchrec  {stack.torchrec}"
    yield f"FBGEMM    {stack.fbgemm} ({stack.fbgemm_build})"
    require()
    from prectr.launch.cluster_check import examine_job
    from prectr.pipeline.distributed.context import init_distributed

    installed = f"prectr {__version__}, torch {stack.torch}, TorchRec {stack.torchrec}"
    with init_distributed() as context:
        yield from examine_job(context, f"{installed}, FBGEMM {stack.fbgemm}", paths)
