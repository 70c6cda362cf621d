"""What gpuslots needs to know of one kind of GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from ..model.errors import Refusal
from ..model.gpu import Gpu

Variables = Mapping[str, str | None]  # None takes one out of the environment
CONTAINER_PREFIXES = ("APPTAINERENV_", "SINGULARITYENV_")
SILENCE_SECONDS = 300  # for which we wait for a driver that does not answer


class NoGpu(Exception):
    """The machine has no driver of this kind, or no such GPU."""

    def __init__(self, why: str, installed: bool = False) -> None:
        super().__init__(why)
        self.installed = installed  # the driver is, so the machine probably has such GPUs


class NoGpuAtAll(Refusal):
    """A job needs a GPU, and the machine has none of any kind."""


class GpuLost(Exception):
    """A GPU that was there does not answer, or its driver says that it is broken."""

    def __init__(self, text: str, is_proven: bool) -> None:
        super().__init__(text)
        self.is_proven = is_proven  # the driver says that it is lost, or needs a reset


class Symptom(NamedTuple):
    """Something that the driver has told us once. It is no proof that the GPU is broken."""

    text: str
    is_serious: bool  # if a job fails there just then, the GPU is probably to blame
    time: float


class Depth(Enum):
    """How much a reading tells. Each call into a driver costs time, and may wake a GPU."""

    GLANCE = "its processes, if any memory is in use"
    PLAN = "its memory and processes, and now and then its health"
    LOAD = "its utilisation too"
    HEALTH = "all that, with its health as of now"

    @property
    def has_load(self) -> bool:
        return self in (Depth.LOAD, Depth.HEALTH)


class Unlisted(Enum):
    """What memory is that is in use, but by no process that the driver lists."""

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
    """What a driver cannot tell is None, never zero."""

    used_mib: int | None = None  # without the driver's reserve, where that is known
    driver_mib: int = 0
    processes: tuple[GpuProcess, ...] = ()
    utilisation: int | None = None  # percent of the last second or less in which any kernel ran
    unlisted: Unlisted = Unlisted.WORK
    symptom: Symptom | None = None  # the last one, however old


class Backend(ABC):
    """The GPUs of one maker."""

    gpus: list[Gpu]
    unusable: dict[int, str]  # why, by index
    variable: str  # by which the environment narrows the GPUs down
    container_flag: str  # that Apptainer needs to reach them
    description: str  # of the driver
    measures = True  # whether `read` tells anything

    @abstractmethod
    def read(self, gpu: Gpu, depth: Depth) -> Reading:
        """Raises GpuLost, or may never return."""

    @abstractmethod
    def allowed(self, environ: Mapping[str, str], warn: Callable[[str], None]) -> list[Gpu] | None:
        """The GPUs that the environment leaves us, in its order, or None if it does not say."""

    @abstractmethod
    def variables(self, gpus: Sequence[Gpu], lost: Collection[Gpu], command: str) -> Variables:
        """What confines a job to these GPUs. `command` tells whether it starts a container."""

    def defaults(self) -> Mapping[str, str]:
        """Variables that a job gets unless its user has set them."""
        return {}

    def links(self, gpus: Sequence[Gpu]) -> dict[str, dict[str, int]]:
        """The distances among these GPUs, by UUID."""
        return {}

    def is_renumbered(self) -> bool:
        """Whether we see only some of the machine's GPUs, so that our indices are not the host's."""
        return False

    def probe(self, gpu: Gpu) -> tuple[str, str] | None:
        """For gpus/probe.py: the name of its way to this GPU, and how the GPU should call itself."""
        return None

    def remarks(self) -> dict[str, tuple[str, str]]:
        """Further checks for `gpuslots doctor`: a result and its detail, by name."""
        return {}
