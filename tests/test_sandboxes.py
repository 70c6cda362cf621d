"""Under gVisor, and with no network. `make test-slow` installs what these need."""

import os
import shutil
import subprocess
import sys

import pytest

from .lab import REPO, require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RUNSC = REPO / ".tools/gvisor/usr/bin/runsc"
LEAVES_A_HELPER = """
import os, threading, time
if not os.fork():
    threading.Thread(target=time.sleep, args=(2,)).start()
    os.fork() and time.sleep(2)
    os._exit(0)
threading.Thread(target=time.sleep, args=(0.5,)).start()
"""


@pytest.fixture
def sandboxed(lab):
    require(RUNSC.exists() and os.geteuid() == 0, "gVisor, and root")

    def run(*command, cwd=lab.work):
        flags = ("--network=none", "--ignore-cgroups", f"--root={lab.root}/runsc")
        process = lab.start(RUNSC, *flags, "do", *command, cwd=cwd)
        assert process.wait(800) == 0, process.output
        return process.output

    return run


def test_a_workflow_keeps_its_outputs_under_gvisor(lab, sandboxed):
    lab.write("helper.py", LEAVES_A_HELPER)
    lab.rules(train=(3, "gpu=1", "; python helper.py"))
    workflow = "setsid --wait snakemake --executor gpuslots -j 4"  # as ssh or `submit` would start it
    output = sandboxed("sh", "-ec", f"dmesg; {workflow}; ls train.*; gpuslots doctor")
    assert "gVisor" in output and "3 done" in output and "train.0\ntrain.1\ntrain.2" in output
    assert "ok       supervisor" in output


def test_the_supervisors_tests_pass_under_gvisor(sandboxed):
    # gVisor's /proc lacks the signal masks, and the fields without which Snakemake's `benchmark:` fails.
    possible = "not (starts_with_the_signals or benchmark_measures or one_deadline)"
    tests = ("-q", "tests/processes/test_supervisor.py", "-k", possible)
    assert " passed" in sandboxed(sys.executable, "-m", "pytest", *tests, cwd=REPO)


def test_the_gpu_bundle_works_on_python_3_12_with_no_network(lab):
    python = shutil.which("python3.12", path=REPO / ".tools/python3.12/bin")
    require(python, "Python 3.12")
    subprocess.run([sys.executable, "-m", "gpu_bundle.build"], cwd=REPO, check=True)
    shutil.copytree(REPO / "build/gpu-bundle", lab.work / "bundle")
    lab.gpus.show(1)
    lab.env |= {"PYTHONPATH": "", "PATH": "/usr/bin:/bin"}
    lab.use_stand_in_torch()
    trial = lab.start("unshare", "--net", python, "bundle/run.py")
    trial.wait(500)
    results = (lab.work / "gpu-results.txt").read_text()
    assert trial.returncode == 0 and "7 passed" in results, results
    assert "usedGpuMemory" in results and "6 done" in results and "auto's second run" in results
