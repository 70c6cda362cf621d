"""Makes the jobs of task_array.smk. Each runs a chunk of the numbered tasks."""

from collections.abc import Mapping

from .config import Config, refusing_plainly, require_few
from .recipe import Recipe


@refusing_plainly
def task_array(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "n_tasks", "tasks_per_job")
    recipe = Recipe(config)
    tasks = config.number("n_tasks", None)
    step = config.number("tasks_per_job", 1)
    firsts = range(1, tasks + 1, step)
    require_few(len(firsts), f"n_tasks={tasks}")
    for first in firsts:
        last = min(first + step - 1, tasks)
        recipe.add(
            f"tasks_{first}-{last}",
            setup=f"export TASK_INDEX={first} TASK_STEPSIZE={step} TASK_LAST={last}\n",
        )
    return recipe
