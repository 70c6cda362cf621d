"""`gpuslots doctor`."""

import json
import shutil
import subprocess

import pytest

from snakemake_executor_plugin_gpuslots.ledger.mounts import Mount

from .. import standin
from ..lab import require
from ..standin import Gpu


def doctor(lab, *flags, wrapper=(), **env):
    process = lab.start(*wrapper, "gpuslots", "doctor", "--json", *flags, env=env, stdout=subprocess.PIPE)
    answer = json.loads(process.communicate()[0])
    checks = {check["name"]: (check["result"], check["detail"]) for check in answer["checks"]}
    assert answer["version"] == 1 and process.returncode == any(r == "failed" for r, _ in checks.values())
    return checks


def test_it_proves_each_idle_gpu_and_says_why_not_the_others(lab):
    lab.gpus.show([Gpu(), Gpu(), Gpu(), Gpu(mode=standin.PROHIBITED), Gpu(recovery=2), Gpu(ecc=2)])
    lab.hold("colleague", "--devices", 1)
    lab.outside(2, 9000)
    checks = doctor(lab)
    assert [checks[f"GPU {i}"][0] for i in range(6)] == ["ok", "skipped", "skipped", "failed", "failed", "ok"]
    assert "364 MiB were put down to it" in checks["GPU 0"][1] and "needs a reboot" in checks["GPU 4"][1]
    assert [checks[name][0] for name in ("Snakemake", "supervisor", "driver", "MPS", "limits")] == ["ok"] * 5
    assert checks["GPU 5 memory errors"][0] == "warning" and len(list(lab.ledger.glob("*.lease"))) == 1


def test_its_text_fits_a_bug_report(lab):
    text = lab.stdout("doctor")
    assert all(
        part in text for part in ("Python 3.", "Snakemake: 9.", "NVIDIA 999.99", "ok       GPU 1: NVIDIA")
    )


@pytest.mark.parametrize(
    ("fault", "result", "text"),
    [
        ("blind", "failed", "saw 2 GPUs"),
        ("dead", "failed", "cuInit gave error 999"),
        ("hidden", "warning", "did not put its memory down"),
        ("leaky", "warning", "was not back"),
    ],
)
def test_it_notices_a_driver_that_misbehaves(lab, fault, result, text):
    found, detail = doctor(lab, "--devices", 1, CUDA_FAULT=fault)["GPU 1"]
    assert found == result and text in detail


def test_what_cannot_be_tried_is_skipped(lab, library):
    shutil.copy(library / "libnvidia-ml.so.1", lab.root)
    (lab.root / "libcuda.so.1").touch()
    assert doctor(lab, LD_LIBRARY_PATH=str(lab.root))["GPU 0"][0] == "skipped"
    lab.gpus.show(0)
    assert doctor(lab)["driver"][0] == "failed"
    checks = doctor(lab, "--fallback-gpus", 1)
    assert checks["driver"][0] == checks["GPU 0"][0] == "skipped"


def test_it_names_a_broken_ledger_and_a_low_limit(lab):
    lab.ledger.symlink_to(lab.work)
    checks = doctor(lab, wrapper=("sh", "-c", 'ulimit -n 200; exec "$@"', "sh"))
    assert [checks[name][0] for name in ("ledger", "GPU 0", "limits")] == ["failed", "skipped", "warning"]


def test_it_notices_a_private_tmp(lab):
    require(subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode == 0, "`unshare -rm`")
    (private := lab.root / "systemd-private-abc/tmp").mkdir(parents=True)
    wrapper = ("unshare", "-rm", "sh", "-c", f'mount --bind {private} /var/tmp && exec "$@"', "sh")
    result, detail = doctor(lab, "--lock-dir", "/var/tmp/gpuslots", wrapper=wrapper)["ledger"]
    assert result == "warning" and "is private" in detail


def test_network_file_systems_are_known():
    assert [Mount(kind=kind).is_network for kind in ("nfs4", "lustre", "ext4", "tmpfs")] == [
        True,
        True,
        False,
        False,
    ]
