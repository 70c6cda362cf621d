"""What is in the way of a job that must wait."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..model.gpu import in_words
from ..model.lease import Lease
from ..model.text import counted, plain, size, some_of
from ..model.waiting import THIS_RUN, Blocker, Hold, Wait, WaitCause
from .board import Board, Reserved
from .occupancy import GpuState, States
from .placement import Limit, place
from .plan import Plan
from .queue import Task
from .ram_reasons import for_ram

NO_CORES = Wait.naming_our_run(
    WaitCause.CORES, lambda run: f"{run}'s cores or other resources are all in use (see -j and --resources)"
)

Clock = Callable[[float], str]  # It writes a time as people read it.


class _Holder(NamedTuple):
    """Somebody who has a GPU that we want. Holders sort as they are listed, with our own run last."""

    is_us: bool
    hold: Hold
    user: str

    def name(self, run: str) -> str:
        return run if self.is_us else self.user


def explain(task: Task, plan: Plan, clock: Clock) -> Wait:
    """Say why a task that the plan has blocked must wait, in the user's words."""
    if room := plan.rooms.get(task.lane):
        verb = "is" if len(room.victims) == 1 else "are"
        return Wait(WaitCause.GIVING_WAY, f"{_whose(room.victims)} {verb} giving way")
    wait = _ordinary(task, plan.board, clock) if task.requests else NO_CORES
    if wait is NO_CORES and task.ram and (ram := plan.short_of_ram.get(task.lane)):
        wait = for_ram(task, task.ram, ram, plan.board.me)
    if silent := plan.silent.get(task.lane):
        more = f"; {_whose(silent)} cannot give way, since the run that started it is dead or does not answer"
        for_others = wait.text_for_others and wait.text_for_others + more
        return wait._replace(
            text=wait.text + more, text_for_others=for_others, blame=_blame_too(wait, silent)
        )
    return wait


def _whose(leases: Sequence[Lease]) -> str:
    return some_of([f"{lease.label} (user {lease.user})" for lease in leases], 3)


def _blame_too(wait: Wait, silent: Sequence[Lease]) -> tuple[tuple[Blocker, float], ...]:
    """Add the jobs that cannot give way to the blockers, so that the user is told of them as news."""
    return (*wait.blame, (Blocker(wait.cause, None, _whose(silent)), 0)) if wait.blame else ()


def _ordinary(task: Task, board: Board, clock: Clock) -> Wait:
    if limit := board.exceeded(task.requests):
        return _beyond(limit)
    gpus = _WantedGpus(task, board)
    if gpus.would_fit(gpus.open):
        return _despite_room(gpus, board)
    emptied = {uuid: state.only(()) for uuid, state in gpus.clear.items()}
    if gpus.obstacles and not gpus.would_fit(emptied):
        # If one GPU is merely busy, the job waits on for it, even though the others are lost.
        mildest = min(gpus.obstacles.values(), key=lambda wait: -(wait.give_up_after or math.inf))
        return mildest._replace(text="; ".join(gpus.obstacle_texts))
    return _Taken(gpus, board, clock).wait()


class _WantedGpus:
    """The GPUs that a task may use, sorted by what keeps it from each."""

    def __init__(self, task: Task, board: Board) -> None:
        self.requests = task.requests
        self._board = board
        self.obstacles: dict[str, Wait] = {}
        self.clear: dict[str, GpuState] = {}  # These GPUs have no obstacle.
        for uuid in dict.fromkeys(uuid for request in task.requests for uuid in request.gpus):
            if obstacle := self._obstacle(board.gpus[uuid]):
                self.obstacles[uuid] = obstacle
            else:
                self.clear[uuid] = board.gpus[uuid]
        self.closed = {
            uuid: reserved
            for uuid, reserved in board.reserved.items()
            if uuid in self.clear and self._keeps_out(reserved, task)
        }
        self.open = {uuid: state for uuid, state in self.clear.items() if uuid not in self.closed}

    @property
    def obstacle_texts(self) -> list[str]:
        return list(dict.fromkeys(wait.text for wait in self.obstacles.values()))

    def would_fit(self, gpus: States, limits: Sequence[Limit] = ()) -> bool:
        return place(self.requests, gpus, self._board.me, limits, in_order=True) is not None

    def has_room_on(self, state: GpuState) -> bool:
        return any(state.fits(request, self._board.me.run) for request in self.requests)

    def _keeps_out(self, reserved: Reserved, task: Task) -> bool:
        is_its_own = reserved.run is self._board.me and reserved.reservation.label == task.public_label
        return not is_its_own and not reserved.reservation.admits(task.seconds, self._board.now)

    def _obstacle(self, state: GpuState) -> Wait | None:
        if state.obstacle or self.has_room_on(state.only(())):
            return state.obstacle
        if any(request.busy_mib < state.busy_mib for request in self.requests):
            return state.busy
        # The size is rounded, so that a display's small changes do not read as a new reason.
        held = size(round((state.standing_mib + state.outside_mib) / 100) * 100)
        text = (
            f"GPU {state.gpu.label} lacks the memory while a display or outside processes hold about {held}"
        )
        return Wait(WaitCause.OUTSIDE, text)


def _beyond(limit: Limit) -> Wait:
    if limit.most == 0:
        return Wait.naming_our_run(
            WaitCause.LIMIT, lambda run: f"{run} is paused, until `gpuslots limit all`"
        )
    return Wait.naming_our_run(WaitCause.LIMIT, lambda run: f"it needs more, but {_in_words(limit, run)}")


def _despite_room(gpus: _WantedGpus, board: Board) -> Wait:
    """Explain a wait beside GPUs that have room. Its cause is cores, staggering or a limit."""
    limits = board.limits(board.me)
    if gpus.would_fit(gpus.open, limits):
        unstaggered = {uuid: state for uuid, state in gpus.open.items() if state.opens <= board.now}
        if gpus.would_fit(unstaggered, limits):
            return NO_CORES
        return Wait(WaitCause.STAGGER, "starts on one GPU are staggered")
    limit = next((limit for limit in limits if not gpus.would_fit(gpus.open, [limit])), limits[-1])
    if gpus.would_fit(gpus.open, [_once_our_jobs_end(limit, board)]):
        return Wait.naming_our_run(WaitCause.LIMIT, lambda run: _in_words(limit, run))
    others = f"other runs of user {board.me.user} hold them"
    return Wait.naming_our_run(WaitCause.OTHERS, lambda run: f"{_in_words(limit, run)}, and {others}")


def _once_our_jobs_end(limit: Limit, board: Board) -> Limit:
    if not limit.per_user:
        return limit._replace(held=frozenset())
    ours = {uuid for uuid, state in board.gpus.items() if not state.without_run(board.me.run).leases}
    return limit._replace(held=limit.held - ours)


def _in_words(limit: Limit, run: str) -> str:
    if limit.per_user:
        return f"each user may hold only {counted(limit.most, 'GPU')} (max-gpus-per-user)"
    return f"{run} may hold only {limit.most} of the GPUs at a time"


class _Taken:
    """Explains a wait by who holds or has reserved the GPUs that the task wants."""

    def __init__(self, gpus: _WantedGpus, board: Board, clock: Clock) -> None:
        self._gpus = gpus
        self._board = board
        self._clock = clock
        # Where a GPU is full anyway, its holders are the reason, not the reservation.
        self._reserved = {
            uuid: reserved for uuid, reserved in gpus.closed.items() if gpus.has_room_on(gpus.clear[uuid])
        }
        self._holders: Counter[_Holder] = Counter()  # A shared GPU counts for each of its holders.
        for uuid, state in gpus.clear.items():
            if uuid not in self._reserved:
                self._holders.update(set(map(self._holder_of, state.leases)))

    def wait(self) -> Wait:
        # Only a wait that our own jobs' ends would not settle can time out.
        cause = WaitCause.OWN if self._our_jobs_ends_would_do() else WaitCause.OTHERS
        counts = self._blockers()
        blame = tuple((blocker, count / counts.total()) for blocker, count in counts.items())
        return Wait.naming_our_run(cause, self._text, blame)

    def _holder_of(self, lease: Lease) -> _Holder:
        if lease.run == self._board.me.run:
            return _Holder(True, Hold.LEASED, "")
        is_a_rivals_next_move = not lease.id and not lease.stuck
        return _Holder(False, Hold.PROMISED if is_a_rivals_next_move else Hold.LEASED, lease.user)

    def _our_jobs_ends_would_do(self) -> bool:
        me = self._board.me
        closed = self._gpus.closed
        states = {
            uuid: state.without_run(me.run)
            for uuid, state in self._gpus.clear.items()
            if uuid not in closed or closed[uuid].run is me
        }
        limits = [_once_our_jobs_end(limit, self._board) for limit in self._board.limits(me)]
        return self._gpus.would_fit(states, limits)

    def _blockers(self) -> Counter[Blocker]:
        """Count for each blocker how many GPUs it keeps from the task."""
        counts = Counter(Blocker(wait.cause, None, wait.text) for wait in self._gpus.obstacles.values())
        for reserved in self._reserved.values():
            cause = WaitCause.OWN if reserved.run is self._board.me else WaitCause.OTHERS
            counts[Blocker(cause, Hold.RESERVED, self._for_whom(reserved, THIS_RUN))] += 1
        for holder, count in sorted(self._holders.items()):
            cause = WaitCause.OWN if holder.is_us else WaitCause.OTHERS
            counts[Blocker(cause, holder.hold, holder.name(THIS_RUN))] += count
        return counts

    def _text(self, run: str) -> str:
        distinct = {reserved.reservation: reserved for reserved in self._reserved.values()}
        parts = [self._of_reservation(reserved, run) for reserved in distinct.values()]
        if self._holders:
            parts.append(self._of_holders(run))
        return "; ".join([*parts, *self._gpus.obstacle_texts])

    def _for_whom(self, reserved: Reserved, run: str) -> str:
        owner = run if reserved.run is self._board.me else f"user {reserved.run.user}"
        return f"{plain(reserved.reservation.label)} ({owner})"

    def _of_reservation(self, reserved: Reserved, run: str) -> str:
        reservation = reserved.reservation
        uuids = (uuid for uuid, own in self._reserved.items() if own.reservation is reservation)
        gpus = sorted(
            (self._board.gpus[uuid].gpu for uuid in uuids), key=lambda gpu: (gpu.index, gpu.mig or 0)
        )
        if self._board.now < reservation.start < reservation.until:
            until = f"until about {self._clock(reservation.start)}"
        else:
            until = f"until {self._clock(reservation.until)} at the latest"
        verb = "is" if len(gpus) == 1 else "are"
        return f"{in_words(gpus)} {verb} {Hold.RESERVED} {self._for_whom(reserved, run)} {until}"

    def _of_holders(self, run: str) -> str:
        says_more = bool(self._reserved or self._gpus.obstacles)
        if not says_more and all(holder.is_us for holder in self._holders):
            return f"the GPUs are taken by {run}'s other jobs"
        parts = []
        last_hold = None
        for holder, count in sorted(self._holders.items()):
            repeats = holder.hold is last_hold is Hold.LEASED
            parts.append(f"{count} {'by' if repeats else holder.hold} {holder.name(run)}")
            last_hold = holder.hold
        return f"the {'other GPUs' if says_more else 'GPUs'} are taken: {', '.join(parts)}"
