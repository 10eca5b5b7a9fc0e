"""What the components ask of Slurm and Kubernetes, and which GPU each rank takes."""

import os
import shlex
import subprocess

import pytest
import yaml
from support import BIN

from prectr.launch import components
from prectr.pipeline.distributed.hardware import assign_gpus
from prectr.pipeline.errors import UserError

JOB = ["prectr.fit", "-j", "4x8", "--gpu", "8", "--cpu", "96", "--memMB", "500000"]
ARGUMENTS = ["s3://logs/a b.csv", "--label", "$click's", "--out", "s3://runs/${app_id}"]


def dry_run(*arguments):
    # Without a cluster's address, a dry run contacts nothing.
    env = os.environ | {"KUBECONFIG": os.devnull, "PATH": "/nowhere"}
    command = [BIN / "torchx", "run", "--dryrun", *arguments, "--", *ARGUMENTS]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.partition("=== SCHEDULER REQUEST ===\n")[2]


def words_of(script, **env):
    """What the agent is given, once a shell has read its command."""
    echo = "printf '%s\\n' " + script.partition("prectr.launch.agent ")[2]
    return subprocess.check_output(["/bin/bash", "-c", echo], env=env, text=True).splitlines()


def test_kubernetes():
    more = ["--image", "example/prectr:1", "--max_retries", "5", "--timeout", "60"]
    more += ["--env", "NCCL_DEBUG=INFO", "--mounts", "type=volume,src=logs,dst=/data"]
    scheduler = ["-s", "kubernetes", "-cfg", "queue=training", "--workspace", ""]
    spec = yaml.safe_load(dry_run(*scheduler, *JOB, *more))["spec"]
    assert (spec["queue"], spec["maxRetry"], len(spec["tasks"])) == ("training", 5, 4)
    for number, task in enumerate(spec["tasks"]):
        assert {"event": "PodEvicted", "action": "RestartJob"} in task["policies"]
        (container,) = task["template"]["spec"]["containers"]
        limits = {"cpu": "96000m", "memory": "500000M", "nvidia.com/gpu": "8"}
        assert (container["image"], container["resources"]["limits"]) == (more[1], limits)
        assert {"/dev/shm", "/data"} == {own["mountPath"] for own in container["volumeMounts"]}
        env = {own["name"]: own["value"] for own in container["env"]}
        assert (env["OMP_NUM_THREADS"], env["NCCL_DEBUG"]) == ("12", "INFO")
        assert container["command"][2].startswith("exec python -m prectr.launch.agent ")
        words = words_of(container["command"][2], VC_FIT_0_HOSTS="first.pod", **env)
        endpoint = "first.pod:29500" if number else "localhost:29500"
        flags = f"--nodes 4 4 --ranks 8 --retries 5 --timeout 60 --endpoint {endpoint} -- fit"
        assert words[2:] == [*flags.split(), *ARGUMENTS]


def test_slurm():
    script = dry_run("-s", "slurm", *JOB)
    asks = [line for line in script.splitlines() if line.startswith("#SBATCH --")]
    assert len(asks) == 4
    for line in asks:
        assert {"--requeue", "--cpus-per-task=96", "--mem=500000", "--gpus-per-task=8"} <= set(
            line.split()
        )
    assert "TORCHX_MAX_RETRIES=3" in script
    srun = shlex.split(script.partition("\nsrun ")[2].partition("\nexitcode")[0])
    words = words_of(srun[-1], SLURM_JOB_NODELIST_HET_GROUP_0="node7")
    assert words[-len(ARGUMENTS) - 3 :] == ["node7:29500", "--", "fit", *ARGUMENTS]


def test_resources_follow_the_ranks():
    on_cpus, on_gpus = (components.fit(j="2x4", gpu=gpu).roles[0].resource for gpu in (0, 4))
    assert (on_cpus.cpu, on_cpus.memMB, on_gpus.cpu, on_gpus.memMB) == (8, 32768, 32, 131072)
    (role,) = components.fit(j="1:3x8", h="aws_p4d.24xlarge").roles
    assert (role.min_replicas, role.num_replicas, role.resource.gpu) == (1, 3, 8)
    assert role.env["OMP_NUM_THREADS"] == "12"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"j": "2x8", "gpu": 4}, "8 ranks on a node of 4 GPUs"), ({"j": "3:2x1"}, "NODESxRANKS")],
)
def test_a_job_that_cannot_work_is_not_submitted(capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        components.fit(**flags)
    assert cause in capsys.readouterr().err


def test_no_two_ranks_take_one_gpu():
    assert assign_gpus("aabb", ["xy", "xy", "uv", "uv"]) == ["cuda:0", "cuda:1"] * 2
    assert assign_gpus("aa", ["x", "y"]) == ["cuda:0", "cuda:0"]  # the scheduler gave one to each
    assert assign_gpus("aaa", ["xy", "yz", "yz"]) == ["cuda:0", "cuda:0", "cuda:1"]
    for hosts, visible in (("aa", ["x", "x"]), ("ab", ["x", ""])):
        with pytest.raises(UserError, match=r"Rank 1 on . has no GPU of its own"):
            assign_gpus(hosts, visible)
