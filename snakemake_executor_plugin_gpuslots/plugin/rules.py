"""This module finds out what Snakemake's jobs ask for, and refuses what this machine can never give."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

from msgspec import structs

from ..broker.broker import Broker
from ..model.errors import Refusal, about
from ..model.job import Spec
from ..model.request import WHOLE, Request, largest
from ..model.text import counted, job_label, size
from ..processes.output import output_key
from . import dialects, internals
from .checkpoints import later_rules
from .internals import Handle, members
from .resources import (
    NAMES,
    NO_GPU,
    NUMBERS,
    RAM,
    SHARING,
    BadSize,
    as_python,
    as_written,
    grace_of,
    is_preemptible,
    ram_of,
    request_of,
    time_limit_of,
)

_READ = NAMES | {"runtime"}


def wildcards_of(handle: Handle) -> dict[str, str]:
    return {name: str(value) for name, value in (handle.wildcards_dict or {}).items()}


class Rules:
    """This reads jobs' resources. It belongs to Snakemake's scheduler thread, where users' callables run."""

    def __init__(self, broker: Broker, checks_gpus: bool = True) -> None:
        """Without `checks_gpus`, requests are read but not compared with the machine's GPUs."""
        self._broker = broker
        self._checks_gpus = checks_gpus
        self._options = broker.options
        self._warn = broker.messages.warn
        self._of_rule: dict[str, Spec] = {}  # It has only the rules whose jobs all ask alike.
        self._resolved: dict[Request, Request] = {}
        self._looked_over: set[str] = set()
        self._zero_rules: dict[str, bool] = {}  # Each asks for 0 GPUs, and is True once we have said so.

    def foresee_jobs(self, dag: Any) -> dict[Handle, Spec]:
        """Return what the DAG's jobs ask for, as far as that is known, or refuse one that can never run."""
        graph = internals.jobs_to_run(dag)
        pending = {follower for followers in graph.values() for follower in followers}
        specs = {handle: spec for handle in graph if (spec := self.foresee(handle, handle in pending))}
        for group in map(members, internals.groups_of(dag, graph)):
            if all(handle in specs for handle in group):
                self._require_together({handle: specs[handle] for handle in group})
        return specs

    def foresee_later_rules(self, dag: Any) -> dict[str, Spec]:
        """Return what the rules behind a checkpoint ask for, or refuse one that can never run."""
        specs = {}
        for rule in later_rules(dag):
            resources = None
            with suppress(Exception):  # Its `threads` may need a job's wildcards.
                resources = internals.fixed_resources_of(rule, NUMBERS)
            if resources and not internals.has_callable(rule, NAMES):
                with about(f"rule {rule.name}, which follows a checkpoint, cannot run"):
                    specs[rule.name] = self._of_resources(rule, resources)
        return specs

    def foresee(self, handle: Handle, inputs_pending: bool) -> Spec | None:
        """Return what a job will ask for once it is ready, or None if only its fresh inputs can tell."""
        try:
            return self._spec(handle)
        except Refusal:
            has_stale_inputs = inputs_pending and any(map(os.path.exists, handle.input))
            if not (has_stale_inputs and internals.has_callable(handle.rule, NAMES)):
                raise
        except Exception:
            # The user's callable failed. If it still does when the job is ready, Snakemake says why.
            pass
        return None

    def of_ready(self, handles: Sequence[Handle]) -> list[Spec]:
        """Return what a job asks for now that its inputs are there, or what each member of a group does."""
        specs = {handle: self._spec(handle) for handle in handles}
        self._require_together(specs)
        return [
            replace(
                spec,
                threads=handle.threads,
                input_bytes=None if spec.runs_nothing else internals.input_bytes(handle),
                output_key=None if spec.runs_nothing else _output_key(handle),
            )
            for handle, spec in specs.items()
        ]

    def announce(self) -> None:
        if rules := sorted(name for name, said in self._zero_rules.items() if not said):
            self._zero_rules.update(dict.fromkeys(rules, True))
            self._broker.messages.say(
                f"{counted(len(rules), 'rule')} asking for 0 GPUs will see none: {', '.join(rules)}."
            )

    def _require_together(self, specs: Mapping[Handle, Spec]) -> None:
        requests = [spec.request for spec in specs.values() if spec.request]
        if len(requests) > 1 and self._checks_gpus:
            with about(f"rules {', '.join(sorted(map(_label, specs)))} cannot run"):
                self._broker.require_together(requests)

    def _spec(self, handle: Handle) -> Spec:
        if spec := self._of_rule.get(handle.rule.name):
            return spec
        with about(f"rule {_label(handle)} cannot run"):
            spec = self._read(handle)
        if not internals.has_callable(handle.rule, _READ | (RAM.keys() & _deliberate(handle.rule))):
            self._of_rule[handle.rule.name] = spec
        return spec

    def _read(self, handle: Handle) -> Spec:
        spec = Spec(runs_nothing=True)
        if not internals.runs_nothing(handle):
            retry = _label(handle) if handle.attempt > 1 else None
            spec = self._of_resources(handle.rule, internals.resources_of(handle, NUMBERS), retry)
            if spec.request:
                spec = self._with_container(spec, handle, spec.request)
            elif not spec.hidden:
                spec = replace(spec, has_no_process=internals.runs_in_thread(handle))
        return replace(spec, adds_jobs=bool(handle.is_checkpoint), is_service=bool(handle.is_service))

    def _of_resources(self, rule: Any, resources: Mapping[str, object], retry: str | None = None) -> Spec:
        """If the resources are those of a job's retry, `retry` is that job's label."""
        own = internals.set_in_rule(rule)
        spec = Spec(
            grace=grace_of(resources, self._options.grace),
            asked=as_written(resources),
            ram_mib=ram_of(resources, own, internals.set_on_command_line(rule)),
        )
        runtime = resources.get("runtime")
        if isinstance(runtime, int) and 0 < runtime < 10**9:
            spec = replace(spec, runtime=runtime)
        request = self._request(rule, resources)
        if request is None or request == NO_GPU:
            return self._on_cpu(spec, rule, asks_for_none=request is not None)
        if retry and request.memory_mib:
            request = self._at_most_the_largest(request, retry)
        spec = replace(spec, other_resources=as_python(resources, sorted(own)))
        return self._on_gpus(spec, request, resources)

    def _request(self, rule: Any, resources: Mapping[str, object]) -> Request | None:
        slot = Fraction(1, self._options.jobs_per_gpu or 1)
        try:
            request = request_of(
                resources, internals.set_in_rule(rule), internals.set_on_command_line(rule), slot
            )
        except BadSize as refusal:
            if not self._checks_gpus:
                raise
            raise Refusal(f"{refusal} {largest(self._broker.pool)}") from None
        if rule.name not in self._looked_over:
            self._looked_over.add(rule.name)
            for name, hint in dialects.ignored(resources, NAMES, bool(request and request.count)).items():
                how_far = " in part" if name in NAMES and request else ""
                self._warn(f"rule {rule.name} has the resource '{name}', which we ignore{how_far}.{hint}")
        return request

    def _on_cpu(self, spec: Spec, rule: Any, asks_for_none: bool) -> Spec:
        if asks_for_none:
            self._zero_rules.setdefault(rule.name, False)
        if "gpu_time_limit" in internals.set_in_rule(rule):
            self._warn(f"rule {rule.name} has no GPU, so its gpu_time_limit does nothing.")
        return replace(spec, hidden=asks_for_none or self._options.hide_gpus)

    def _on_gpus(self, spec: Spec, request: Request, resources: Mapping[str, object]) -> Spec:
        time_limit = time_limit_of(resources, self._options.time_limit)
        if request not in self._resolved:
            self._resolved[request] = self._broker.resolve(request) if self._checks_gpus else request
        request = self._resolved[request]
        declares_no_share = request.count == request.share == 1 and not any(map(resources.get, SHARING))
        return replace(
            spec,
            request=request,
            time_limit=time_limit,
            idle_limit=self._options.idle_limit,
            preemptible=is_preemptible(resources, self._options.preemptible),
            auto=declares_no_share and self._options.jobs_per_gpu is None,
        )

    def _with_container(self, spec: Spec, handle: Handle, request: Request) -> Spec:
        """Note what container a GPU job starts, and see to it that the container can reach the GPU."""
        arguments = internals.container_arguments(handle)
        flag = None
        if arguments is not None and self._checks_gpus:
            machine = self._broker.machine
            gpu = next(gpu for gpu in machine.gpus if gpu.uuid == request.gpus[0])
            if flag := machine.missing_container_flag(gpu, arguments):
                self._warn(
                    f"rule {handle.rule.name} would run in a container without {flag}, and so without its "
                    f"GPU. We add that. Write --apptainer-args={flag} to have it under other executors too."
                )
        return replace(spec, command=f"{arguments or ''} {handle.rule.shellcmd or ''}", container_flag=flag)

    def _at_most_the_largest(self, request: Request, label: str) -> Request:
        """A retry often asks for more each time. It should not be refused before it has had all there is."""
        whole = self._broker.resolve(structs.replace(request, share=WHOLE, memory_mib=None, declared=None))
        gpus = (gpu for gpu in self._broker.machine.gpus if gpu.uuid in whole.gpus)
        sizes = {gpu.uuid: gpu.memory_mib or math.inf for gpu in gpus}
        most = sorted(sizes.values())[-request.count]
        if (request.memory_mib or 0) <= most:
            return request
        self._warn(
            f"{label} asks for {request.declared} on its retry, which is more than there is. "
            f"It gets the largest GPU ({size(most)}) whole."
        )
        return structs.replace(whole, gpus=tuple(uuid for uuid in whole.gpus if sizes[uuid] >= most))


def _deliberate(rule: Any) -> set[str]:
    return internals.set_in_rule(rule) | internals.set_on_command_line(rule)


def _label(handle: Handle) -> str:
    return job_label(handle.rule.name, wildcards_of(handle))


def _output_key(handle: Handle) -> str:
    return output_key(list(map(os.path.abspath, handle.output)) or [_label(handle)])
