"""Which of a lane's tasks are worth trying after one of them has had to wait."""

from collections.abc import Container, Iterator

from ..model.lease import Reservation
from .board import Board
from .cores import Cores
from .queue import Task


def backfillers(
    blocked: Task, tasks: Iterator[Task], board: Board, cores: Cores, started: Container[Task]
) -> Iterator[Task]:
    """Yield the tasks that may pass the blocked one, by being smaller or by ending before a reservation.

    Placing a task is costly and a lane may hold thousands, so this rules most of them out by their memory.
    The caller must try to start each task before it asks for the next.
    """
    lane = blocked.lane
    while _might_fit(blocked, board, cores):
        gaps = _with_gaps(board, cores)
        # Tasks that fit into the same gaps find the same room, so it is worked out once for all of them.
        rooms: dict[tuple[bool, ...], float] = {}
        ram_rooms: dict[tuple[bool, ...], float] = {}
        for task in tasks:
            fits_in = tuple(gap.admits(task.seconds, board.now) for gap in gaps)
            if fits_in not in rooms:
                rooms[fits_in] = _room(task, board, task.seconds)
                ram_rooms[fits_in] = _ram_room(task, board, task.seconds)
            lacks_ram = task.ram and task.ram.mib > ram_rooms[fits_in]
            if lacks_ram or task.mib > rooms[fits_in] or not cores.fit(task):
                continue
            yield task
            if task in started or gaps != _with_gaps(board, cores):
                break  # The board has changed, so the rooms must be worked out again.
            if not gaps and task.mib <= lane.least_mib:
                return
            rooms[fits_in] = min(task.mib - 1, _room(task, board, task.seconds))
        else:
            return


def _might_fit(blocked: Task, board: Board, cores: Cores) -> bool:
    """Tell whether the least that any task of the lane needs is there, for a task that takes no time."""
    lane = blocked.lane
    return (
        cores.might_fit(lane.least_needs)
        and lane.least_mib <= _room(blocked, board, seconds=0)
        and lane.least_ram_mib <= _ram_room(blocked, board, seconds=0)
    )


def _with_gaps(board: Board, cores: Cores) -> set[Reservation]:
    """Return the reservations whose GPUs, RAM or cores a short job could still use."""
    reserved = [*board.reserved.values(), *board.reserved_ram.items(), *cores.reserved]
    return {reservation for reservation, _ in reserved if reservation.closes > board.now}


def _ram_room(task: Task, board: Board, seconds: float | None) -> float:
    return board.ram_open_to(seconds).room_for(task.ram, board.me) if task.ram else 0


def _room(task: Task, board: Board, seconds: float | None) -> float:
    """Return the most memory that a task like this one could get if it took so long, or -1 if none fits."""
    gpus = board.open_to(board.me, seconds)
    for limit in board.limits(board.me):
        gpus = {uuid: state for uuid, state in gpus.items() if len(limit.held | {uuid}) <= limit.most}
    total = 0.0
    for request in task.requests:
        rooms = sorted(gpus[uuid].room_for(request, board.me.run) for uuid in request.gpus if uuid in gpus)
        if len(rooms) < request.count or rooms[-request.count] < 0:
            return -1
        total += rooms[-request.count]
    return total
