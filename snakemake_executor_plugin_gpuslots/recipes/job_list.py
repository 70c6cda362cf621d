"""Reads a JSON object of names and argument lists, for a batch or for jobs_json.smk."""

import json
import os
import shlex
from collections.abc import Mapping

from ..model.errors import Refusal
from ..model.text import plain
from .config import Config, refusing_plainly, require_few, require_passable
from .recipe import Recipe, RecipeJob

_MAX_NAME_BYTES = 200
_SHAPE = 'Write it like {"small": ["--size", "1"], "large": ["--size", "8"]}.'
# If the prologue has changed the directory, a result's path must lead back. Otherwise it stays as it is.
_BEFORE_PROLOGUE = "_gpuslots_start=$PWD/\n"
_AFTER_PROLOGUE = '[ "$_gpuslots_start" != "$PWD/" ] || _gpuslots_start=\n'


class _Pairs(list[tuple[str, object]]):
    """This holds a JSON object, and keeps its repeated names."""


def read_job_list(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "jobs")
    recipe = Recipe(config)
    for name, arguments in parse(*config.file("jobs", "jobs.json")).items():
        work = shlex.join([*recipe.program, *arguments])
        (result,) = recipe.paths("{name}.json", [name])
        shown = f"{work} --out {shlex.quote(result)}"
        job = RecipeJob(shown, shown, work, "", {"name": name}, name)
        if recipe.prologue and not os.path.isabs(result):
            command = f'{_AFTER_PROLOGUE}{work} --out "$_gpuslots_start"{shlex.quote(result)}'
            job = job._replace(command=command, setup=_BEFORE_PROLOGUE)
        recipe.jobs[name] = job
    return recipe


job_list = refusing_plainly(read_job_list)


def parse(path: str, text: str) -> dict[str, list[str]]:
    try:
        # Numbers stay as they were written: 1.10 is not 1.1 to every program.
        pairs = json.loads(text, object_pairs_hook=_Pairs, parse_int=str, parse_float=str, parse_constant=str)
    except json.JSONDecodeError as error:
        raise Refusal(f"{path}, line {error.lineno}: not JSON ({error.msg}). {_SHAPE}") from None
    except RecursionError:
        pairs = None
    if not isinstance(pairs, _Pairs) or not pairs:
        raise Refusal(f"{path} holds no object of jobs. {_SHAPE}")
    require_few(len(pairs), path)
    jobs: dict[str, list[str]] = {}
    for name, arguments in pairs:
        where = f"{path}, job '{plain(name[:_MAX_NAME_BYTES])}'"
        if name in jobs:
            raise Refusal(f"{where}: the name is there twice. Give each job its own.")
        if type(arguments) is not list or not all(isinstance(argument, str) for argument in arguments):
            raise Refusal(f"{where}: its arguments must be a list of strings and numbers. {_SHAPE}")
        require_passable([name, *arguments], where)
        if any(part in ("", ".", "..") for part in name.split("/")):
            raise Refusal(
                f"{where}: the name must be a path inside outdir, with no '..' or leading '/'. Rename it."
            )
        if not name.isprintable() or {"{", "}"} & set(name) or len(os.fsencode(name)) > _MAX_NAME_BYTES:
            raise Refusal(
                f"{where}: a name becomes a file name, so it can have no braces or control characters, "
                f"and at most {_MAX_NAME_BYTES} bytes. Rename it."
            )
        jobs[name] = arguments
    return jobs
