"""What the Snakefiles in example_workflow/recipes/ import.

Users keep copies of those, so the names in `__all__` are public.
"""

from .commands import Recipe
from .experiments import experiments
from .job_list import job_list
from .ranks import mpi, multi_gpu
from .task_array import task_array

__all__ = ["Recipe", "experiments", "job_list", "mpi", "multi_gpu", "task_array"]
