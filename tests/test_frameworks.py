"""Real training frameworks, on the CPU and with the manual's lines. `make test-slow` installs them."""

import importlib.util
import textwrap
import time
from contextlib import suppress

import psutil
import pytest

from snakemake_executor_plugin_gpuslots.processes.procfs import is_supervisor

from .lab import REPO, alive, require, until
from .test_docs import blocks

pytestmark = pytest.mark.slow

MANUAL = [text for kind, text in blocks(REPO / "docs/long-jobs.md") if kind in ("py", "python")]
STEPS = 900
STEPS_BEFORE_STOPPING = 5
IDLE_SECONDS = 5  # A job that has left an idle helper is done only after this time.


def from_manual(word, indent=0):
    """Return the manual's one block of code that has this word."""
    (text,) = (text for text in MANUAL if word in text)
    return textwrap.indent(text, " " * indent)


# Each training shows up on its stand-in GPU, and is slow at its first start so that a test can stop it.
PRELUDE = """
import os, signal, sys, threading, time
import torch
from torch.utils.data import DataLoader

attempt = os.environ["GPUSLOTS_ATTEMPT"]
data = [{"x": torch.ones(4)}] * 2400
with open(f"{os.environ['STANDIN']}/procs/{os.getpid()}", "w") as file:
    print(os.environ["GPUSLOTS_UUIDS"], os.getpid(), "900 C 50", file=file)

def note(step):
    print("step", step, flush=True)
    if os.environ.get("RANK", "0") == "0":
        with open(f"steps.{attempt}", "a") as file:
            print(os.getpid(), step, file=file)
    if attempt == "1" and not os.path.exists("hurry"):
        time.sleep(0.2)
"""

TRAINER = f"""
class Model(torch.nn.Linear):
    def forward(self, x):
        note(trainer.state.global_step)
        return dict(loss=super().forward(x).square().mean())

model = Model(4, 1)
{from_manual("enable_jit_checkpoint")}
"""

LIGHTNING = f"""
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        note(self.global_step)
        return self.layer(batch["x"]).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

model = Model()
loader = DataLoader(data, batch_size=8)
{from_manual("ModelCheckpoint")}
"""

(HANDLERS,) = (part for part in from_manual("signal.SIGTERM").split("\n\n") if "signal.SIGTERM" in part)
OWN_LOOP = f"""
{HANDLERS}
first_step = torch.load("checkpoint") if os.path.exists("checkpoint") else 0
for step, batch in zip(range(first_step, {STEPS}), loader):
    note(step)
"""

WANDB = f"""
import wandb

name = "sweep"
{from_manual("wandb.init")}
loader = DataLoader(data, num_workers=2, persistent_workers=True)
{OWN_LOOP}
    stops = told_to_stop.is_set()
    time.sleep(stops)  # A logger that had been sent TERM would be gone by then.
    run.log(dict(loss=1 / (step + 1)))
    if stops:
        print("saving", flush=True)
        torch.save(step, "checkpoint")
        sys.exit(1)
"""

TORCHRUN = f"""
device = "cpu"
torch.distributed.init_process_group("gloo")
{from_manual("register_at_fork")}
loader = DataLoader(data, num_workers=2)
{OWN_LOOP}
{from_manual("all_reduce", indent=4)}
    if stops:
        time.sleep(float(os.environ["SAVING_SECONDS"]))
        print("saving", flush=True)
        if torch.distributed.get_rank() == 0:
            torch.save(step, "checkpoint")
        sys.exit(1)
torch.distributed.destroy_process_group()
"""

# For each package: the training, and its command. wandb has no network to reach.
FRAMEWORKS = {
    "transformers": (TRAINER, "python train.py"),
    "lightning": (LIGHTNING, "python train.py"),
    "wandb": (WANDB, "unshare --map-root-user --net python train.py"),
    "torch": (TORCHRUN, "torchrun --nproc-per-node 2 train.py"),
}


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    require(importlib.util.find_spec(request.param), request.param)
    return request.param


@pytest.fixture(params=["directly", "behind tee"])
def submit(request, lab, framework):
    """Submit the training, and return the job's command once that has taken some steps."""
    code, line = FRAMEWORKS[framework]
    lab.write("train.py", PRELUDE + code)
    lab.write("train.sh", f"set -eo pipefail\n{line} 2>&1 | tee -a train.log\necho trained")
    command = line.split() if request.param == "directly" else ["bash", "train.sh"]
    lab.gpus.show(1)
    lab.env |= {
        "HOME": str(lab.root),
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }

    def start(saving_seconds=0):
        variables = {"SAVING_SECONDS": str(saving_seconds)}
        lab.stdout("submit", "--preemptible", "--grace", "1m", *command, env=variables)
        log = lab.gpuslots("logs", "-f", 1)
        log.says(f"step {STEPS_BEFORE_STOPPING}\n")
        training = psutil.Process(int((lab.work / "steps.1").read_text().split()[0]))
        return next(process for process in [training, *training.parents()] if is_supervisor(process.ppid()))

    return start


def steps(lab, attempt):
    return [int(word) for word in (lab.work / f"steps.{attempt}").read_text().split()[1::2]]


def test_it_gives_way_saves_and_resumes_from_its_step(lab, submit):
    submit(saving_seconds=33)  # torchrun by itself would kill its ranks after 30 s.
    lab.run("colleague", job="").succeeds()
    lab.gpuslots("wait").succeeds()

    first, second = steps(lab, 1), steps(lab, 2)
    print(f"It stopped at step {first[-1]}, and resumed from step {second[0]}.")
    assert second[0] in (first[-1], first[-1] + 1)
    assert second[-1] >= STEPS - 1
    assert "grace ran out" not in lab.stdout("logs", 1)


def test_a_shutdown_leaves_it_interrupted(lab, submit):
    submit()
    runner = psutil.Process(until(lambda: lab.status()["runs"])[0]["pid"])
    processes = [runner, *runner.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    until(lambda: not any(alive(process.pid) for process in processes))

    lab.gpuslots("wait").fails()
    assert lab.submitted()[0]["state"] == "interrupted"


def test_it_is_done_as_soon_as_it_has_ended(lab, submit):
    command = submit()
    waiter = lab.gpuslots("wait")
    lab.write("hurry", "")
    until(lambda: not alive(command.pid))
    ended = time.monotonic()

    waiter.succeeds()
    assert time.monotonic() - ended < IDLE_SECONDS
    assert steps(lab, 1) == list(range(STEPS))
    assert lab.free() == "0"
