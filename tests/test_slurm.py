"""The example under a real one-node Slurm on loopback, with both shipped profiles."""

import os
import shutil
import socket
import stat

import pytest

from .lab import REPO, require, until
from .report.test_slurm_profile import GPUS, RULES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# This Slurm has no accounting database, and the plugin's own pace suits hours, not seconds.
POLLING = ("--slurm-status-command", "squeue", "--slurm-init-seconds-before-status-checks", "2")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=16 RealMemory=32000 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def slurm(lab):
    require(shutil.which("slurmctld") and os.geteuid() == 0, "Slurm, and root")
    root = lab.root / "slurm"
    (root / "spool").mkdir(parents=True)
    for index in range(4):  # Slurm wants a device file for each GPU; these are more of /dev/null
        os.mknod(root / f"nvidia{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    (root / "gres.conf").write_text(f"Name=gpu File={root}/nvidia[0-3]\n")
    host = socket.gethostname().partition(".")[0]
    (root / "slurm.conf").write_text(CONFIG.format(host=host, root=root, ports=(free_port(), free_port())))
    (root / "munge.key").write_bytes(os.urandom(128))
    (root / "munge.key").chmod(0o600)
    lab.env["SLURM_CONF"] = str(root / "slurm.conf")
    # The Slurm plugin drops that variable, and our configuration is not in the system's place.
    for name in ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sshare"):
        script = f'#!/bin/sh\nSLURM_CONF={root}/slurm.conf exec {shutil.which(name)} "$@"\n'
        lab.write(root / "bin" / name, script).chmod(0o755)
    lab.env["PATH"] = f"{root}/bin:{lab.env['PATH']}"
    files = {
        "socket": "munge.socket",
        "key-file": "munge.key",
        "pid-file": "munge.pid",
        "seed-file": "munge.seed",
    }
    lab.start(
        "munged", "--foreground", "--force", *(f"--{flag}={root / name}" for flag, name in files.items())
    )
    until((root / "munge.socket").exists)
    lab.start("slurmctld", "-D")
    lab.start("slurmd", "-D")
    until(lambda: "idle" in (probe := lab.start("sinfo"), probe.wait())[0].output)
    lab.gpus.show(4)
    shutil.copytree(
        REPO / "example_workflow",
        lab.work,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".*", "results"),
    )
    return lab


def test_the_example_runs_under_the_slurm_executor_with_only_the_profile_changed(slurm):
    run = slurm.start("snakemake", "--workflow-profile", "profiles/slurm", *POLLING)
    assert run.wait() == 0
    assert run.output.count("has been submitted with SLURM jobid") == 15
    assert (slurm.work / "results/accuracy.png").exists()


def test_inside_an_allocation_jobs_keep_to_the_granted_gpus(slurm):
    slurm.start("srun", "--gres=gpu:2", slurm.job_script, "colleague", "hold")
    assert slurm.started().gpus == "0,1"
    command = ("snakemake", "--workflow-profile", "profiles/slurm-allocation", "--cores", 8)
    run = slurm.start("srun", "--gres=gpu:2", "--cpus-per-task=8", *command, "--gpuslots-jobs-per-gpu", 2)
    assert run.wait() == 0
    gpus = [line.split("starts on GPU ")[1][0] for line in run.output.splitlines() if "starts on GPU" in line]
    assert len(gpus) == 12 and sorted(gpus[:4]) == list("2233") and set(gpus) == {"2", "3"}


def test_the_printed_profile_moves_a_workflow_to_slurm_and_what_is_done_stays_done(slurm):
    slurm.rules(**RULES)
    slurm.snakemake("--workflow-profile", "none").succeeds()
    slurm.write("profiles/printed/config.yaml", slurm.stdout("report", "--slurm-profile"))
    on_slurm = ("snakemake", "--workflow-profile", "profiles/printed", *POLLING)
    assert "Nothing to be done" in slurm.start(*on_slurm).succeeds()
    assert slurm.start(*on_slurm, "--forceall").wait() == 0
    jobs = {job.name[:-1]: job for job in slurm.jobs()[len(RULES) :]}
    assert {name: job.gpus and len(job.gpus.split(",")) for name, job in jobs.items()} == GPUS
    for name in ("limit", "both"):
        assert (
            "TimeLimit=06:00:00"
            in slurm.start("scontrol", "show", "job", jobs[name].env["SLURM_JOB_ID"]).succeeds()
        )
