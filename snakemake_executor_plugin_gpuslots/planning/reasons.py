"""What is in the way of a job that must wait."""

from collections import Counter
from collections.abc import Callable, Sequence

from ..model.gpu import in_words
from ..model.lease import Reservation, Ticket
from ..model.text import counted, plain, size
from ..model.waiting import Wait, WaitCause
from .board import Board, Requests
from .occupancy import GpuState, States
from .placement import Limit, place
from .queue import Task

NO_CORES = Wait(
    WaitCause.CORES, "this run's cores or other resources are all in use (see -j and --resources)"
)
_OURS = "this run"

Clock = Callable[[float], str]  # a time as people read it


def explain(task: Task, board: Board, clock: Clock) -> Wait:
    me = board.me
    requests = task.requests
    limits = board.limits(board.me)
    if limit := board.exceeded(requests):
        paused = "this run is paused, until `gpuslots limit all`"
        return Wait(WaitCause.LIMIT, f"it needs more, but {_in_words(limit)}" if limit.most else paused)
    wanted = {uuid: board.gpus[uuid] for request in requests for uuid in request.gpus}
    obstacles = {uuid: wait for uuid, state in wanted.items() if (wait := _obstacle(state, requests, me.run))}
    notes = list(dict.fromkeys(wait.text for wait in obstacles.values()))
    clear = {uuid: state for uuid, state in wanted.items() if uuid not in obstacles}
    closed = {
        uuid: (keep, run)
        for uuid, (keep, run) in board.kept.items()
        if uuid in clear
        and (keep.label, run) != (task.label, me)
        and not keep.admits(task.seconds, board.now)
    }
    unkept = {uuid: state for uuid, state in clear.items() if uuid not in closed}

    def would_fit(gpus: States, limits: Sequence[Limit] = ()) -> bool:
        return place(requests, gpus, me, limits, in_order=True) is not None

    def without_ours(limit: Limit) -> Limit:
        ours = {u for u, state in board.gpus.items() if all(le.run == me.run for le in state.leases)}
        return limit._replace(held=limit.held - ours if limit.per_user else frozenset())

    if would_fit(unkept):
        if would_fit(unkept, limits):
            opened = {uuid: state for uuid, state in unkept.items() if state.opens <= board.now}
            return (
                NO_CORES
                if would_fit(opened, limits)
                else Wait(WaitCause.STAGGER, "starts on one GPU are staggered")
            )
        limit = next((limit for limit in limits if not would_fit(unkept, [limit])), limits[-1])
        if would_fit(unkept, [without_ours(limit)]):
            return Wait(WaitCause.LIMIT, _in_words(limit))
        return Wait(WaitCause.OTHERS, f"{_in_words(limit)}, and other runs of user {me.user} hold them")
    if obstacles and not would_fit({uuid: state.only(()) for uuid, state in clear.items()}):
        mildest = min(obstacles.values(), key=lambda wait: wait.cause is WaitCause.LOST)
        return Wait(mildest.cause, "; ".join(notes))

    # Only a wait that our own jobs' ends would not settle can time out.
    ours = {u: s for u, s in clear.items() if u not in closed or closed[u][1] is me}
    own = would_fit(
        {u: s.only(le for le in s.leases if le.run != me.run) for u, s in ours.items()},
        list(map(without_ours, limits)),
    )
    kept = {uuid: closed[uuid] for uuid in closed if any(clear[uuid].fits(r, me.run) for r in requests)}
    taken = {u: s for u, s in clear.items() if u not in kept and s.leases}
    blame: Counter[tuple[WaitCause, str]] = Counter((wait.cause, wait.text) for wait in obstacles.values())
    texts = [*_keeps(kept, board, clock, blame), *_holders(taken, me, blame), *notes]
    parts = tuple((cause, who, count / blame.total()) for (cause, who), count in blame.items())
    return Wait(WaitCause.OWN if own else WaitCause.OTHERS, "; ".join(texts), parts)


def _in_words(limit: Limit) -> str:
    if limit.per_user:
        return f"each user may hold only {counted(limit.most, 'GPU')} (max-gpus-per-user)"
    return f"this run may hold only {limit.most} of the GPUs at a time"


def _keeps(
    kept: dict[str, tuple[Reservation, Ticket]],
    board: Board,
    clock: Clock,
    blame: Counter[tuple[WaitCause, str]],
) -> list[str]:
    texts = []
    for keep, run in dict(kept.values()).items():
        gpus = [board.gpus[uuid].gpu for uuid in kept if kept[uuid][0] is keep]
        gpus.sort(key=lambda gpu: (gpu.index, gpu.mig or 0))
        who = f"kept for {plain(keep.label)} ({_OURS if run is board.me else f'user {run.user}'})"
        blame[WaitCause.OWN if run is board.me else WaitCause.OTHERS, who] += len(gpus)
        until = f"until about {clock(keep.start)}" if board.now < keep.start < keep.until else ""
        verb = "is" if len(gpus) == 1 else "are"
        texts.append(f"{in_words(gpus)} {verb} {who} {until or f'until {clock(keep.until)} at the latest'}")
    return texts


def _holders(taken: States, me: Ticket, blame: Counter[tuple[WaitCause, str]]) -> list[str]:
    """A GPU that several share counts for each."""
    counts: Counter[tuple[bool, str, str]] = Counter()
    for state in taken.values():
        # A lease without an id is a rival's next move.
        counts.update(
            {
                (True, "held by", _OURS)
                if le.run == me.run
                else (False, "held by" if le.id or le.stuck else "promised to", le.user)
                for le in state.leases
            }
        )
    texts = []
    last_verb = None
    for (own, verb, who), count in sorted(counts.items()):
        blame[WaitCause.OWN if own else WaitCause.OTHERS, f"{verb} {who}"] += count
        texts.append(f"{count} {verb.removeprefix('held ') if verb == last_verb else verb} {who}")
        last_verb = verb
    if list(counts) == [(True, "held by", _OURS)] and len(blame) == 1:
        return ["the GPUs are taken by this run's other jobs"]
    return [f"the {'other ' * (len(blame) > len(counts))}GPUs are taken: {', '.join(texts)}"] if texts else []


def _obstacle(state: GpuState, requests: Requests, run: str) -> Wait | None:
    if state.obstacle or any(state.only(()).fits(request, run) for request in requests):
        return state.obstacle
    # Rounded, so that a display's small changes do not read as a new reason.
    held = size(round((state.standing_mib + state.outside_mib) / 100) * 100)
    text = f"GPU {state.gpu.label} lacks the memory while a display or outside processes hold about {held}"
    return Wait(WaitCause.OUTSIDE, text)
