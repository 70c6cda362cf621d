"""Snakemake's jobs as ours, and the refusal of what this machine can never give them."""

import hashlib
import math
import os
from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction

from msgspec import structs

from ..broker.broker import Broker
from ..model.errors import Refusal, about
from ..model.job import Job
from ..model.messages import Messages
from ..model.request import WHOLE, Request, largest
from ..model.text import counted, size
from ..recipes import Recipe
from . import dialects, internals
from .internals import Handle
from .resources import NAMES, NO_GPU, SHARING, BadSize, request_of, time_limit_of

_READ = NAMES | {"runtime"}


def wildcards_of(handle: Handle) -> dict[str, str]:
    wildcards = {name: str(value) for name, value in (handle.wildcards_dict or {}).items()}
    return batch.wildcards(wildcards["name"]) if wildcards and (batch := _batch_of(handle)) else wildcards


def _batch_of(handle: Handle) -> Recipe | None:
    recipe = internals.variable_of(handle, "recipe")
    return recipe if isinstance(recipe, Recipe) and recipe.is_batch else None


class Workflow:
    def __init__(self, broker: Broker, messages: Messages) -> None:
        self._broker = broker
        self._messages = messages
        self._of_rule: dict[str, Job] = {}  # for rules whose jobs all ask alike
        self._resolved: dict[Request, Request] = {}
        self._looked_over: set[str] = set()
        self._zero_rules: dict[str, bool] = {}  # whether we have said so

    def job(self, handle: Handle) -> Job:
        name = handle.rule.name
        wildcards = wildcards_of(handle)
        if not (job := self._of_rule.get(name)):
            job = Job(name, wildcards, in_order=bool(_batch_of(handle)))
            with about(f"rule {job.label} cannot run"):
                self._read(handle, job)
            if not internals.has_callable(handle.rule, _READ):
                self._of_rule[name] = job
        return replace(job, wildcards=wildcards, handle=handle)

    def ready_jobs(self, handle: Handle) -> list[Job]:
        """A job whose inputs are there, or the members of such a group."""
        jobs = list(map(self.job, internals.members(handle)))
        self.require_together(jobs)
        for job in jobs:
            job.input_bytes = None if job.runs_nothing else internals.input_bytes(job.handle)
        for job in (job for job in jobs if job.request):
            files = sorted(map(os.path.abspath, job.handle.output)) or [job.label]
            job.output_key = hashlib.sha256(os.fsencode("\0".join([os.getcwd(), *files]))).hexdigest()[:32]
        return jobs

    def require_together(self, jobs: Collection[Job]) -> None:
        if len(requests := [job.request for job in jobs if job.request]) > 1:
            with about(f"rules {', '.join(sorted(job.label for job in jobs))} cannot run"):
                self._broker.require_together(requests)

    def foresee(self, handle: Handle, inputs_pending: bool) -> Job | None:
        """As `job`, for one that may not be ready. None where only its fresh inputs can tell."""
        try:
            return self.job(handle)
        except Refusal:
            stale = inputs_pending and any(map(os.path.exists, handle.input))
            if not (stale and internals.has_callable(handle.rule, NAMES)):
                raise
        except Exception:
            # The user's callable failed. If it still does when the job is ready, Snakemake says why.
            pass
        return None

    def announce(self) -> None:
        if rules := sorted(name for name, said in self._zero_rules.items() if not said):
            self._zero_rules.update(dict.fromkeys(rules, True))
            self._messages.say(
                f"{counted(len(rules), 'rule')} asking for 0 GPUs will see none: {', '.join(rules)}. "
                "(Snakemake rounds gpu=0.5 to 0; half a GPU is jobs_per_gpu=2.)"
            )

    def _read(self, handle: Handle, job: Job) -> None:
        rule = handle.rule
        broker = self._broker
        warn = self._messages.warn
        if internals.runs_nothing(handle):
            job.runs_nothing = True
            return
        resources = internals.resources_of(handle)
        runtime = resources.get("runtime")
        job.runtime = runtime if isinstance(runtime, int) and 0 < runtime < 10**9 else None
        own = internals.set_in_rule(rule)
        overridden = internals.set_on_command_line(rule)
        try:
            request = request_of(resources, own, overridden, Fraction(1, broker.options.jobs_per_gpu or 1))
        except BadSize as refusal:
            raise Refusal(f"{refusal} {largest(broker.pool)}") from None
        if rule.name not in self._looked_over:
            self._looked_over.add(rule.name)
            for name, hint in dialects.ignored(resources, NAMES, bool(request and request.count)).items():
                part = " in part" * (name in NAMES and bool(request))
                warn(f"rule {rule.name} has the resource '{name}', which we ignore{part}.{hint}")
        if request == NO_GPU:
            self._zero_rules.setdefault(rule.name, False)
        if request is None or request == NO_GPU:
            job.hidden = request is not None or broker.options.hide_gpus
            if "gpu_time_limit" in own:
                warn(f"rule {rule.name} has no GPU, so its gpu_time_limit does nothing.")
            return
        job.time_limit = time_limit_of(resources, broker.options.time_limit)
        if handle.attempt > 1 and request.memory_mib:
            request = self._at_most_the_largest(request, job)
        if request not in self._resolved:
            self._resolved[request] = broker.resolve(request)
        job.request = self._resolved[request]
        undeclared = request.count == request.share == 1 and not any(map(resources.get, SHARING))
        job.auto = undeclared and broker.options.jobs_per_gpu is None
        arguments = internals.container_arguments(handle)
        job.command = f"{arguments or ''} {rule.shellcmd or ''}"
        gpu = next(gpu for gpu in broker.machine.gpus if gpu.uuid == job.request.gpus[0])
        if arguments is not None and (flag := broker.machine.missing_container_flag(gpu, arguments)):
            warn(
                f"rule {rule.name} runs in a container without {flag}, so it cannot use its GPU. "
                f"Add --apptainer-args={flag}."
            )

    def _at_most_the_largest(self, request: Request, job: Job) -> Request:
        """A retry often asks for more each time. It should not be refused before it has had all there is."""
        whole = self._broker.resolve(structs.replace(request, share=WHOLE, memory_mib=None, declared=None))
        sizes = {gpu.uuid: gpu.memory_mib or math.inf for gpu in self._broker.pool if gpu.uuid in whole.gpus}
        most = sorted(sizes.values())[-request.count]
        if (request.memory_mib or 0) <= most:
            return request
        self._messages.warn(
            f"{job.label} asks for {request.declared} on its retry, which is more than there is. "
            f"It gets the largest GPU ({size(most)}) whole."
        )
        return structs.replace(whole, gpus=tuple(uuid for uuid in whole.gpus if sizes[uuid] >= most))
