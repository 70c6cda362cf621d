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
    """A job asks for `count` of the `gpus`, and for a share or some memory of each."""

    count: Whole
    gpus: tuple[str, ...] = ()  # These are UUIDs, in order of preference.
    share: Fraction = WHOLE  # A whole share admits no neighbour.
    memory_mib: Whole | None = None  # With None, its memory is in proportion to `share`.
    guessed: bool = False  # We chose the share, and not its user.
    declared: str | None = None  # This is its memory, as its user wrote it.
    company: str | None = None  # It shares a GPU only with leases that have the same.
    busy_mib: Whole = 0  # It may start beside outside processes that hold up to this much.
    largest_first: bool = False  # Its need is unknown, and its user gave the GPUs no order.
    # These are as the user wrote them. `resolve` turns them into `gpus`.
    models: tuple[str, ...] = ()
    devices: str | None = None
    least_gpu_mib: Whole | None = None

    def on(self, uuids: tuple[str, ...]) -> "Request":
        """Return the same request for just these GPUs."""
        return replace(self, count=len(uuids), gpus=uuids)


def resolve(
    request: Request,
    machine: Sequence[Gpu],
    pool: Sequence[Gpu],
    warn: Callable[[str], None],
    ordered: bool,
) -> Request:
    """Narrow `pool`, the GPUs that the run may use, to those that suit the job.

    `ordered` says that the user has put the pool in an order of preference.
    """
    gpus = _listed(request, machine, pool)
    for model in request.models:
        gpus = _of_model(model, gpus, machine, warn)
    gpus = _of_least_size(request, gpus, warn)
    gpus = _usable_together(request.count, gpus)
    gpus = _with_the_memory(request, gpus)
    gpus = _of_makers_with_enough(request.count, gpus)
    has_preference = ordered or request.devices or request.memory_mib
    sizes_differ = len(set(size_ranks(gpus).values())) > 1
    return replace(
        request,
        gpus=tuple(gpu.uuid for gpu in gpus),
        largest_first=sizes_differ and not has_preference,
        models=(),
        devices=None,
        least_gpu_mib=None,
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


def _listed(request: Request, machine: Sequence[Gpu], pool: Sequence[Gpu]) -> list[Gpu]:
    if request.devices is None:
        return [gpu for gpu in pool if not request.gpus or gpu.uuid in request.gpus]
    if gpus := [gpu for gpu in named(request.devices, machine) if gpu in pool]:
        return gpus
    raise Refusal(
        f"it asks for GPUs {request.devices}, and the run may use only {labels(pool)}. "
        "Ask for other GPUs, or give the run those GPUs."
    )


def _of_least_size(request: Request, gpus: list[Gpu], warn: Callable[[str], None]) -> list[Gpu]:
    least = request.least_gpu_mib
    if not least:
        return gpus
    sizes = sorted((gpu.memory_mib or least for gpu in gpus), reverse=True)
    attainable = min(least, *sizes[: request.count])
    if attainable < least:
        warn(f"a job asks for GPUs of at least {size(least)}. There are too few, so it gets the largest.")
    return [gpu for gpu in gpus if (gpu.memory_mib or least) >= attainable]


def _usable_together(count: int, gpus: list[Gpu]) -> list[Gpu]:
    whole = [gpu for gpu in gpus if gpu.mig is None]
    if count > 1 and len(whole) < len(gpus):
        if len(whole) >= count:
            return whole
        raise Refusal(
            f"it asks for {count} GPUs, and only {len(whole)} are not split by MIG. "
            "A job can use just one MIG instance: ask for one GPU."
        )
    if count > len(gpus):
        raise Refusal(
            f"it asks for {count} GPUs, and may use only {len(gpus)} ({labels(gpus)}). "
            f"Ask for {len(gpus)} or fewer."
        )
    return gpus


def _with_the_memory(request: Request, gpus: list[Gpu]) -> list[Gpu]:
    roomy = [gpu for gpu in gpus if (request.memory_mib or 0) <= (gpu.memory_mib or _BEYOND_ANY_GPU_MIB)]
    if len(roomy) >= request.count:
        return roomy
    how_many = f"only {len(roomy)}" if roomy else "none"
    raise Refusal(
        f"it asks for {request.declared} on {counted(request.count, 'GPU')}, and "
        f"{how_many} of those it may use is that large. {largest(gpus)} Ask for less memory."
    )


def _of_makers_with_enough(count: int, gpus: list[Gpu]) -> list[Gpu]:
    by_maker = Counter(gpu.maker for gpu in gpus)
    if enough := [gpu for gpu in gpus if by_maker[gpu.maker] >= count]:
        return enough
    raise Refusal(
        f"it asks for {count} GPUs, which would mix NVIDIA's and AMD's. "
        f"Ask for {max(by_maker.values())} or fewer."
    )
