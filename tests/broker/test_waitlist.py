"""How often a waiting job says why."""

from snakemake_executor_plugin_gpuslots.broker.waitlist import Waitlist
from snakemake_executor_plugin_gpuslots.model.job import Job
from snakemake_executor_plugin_gpuslots.model.messages import Messages
from snakemake_executor_plugin_gpuslots.model.waiting import Blocker, Hold, Wait, WaitCause
from snakemake_executor_plugin_gpuslots.planning.queue import Queue, Task
from snakemake_executor_plugin_gpuslots.settings.table import Options


def said(*reasons):
    """Each reason is a time, and how who is in the way then."""
    queue, lines, task = Queue(), [], Task([Job("train", {})])
    queue.add(task, 0)
    waitlist = Waitlist(queue, Options(), Messages(lambda _, line: lines.append(line)))
    for now, hold, who in reasons:
        blocker = Blocker(WaitCause.OTHERS, hold, who)
        waitlist.note({task.lane: Wait(WaitCause.OTHERS, blocker.in_words, ((blocker, 1),))}, now)
    return [line.removeprefix("gpuslots: train waits: ").rstrip(".") for line in lines]


def test_a_busy_machine_does_not_fill_the_log():
    turns = [(n, Hold.RESERVED if n % 2 else Hold.LEASED, str(n)) for n in range(62)]
    assert said(*turns) == ["held by 0", "kept for 1", "held by 60", "kept for 61"]


def test_a_new_kind_of_reason_is_said_at_once_and_an_unchanged_one_never_again():
    assert said((0, Hold.LEASED, "a"), (1, None, "GPU 0 is busy"), (999, None, "GPU 0 is busy")) == [
        "held by a",
        "GPU 0 is busy",
    ]
