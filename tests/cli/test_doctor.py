"""`gpuslots doctor`."""

import json
import os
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


TMUX_PANE = "0::/user.slice/user-7.slice/user@7.service/app.slice/tmux-spawn-1.scope\n"
# As the real one does, it prints nothing for a property that it lacks, and fails if it has no manager to ask.
SYSTEMCTL = """\
    #!/bin/sh
    [ "$2 $3 $4" = "show --property=OOMPolicy --value" ] || exit 1
    case "$SYSTEMD $1 $5" in
        absent*) exit 1 ;;
        old*.scope) ;;
        *"--user tmux-spawn-1.scope" | *"--system jupyter.service" | *"--system init.scope") echo stop ;;
        *"--user run-1.scope" | *"--system session-3.scope") echo continue ;;
    esac
"""


@pytest.fixture
def doctor_with(lab):
    """Run `doctor` with other texts in some files. `/proc/$$` is its own folder."""
    require(subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode == 0, "`unshare -rm`")
    lab.gpus.show(0)
    lab.write("bin/systemctl", SYSTEMCTL).chmod(0o755)
    lab.env["PATH"] = f"{lab.work}/bin:{lab.env['PATH']}"

    def run(target, source, **env):
        script = f'mount --bind {source} {target} && exec "$@"'
        return doctor(lab, wrapper=("unshare", "-rm", "sh", "-c", script, "sh"), **env)

    return run


@pytest.mark.parametrize(
    ("cgroups", "systemd", "unit"),
    [
        pytest.param(TMUX_PANE, "new", "tmux-spawn-1.scope", id="a pane of tmux"),
        pytest.param("0::/system.slice/jupyter.service\n", "old", "jupyter.service", id="a service"),
        pytest.param("0::/user.slice/user-7.slice/session-3.scope\n", "new", None, id="a login"),
        pytest.param(TMUX_PANE.replace("tmux-spawn", "run"), "new", None, id="the scope that we advise"),
        pytest.param(f"4:memory:/user.slice\n{TMUX_PANE}", "new", None, id="cgroup v1"),
        pytest.param(TMUX_PANE, "old", None, id="an old systemd"),
        pytest.param(TMUX_PANE, "absent", None, id="no manager"),
    ],
)
def test_it_warns_if_one_kill_for_ram_would_stop_the_callers_unit(lab, doctor_with, cgroups, systemd, unit):
    checks = doctor_with("/proc/$$/cgroup", lab.write("cgroup", cgroups), SYSTEMD=systemd)
    assert ("scope" in checks) == bool(unit)
    if unit:
        result, detail = checks["scope"]
        assert result == "warning"
        assert f"stops all of {unit}" in detail
        assert "loginctl enable-linger" in detail


@pytest.mark.parametrize(
    ("systemd", "flags"),
    [("new", " -p OOMPolicy=continue"), ("absent", " -p OOMPolicy=continue"), ("old", "")],
)
def test_it_advises_a_scope_that_this_systemd_takes_and_does_not_stop_whole(lab, doctor_with, systemd, flags):
    require(os.path.isdir("/etc/systemd"), "systemd's folder")
    settings = lab.write("systemd/logind.conf", "[Login]\nKillUserProcesses=yes\nKillExcludeUsers=\n")
    result, detail = doctor_with("/etc/systemd", settings.parent, SYSTEMD=systemd)["logout"]
    assert result == "warning"
    assert f"`systemd-run --user --scope{flags}`" in detail


@pytest.mark.parametrize(
    ("file_system", "result"),
    [
        ("nfs4 server:/home rw,vers=4.2,hard,proto=tcp,sec=krb5p,local_lock=none", "warning"),
        ("afs AFS rw", "warning"),
        ("nfs4 server:/home rw,vers=4.2,hard,proto=tcp,sec=sys,local_lock=none", "ok"),
    ],
)
def test_it_warns_if_the_queue_needs_kerberos_credentials(lab, doctor_with, file_system, result):
    home = lab.env["XDG_STATE_HOME"]
    mounts = f"""\
        21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
        40 21 0:40 / {home} rw,relatime shared:2 - autofs auto.home rw,fd=7,direct
        41 40 0:41 / {home} rw,relatime shared:3 - {file_system}
    """
    found, detail = doctor_with("/proc/$$/mountinfo", lab.write("mountinfo", mounts))["queue"]
    assert found == result
    assert ("Set XDG_STATE_HOME" in detail) == (result == "warning")
