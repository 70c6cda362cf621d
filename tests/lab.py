"""A machine for one test: stand-in GPUs, a ledger of its own, and real processes."""

import json
import math
import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from .standin import TORCH, StandIn

REPO = Path(__file__).parent.parent
PACKAGE = "snakemake_executor_plugin_gpuslots"
PATIENCE = 150
QUICK_START = Path(__file__).with_name("quick_start")


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited event did not come"
        time.sleep(0.02)
    return result


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def require(present, what):
    """A user may lack an optional program. CI may not."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def clean_environment():
    ours = (
        "CUDA_",
        "NVIDIA_",
        "ROCR_",
        "HIP_",
        "SLURM_",
        "GPUSLOTS_",
        "_GPUSLOTS_",
        "OLLAMA_",
        "SNAKEMAKE_",
        "MASTER_",
        "XLA_",
        "TF_",
        "PYTHONDONTWRITEBYTECODE",
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return env | {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}


@dataclass
class Job:
    name: str
    pid: int
    start: float
    env: dict
    end: float = math.inf

    @property
    def gpus(self):
        return self.env.get("CUDA_VISIBLE_DEVICES")

    def overlaps(self, other):
        return self.start < other.end and other.start < self.end


class Process(subprocess.Popen):
    """In a session of its own, with both streams in a file."""

    def __init__(self, command, log, **options):
        self.log = log
        with open(log, "ab") as file:
            defaults = {
                "stdin": subprocess.DEVNULL,
                "stdout": file,
                "stderr": file,
                "start_new_session": True,
            }
            super().__init__(list(map(str, command)), **defaults | options)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def says(self, text):
        until(lambda: text in self.output or self.poll() is not None)
        assert text in self.output, self.output

    def succeeds(self):
        assert self.wait(PATIENCE) == 0, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def fails(self):
        assert self.wait(PATIENCE) != 0, self.output
        return self.output

    def refuses(self, *texts):
        output = self.fails()
        assert "Traceback" not in output and '  File "' not in output, output
        assert all(text in output for text in texts), output
        return output


class Lab:
    def __init__(self, root, library):
        self.root, self.work, self.events, self.ledger = root, root / "work", root / "events", root / "ledger"
        self.work.mkdir()
        self.events.mkdir()
        (self.events / "log").touch()
        self.gpus = StandIn(root / "standin", library)
        self.gpus.show(2)
        self.job_script = shutil.copy(Path(__file__).with_name("job.sh"), root)
        self.config = root / "gpuslots.toml"
        self.configure("")
        self.env = clean_environment() | self.gpus.env
        self.env |= {
            "SNAKEMAKE_GPUSLOTS_LOCK_DIR": str(self.ledger),
            "GPUSLOTS_CONFIG": str(self.config),
            "XDG_STATE_HOME": str(root / "state"),
            "EVENTS": str(self.events),
            "JOB": self.job_script,
        }
        self.processes = []

    def start(self, *command, env=None, cwd=None, **options):
        log = self.root / f"output{len(self.processes)}"
        self.processes.append(
            Process(command, log, env=self.env | (env or {}), cwd=cwd or self.work, **options)
        )
        return self.processes[-1]

    def on_host(self, name, *command):
        """With the same files, but another host name and ledger."""
        require(os.geteuid() == 0 and shutil.which("unshare"), "root, and unshare")
        script = 'hostname "$0" && exec "$@"'
        ledger = {"SNAKEMAKE_GPUSLOTS_LOCK_DIR": f"{self.ledger}-{name}"}
        return self.start("unshare", "--uts", "sh", "-c", script, name, *command, env=ledger)

    def write(self, name, text):
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def configure(self, text):
        """The machine's settings."""
        draft = self.config.with_suffix(".draft")
        draft.write_text(textwrap.dedent(text))
        draft.replace(self.config)

    def add_to_python_path(self, folder):
        """gpuslots itself may be there already, as after `pip install --target`."""
        self.env["PYTHONPATH"] = ":".join(filter(None, [str(folder), self.env.get("PYTHONPATH")]))

    def use_stand_in_torch(self):
        self.add_to_python_path(TORCH)

    def use_real_gpu(self):
        """The machine's first GPU, in the place of the stand-in."""
        self.env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
        if "STANDIN" in os.environ:  # a rehearsal, in which that GPU is a stand-in too
            self.env["STANDIN"] = os.environ["STANDIN"]
        self.env |= {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def preload(self, source):
        """The variable that puts C functions in the place of libc's."""
        library = self.root / "preload.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, self.write("preload.c", source)], check=True)
        return {"LD_PRELOAD": str(library)}

    def interrupted(self, when, action, *arguments, **options):
        """`gpuslots`, doing `action` once, at the first call or return for which `when` holds."""
        code = f"""
            import os, signal, sys, threading
            from {PACKAGE}.cli.main import main
            def watch(frame, event, argument):
                if not done and {when}:
                    done.append(True)
                    print("interrupting", flush=True)
                    {action}
            done = []
            sys.setprofile(watch)
            threading.setprofile(watch)
            sys.exit(main())
        """
        process = self.start(sys.executable, "-c", textwrap.dedent(code), *arguments, **options)
        process.says("interrupting")
        return process

    def rules(self, folder=".", **rules):
        """Write a Snakefile. Each rule is (jobs, resources, arguments of job.sh, further directives...)."""
        targets = [f"{name}.{i}" for name, (jobs, *_) in rules.items() for i in range(jobs)]
        text = f"rule all:\n    input: {targets}\n"
        for name, (_, resources, arguments, *directives) in rules.items():
            lines = [
                f'output: touch("{name}.{{i}}")',
                *directives,
                *([f"resources: {resources}"] * bool(resources)),
            ]
            lines.append(f'shell: "$JOB {name}{{wildcards.i}} {arguments}"')
            text += f"rule {name}:\n" + "".join(f"    {line}\n" for line in lines)
        return self.write(f"{folder}/Snakefile", text).parent

    def snakemake(self, *arguments, jobs=8, **options):
        return self.start("snakemake", "--executor", "gpuslots", "-j", jobs, *arguments, **options)

    def gpuslots(self, *arguments, **options):
        return self.start("gpuslots", *arguments, **options)

    def run(self, name, *flags, job="hold", **options):
        """`gpuslots run` of job.sh."""
        return self.gpuslots(
            "run", "--label", name, *flags, "--", self.job_script, name, *job.split(), **options
        )

    def hold(self, name, *flags, **options):
        process = self.run(name, *flags, **options)
        self.started(name)
        return process

    def submit(self, name, *flags, job="hold", **options):
        """`gpuslots submit` of job.sh. Returns its id."""
        return self.stdout("submit", *flags, "--", self.job_script, name, *job.split(), **options).strip()

    def submitted(self, **options):
        return json.loads(self.stdout("jobs", "--json", **options))["jobs"]

    def outside(self, index, mib, kind="C", program="sleep"):
        process = self.start(program, 600)
        self.gpus.add_process(index, process.pid, mib, kind)
        return process

    def stdout(self, *arguments, **options):
        process = self.gpuslots(*arguments, stdout=subprocess.PIPE, text=True, **options)
        text = process.communicate(timeout=PATIENCE)[0]
        process.succeeds()
        return text

    def status(self, *flags):
        return json.loads(self.stdout("status", "--json", *flags))

    def free(self, *flags):
        return self.stdout("status", "--free", *flags).strip()

    def report(self, *flags):
        return json.loads(self.stdout("report", "--json", *flags))

    def jobs(self, prefix=""):
        """In order of their starts."""
        jobs, latest = [], {}  # a long run uses a PID more than once
        for line in (self.events / "log").read_text().splitlines():
            event, name, pid, moment = line.split()
            seconds = float(moment.replace(",", "."))
            if event == "start":
                pairs = (self.events / f"{pid}-{moment}.env").read_text().split("\0")[:-1]
                latest[pid] = Job(name, int(pid), seconds, dict(pair.split("=", 1) for pair in pairs))
                jobs.append(latest[pid])
            else:
                latest[pid].end = seconds
        return sorted((job for job in jobs if job.name.startswith(prefix)), key=lambda job: job.start)

    def started(self, prefix="", count=1):
        """Wait for so many jobs to have started, and return the last."""
        return until(lambda: self.jobs(prefix)[count - 1 :])[0]

    def release(self, *names):
        """Let held jobs end: those named, or all."""
        for marker in [f"go.{name}" for name in names] or ["go"]:
            (self.events / marker).touch()

    def most_on_a_gpu(self, prefix=""):
        jobs = [(job, set(job.gpus.split(","))) for job in self.jobs(prefix) if job.gpus]
        return max(
            sum(gpu in others and other.start <= job.start < other.end for other, others in jobs)
            for job, gpus in jobs
            for gpu in gpus
        )

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        while left := list(self._leftovers()):  # again, since they may have started others meanwhile
            for process in left:
                with suppress(psutil.Error):
                    process.kill()

    def _leftovers(self):
        """This test alone has this $EVENTS."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("EVENTS") == str(self.events):
                    yield process
