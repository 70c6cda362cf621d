"""The part of `gpuslots doctor` that tries each GPU as a job would use it."""

import json
import select
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..broker.broker import Broker
from ..broker.rounds import Rounds
from ..engine.attempt import Attempt
from ..gpus import probe
from ..gpus.backend import Reading, Unlisted
from ..gpus.owners import Attribution
from ..ledger.directory import LedgerError
from ..ledger.runs import live_runs, suspects_of
from ..model.errors import Refusal
from ..model.gpu import Gpu
from ..model.job import Job, Spec
from ..model.request import Request
from ..model.text import plain, size
from ..planning.queue import Queue, Task
from ..processes.supervised import Supervised

_START_SECONDS = 60
_LAG_SECONDS = 5
_SAW_IT = "A trial job saw it and no other"


class Check(NamedTuple):
    name: str
    result: str  # This is ok, warning, failed or skipped.
    detail: str


class _Finding(NamedTuple):
    result: str
    detail: str


def try_gpus(broker: Broker) -> list[Check]:
    """Call it once the GPUs' health has been read."""
    machine = broker.machine
    others = [
        Check(f"GPU {index}", "failed", f"It is left out: {why}.") for index, why in machine.unusable.items()
    ]
    tasks: dict[str, Task] | None = None
    try:
        tasks = _lease_all(broker)
        others += _suspicions(broker)
    except LedgerError:
        pass  # The ledger has a check of its own.
    except Refusal as refusal:
        others.append(Check("GPUs", "failed", str(refusal)))

    def check(gpu: Gpu) -> Check:
        result, detail = _finding(broker, gpu, tasks)
        return Check(f"GPU {gpu.label}", result, f"{gpu.description}. {detail}")

    with ThreadPoolExecutor(8) as pool:
        return [*pool.map(check, machine.gpus), *others]


def _lease_all(broker: Broker) -> dict[str, Task]:
    """Return a task for each GPU that we may try, by UUID. Those that are free get their lease."""
    tasks = {}
    now = time.monotonic()
    rounds = Rounds(broker, Queue())
    try:
        for gpu in broker.pool:
            if broker.machine.backend(gpu).probe(gpu):
                request = Request(1, (gpu.uuid,), busy_mib=broker.options.tolerated_mib)
                tasks[gpu.uuid] = Task([Job("gpuslots doctor", spec=Spec(request))])
                rounds.queue.add(tasks[gpu.uuid], now)
        rounds.admit(free={})
    finally:
        rounds.withdraw()
    return tasks


def _suspicions(broker: Broker) -> list[Check]:
    """Report what only a live run can have seen."""
    suspects = suspects_of(live_runs(broker.ledger.directory))
    return [
        Check(
            f"GPU {gpu.label} suspect", "warning", f"A run prefers other GPUs for now: {suspects[gpu.uuid]}."
        )
        for gpu in broker.machine.gpus
        if gpu.uuid in suspects
    ]


def _finding(broker: Broker, gpu: Gpu, tasks: dict[str, Task] | None) -> _Finding:
    if fault := broker.machine.faults.get(gpu.uuid):
        if fault.is_proven:
            return _Finding("failed", f"{fault.text}. Reset it, or reboot the machine.")
        return _Finding("warning", f"{fault.text}. Jobs wait for it. If that lasts for minutes, reset it.")
    if not broker.machine.measures:
        return _Finding("skipped", "There is no driver to try it with.")
    if tasks is None:
        return _Finding("skipped", "No lease was to be had.")
    if not (task := tasks.get(gpu.uuid)):
        if gpu.built_in:
            return _Finding("skipped", "It is built in, and used only when named.")
        return _Finding("skipped", "It is not among the GPUs that your environment and settings allow.")
    if task.jobs[0] not in broker.held:
        return _Finding(
            "skipped", f"It is not free: {task.lane.wait.text if task.lane.wait else 'try again'}."
        )
    return _Trial(broker, task.jobs[0], gpu).run()


class _Trial:
    """A job that takes some memory on its GPU, and says which GPU that is."""

    def __init__(self, broker: Broker, job: Job, gpu: Gpu) -> None:
        self._machine = broker.machine
        self._gpu = gpu
        self._holding = broker.held[job]
        self._attempt = Attempt(job, broker)
        job.grant = self._attempt.grant
        self._before = self._read()

    def run(self) -> _Finding:
        way, expected = self._machine.backend(self._gpu).probe(self._gpu) or ("", "")
        self._attempt.open()
        try:
            child = self._attempt.start(
                [sys.executable, "-I", probe.__file__, way], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
        except OSError as error:
            self._attempt.finish(failed=True)
            return _Finding("skipped", f"A trial job could not start ({error.strerror}).")
        try:
            return _judge_start(child, expected) or self._judge_memory(child)
        finally:
            self._finish(child)

    def _finish(self, child: Supervised) -> None:
        if child.returncode is None:
            child.kill()
            if not select.select([child], [], [], _LAG_SECONDS)[0]:
                return  # It hangs in the driver, and its supervisor keeps the GPU for as long as it does.
        self._attempt.finish(failed=child.wait() != 0)

    def _judge_memory(self, child: Supervised) -> _Finding:
        assert child.stdin
        is_attributed = _soon(lambda: self._own_mib() >= probe.MIB)
        mib = self._own_mib()
        during = self._read()
        child.stdin.close()
        child.wait()
        if not _soon(lambda: self._is_back(child.pid, during)):
            return _Finding(
                "warning",
                f"{_SAW_IT}, but its memory was not back after {_LAG_SECONDS} s. "
                "The GPU may look busy between jobs.",
            )
        if not is_attributed:
            return _Finding(
                "warning",
                f"{_SAW_IT}, but the driver did not put its memory down to it, so `auto` and the report "
                "cannot measure jobs. In a container, --pid=host helps.",
            )
        return _Finding("ok", f"{_SAW_IT}. Its {size(mib)} were put down to it, and came back.")

    def _own_mib(self) -> int:
        lease = self._holding.grant.lease
        return Attribution(self._read(), [lease], [lease]).mib.get(lease.id, 0)

    def _is_back(self, pid: int, during: Reading) -> bool:
        after = self._read()
        if any(process.pid == pid for process in after.processes):
            return False
        before_mib, during_mib, after_mib = (own.used_mib or 0 for own in (self._before, during, after))
        has_shown = during_mib - before_mib >= probe.MIB and after.unlisted is Unlisted.WORK
        return not has_shown or after_mib <= during_mib - probe.MIB // 2

    def _read(self) -> Reading:
        return self._machine.read([self._gpu]).get(self._gpu.uuid, Reading())


def _judge_start(child: Supervised, expected: str) -> _Finding | None:
    assert child.stdout
    line = child.stdout.readline() if select.select([child.stdout], [], [], _START_SECONDS)[0] else b""
    answer = json.loads(line) if line.startswith(b"{") else {"error": "it crashed or hung"}
    if "missing" in answer:
        why = plain(answer["missing"])
        return _Finding("skipped", f"Its driver's library for programs is missing ({why}). Jobs need it too.")
    if "error" in answer:
        fix = answer.get("fix", "Check the driver, or reset the GPU")
        return _Finding("failed", plain(f"A trial job could not use it: {answer['error']}. {fix}."))
    if (answer["count"], answer["name"]) != (1, expected):
        seen = f"{answer['count']} GPUs, the first of them {answer['name']}, and not just {expected}"
        return _Finding("failed", f"A trial job saw {seen}. Jobs could meet on one GPU: please report this.")
    return None


def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _LAG_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
