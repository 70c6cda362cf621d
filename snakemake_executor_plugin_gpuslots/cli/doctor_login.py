"""The part of `gpuslots doctor` that asks whether this login's surroundings could end or hinder its jobs."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..ledger.ledger import user_name
from ..ledger.mounts import mount_of
from ..model.text import plain
from ..plain_jobs.store import folder_for
from ..processes import procfs
from .doctor_gpus import Check

_SYSTEMD_SECONDS = 10  # It answers at once unless it hangs.


def check_login(lock_dir: str) -> list[Check]:
    return [_logout(), *_scope(), _queue(lock_dir), *_container()]


def in_container() -> bool:
    marks = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")
    return any(map(os.path.exists, marks)) or "KUBERNETES_SERVICE_HOST" in os.environ


def _logout() -> Check:
    settings = _logind_settings()
    user = user_name(os.geteuid())
    kills = settings.get("KillUserProcesses", "no").lower() in ("yes", "true", "on", "1")
    if only := settings.get("KillOnlyUsers", "").split():
        kills = user in only
    if kills and user not in settings.get("KillExcludeUsers", "root").split():
        detail = (
            "logind ends your processes when you log out, so also your queue's runner and its jobs. Have "
            f"root set KillUserProcesses=no in logind.conf. Or {_use_own_scope()}."
        )
        return Check("logout", "warning", detail)
    return Check("logout", "ok", "logind's files do not tell it to end submitted jobs when you log out.")


def _logind_settings() -> dict[str, str]:
    """Files in /etc replace those of the same name elsewhere, and later names beat earlier ones."""
    roots = [Path(root, "systemd") for root in ("/usr/lib", "/usr/local/lib", "/run", "/etc")]
    drop_ins = {path.name: path for root in roots for path in root.glob("logind.conf.d/*.conf")}
    mains = [root / "logind.conf" for root in roots if (root / "logind.conf").exists()]
    settings: dict[str, str] = {}
    for path in [*mains[-1:], *map(drop_ins.__getitem__, sorted(drop_ins))]:
        with suppress(OSError):
            settings.update(
                re.findall(r"(?m)^\s*(Kill\w+)[ \t]*=[ \t]*(.*?)\s*$", path.read_text(errors="replace"))
            )
    return settings


def _scope() -> Iterator[Check]:
    """A run and its jobs stay in the systemd unit of whoever started it."""
    cgroups = os.fsdecode(procfs.read("self/cgroup"))
    found = re.search(r"(?m)^0::(.*)/(.+\.(?:scope|service))$", cgroups)
    if not found or ":memory:" in cgroups:  # Under cgroup v1, systemd does not hear of kills for RAM.
        return
    parent, unit = found.groups()
    if _oom_policy(unit, "--user" if "/user@" in parent else "--system") in ("stop", "kill"):
        detail = (
            f"If the kernel kills one job for RAM, systemd stops all of {plain(unit)}, with every run "
            f"that was started from this shell. To avoid that, {_use_own_scope()}."
        )
        yield Check("scope", "warning", detail)


def _use_own_scope() -> str:
    """Without lingering, the user's manager would stop that scope at logout."""
    # An older systemd refuses this property for a scope, and leaves scopes alone after a kill for RAM.
    is_older = _oom_policy("init.scope", "--system") == ""
    command = "systemd-run --user --scope" + ("" if is_older else " -p OOMPolicy=continue")
    return f"run `loginctl enable-linger` once, and put `{command}` before each submit or long run"


def _oom_policy(unit: str, manager: str) -> str | None:
    """Return an empty text if the unit has no such property, and None if systemd cannot be asked."""
    command = ["systemctl", manager, "show", "--property=OOMPolicy", "--value", unit]
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SYSTEMD_SECONDS)
        return answer.stdout.strip()
    return None


def _queue(lock_dir: str) -> Check:
    folder = str(folder_for(lock_dir))
    if mount_of(folder).needs_kerberos:
        detail = (
            f"Your queue is in {plain(folder)}, which needs Kerberos credentials. Those end when you log "
            "out, and then no job can start or write its log. Set XDG_STATE_HOME to a folder of yours on a "
            "local disk, and keep the jobs' own files there too."
        )
        return Check("queue", "warning", detail)
    return Check("queue", "ok", f"Your queue is in {plain(folder)}, which needs no Kerberos credentials.")


def _container() -> Iterator[Check]:
    if in_container():
        detail = (
            "This is a container. If the driver reports the host's PIDs here, jobs that share a GPU cannot "
            "be measured. Starting it with --pid=host avoids that."
        )
        yield Check("container", "warning", detail)
    else:
        yield Check("container", "ok", "This does not look like a container.")
    if re.search(r"hidepid=(?!0|off)", mount_of("/proc").options):
        yield Check(
            "hidepid", "ok", "Other users' processes are hidden, so we cannot name those without a lease."
        )
