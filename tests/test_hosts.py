"""The manual's line for several workstations, against a real sshd on the loopback address."""

import os
import shutil
from pathlib import Path

import pytest

from .lab import REPO, require, until
from .standin import StandIn
from .test_docs import blocks
from .test_slurm import free_port

SSHD = Path("/usr/sbin/sshd")


@pytest.fixture
def hosts(lab, library):
    """Two hosts with two GPUs and a ledger each. Gives each one's variables."""
    require(SSHD.exists() and shutil.which("parallel") and os.geteuid() == 0, "sshd, GNU parallel and root")
    Path("/run/sshd").mkdir(exist_ok=True)
    key = lab.root / "key"
    lab.start("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key).succeeds()
    client = f"IdentityFile {key}\nHostName 127.0.0.1\nUserKnownHostsFile {lab.root}/known\nLogLevel ERROR\n"
    client += "StrictHostKeyChecking no\n"
    variables = {}
    for host in ("ws1", "ws2"):
        gpus = StandIn(lab.root / host, library)
        gpus.show(2)
        variables[host] = gpus.env | {"SNAKEMAKE_GPUSLOTS_LOCK_DIR": f"{lab.root}/{host}/ledger"}
        passed = {name: lab.env[name] for name in ("PATH", "JOB", "EVENTS", "GPUSLOTS_CONFIG")} | variables[
            host
        ]
        assignments = " ".join(f"{name}={value}" for name, value in passed.items())
        port = free_port()
        server = f"""
            ListenAddress 127.0.0.1:{port}
            HostKey {key}
            AuthorizedKeysFile {key}.pub
            StrictModes no
            PidFile none
            SetEnv {assignments} HOME={lab.root}
        """
        lab.start(SSHD, "-D", "-e", "-f", lab.write(f"{host}.conf", server)).says("listening")
        client += f"Host {host}\nPort {port}\n"
    lab.env["PARALLEL_SSH"] = f"ssh -F {lab.write('ssh.conf', client)}"
    lab.env["PARALLEL_HOME"] = str(lab.write("parallel/will-cite", "").parent)
    return variables


def test_a_sweep_finishes_with_one_host_occupied_and_no_line_runs_twice(lab, hosts):
    lab.hold("colleague", "--gpus", 2, env=hosts["ws1"])
    (line,) = [text for _, text in blocks(REPO / "docs/beyond.md") if text.startswith("parallel")]
    lab.write(
        "cmds.txt", "".join(f"$JOB line{n} 'sleep=0.3' && echo \"it's {n}\" > out{n}\n" for n in range(10))
    )
    for _ in range(2):
        lab.start("bash", "-c", line.replace("30s", "3s")).succeeds()
    jobs = lab.jobs("line")
    assert sorted(job.name for job in jobs) == [f"line{n}" for n in range(10)]
    assert {job.env["STANDIN"] for job in jobs} == {hosts["ws2"]["STANDIN"]} and lab.most_on_a_gpu(
        "line"
    ) == 1
    assert until((lab.work / "out9").read_text) == "it's 9\n"
