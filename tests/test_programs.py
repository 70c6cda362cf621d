"""With the real PyTorch, conda and Apptainer. `make test-slow` installs them."""

import importlib.util
import shutil

import pytest

from .lab import REPO, require

pytestmark = pytest.mark.slow

TOOLS = REPO / ".tools/bin"

ALL_REDUCE = """
import os, subprocess, sys
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([int(sys.argv[1]) * (dist.get_rank() + 1)])
subprocess.run([os.environ["JOB"], "rank" + sys.argv[2], "hold"])
dist.all_reduce(total)
os.write(1, f"sum {total.item()}\\n".encode())
dist.destroy_process_group()
"""


@pytest.fixture
def tools(lab):
    lab.env["PATH"] += f":{TOOLS}"
    return lambda name: require(shutil.which(name, path=lab.env["PATH"]), name)


@pytest.mark.parametrize(
    ("launcher", "command"), [("launch", "python"), ("torchrun", "python"), ("torchrun", "")]
)
def test_two_gloo_all_reduce_jobs_run_at_once(lab, launcher, command):
    require(importlib.util.find_spec("torch"), "PyTorch")
    lab.gpus.show(4)
    lab.env["GLOO_SOCKET_IFNAME"] = "lo"
    lab.write("reduce.py", ALL_REDUCE)
    recipe = (
        "-s",
        REPO / "example_workflow/recipes/multi_gpu.smk",
        "--config",
        "gpus=2",
        "threads=4",
        f"launcher={launcher}",
    )
    runs = [
        lab.snakemake(*recipe, f"command={command} reduce.py {n} {{rank}}/{{world_size}}", f"outdir=out{n}")
        for n in (1, 10)
    ]
    lab.started(count=4)
    lab.release()
    for run, n in zip(runs, (1, 10), strict=True):
        run.succeeds()
        assert f"sum {3 * n}" in (lab.work / f"out{n}/logs/multi_gpu.log").read_text()
    assert all(
        job.name == f"rank{job.env['RANK']}/2" and job.env["OMP_NUM_THREADS"] == "2" for job in lab.jobs()
    )
    assert len({(job.gpus, job.env["MASTER_PORT"]) for job in lab.jobs()}) == 2
    assert len({job.env["MASTER_PORT"] for job in lab.jobs()}) == 2
    assert all(job.env["MASTER_PORT"] == job.env["PET_MASTER_PORT"] for job in lab.jobs())


def test_a_conda_rule_sees_its_gpu(lab, tools):
    tools("conda")
    lab.write("env.yaml", "channels: [conda-forge]\ndependencies: [libzlib]\n")
    lab.rules(train=(1, "gpu=1", "", 'conda: "env.yaml"'))
    assert lab.snakemake("--sdm", "conda", "--gpuslots-devices", "1").wait() == 0
    (job,) = lab.jobs()
    assert job.gpus == "1" and ".snakemake/conda" in job.env["CONDA_PREFIX"]


def test_a_batchs_prologue_can_activate_a_conda_environment(lab, tools):
    tools("conda")
    lab.start("conda", "create", "--offline", "--yes", "--prefix", lab.root / "lab").succeeds()
    lab.write("cmds.txt", "$JOB a")
    lab.gpuslots("batch", "cmds.txt", "--prologue", f"conda activate {lab.root}/lab").succeeds()
    assert lab.jobs()[0].env["CONDA_PREFIX"] == f"{lab.root}/lab"


@pytest.mark.parametrize(("arguments", "warned"), [("--cleanenv", True), ("--cleanenv --nv", False)])
def test_the_gpu_arrives_in_an_apptainer_container_under_cleanenv(lab, tools, arguments, warned):
    tools("apptainer")
    tools("busybox")
    (lab.root / "tree/bin").mkdir(parents=True)
    for name in ("sh", "busybox"):
        shutil.copy(shutil.which("busybox"), lab.root / "tree/bin" / name)
    lab.start("apptainer", "build", "image.sif", lab.root / "tree").succeeds()
    lab.write(
        "Snakefile",
        """
        rule train:
            output: "out"
            container: "image.sif"
            resources: gpu=1, shell_exec="sh"
            shell: "echo $CUDA_VISIBLE_DEVICES $GPUSLOTS_UUIDS ${{JOB:-clean}} ${{APPTAINER_NAME}} > {output}"
        """,
    )
    arguments += " --no-privs"  # as for any user but root, for whom it would ask for every capability
    output = lab.snakemake(
        "--sdm", "apptainer", f"--apptainer-args={arguments}", "--gpuslots-devices", "1"
    ).succeeds()
    assert (lab.work / "out").read_text().split() == ["1", lab.gpus.uuid(1), "clean", "image.sif"]
    assert ("without --nv" in output) == warned
