"""torchx components: `torchx run -s local_cwd prectr.VERB -j 1x2 -- ARGUMENTS`.

torchx reads each function's signature from this file's source, so each is written out. It takes
every function here for a component, and knows only `Optional` for an optional value.
"""

from typing import Optional

from torchx import specs

from prectr.launch import app

_ARGUMENTS = """

    Args:
        args: the verb's own arguments, after `--`
        j: nodes x ranks on each node
        cpu: cores to ask for on each node
        gpu: GPUs to ask for on each node
        memMB: memory to ask for on each node
        image: a container image with prectr installed, for schedulers that use one
    """


def fit(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Prepare, pretrain, finetune and test."""
    return app.define("fit", args, j, cpu, gpu, memMB, image)


def prepare(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Encode raw files once, for many runs. The first rank does the work."""
    return app.define("prepare", args, j, cpu, gpu, memMB, image)


def pretrain(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Pretrain a backbone."""
    return app.define("pretrain", args, j, cpu, gpu, memMB, image)


def finetune(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Finetune and test a pretrained backbone."""
    return app.define("finetune", args, j, cpu, gpu, memMB, image)


def evaluate(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Print a run's AUC and logloss."""
    return app.define("evaluate", args, j, cpu, gpu, memMB, image)


def predict(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Score raw rows. The first rank does the work."""
    return app.define("predict", args, j, cpu, gpu, memMB, image)


def synth(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Write a synthetic click log. The first rank does the work."""
    return app.define("synth", args, j, cpu, gpu, memMB, image)


def bench(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Time the trainer."""
    return app.define("bench", args, j, cpu, gpu, memMB, image)


def doctor(
    *args: str,
    j: str = "1x1",
    cpu: int = 2,
    gpu: int = 0,
    memMB: int = 8192,
    image: Optional[str] = None,
) -> specs.AppDef:
    """Check the installation on the first node."""
    return app.define("doctor", args, j, cpu, gpu, memMB, image)


for _component in (fit, prepare, pretrain, finetune, evaluate, predict, synth, bench, doctor):
    _component.__doc__ = f"{_component.__doc__}{_ARGUMENTS}"
