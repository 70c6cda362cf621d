"""One round of planning: turns, reservations and gaps."""

from fractions import Fraction

from snakemake_executor_plugin_gpuslots.model.gpu import Gpu
from snakemake_executor_plugin_gpuslots.model.job import Job, Spec
from snakemake_executor_plugin_gpuslots.model.lease import Lease, Ticket, Want
from snakemake_executor_plugin_gpuslots.model.request import Request
from snakemake_executor_plugin_gpuslots.planning.occupancy import GpuState
from snakemake_executor_plugin_gpuslots.planning.plan import Plan, RoundInput
from snakemake_executor_plugin_gpuslots.planning.queue import Queue, Rank, Task
from snakemake_executor_plugin_gpuslots.planning.turns import Standing

ME, MY_OTHER, BOB = ("mine", "me"), ("my other", "me"), ("his", "bob")
ALL = tuple("abcd")
ONE, FOUR, HALF = Request(1, ALL), Request(4, ALL), Request(1, ALL, Fraction(1, 2))


def job(name, request=None, cores=1, seconds=None):
    return Task(
        [Job(name.rstrip("0123456789"), {}, Spec(request))], (("cores", cores),), seconds=seconds, handle=name
    )


def ticket(who, since, wants=(), **more):
    return Ticket(
        who[0], 1, since, served=100, looked=100, wants=tuple(map(Want, wants)), user=who[1], **more
    )


def play(jobs, holders=(), cores=8, rivals=(), held=ONE, ends=None):
    """`jobs` are in order of rank, and `holders` hold the first GPUs."""
    gpus = {uuid: GpuState(Gpu(i, uuid, "GPU", 24000)) for i, uuid in enumerate(ALL)}
    for uuid, (run, user) in zip(ALL, holders, strict=False):
        lease = Lease((gpus[uuid].part_for(held),), run, "", 1, 0, ends=ends, id=uuid, user=user)
        gpus[uuid] = gpus[uuid].plus(lease)
    queue, place = Queue(), Standing(ticket(ME, 0))
    place.asked = 50
    for number, task in enumerate(jobs):
        task.rank = Rank(serial=-number)
        queue.add(task, 0)
    plan = Plan(queue, place, RoundInput(100, gpus, {"cores": cores}, rivals))
    plan.carry_out()
    return plan


def started(*arguments, **options):
    return [task.handle for task in play(*arguments, **options).starts]


def test_a_waiting_job_holds_no_core():
    assert started([job("gpu", ONE), job("wide", FOUR), job("cpu")], [BOB] * 4, cores=1) == ["cpu"]


def test_a_multi_gpu_job_that_keeps_gpus_idle_keeps_its_cores_back_too():
    assert started(
        [job("wide", FOUR, cores=3), job("small", ONE), job("cpu1"), job("cpu2")], [ME], cores=4
    ) == ["cpu1"]


def test_only_jobs_known_to_be_short_fill_the_gap():
    jobs = [
        job("wide", FOUR),
        job("small1", ONE, seconds=60),
        job("small2", ONE),
        job("small3", ONE, seconds=9),
    ]
    assert started(jobs, [ME], ends=110) == ["small3"]
    assert started(jobs, [ME], ends=None) == ["small1", "small3"]  # they end before the try does
    assert started([jobs[0], job("long", ONE, seconds=700)], [ME], ends=None) == []


def test_sharers_do_not_starve_an_exclusive_job():
    assert started([job("whole", ONE), *(job(f"half{i}", HALF) for i in range(4))], [ME] * 4, held=HALF) == [
        "half0",
        "half1",
        "half2",
    ]


def test_the_user_who_holds_fewest_goes_first_then_the_run_then_the_oldest_ticket():
    def wins(rival, since, holders):
        return started([job("gpu", ONE)], holders, rivals=[ticket(rival, since, ((ONE,),))]) == ["gpu"]

    third = ("hers", "carol")
    assert not wins(BOB, 99, [MY_OTHER, third, third]) and wins(BOB, 1, [BOB, third, third])
    assert not wins(MY_OTHER, 99, [ME, third, third]) and wins(MY_OTHER, 1, [MY_OTHER, third, third])
    assert not wins(BOB, 1, [third] * 3) and wins(BOB, 99, [third] * 3)


def test_free_gpus_are_dealt_in_turns():
    assert len(started([job(f"gpu{i}", ONE) for i in range(9)], rivals=[ticket(BOB, 99, ((ONE,),) * 9)])) == 2


def test_a_run_asks_others_only_for_gpus_that_it_has_cores_for():
    def wants(cores, threads):
        me = play([job(f"gpu{i}", ONE, threads) for i in range(9)], [BOB] * 4, cores).board.me
        return [(want.requests, want.count) for want in me.wants]

    assert (wants(0, 1), wants(3, 4)) == ([], [])
    assert (wants(2, 1), wants(7, 2), wants(64, 1)) == ([((ONE,), 2)], [((ONE,), 3)], [((ONE,), 9)])


def test_jobs_of_countless_sizes_make_few_lanes_and_still_book_their_own_size():
    result = play([job(f"gpu{mib}", Request(1, ALL, Fraction(0), mib)) for mib in range(20_000, 10_000, -1)])
    assert [lease.parts[0].memory_mib for (lease,) in result.starts.values()] == [
        20_000,
        19_999,
        19_998,
        19_997,
    ]
    assert len(result.blocked) == 1
