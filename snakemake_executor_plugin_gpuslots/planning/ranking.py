"""Where a waiting task stands in its run's order."""

from ..estimates.forecast import Forecast
from ..model.request import Request
from .queue import Task


def appraise(task: Task, forecast: Forecast) -> tuple[Request, ...]:
    """Give a waiting task its rank and its estimate. Return what it should ask for."""
    nodes = [forecast.graph[job] for job in task.jobs]
    path = max(node.path for node in nodes)
    feeds = any(node.feeds for node in nodes)
    # A task that keeps the GPUs busy holds up all the GPU work that is left, and not just its own chain.
    urgency = max(path, forecast.gpu_work) if task.requests or feeds else path
    if not task.jobs[0].spec.first_come:
        task.rank = task.rank._replace(urgency=urgency, path=path)
    task.feeds = feeds and not task.requests
    task.seconds = _longest([node.seconds for node in nodes])
    task.most_ram_taken_mib = sum(forecast.estimates.of(job.rule).most_ram_mib for job in task.jobs)
    if len(task.jobs) == 1 and task.requests:
        return (forecast.request_of(task.jobs[0]),)
    return tuple(job.spec.request for job in task.jobs if job.spec.request)


def ram_estimates(task: Task, forecast: Forecast) -> list[int]:
    return [forecast.estimates.of(job.rule).ram_mib(job) for job in task.jobs]


def _longest(estimates: list[float | None]) -> float | None:
    return None if None in estimates else max(seconds or 0 for seconds in estimates)
