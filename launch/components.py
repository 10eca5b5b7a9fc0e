"""torchx components: `torchx run -s local_cwd prectr.VERB -j 1x2 -- ARGUMENTS`.

torchx reads each function's signature from this file's source, so each is written out. It takes
every function here for a component, and knows only `Optional`, `List` and `Dict`. It passes an
`Optional[int]` on as text, so 0 stands for a number that is not set.
"""

from typing import Dict, List, Optional

from torchx import specs

from prectr.launch import app

_ARGUMENTS = """

    Args:
        args: the verb's arguments, after `--`
        j: nodes x ranks on each node
        h: a named resource for each node, in place of cpu, gpu and memMB
        cpu: cores on each node (0: 2 for each rank, or 8 with GPUs)
        gpu: GPUs on each node
        memMB: memory on each node (0: 8 GiB for each rank, or 32 with GPUs)
        image: a container image with prectr installed, for schedulers that use one
        env: variables for every rank, as A=1,B=2
        mounts: volumes, as type=volume,src=CLAIM,dst=/data
        max_retries: restarts of the ranks after a fault, and then of the job by its scheduler
        timeout: seconds of silence after which a rank counts as dead (0: PRECTR_TIMEOUT, or 120)
        rdzv_port: the first node's port, at which the nodes meet
        grace: seconds that the scheduler leaves between SIGTERM and SIGKILL (0: 30)
    """


def fit(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Prepare, pretrain, finetune and test."""
    return app.define("fit", **locals())


def prepare(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Encode raw files once, for many runs."""
    return app.define("prepare", **locals())


def pretrain(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Pretrain a backbone."""
    return app.define("pretrain", **locals())


def finetune(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Reuse a pretrained or trained run for a task."""
    return app.define("finetune", **locals())


def compare(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Tell whether pretraining pays."""
    return app.define("compare", **locals())


def tune(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Search for settings."""
    return app.define("tune", **locals())


def evaluate(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Print a run's AUC and logloss."""
    return app.define("evaluate", **locals())


def predict(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Score raw rows."""
    return app.define("predict", **locals())


def embed(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Write the vectors of raw rows, or of a field's values."""
    return app.define("embed", **locals())


def export(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Write a folder for serving. Rank 0 does the work."""
    return app.define("export", **locals())


def history(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Add each user's earlier rows to a log. Rank 0 does the work."""
    return app.define("history", **locals())


def synth(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Write a synthetic click log. Rank 0 does the work."""
    return app.define("synth", **locals())


def bench(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Time the trainer."""
    return app.define("bench", **locals())


def doctor(
    *args: str,
    j: str = "1x1",
    h: Optional[str] = None,
    cpu: int = 0,
    gpu: int = 0,
    memMB: int = 0,
    image: Optional[str] = None,
    env: Optional[Dict[str, str]] = None,
    mounts: Optional[List[str]] = None,
    max_retries: int = 3,
    timeout: int = 0,
    rdzv_port: int = 29500,
    grace: int = 0,
) -> specs.AppDef:
    """Check every node, the network between them, and the storage at the given paths."""
    return app.define("doctor", **locals())


_TRAINING = (fit, prepare, pretrain, finetune, compare, tune)
for _component in (*_TRAINING, evaluate, predict, embed, export, history, synth, bench, doctor):
    _component.__doc__ = f"{_component.__doc__}{_ARGUMENTS}"
