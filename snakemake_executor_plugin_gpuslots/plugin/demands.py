"""What each of Snakemake's jobs demands of this machine, and the refusal of what it can never give."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass

from ..host.broker import Broker
from ..policy.errors import Refusal
from ..policy.request import Ask, Request, largest
from ..policy.text import counted, job_label
from . import internals
from .internals import Job
from .resources import NAMES, NO_CARD, BadSize, ask_of, misspelt
from .voice import Voice

_READ = NAMES | {"runtime"}


@dataclass(frozen=True, slots=True)
class Demand:
    request: Request | None = None
    hidden: bool = False  # a CPU job that must see no card
    auto: bool = False
    runtime: float | None = None  # minutes


def label_of(job: Job) -> str:
    return job_label(job.rule.name, job.wildcards_dict or {})


class Demands:
    def __init__(self, broker: Broker, voice: Voice) -> None:
        self._broker, self._voice = broker, voice
        self._of_rule: dict[str, Demand] = {}  # for rules whose jobs are all alike
        self._requests: dict[Ask, Request] = {}
        self._zero_rules: dict[str, bool] = {}  # whether we have said so

    def of(self, job: Job) -> Demand:
        name = job.rule.name
        if name in self._of_rule:
            return self._of_rule[name]
        try:
            demand = self._read(job)
        except Refusal as refusal:
            raise Refusal(f"rule {name} cannot run: {refusal}") from None
        if not internals.has_callable(job.rule, _READ):
            self._of_rule[name] = demand
        return demand

    def together(self, jobs: Collection[Job]) -> None:
        requests = [request for job in jobs if (request := self.of(job).request)]
        try:
            if len(requests) > 1:
                self._broker.require_together(requests)
        except Refusal as refusal:
            rules = ", ".join(sorted({job.rule.name for job in jobs}))
            raise Refusal(f"rules {rules} cannot run: {refusal}") from None

    def foresee(self, job: Job, inputs_pending: bool) -> Demand | None:
        """As `of`, for a job that may not be ready. None where only its fresh inputs can tell."""
        try:
            return self.of(job)
        except Refusal:
            stale = inputs_pending and any(map(os.path.exists, job.input))
            if not (stale and internals.has_callable(job.rule, NAMES)):
                raise
        except Exception:
            # The user's callable failed. If it still does when the job is ready, Snakemake says why.
            pass
        return None

    def announce(self) -> None:
        if rules := sorted(name for name, said in self._zero_rules.items() if not said):
            self._zero_rules.update(dict.fromkeys(rules, True))
            self._voice.say(
                f"{counted(len(rules), 'rule')} asking for 0 cards will see none: {', '.join(rules)}. "
                "(Snakemake rounds gpu=0.5 to 0; half a card is jobs_per_gpu=2.)"
            )

    def _read(self, job: Job) -> Demand:
        if internals.runs_nothing(job):
            return Demand()
        rule, broker = job.rule, self._broker
        resources = internals.resources_of(job, _READ)
        runtime = resources.get("runtime")
        runtime = runtime if isinstance(runtime, int) and 0 < runtime < 10**9 else None
        own, overridden = internals.set_in_rule(rule), internals.set_on_command_line(rule)
        for name, nearest in misspelt(own | overridden).items():
            self._voice.warn(
                f"rule {rule.name} has the resource '{name}', which we ignore. Did you mean '{nearest}'?"
            )
        try:
            ask = ask_of(resources, own, overridden)
        except BadSize as refusal:
            raise Refusal(f"{refusal} {largest(broker.pool)}") from None
        if ask == NO_CARD:
            self._zero_rules.setdefault(rule.name, False)
        if ask is None or ask == NO_CARD:
            return Demand(hidden=ask is not None or broker.options.hide_gpus, runtime=runtime)
        if ask not in self._requests:
            self._requests[ask] = broker.request(ask)
        self._check_container(job)
        undeclared = ask.count == 1 and ask.share is None and ask.memory_mib is None
        return Demand(
            self._requests[ask], auto=undeclared and broker.options.jobs_per_gpu is None, runtime=runtime
        )

    def _check_container(self, job: Job) -> None:
        arguments = internals.container_arguments(job)
        if arguments is None or re.search(r"--nv(ccli)?\b", arguments):
            return
        if not os.environ.keys() & {"APPTAINER_NV", "SINGULARITY_NV"}:
            self._voice.warn(
                f"rule {job.rule.name} runs in a container without --nv, so it cannot use its card. "
                "Add --apptainer-args=--nv."
            )
