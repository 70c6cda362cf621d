"""A made-up history of any size, for the report's tests and benchmark."""

import heapq
import random

from snakemake_executor_plugin_gpuslots.host.history import History, Line
from snakemake_executor_plugin_gpuslots.policy.outcome import CardInfo, Outcome, RunStart


def write_history(folder, jobs, rules=("train", "finetune", "evaluate")):
    """Four cards, the last two with two slots each. Every seventh job of a small run fails."""
    history, rng, began = History(folder, print), random.Random(0), 1_700_000_000.0
    cards = tuple(CardInfo(str(index), "Card", 24576) for index in range(4))
    history.append(Line("r", begin=RunStart(began, 1, cards=cards)))
    slots = [(began, card) for card in "012233"]
    for number in range(jobs):
        start, card = heapq.heappop(slots)
        job = Outcome(
            rules[number * len(rules) // jobs], {"seed": str(number)}, start, [card], {"own": start - began}
        )
        job.seconds, job.peak_mib, job.utilisation = rng.uniform(60, 600), rng.randint(3000, 5000), 20
        job.exit_code = int(number % (7 if jobs < 100 else 400) == 6)
        history.append(Line("r", job=job))
        heapq.heappush(slots, (start + job.seconds + 1, card))
    history.append(Line("r", end=max(slots)[0]))
