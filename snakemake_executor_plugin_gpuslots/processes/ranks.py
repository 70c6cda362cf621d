"""What each of a job's ranks gets, whichever launcher starts them."""

import os
import re
from collections.abc import Mapping
from statistics import mode

# Snakemake sets each of these to a job's `threads`.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
OUR_THREADS = "_GPUSLOTS_THREADS"  # It tells a nested command that we chose those, and not the user.


def with_threads(inherited: Mapping[str, str], chosen: int | None, default: int | None) -> dict[str, str]:
    """Return a command's variables. The threads that its user has `chosen` or set win over our `default`."""
    ours = inherited.get(OUR_THREADS)
    discarded = {OUR_THREADS, *(name for name in THREAD_VARIABLES if inherited.get(name) == ours)}
    own = {name: value for name, value in inherited.items() if name not in discarded}
    if chosen:
        return own | dict.fromkeys(THREAD_VARIABLES, str(chosen))
    if not default or "OMP_NUM_THREADS" in own:  # The other libraries follow that one.
        return own
    return dict.fromkeys([OUR_THREADS, *THREAD_VARIABLES], str(default)) | own


def threads_for_each(ranks: int) -> dict[str, str]:
    """Split the job's threads among its ranks. A variable that the user has set by hand stays as it is."""
    if OUR_THREADS in os.environ:  # They are one GPU's share of the cores already.
        return {}
    values = {name: os.environ.get(name, "") for name in THREAD_VARIABLES}
    if (threads := mode(values.values())).isdecimal():
        return {name: str(max(1, int(threads) // ranks)) for name, own in values.items() if own == threads}
    if values["OMP_NUM_THREADS"] or ranks == 1:
        return {}
    return {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks))}


def splitting_threads(ranks: int) -> str:
    """Return a shell line that splits the threads at the job's start, since -j may have cut them down."""
    share = f"$((OMP_NUM_THREADS < {ranks} ? 1 : OMP_NUM_THREADS / {ranks}))"
    return f"export {' '.join(f'{name}={share}' for name in THREAD_VARIABLES)}\n"


def filled(command: list[str], **values: object) -> list[str]:
    """Other braces, as in JSON, are left as they are."""
    return [re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), word) for word in command]
