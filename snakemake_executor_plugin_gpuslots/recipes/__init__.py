"""This folder holds the Snakefiles that we ship, and what they import.

Users keep copies of those, so the names in `__all__` are public.
"""

from pathlib import Path

from .experiments import experiments
from .job_list import job_list
from .lines import command_lines
from .ranks import mpi, multi_gpu
from .recipe import Recipe
from .task_array import task_array

__all__ = ["Recipe", "command_lines", "experiments", "job_list", "mpi", "multi_gpu", "task_array"]

SNAKEFILES = {path.stem: path for path in sorted(Path(__file__).with_name("snakefiles").glob("*.smk"))}
