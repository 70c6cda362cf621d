"""`gpuslots doctor`: whether gpuslots will work here. What cannot be tried is skipped, never ok."""

import json
import math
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
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from ..broker import host
from ..broker.broker import Broker
from ..gpus import cuda
from ..gpus.backend import Depth
from ..ledger.mounts import mount_of
from ..model.errors import Refusal
from ..model.messages import Messages
from ..model.text import counted, plain, size
from ..processes.supervised import Supervised, room_for_jobs
from ..settings import machine_file
from ..settings.table import LOCK_DIR_VARIABLE, SETTINGS, Options
from .doctor_gpus import Check, try_gpus
from .doctor_login import check_login, in_container

_ENOUGH_JOBS = 64
# A job that must see no GPU needs both of our hooks, and neither a GPU nor the ledger.
_SNAKEFILE = f"""
rule check:
    output: "seen"
    resources: gpu=0
    shell: "printenv {cuda.VISIBLE} > {{output}}"
"""


# It has a thread and leaves an orphan, since some sandboxes list those in their own way.
_TRIAL_COMMAND = """
import os, threading, time
if not os.fork():
    os.fork() and os._exit(0)
    time.sleep(0.05)
    os._exit(0)
threading.Thread(target=time.sleep, args=(0.3,)).start()
time.sleep(0.3)
raise SystemExit(7)
"""


class _Warnings(Messages):
    """Keeps warnings for the list of checks, where each GPU has an entry already."""

    def __init__(self) -> None:
        super().__init__(lambda level, line: None)
        self.texts: dict[str, None] = {}

    def warn(self, text: str) -> None:
        self.texts[text] = None

    def warn_of_gpu(self, text: str) -> None:
        pass


def main(arguments: Namespace, options: Options) -> int:
    checks = _checks(options)
    if arguments.json:
        print(json.dumps({"version": 1, "checks": [check._asdict() for check in checks]}, indent=2))
    else:
        for name, result, detail in checks:
            line = f"{result:8} {name}: {detail}"
            print(textwrap.fill(line, 100, subsequent_indent=" " * 9, break_on_hyphens=False))
    return 1 if any(check.result == "failed" for check in checks) else 0


def _checks(options: Options) -> list[Check]:
    warnings = _Warnings()
    options, settings = _settings(options, warnings)
    broker = Broker(options.replaced(usage_dir=None, max_gpus=None, timeout=0), warnings)
    with ThreadPoolExecutor(1) as pool:
        snakemake = pool.submit(_snakemake)  # It takes longest.
        machine = [_ledger(broker), *_drivers_and_gpus(broker)]
        return [
            _versions(),
            *settings,
            snakemake.result(),
            _supervisor(),
            *machine,
            _ram(options),
            _limits(),
            *check_login(options.lock_dir),
            *(Check("set-up", "warning", text) for text in warnings.texts),
        ]


def _ram(options: Options) -> Check:
    text = f"The machine has {size(host.machine_mib())} for jobs, beside a reserve for Linux."
    if options.ram == math.inf:
        text += f" By {options.origin('ram')}, no job waits for RAM."
    elif options.ram:
        text += f" By {options.origin('ram')}, jobs may book {size(options.ram)} together."
    if bound := host.own_bound():
        text += f" Those that start here are also bounded to {size(bound.mib)} by {plain(bound.name)}."
    return Check("RAM", "ok", text)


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
    if options.usage_dir:
        checks.append(_usage(options.usage_dir))
    return options, checks


def _usage(folder: str) -> Check:
    if os.path.isdir(folder) and _is_like_tmp(folder):
        return Check("usage", "ok", f"Everyone can record in {plain(folder)}.")
    fix = f"Run `install -d -m 1777 {plain(folder)}` as root."
    return Check("usage", "warning", f"Not everyone can record usage. {fix}")


def _is_like_tmp(folder: str) -> bool:
    """Tell whether the folder is open to all, and sticky."""
    wanted = stat.S_IRWXO | stat.S_ISVTX
    return os.stat(folder).st_mode & wanted == wanted


def _setting(name: str, options: Options) -> str:
    value = getattr(options, name)
    return SETTINGS[name].unset if value is None else SETTINGS[name].show(value)


def _snakemake() -> Check:
    findings = _trial_workflow()
    if error := findings.get("error"):
        return Check("Snakemake", "failed", plain(f"{_version('snakemake')}: {error}"))
    worked = "A trial workflow ran, and Snakemake called our hooks."
    if warning := findings.get("warning"):
        return Check("Snakemake", "warning", f"{warning} {worked} If runs misbehave, go back to that.")
    return Check("Snakemake", "ok", f"{_version('snakemake')}. {worked}")


def _trial_workflow() -> dict[str, str | None]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SNAKEMAKE_")}
    environment[machine_file.VARIABLE] = os.devnull  # The file has a check of its own.
    environment[cuda.VISIBLE] = "0"
    command = [sys.executable, "-m", f"{__name__.partition('.')[0]}.plugin.trial", "findings"]
    with tempfile.TemporaryDirectory(prefix="gpuslots-doctor-") as folder:
        Path(folder, "Snakefile").write_text(_SNAKEFILE)
        run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, errors="replace")
        if run.returncode:
            last = run.stderr.strip().rpartition("\n")[2]
            return {"error": f"a trial workflow failed ({last}). Reinstall Snakemake and gpuslots."}
        findings: dict[str, str | None] = json.loads(Path(folder, "findings").read_text())
        if "error" not in findings and Path(folder, "seen").read_text() != "\n":
            return {"error": "a trial job saw a GPU that it should not. Reinstall Snakemake and gpuslots."}
    return findings


def _supervisor() -> Check:
    try:
        if Supervised([sys.executable, "-ISc", _TRIAL_COMMAND], os.environ).wait() == 7:
            return Check("supervisor", "ok", "A command with a thread and an orphan ran under one.")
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
    is_tmp = mount.point in ("/tmp", "/var/tmp")
    private = is_tmp and re.search(r"systemd-private|slurm|/\.?[0-9]+$|tmp-inst", mount.source_path)
    if mount.is_network:
        problem = f"is on {mount.kind}, where locks work differently and other machines see them. {move}"
    elif private or (mount.point == "/" and in_container()):
        owner = "service or job" if private else "container"
        problem = f"is private to this {owner}, so runs outside it miss our leases. {move}"
    elif os.path.realpath(path).startswith("/dev/shm/"):
        problem = f"may be cleared when you log out. {move}"
    elif not _is_like_tmp(path):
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
    machine.read(depth=Depth.HEALTH)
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
