"""What gpuslots needs to know of one kind of GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec import Struct

from ..model.gpu import Gpu


class NoGpu(Exception):
    """The machine has no driver of this kind, or no such GPU."""


class GpuLost(Exception):
    """A GPU that was there does not answer."""


class GpuProcess(Struct, frozen=True):
    pid: int
    mib: int | None
    computes: bool  # else it only draws
    utilisation: int | None = None


class Reading(Struct, frozen=True):
    """What a driver cannot tell is None, never zero."""

    used_mib: int | None = None  # without the driver's reserve, where that is known
    driver_mib: int = 0
    processes: tuple[GpuProcess, ...] = ()
    utilisation: int | None = None  # percent of the last second or less in which any kernel ran


class Backend(ABC):
    gpus: list[Gpu]
    unusable: dict[int, str]  # why, by index
    variable: str  # by which the environment narrows the GPUs down
    measures = True  # whether `read` tells anything

    @abstractmethod
    def read(self, gpu: Gpu, load: bool) -> Reading:
        """Raises GpuLost. Utilisation is read only if `load` asks for it."""

    @abstractmethod
    def allowed(self, warn: Callable[[str], None]) -> list[Gpu]:
        """The GPUs that this process's environment leaves it, in that order."""

    @abstractmethod
    def variables(self, gpus: Sequence[Gpu]) -> dict[str, str]:
        """What confines a job to these GPUs."""
