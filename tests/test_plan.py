"""One round of planning: turns, reservations and gaps."""

from fractions import Fraction

from snakemake_executor_plugin_gpuslots.policy.card import Card, Party
from snakemake_executor_plugin_gpuslots.policy.device import Device
from snakemake_executor_plugin_gpuslots.policy.estimates import Estimates
from snakemake_executor_plugin_gpuslots.policy.fairness import Ticket
from snakemake_executor_plugin_gpuslots.policy.ordering import Rank
from snakemake_executor_plugin_gpuslots.policy.outcome import Outcome
from snakemake_executor_plugin_gpuslots.policy.plan import Scene, plan
from snakemake_executor_plugin_gpuslots.policy.queue import Kind, Queue, Task
from snakemake_executor_plugin_gpuslots.policy.request import Request

ME, MY_OTHER, BOB = Party("mine", "me"), Party("my other", "me"), Party("his", "bob")
ALL = tuple("abcd")
ONE, FOUR, HALF = Request(1, ALL), Request(4, ALL), Request(1, ALL, Fraction(1, 2))


def job(name, request=None, cores=1, seconds=None):
    return Task(
        name,
        Kind(name.rstrip("0123456789"), (request,) if request else (), (("cores", cores),)),
        (name,),
        seconds=seconds,
    )


def play(jobs, holders=(), cores=8, rivals=(), held=ONE, ends=None):
    """`jobs` are in order of rank, and `holders` hold the first cards."""
    cards = {uuid: Card(Device(i, uuid, "card", 24000)) for i, uuid in enumerate(ALL)}
    for uuid, party in zip(ALL, holders, strict=False):
        cards[uuid] = cards[uuid].book(held, party, ends)
    queue = Queue()
    for number, task in enumerate(jobs):
        task.rank = Rank(serial=-number)
        queue.add(task, 0)
    return plan(queue, Scene(100, cards, ME, {"cores": cores}, 50, rivals))


def started(*arguments, **options):
    return [start.task.job for start in play(*arguments, **options).starts]


def test_a_waiting_job_holds_no_core():
    assert started([job("gpu", ONE), job("wide", FOUR), job("cpu")], [BOB] * 4, cores=1) == ["cpu"]


def test_a_wide_job_that_keeps_cards_idle_keeps_its_cores_back_too():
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
    assert started(jobs, [ME], ends=None) == []


def test_sharers_do_not_starve_an_exclusive_job():
    assert started([job("whole", ONE), *(job(f"half{i}", HALF) for i in range(4))], [ME] * 4, held=HALF) == [
        "half0",
        "half1",
        "half2",
    ]


def test_the_user_who_holds_fewest_goes_first_then_the_run_then_the_oldest_ticket():
    def wins(rival, since, holders):
        return started([job("gpu", ONE)], holders, rivals=[Ticket(rival, since, ((ONE,),))]) == ["gpu"]

    third = Party("hers", "carol")
    assert not wins(BOB, 99, [MY_OTHER, third, third]) and wins(BOB, 1, [BOB, third, third])
    assert not wins(MY_OTHER, 99, [ME, third, third]) and wins(MY_OTHER, 1, [MY_OTHER, third, third])
    assert not wins(BOB, 1, [third] * 3) and wins(BOB, 99, [third] * 3)


def test_free_cards_are_dealt_in_turns():
    assert len(started([job(f"gpu{i}", ONE) for i in range(9)], rivals=[Ticket(BOB, 99, ((ONE,),) * 9)])) == 2


def test_a_run_asks_others_only_for_cards_that_it_has_cores_for():
    assert len(play([job(f"gpu{i}", ONE) for i in range(9)], [BOB] * 4, cores=2).wants) == 2


def test_jobs_of_countless_sizes_make_few_lanes_and_still_book_their_own_size():
    result = play([job(f"gpu{mib}", Request(1, ALL, Fraction(0), mib)) for mib in range(20_000, 10_000, -1)])
    assert [start.requests[0].memory_mib for start in result.starts] == [20_000, 19_999, 19_998, 19_997]
    assert len(result.waits) < 10


def test_estimates_come_from_the_job_else_runtime_to_scale_else_the_rule():
    estimates = Estimates()
    assert (estimates.seconds("r", "r", None), estimates.seconds("r", "r", 2)) == (None, 120)
    estimates.learn(Outcome("r", {"i": "1"}, 0, runtime=10, seconds=30, exit_code=0))
    estimates.learn(Outcome("r", {"i": "2"}, 0, runtime=10, seconds=1, exit_code=1))
    assert estimates.seconds("r", "r[i=1]", 500) == 30
    assert estimates.seconds("r", "r[i=2]", 20) == estimates.seconds("other", "other", 20) == 60
    assert estimates.seconds("r", "r[i=2]", None) == 30
