"""The torchx job behind every component."""

import shlex
import sys
from collections.abc import Sequence

from torchx import IMAGE, specs
from torchx.components import dist


def define(
    verb: str, args: Sequence[str], j: str, cpu: int, gpu: int, memMB: int, image: str | None
) -> specs.AppDef:
    """torchx's own `dist.ddp`, with our agent in torchrun's place."""
    app = dist.ddp(
        verb,
        m="prectr",
        name=f"/prectr-{verb}",
        image=image or IMAGE,
        j=j,
        cpu=cpu,
        gpu=gpu,
        memMB=memMB,
        tee=0,
    )
    # Without an image the job runs in this environment, which need not be activated.
    python = "python" if image else shlex.quote(sys.executable)
    role = app.roles[0]
    launcher = role.args[-1].replace("torchrun", f"exec {python} -m prectr.launch.agent", 1)
    # The empty quotes vanish in the shell, and keep torchx from taking $name for a macro.
    role.args[-1] = f"{launcher} " + shlex.join(args).replace("$", "$''")
    return app
