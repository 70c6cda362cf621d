"""What a job needs of the GPUs, and whether this machine can ever give it."""

from collections import Counter
from collections.abc import Callable, Sequence
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from .errors import Refusal
from .gpu import Gpu, labels, named, size_ranks
from .stored import Whole
from .text import counted, plain, size

WHOLE = Fraction(1)
_BEYOND_ANY_GPU_MIB = 2**30


class Request(Struct, frozen=True, omit_defaults=True, rename={"gpus": "cards"}):
    """`count` of `gpus`, and so much of each."""

    count: Whole
    gpus: tuple[str, ...] = ()  # UUIDs, in order of preference
    share: Fraction = WHOLE  # of a GPU's slots; the whole admits no neighbour
    memory_mib: Whole | None = None  # None: in proportion to `share`
    guessed: bool = False  # by `auto`
    declared: str | None = None  # the memory, as the user wrote it
    company: str | None = None  # it shares only with those that have the same
    largest_first: bool = False  # since its need is unknown, and the user gave the GPUs no order
    # As the user wrote them. `resolve` turns these into `gpus`.
    models: tuple[str, ...] = ()
    devices: str | None = None
    least_gpu_mib: Whole | None = None


def resolve(
    request: Request,
    machine: Sequence[Gpu],
    pool: Sequence[Gpu],
    warn: Callable[[str], None],
    ordered: bool,
) -> Request:
    """Narrow `pool`, the GPUs that the run may use, to those that suit the job."""
    gpus = [gpu for gpu in pool if not request.gpus or gpu.uuid in request.gpus]
    count = request.count
    devices = request.devices
    if devices is not None:
        gpus = [gpu for gpu in named(devices, machine) if gpu in pool]
        if not gpus:
            raise Refusal(
                f"it asks for GPUs {devices}, and the run may use only {labels(pool)}. "
                "Change gpu_devices, or give the run those GPUs."
            )
    for model in request.models:
        gpus = _of_model(model, gpus, machine, warn)
    if least := request.least_gpu_mib:
        sizes = sorted((gpu.memory_mib or least for gpu in gpus), reverse=True)[:count]
        if sizes[-1] < least:
            warn(f"a job asks for GPUs of at least {size(least)}. There are too few, so it gets the largest.")
        gpus = [gpu for gpu in gpus if (gpu.memory_mib or least) >= min(least, sizes[-1])]
    if count > 1 and any(gpu.mig is not None for gpu in gpus):
        gpus = [gpu for gpu in gpus if gpu.mig is None]
        if len(gpus) < count:
            raise Refusal(
                f"it asks for {count} GPUs, and only {len(gpus)} are not split by MIG. "
                "A job can use just one MIG instance: ask for one GPU."
            )
    if count > len(gpus):
        raise Refusal(
            f"it asks for {count} GPUs, and may use only {len(gpus)} ({labels(gpus)}). "
            f"Ask for {len(gpus)} or fewer."
        )
    roomy = [gpu for gpu in gpus if (request.memory_mib or 0) <= (gpu.memory_mib or _BEYOND_ANY_GPU_MIB)]
    if len(roomy) < count:
        raise Refusal(
            f"it asks for {request.declared} on {counted(count, 'GPU')}, and "
            f"{f'only {len(roomy)}' if roomy else 'none'} of those it may use is that large. "
            f"{largest(gpus)} Ask for less memory."
        )
    makers = Counter(gpu.maker for gpu in roomy)
    if not (uuids := tuple(gpu.uuid for gpu in roomy if makers[gpu.maker] >= count)):
        raise Refusal(
            f"it asks for {count} GPUs, which would mix NVIDIA's and AMD's. "
            f"Ask for {max(makers.values())} or fewer."
        )
    largest_first = (
        not (ordered or devices or request.memory_mib) and len(set(size_ranks(roomy).values())) > 1
    )
    return replace(
        request, gpus=uuids, largest_first=largest_first, models=(), devices=None, least_gpu_mib=None
    )


def largest(gpus: Sequence[Gpu]) -> str:
    mib = max(gpu.memory_mib or 0 for gpu in gpus)
    return f"The largest GPU has {size(mib)} ({mib} MiB)." if mib else "The GPUs' sizes are unknown."


def _of_model(model: str, gpus: list[Gpu], machine: Sequence[Gpu], warn: Callable[[str], None]) -> list[Gpu]:
    matching = [gpu for gpu in machine if gpu.is_a(model)]
    if not matching:
        warn(f"no GPU here is a '{plain(model)}', so that part of the request is ignored.")
        return gpus
    allowed = [gpu for gpu in gpus if gpu in matching]
    if not allowed:
        raise Refusal(
            f"it asks for a '{plain(model)}', which is GPU {labels(matching)} here, and may use only "
            f"{labels(gpus)}. Give it that GPU, or drop the model."
        )
    return allowed
