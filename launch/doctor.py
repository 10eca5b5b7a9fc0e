"""Whether torch, FBGEMM and TorchRec fit each other and this machine, and how to mend them."""

import json
import logging
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module, metadata, util
from pathlib import Path

from prectr import __version__
from prectr.pipeline.errors import UserError

logger = logging.getLogger(__name__)

TORCH, FBGEMM, TORCHREC = "2.13.0", "1.8.0", "1.8.0"


@dataclass(frozen=True)
class Stack:
    """The stack is what is installed, as far as shows without loading a library that may crash."""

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

    def fault(self) -> str | None:
        """Describe the first mismatch among the libraries and this machine, if there is one."""
        for name, found, wanted in self._versions():
            if not _fits(found, wanted):
                return f"{name} is {found or 'not installed'}, and prectr needs {wanted}"
        if self.fbgemm_build != self.wanted_build:
            reason = "this machine has a GPU" if self.has_gpu else "this machine has no GPU"
            reason = "torch is the CPU build" if self.cpu_torch else reason
            return f"FBGEMM is the {str(self.fbgemm_build).upper()} build, but {reason}"
        return None

    def remedy(self, everything: bool = False) -> str:
        """Return the pip command that mends the installation."""
        pip = f"{shlex.quote(sys.executable)} -m pip install"
        # === keeps pip from taking the empty package that stands in for the CUDA build.
        fbgemm = "fbgemm-gpu===" if self.wanted_build == "cuda" else "fbgemm-gpu-cpu=="
        # Without --no-deps, torchrec would bring the CUDA FBGEMM.
        steps = [f"{pip} --force-reinstall --no-deps {fbgemm}{FBGEMM} torchrec=={TORCHREC}"]
        if everything or not _fits(self.torch, TORCH):
            steps.insert(0, f"{pip} --force-reinstall torch=={TORCH}")
        return " && ".join(steps)

    def _versions(self) -> list[tuple[str, str | None, str]]:
        return [
            ("torch", self.torch, TORCH),
            ("FBGEMM", self.fbgemm, FBGEMM),
            ("torchrec", self.torchrec, TORCHREC),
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


def _fits(found: str | None, wanted: str) -> bool:
    return found is not None and found.split(".")[:2] == wanted.split(".")[:2]


def require(load: bool = True) -> None:
    """Stop, with the command that mends it, unless the libraries fit and load."""
    stack = Stack.find()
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
            f" 'torch==={TORCH}' 'fbgemm-gpu==={FBGEMM}'"
        )


def examine() -> Iterator[str]:
    """Describe the installation, and prove it with one fused table update."""
    stack = Stack.find()
    yield f"prectr    {__version__}, Python {platform.python_version()}"
    yield f"torch     {stack.torch}"
    yield f"torchrec  {stack.torchrec}"
    yield f"FBGEMM    {stack.fbgemm} ({stack.fbgemm_build})"
    require()
    import torch

    from prectr.benchmarks.workload import train_briefly
    from prectr.pipeline.distributed.context import has_fast_bf16, init_distributed

    with init_distributed() as context:
        on_gpu = context.device.type == "cuda"
        gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if on_gpu else ""
        yield f"device    {gpus or f'CPU, {torch.get_num_threads()} threads'}"
        yield f"precision {'bf16' if has_fast_bf16(context.device) else 'fp32 (no fast bf16 here)'}"
        train_briefly(context)
    yield "A short training run on sharded tables worked."
