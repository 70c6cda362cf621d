"""The part of `gpuslots doctor` that tries each GPU as a job would use it."""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..broker.broker import Broker
from ..gpus import probe
from ..gpus.backend import Reading, Unlisted
from ..gpus.machine import Machine
from ..gpus.owners import Attribution
from ..jobs.environment import merged, variables_of
from ..jobs.supervised import Supervised
from ..model.errors import Refusal
from ..model.gpu import Gpu
from ..model.job import Job
from ..model.request import Request
from ..model.text import plain, size
from ..planning.queue import Task

_START_SECONDS = 60
_LAG_SECONDS = 5


class Check(NamedTuple):
    name: str
    result: str  # ok, warning, failed or skipped
    detail: str


def try_gpus(broker: Broker) -> list[Check]:
    machine = broker.machine
    now = time.monotonic()
    machine.read(load=True)
    checks = [
        Check(f"GPU {index}", "failed", f"It is left out: {why}.") for index, why in machine.unusable.items()
    ]
    tasks = {}
    why_not = "It is not among the GPUs that your environment and settings allow."
    try:
        for gpu in (gpu for gpu in broker.pool if machine.backend(gpu).probe(gpu)):
            tasks[gpu.uuid] = Task([Job("gpuslots doctor", request=Request(1, (gpu.uuid,)))])
            broker.queue.add(tasks[gpu.uuid], now)
        broker.admit(free={})
    except Refusal as refusal:
        tasks = {}
        why_not = "No lease was to be had."
        checks += [Check("GPUs", "failed", str(refusal))] * ("cannot keep leases" not in str(refusal))
    finally:
        broker.withdraw()

    def check(gpu: Gpu) -> Check:
        task = tasks.get(gpu.uuid)
        described = gpu.name + (f", {size(gpu.memory_mib)}" if gpu.memory_mib else "")
        if gpu.uuid in machine.lost:
            result = "failed"
            detail = f"{machine.lost[gpu.uuid]}. Reset it, or reboot the machine."
        elif not machine.measures:
            result = "skipped"
            detail = "There is no driver to try it with."
        elif not task:
            result = "skipped"
            detail = "It is built in, and used only when named." if gpu.built_in else why_not
        elif not task.jobs[0].lease:
            result = "skipped"
            detail = f"It is not free: {task.lane.wait.text if task.lane.wait else 'try again'}."
        else:
            result, detail = _try(broker, task.jobs[0])
        return Check(f"GPU {gpu.label}", result, f"{described}. {detail}")

    with ThreadPoolExecutor(8) as pool:
        return [*pool.map(check, machine.gpus), *checks]


def _try(broker: Broker, job: Job) -> tuple[str, str]:
    machine = broker.machine
    (gpu,) = job.gpus
    (way, expected) = machine.backend(gpu).probe(gpu) or ("", "")
    before = _read(machine, gpu)
    child = None
    try:
        child = Supervised(
            [sys.executable, "-I", probe.__file__, way],
            merged(os.environ, variables_of(job, machine, broker.options)),
            lease=job.lease,
            locks=broker.files[job].fds,
            patience=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        broker.started(job, child.pid)
        if problem := _judge_start(child, expected):
            return problem
        return _judge_memory(machine, job, child, before)
    except OSError as error:
        return "skipped", f"A trial job could not start ({error.strerror})."
    finally:
        if child and child.returncode is None:
            child.kill()
            if select.select([child], [], [], _LAG_SECONDS)[0]:  # one that hangs in the driver may never end
                child.wait()
        broker.release(job)


def _judge_start(child: Supervised, expected: str) -> tuple[str, str] | None:
    assert child.stdout
    line = child.stdout.readline() if select.select([child.stdout], [], [], _START_SECONDS)[0] else b""
    answer = json.loads(line) if line.startswith(b"{") else {"error": "it crashed or hung"}
    if "missing" in answer:
        return (
            "skipped",
            f"Its driver's library for programs is missing ({plain(answer['missing'])}). Jobs need it too.",
        )
    if "error" in answer:
        return (
            "failed",
            f"A trial job could not use it: {answer['error']}. Check the driver, or reset the GPU.",
        )
    if (answer["count"], answer["name"]) != (1, expected):
        seen = f"{answer['count']} GPUs, the first of them {answer['name']}, and not just {expected}"
        return "failed", f"A trial job saw {seen}. Jobs could meet on one GPU: please report this."
    return None


def _judge_memory(machine: Machine, job: Job, child: Supervised, before: Reading) -> tuple[str, str]:
    (gpu,) = job.gpus
    lease = job.lease
    assert lease and child.stdin

    def held() -> int:
        return Attribution(_read(machine, gpu), [lease], ()).mib.get(lease.id, 0)

    mib = _soon(lambda: (found := held()) >= probe.MIB and found)
    during = _read(machine, gpu)
    child.stdin.close()
    child.wait()
    saw = "A trial job saw it and no other"

    def is_back() -> bool:
        after = _read(machine, gpu)
        taken = (during.used_mib or 0) - (before.used_mib or 0) >= probe.MIB
        freed = not taken or (after.used_mib or 0) <= (during.used_mib or 0) - probe.MIB // 2
        return child.pid not in (process.pid for process in after.processes) and (
            freed or after.unlisted is not Unlisted.WORK
        )

    if not _soon(is_back):
        return (
            "warning",
            f"{saw}, but its memory was not back after {_LAG_SECONDS} s. The GPU may look busy between jobs.",
        )
    if not mib:
        return "warning", (
            f"{saw}, but the driver did not put its memory down to it, so `auto` and the report cannot "
            "measure jobs. In a container, --pid=host helps."
        )
    return "ok", f"{saw}. Its {size(mib)} were put down to it, and came back."


def _read(machine: Machine, gpu: Gpu) -> Reading:
    return machine.read().get(gpu.uuid, Reading())


def _soon(condition: Callable[[], int]) -> int:
    deadline = time.monotonic() + _LAG_SECONDS
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result
