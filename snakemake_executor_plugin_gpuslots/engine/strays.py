"""What happens to a job that computes on a GPU which it does not hold, and what its like then ask for."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

from ..broker.broker import Broker
from ..estimates.peaks import with_headroom
from ..gpus.backend import GpuProcess
from ..gpus.errors import NO_SUCH_GPU
from ..gpus.owners import Outsider, owner_among
from ..model.errors import Refusal
from ..model.failure import Failure
from ..model.gpu import ANY_OUTSIDER, Gpu, in_words, labels
from ..model.job import Job, Outcome, Spec
from ..model.lease import Lease
from ..model.request import WHOLE, Request
from ..model.terms import Terms
from ..model.text import some_of
from .attempt import Attempt

_MOST_STOPS = 2  # No job is stopped more often for straying.
_MOST_LOST_SECONDS = 600  # A job that has run for longer goes on, wherever it is.
_AGREEING_JOBS = 2  # Once so many of a rule's jobs have made one choice, those that wait ask for it too.
_SAMPLES_WITHOUT_USE = 2  # So many looks must find a job on no GPU before we believe that it uses none.

Choice = frozenset[Gpu]


class Remark(NamedTuple):
    """What the user is told."""

    text: str  # It follows the job's name.
    fix: str = ""


@dataclass
class _Habit:
    """What the jobs of one rule or script have done."""

    takes_first_gpu: bool = False  # They declare no GPU, and use the first that they see.
    peak_mib: int = 0
    choices: dict[Job, Choice] = field(default_factory=dict)
    untraced: set[Job] = field(default_factory=set)  # They ran out of memory, and we did not see where.

    @property
    def common_choice(self) -> Choice | None:
        distinct = set(self.choices.values())
        return distinct.pop() if len(distinct) == 1 and len(self.choices) >= _AGREEING_JOBS else None

    def choice_of(self, job: Job) -> Choice | None:
        return self.choices.get(job) or (None if job.setbacks.sees_all_gpus else self.common_choice)


class Strays:
    """It belongs to the engine's thread."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._habits: defaultdict[str, _Habit] = defaultdict(_Habit)

    def learn(self, outcome: Outcome) -> None:
        """Take in an attempt of this run, or of an earlier one."""
        habit = self._habits[outcome.rule]
        if outcome.asked or outcome.undeclared is False:
            habit.takes_first_gpu = False
        elif outcome.undeclared:
            habit.takes_first_gpu = not habit.choices
            habit.peak_mib = max(habit.peak_mib, outcome.peak_mib or 0)

    def lesson(self, rule: str) -> object:
        """This changes whenever the rule's waiting jobs should ask for something else."""
        habit = self._habits[rule]
        return habit.takes_first_gpu, habit.takes_first_gpu and habit.peak_mib, habit.common_choice

    def explain(self, job: Job) -> str | None:
        """Say why a job asks for particular GPUs, if that is our doing."""
        choice = self._habits[job.rule].choice_of(job)
        if not (choice and job.spec.request and {gpu.uuid for gpu in choice} == set(job.spec.request.gpus)):
            return None
        gpus = in_words(sorted(choice, key=lambda gpu: gpu.label))
        return f"its program uses {gpus} whatever it is given, so it takes turns there"

    def adapt(self, specs: Mapping[Job, Spec]) -> Mapping[Job, Spec]:
        """Return what jobs that start together should ask for. That is never more than there is."""
        with suppress(Refusal):
            adapted = {job: self._adapted(job, spec) for job, spec in specs.items()}
            if adapted != specs and self._broker.could_fit(
                [own.request for own in adapted.values() if own.request]
            ):
                return adapted
        return specs

    def act(self, attempt: Attempt, seen: Mapping[Gpu, Sequence[GpuProcess]]) -> Remark | None:
        """Let the job go on with a lease on those GPUs, or stop it. A broken ledger raises Refusal."""
        assert attempt.watch
        watch = attempt.watch
        leases = self._broker.snapshot().everything
        taken = {
            gpu: sum(process.mib or 0 for process in processes)
            for gpu, processes in seen.items()
            if not watch.covers(gpu) and _is_innermost(watch.lease, processes[0].pid, leases)
        }
        if not taken:
            return None
        for gpu, mib in taken.items():  # We publish first, so that of two who come at once the later sees it.
            self._grow(attempt, gpu, mib, Fraction(0))
        obstacle = self._obstacle(attempt, taken)
        deed, fix = self._note_deed(attempt, max(taken.values()))
        if not obstacle:
            return Remark(f"{deed}, so it now holds {in_words(list(taken))}", fix)
        if self._would_lose_too_much(attempt):
            for gpu, mib in taken.items():
                watch.shrink(gpu)
                self._grow(attempt, gpu, mib, WHOLE)
            return Remark(f"{deed}, and {obstacle}. It goes on, and no further job starts there", fix)
        attempt.stop(Failure.STRAYED)
        if not self._may_run_again(attempt.job):
            return Remark(f"{deed}, and was stopped, since {obstacle}", fix)
        attempt.job.setbacks = attempt.job.setbacks._replace(
            reruns_for_free=True, stops_for_straying=attempt.job.setbacks.stops_for_straying + 1
        )
        return Remark(f"{deed}, and was stopped to wait for its turn, since {obstacle}", fix)

    def name_visitor(self, attempt: Attempt, gpu: Gpu, visitor: Outsider) -> Remark | None:
        """Find out whose process has come to a job's GPU, and tell if it is a stray job's."""
        assert attempt.watch
        owner = owner_among(
            visitor.pid, [lease for lease in self._broker.snapshot().everything if not lease.is_grown]
        )
        if not owner:
            return None
        who = f"{owner.label} (user {owner.user})"
        attempt.watch.company = attempt.watch.company | {visitor.pid: who}
        if gpu in attempt.watch.grown or any(part.uuid in (gpu.uuid, *gpu.siblings) for part in owner.parts):
            return None
        return Remark(f"has had {who} come onto its GPU {gpu.label} without a lease")

    def judge(self, attempt: Attempt) -> Remark | None:
        """Learn from an attempt that has ended. Return a remark if that gives it a free rerun."""
        job = attempt.job
        outcome = attempt.outcome
        if self._broker.options.terms is not Terms.RULE:  # A command says itself which GPUs it needs.
            return None
        misses_a_gpu = outcome.cause is Failure.ERROR and NO_SUCH_GPU.search(outcome.last_lines)
        if job.spec.is_learnt and job.spec.variables is None and job not in self._habits[job.rule].choices:
            assert attempt.watch
            was_never_seen = attempt.watch.samples >= _SAMPLES_WITHOUT_USE and not attempt.watch.last_seen_on
            outcome.undeclared = not (misses_a_gpu or (outcome.succeeded and was_never_seen))
        if misses_a_gpu and self._may_see_more(job):
            job.setbacks = job.setbacks._replace(reruns_for_free=True, sees_all_gpus=True)
            return Remark("uses a GPU that it was not given, and runs again with all in sight", _USE_YOUR_OWN)
        remark = self._judge_lack_of_memory(attempt) if outcome.out_of_memory else None
        if remark:
            job.setbacks = job.setbacks._replace(reruns_for_free=True, must_run_alone=True)
        return remark

    def _may_see_more(self, job: Job) -> bool:
        """Tell whether a rule's job that we have confined could be shown what it would see locally."""
        if not job.spec.request or job.spec.variables == ():
            return False
        in_sight = self._broker.machine.allowed_by(os.environ)
        are_all_ours = len(in_sight) == len(self._broker.pool)
        return job.spec.is_learnt or (are_all_ours and len(in_sight) > job.spec.request.count)

    def _judge_lack_of_memory(self, attempt: Attempt) -> Remark | None:
        job = attempt.job
        habit = self._habits[job.rule]
        if self._is_undeclared(job) and not job.setbacks.must_run_alone and self._can_learn():
            if job in habit.choices:
                return Remark("ran out of memory on the GPU that it chose, so it runs again alone there")
            attempt.outcome.undeclared = True
            return Remark("declares no GPU and ran out of GPU memory, so it runs again on one", _GIVE_IT_ONE)
        if job not in habit.untraced and self._may_have_failed_elsewhere(attempt):
            habit.untraced.add(job)
            return Remark("ran out of GPU memory before we saw on which GPU, so it runs again alone")
        return None

    def _may_have_failed_elsewhere(self, attempt: Attempt) -> bool:
        """On a GPU that is full, a program can fail before the driver has ever listed it."""
        job = attempt.job
        if not (attempt.grant and attempt.watch) or attempt.grant.share_mib:
            return False
        may_choose = job.spec.is_learnt or job.setbacks.sees_all_gpus or self._habits[job.rule].choices
        was_seen = attempt.watch.peak_mib or attempt.watch.last_seen_on
        return bool(may_choose) and not was_seen and len(attempt.grant.gpus) < len(self._broker.pool)

    def _adapted(self, job: Job, spec: Spec) -> Spec:
        habit = self._habits[job.rule]
        if spec.runs_nothing:
            return spec
        if job.setbacks.sees_all_gpus:
            spec = replace(spec, variables=())
        if choice := habit.choice_of(job):
            return self._with_choice(job, spec, choice)
        if job in habit.untraced:  # Only with all GPUs can it be sure to have the one that it will take.
            return self._with_choice(job, spec, frozenset(self._broker.pool))
        if spec.request or spec.hidden or job.setbacks.sees_all_gpus:
            return spec
        if not (habit.takes_first_gpu or job.setbacks.must_run_alone):
            return spec
        request = self._broker.resolve(_request(1, (), 0 if job.setbacks.must_run_alone else habit.peak_mib))
        return replace(spec, request=request, is_learnt=True)

    def _with_choice(self, job: Job, spec: Spec, choice: Choice) -> Spec:
        uuids = tuple(sorted(gpu.uuid for gpu in choice))
        if spec.request and not spec.auto:
            request = spec.request.on(uuids)
        else:
            request = _request(
                len(uuids), uuids, 0 if job.setbacks.must_run_alone else self._habits[job.rule].peak_mib
            )
        if not self._broker.may_use(choice, spec):
            raise Refusal("the run may not use those GPUs")
        # Its choice may depend on the variables that it had.
        variables = job.setbacks.gpu_variables or (spec.variables if spec.request else ())
        return replace(spec, request=request, auto=False, is_learnt=not spec.request, variables=variables)

    def _note_deed(self, attempt: Attempt, mib: int) -> tuple[str, str]:
        """Remember what the job has done. Return that in words, with the line that would make us needless."""
        assert attempt.watch
        job = attempt.job
        habit = self._habits[job.rule]
        habit.peak_mib = max(habit.peak_mib, mib)
        used = sorted(attempt.watch.last_seen_on, key=lambda gpu: gpu.label)
        attempt.outcome.gpus = sorted({*attempt.outcome.gpus, *(gpu.label for gpu in used)})
        terms = self._broker.options.terms
        if not job.spec.request and terms is Terms.COMMAND:
            return f"has --gpus 0, but uses {in_words(used)}", "Ask for a GPU with --gpus 1"
        if self._is_undeclared(job) and used == self._broker.machine.allowed_by(os.environ)[:1]:
            attempt.outcome.undeclared = True
            attempt.outcome.peak_mib = mib or None  # The job may end before the monitor's next sample.
            self.learn(attempt.outcome)
            return f"declares no GPU, but uses {in_words(used)}", _GIVE_IT_ONE
        attempt.outcome.undeclared = False
        habit.takes_first_gpu = False
        habit.choices[job] = frozenset(used)
        if attempt.grant and job.spec.variables is None:
            had = self._broker.machine.variables(attempt.grant.gpus, job.spec.command)
            job.setbacks = job.setbacks._replace(gpu_variables=tuple(had.items()))
        fix = f"Stop it from setting {self._broker.machine.backend(used[0]).variable} itself"
        if job.setbacks.sees_all_gpus:
            fix = _USE_YOUR_OWN
        elif not attempt.grant:
            fix = f"Give its rule {terms.asking('gpu', len(used))}, and have it use the GPUs that it is given"
        own = f"its own is {labels(attempt.grant.gpus)}" if attempt.grant else "asked for none"
        return (
            f"uses {in_words([gpu for gpu in used if not attempt.watch.grant.covers(gpu)])}, but {own}",
            fix,
        )

    def _grow(self, attempt: Attempt, gpu: Gpu, mib: int, share: Fraction) -> None:
        assert attempt.watch
        holding = self._broker.grow(attempt.watch.holding, gpu, with_headroom(mib), share)
        if attempt.watch.grow(gpu, holding):
            attempt.let_supervisor_hold(holding.locks)
        else:
            holding.release()

    def _obstacle(self, attempt: Attempt, gpus: Iterable[Gpu]) -> str | None:
        """Say why the job cannot stay on these GPUs, if there is a reason."""
        assert attempt.watch
        gpus = list(gpus)
        if not self._broker.may_use(gpus, attempt.job.spec):
            return f"this run may not use {in_words(gpus)}"
        uuids = {uuid for gpu in gpus for uuid in (gpu.uuid, *gpu.siblings)}
        there = [
            lease
            for lease in self._broker.snapshot().leases
            if any(part.uuid in uuids for part in lease.parts)
        ]
        others = [
            f"{lease.label} (user {lease.user})" for lease in there if not self._may_join(attempt, lease)
        ]
        return f"{some_of(others, 3)} is there" if others else None

    def _may_join(self, attempt: Attempt, other: Lease) -> bool:
        assert attempt.watch
        job = attempt.job
        ours = attempt.watch.lease
        if other.supervisor_pid == ours.supervisor_pid:
            return True
        if other.run != ours.run:
            return False
        # A partner may have been given no GPU either, so its leases are known by their label.
        if other.left_pid or other.label in {partner.public_label for partner in job.partners}:
            return True
        return other.is_undeclared and ours.is_undeclared and not other.stopping

    def _would_lose_too_much(self, attempt: Attempt) -> bool:
        spec = attempt.job.spec
        is_script = not spec.request and self._broker.options.terms is Terms.COMMAND
        was_stopped_enough = attempt.job.setbacks.stops_for_straying >= _MOST_STOPS
        is_long = attempt.seconds > _MOST_LOST_SECONDS
        return is_long or is_script or was_stopped_enough or spec.is_interactive or spec.has_no_process

    def _may_run_again(self, job: Job) -> bool:
        choice = self._habits[job.rule].choices.get(job)
        return not job.spec.starts_once and (not choice or self._broker.may_use(choice, job.spec))

    def _can_learn(self) -> bool:
        with suppress(Refusal):
            return self._broker.could_fit([self._broker.resolve(Request(1))])
        return False

    def _is_undeclared(self, job: Job) -> bool:
        return not job.spec.request and not job.spec.hidden and self._broker.options.terms is Terms.RULE


_GIVE_IT_ONE = "Its rule's jobs now wait for a GPU each. To say so yourself, give the rule `resources: gpu=1`"
_USE_YOUR_OWN = "Ask for as many GPUs as it uses, and have it count them from 0, as in `cuda:0`"


def _request(count: int, uuids: tuple[str, ...], peak_mib: int) -> Request:
    """Such jobs ran side by side and beside outside processes before, so only memory keeps them apart."""
    if not peak_mib:
        return Request(count, uuids)
    return Request(count, uuids, Fraction(0), with_headroom(peak_mib), guessed=True, busy_mib=ANY_OUTSIDER)


def _is_innermost(ours: Lease, pid: int, leases: Sequence[Lease]) -> bool:
    """A job may have started a run of its own, which then answers for the process."""
    owner = owner_among(pid, leases)
    return not owner or owner.supervisor_pid == ours.supervisor_pid
