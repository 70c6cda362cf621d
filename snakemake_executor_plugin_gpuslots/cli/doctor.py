"""`gpuslots doctor`: whether gpuslots will work here. What cannot be tried is skipped, never ok."""

import json
import os
import platform
import re
import resource
import stat
import subprocess
import sys
import tempfile
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from ..broker.broker import Broker
from ..gpus import cuda
from ..jobs.supervised import Supervised, room_for_jobs
from ..ledger.mounts import mount_of
from ..model.errors import Refusal
from ..model.messages import Messages
from ..model.text import counted, duration, plain, size
from ..settings import machine_file
from ..settings.options import LOCK_DIR_VARIABLE, Options
from .doctor_gpus import Check, try_gpus

_ENOUGH_JOBS = 64
_TIMES = ("keep_for", "stagger", "timeout", "time_limit")
# A job that must see no GPU needs both of our hooks, and neither a GPU nor the ledger.
_SNAKEFILE = f"""
rule check:
    output: "seen"
    resources: gpu=0
    shell: "printenv {cuda.VISIBLE} > {{output}}"
"""


def main(arguments: Namespace, options: Options) -> int:
    warnings: list[str] = []
    messages = Messages(lambda level, line: warnings.append(line) if level == "warning" else None)
    options, settings = _settings(options, messages)
    broker = Broker(replace(options, usage_dir=None, max_gpus=None), messages)
    with ThreadPoolExecutor(1) as pool:
        hooks = pool.submit(lambda: list(_snakemake()))  # it takes longest
        machine = [_ledger(broker), *_drivers_and_gpus(broker)]
        checks = [
            _versions(),
            *settings,
            *hooks.result(),
            _supervisor(),
            *machine,
            _limits(),
            *_surroundings(),
        ]
    texts = (line.removeprefix("gpuslots: warning: ") for line in warnings)
    checks += [
        Check("set-up", "warning", text) for text in texts if not re.match(r"GPU \S+ (is|does) ", text)
    ]
    if arguments.json:
        print(json.dumps({"version": 1, "checks": [check._asdict() for check in checks]}, indent=2))
    else:
        for name, result, detail in checks:
            print(
                textwrap.fill(
                    f"{result:8} {name}: {detail}", 100, subsequent_indent=" " * 9, break_on_hyphens=False
                )
            )
    return int(any(check.result == "failed" for check in checks))


def _versions() -> Check:
    ours = _version("snakemake-executor-plugin-gpuslots")
    system = f"{platform.system()} {platform.release()}"
    return Check("gpuslots", "ok", f"{ours}, with Python {platform.python_version()} on {system}.")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(version unknown)"


def _settings(options: Options, messages: Messages) -> tuple[Options, list[Check]]:
    try:
        options = machine_file.with_machine_settings(options, messages.warn)
        checks = []
    except Refusal as refusal:
        options = machine_file.with_machine_settings(options, lambda _: None, strict=False)
        checks = [Check("settings", "failed", str(refusal))]
    values = (
        f"{name.replace('_', '-')} {_setting(name, options)} ({options.sources.get(name, 'default')})"
        for name in machine_file.NAMES
    )
    checks.append(Check("settings", "ok", plain("; ".join(values)) + "."))
    if folder := options.usage_dir:
        sticky = os.path.isdir(folder) and not ~os.stat(folder).st_mode & (stat.S_IRWXO | stat.S_ISVTX)
        checks.append(
            Check("usage", "ok", f"Everyone can record in {plain(folder)}.")
            if sticky
            else Check(
                "usage",
                "warning",
                f"Not everyone can record usage. Run `install -d -m 1777 {plain(folder)}` as root.",
            )
        )
    return options, checks


def _setting(name: str, options: Options) -> str:
    value = getattr(options, name)
    if isinstance(value, dict):
        return ", ".join(f"{gpu}: {why}" for gpu, why in value.items()) or "none"
    if value is None:
        return "none"
    return size(value) if name == "busy_mem" else duration(value) if name in _TIMES else str(value)


def _snakemake() -> Iterator[Check]:
    environment = {name: v for name, v in os.environ.items() if not name.startswith("SNAKEMAKE_")}
    environment[machine_file.VARIABLE] = os.devnull  # the file has a check of its own
    with tempfile.TemporaryDirectory(prefix="gpuslots-doctor-") as folder:
        Path(folder, "Snakefile").write_text(_SNAKEFILE)
        command = [sys.executable, "-m", "snakemake", "--executor", "gpuslots", "--cores", "1"]
        run = subprocess.run(
            command, cwd=folder, env=environment | {cuda.VISIBLE: "0"}, capture_output=True, errors="replace"
        )
        hidden = run.returncode == 0 and Path(folder, "seen").read_text() == "\n"
    ours = re.findall(r"gpuslots: (?:warning: )?(.*Snakemake (?:[0-9].*newer|.*support).*)", run.stderr)
    if not hidden:
        last = (run.stderr.strip().splitlines() or ["it printed nothing"])[-1]
        fix = ours[-1] if ours else f"a trial workflow failed ({last}). Reinstall Snakemake and gpuslots."
        yield Check("Snakemake", "failed", plain(f"{_version('snakemake')}: {fix}"))
    else:
        worked = "A trial workflow ran, and Snakemake called our hooks."
        detail = (
            f"{ours[0]} {worked} If runs misbehave, go back to that."
            if ours
            else f"{_version('snakemake')}. {worked}"
        )
        yield Check("Snakemake", "warning" if ours else "ok", detail)


def _supervisor() -> Check:
    try:
        if Supervised(["/bin/sh", "-c", "exit 7"], {}, patience=0).wait() == 7:
            return Check("supervisor", "ok", "A command ran under one.")
        why = "it lost a command's exit code"
    except OSError as error:
        why = str(error.strerror)
    return Check("supervisor", "failed", f"Jobs cannot run: {why}. Use a Python that has ctypes, on Linux.")


def _ledger(broker: Broker) -> Check:
    path = broker.options.lock_dir
    try:
        broker.ledger.check()
    except Refusal as refusal:
        return Check("ledger", "failed", f"We {refusal}")
    mount = mount_of(path)
    move = f"Set {LOCK_DIR_VARIABLE} to one directory on a local disk, for everyone."
    private = re.search(r"systemd-private|slurm|/\.?[0-9]+$|tmp-inst", mount.source_path) and mount.point in (
        "/tmp",
        "/var/tmp",
    )
    if mount.is_network:
        problem = f"is on {mount.kind}, where locks work differently and other machines see them. {move}"
    elif private or (mount.point == "/" and _in_container()):
        owner = "service or job" if private else "container"
        problem = f"is private to this {owner}, so runs outside it miss our leases. {move}"
    elif os.path.realpath(path).startswith("/dev/shm/"):
        problem = f"may be cleared when you log out. {move}"
    elif ~os.stat(path).st_mode & (stat.S_IRWXO | stat.S_ISVTX):
        problem = "is not open to all users, or does not keep their files apart. Run `chmod 1777` on it."
    else:
        return Check("ledger", "ok", f"{plain(path)} takes files and locks, on {mount.kind}.")
    return Check("ledger", "warning", f"{plain(path)} {problem}")


def _drivers_and_gpus(broker: Broker) -> Iterator[Check]:
    try:
        machine = broker.machine
    except Refusal as refusal:
        yield Check("driver", "failed", str(refusal)[0].upper() + str(refusal)[1:])
        return
    for backend in machine.backends:
        yield Check("driver", "ok" if backend.measures else "skipped", f"{backend.description}.")
        yield from (Check(name, *remark) for name, remark in backend.remarks().items())
    yield from try_gpus(broker)


def _limits() -> Check:
    jobs = room_for_jobs(_ENOUGH_JOBS)
    processes = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if jobs < _ENOUGH_JOBS:
        return Check("limits", "warning", f"Only {jobs} GPU jobs can run at once. Raise `ulimit -Hn`.")
    if 0 <= processes < 16 * _ENOUGH_JOBS:
        return Check(
            "limits", "warning", f"You may have {counted(processes, 'thread')} in all. Raise `ulimit -u`."
        )
    return Check("limits", "ok", f"Open files and processes suffice for {_ENOUGH_JOBS} GPU jobs at once.")


def _surroundings() -> Iterator[Check]:
    if _in_container():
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


def _in_container() -> bool:
    marks = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")
    return any(map(os.path.exists, marks)) or "KUBERNETES_SERVICE_HOST" in os.environ
