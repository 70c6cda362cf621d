"""This module says what gpuslots needs to know of each kind of GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from ..model.errors import Refusal
from ..model.gpu import Gpu

Variables = Mapping[str, str | None]  # None takes a variable out of the environment.
CONTAINER_PREFIXES = ("APPTAINERENV_", "SINGULARITYENV_")
SILENCE_SECONDS = 300  # We wait so long for a driver that does not answer.


class NoGpu(Exception):
    """The machine has no driver of this kind, or no such GPU."""

    def __init__(self, why: str, installed: bool = False) -> None:
        super().__init__(why)
        self.installed = installed  # If the driver is installed, the machine probably has such GPUs.


class NoGpuAtAll(Refusal):
    """A job needs a GPU, and the machine has none of any kind."""


class GpuLost(Exception):
    """A GPU that was there does not answer, or its driver says that it is broken."""

    def __init__(self, text: str, is_proven: bool) -> None:
        super().__init__(text)
        self.is_proven = is_proven  # The driver itself says that the GPU is lost or needs a reset.


class Symptom(NamedTuple):
    """The driver has reported this once. It is no proof that the GPU is broken."""

    text: str
    is_serious: bool  # If a job fails there just then, the GPU is probably to blame.
    time: float


class Depth(Enum):
    """This says how much a reading tells. Each call into a driver costs time, and may wake a GPU."""

    GLANCE = "its processes, if any memory is in use"
    PLAN = "its memory and processes, and now and then its health"
    LOAD = "its utilisation too"
    HEALTH = "all that, with its health as of now"

    @property
    def has_load(self) -> bool:
        return self in (Depth.LOAD, Depth.HEALTH)


class Unlisted(Enum):
    """This says what we make of memory that is in use, but by no process that the driver lists."""

    WORK = "of processes that we cannot see"
    DISPLAY = "of a desktop, or of the host where the GPU has no memory of its own"
    CACHE = "that Linux gives back when it is needed"


class GpuProcess(Struct, frozen=True):
    pid: int
    mib: int | None
    computes: bool
    draws: bool = False
    utilisation: int | None = None


class Reading(Struct, frozen=True):
    """This is one look at a GPU. What its driver cannot tell is None, never zero."""

    used_mib: int | None = None  # This leaves out the driver's reserve, where that is known.
    driver_mib: int = 0
    processes: tuple[GpuProcess, ...] = ()
    utilisation: int | None = None  # A kernel ran for this percentage of the last second or less.
    unlisted: Unlisted = Unlisted.WORK
    symptom: Symptom | None = None  # This is the last one, however old it is.


class Backend(ABC):
    """A back end knows the GPUs of one maker. Any thread may read them."""

    gpus: list[Gpu]
    unusable: dict[int, str]  # This gives the reason for each index that is left out.
    variable: str  # The environment narrows the GPUs down by this variable.
    container_flag: str  # Apptainer needs this flag to reach the GPUs.
    description: str  # This names the driver.
    measures = True  # Where this is False, `read` tells nothing.

    @abstractmethod
    def read(self, gpu: Gpu, depth: Depth) -> Reading:
        """Ask the driver about one GPU. This may raise GpuLost, or never return."""

    @abstractmethod
    def allowed(self, environ: Mapping[str, str], warn: Callable[[str], None]) -> list[Gpu] | None:
        """Return the GPUs that the environment leaves us, in its order, or None if it does not say."""

    @abstractmethod
    def variables(self, gpus: Sequence[Gpu], lost: Collection[Gpu], command: str) -> Variables:
        """Return the variables that confine a job to these GPUs. Its `command` may start a container."""

    def defaults(self) -> Mapping[str, str]:
        """Return the variables that a job gets unless its user has set them."""
        return {}

    def links(self, gpus: Sequence[Gpu]) -> dict[str, dict[str, int]]:
        """Return the distances among these GPUs, by UUID."""
        return {}

    def is_renumbered(self) -> bool:
        """Tell whether we see only some of the machine's GPUs, so that our indices are not the host's."""
        return False

    def probe(self, gpu: Gpu) -> tuple[str, str] | None:
        """Return the function by which gpus/probe.py reaches this GPU, and the name that it should find."""
        return None

    def remarks(self) -> dict[str, tuple[str, str]]:
        """Return further checks for `gpuslots doctor`, by name. Each has a result and its detail."""
        return {}
