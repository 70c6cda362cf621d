"""What a job asks of the GPUs and the RAM, from its resources in any of their spellings."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction

from ..model.errors import Refusal, about
from ..model.request import WHOLE, Request
from ..model.text import plain
from ..settings.parsing import (
    MAX_JOBS_PER_GPU,
    parse_count,
    parse_declared_ram,
    parse_grace,
    parse_limit,
    parse_mib,
)
from . import dialects

NUMBERS = ("gpu", "gpus", "GPU", "nvidia_gpu", "request_gpus", "_gpus")
_COUNTS = (*NUMBERS, "gres", *dialects.OPTIONS)
_MEMORY = {"gpu_mem": "", "gpu_mem_mb": "MB", "gpu_mem_mib": "MiB"}
_MODELS = ("gpu_model", "gpu_manufacturer")
_STOPPING = ("gpu_time_limit", "gpu_grace", "gpu_preemptible")
_YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
SHARING = (*_MEMORY, "jobs_per_gpu")
NAMES = frozenset([*_COUNTS, *SHARING, *_MODELS, *dialects.WISHES, "gpu_devices", *_STOPPING])
RAM = {"mem_mb": "MB", "mem_mib": "MiB", "mem": ""}

NO_GPU = Request(0)  # The rule itself asks for none, so its jobs must see none.

_Amount = tuple[Fraction, str | None]  # This is a number of GPUs, and their model.
_NUMBER = r"[0-9]{1,6}(?:\.[0-9]{0,20})?|\.[0-9]{1,20}|[0-9]{1,3}/[1-9][0-9]{0,2}"


class BadSize(Refusal):
    """A size cannot be read. The caller, who knows the GPUs, adds how large they are."""


def request_of(
    resources: Mapping[str, object], own: Collection[str], overridden: Collection[str], slot: Fraction = WHOLE
) -> Request | None:
    """Return what the resources ask of the GPUs, or None for a CPU job.

    `own` are the rule's own resources, and `overridden` those from --set-resources. A job that does not
    say how much of a GPU it needs takes `slot`.
    """
    given = {name: _text(value) for name, value in resources.items() if name in NAMES}
    deliberate = {*own, *overridden}
    amounts = _amounts(given, ["gpu"] if "gpu" in overridden else _COUNTS)
    amount, model = _largest(amounts.values()) or (Fraction(0), None)
    if not amount and deliberate & amounts.keys():
        return NO_GPU
    memory, declared = _memory(given, overridden)
    share = _share(amount, given.get("jobs_per_gpu"))
    implying = {"jobs_per_gpu", "gpu_devices"}
    if deliberate.isdisjoint(NUMBERS):  # A callable for the number may have given None, or nothing so far.
        implying |= {*_MODELS, "gpu_preemptible"}
    if not (amount or memory or any(map(given.get, deliberate & implying))):
        return None
    return Request(
        count=math.ceil(amount) or 1,
        share=share or (Fraction(0) if memory else slot),
        memory_mib=memory,
        declared=declared,
        models=tuple(filter(None, [model, *map(given.get, _MODELS), *dialects.models_in(given)])),
        devices=given.get("gpu_devices") or None,
        least_gpu_mib=dialects.least_size(given),
    )


def ram_of(resources: Mapping[str, object], own: Collection[str], overridden: Collection[str]) -> int | None:
    """Return the MiB that a job declares. Snakemake's default resources are no declaration."""
    name = next((name for names in (overridden, own) for name in RAM if name in names), None)
    if not name or not (text := _text(resources.get(name) or "")):
        return None
    with about(f"{name}='{plain(text)}'"):
        is_number = re.fullmatch(r"[0-9.]+", text)
        return parse_declared_ram(text + (RAM[name] or "MB") if is_number else text)


def as_python(resources: Mapping[str, object], own: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Return those of a rule's own resources that the report's line to paste must keep."""
    advised = {*_COUNTS, *SHARING}
    return tuple((name, repr(resources[name])) for name in own if name in resources and name not in advised)


def time_limit_of(resources: Mapping[str, object], default: float | None) -> float | None:
    text = _text(resources.get("gpu_time_limit", ""))
    with about(f"gpu_time_limit='{plain(text)}'"):
        return parse_limit(text) if text else default


def grace_of(resources: Mapping[str, object], default: float | None) -> float | None:
    text = _text(resources.get("gpu_grace", ""))
    with about(f"gpu_grace='{plain(text)}'"):
        return parse_grace(text) if text else default


def is_preemptible(resources: Mapping[str, object], default: bool) -> bool:
    text = _text(resources.get("gpu_preemptible", "")).lower()
    if text and text not in _YES_OR_NO:
        raise Refusal(f"gpu_preemptible='{plain(text)}': write True or False.")
    return _YES_OR_NO.get(text, default)


def as_written(resources: Mapping[str, object]) -> tuple[tuple[str, str], ...]:
    """Return the resources that speak of GPUs, for `gpuslots report --slurm-profile`."""
    return tuple((name, _text(value)) for name, value in resources.items() if name in NAMES and _text(value))


def _text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value).strip().strip("'\"").strip()


def _amounts(given: Mapping[str, str], names: Iterable[str]) -> dict[str, _Amount]:
    amounts = {}
    for name in filter(given.__contains__, names):
        with about(f"{name}='{plain(given[name])}'"):
            if found := _amount(name, given[name]):
                amounts[name] = found
    return amounts


def _largest(amounts: Iterable[_Amount]) -> _Amount | None:
    """Return the largest amount. Of equal ones, prefer one that names a model."""
    return max(amounts, key=lambda amount: (amount[0], bool(amount[1])), default=None)


def _share(amount: Fraction, jobs_per_gpu: str | None) -> Fraction:
    """Return the part of each GPU that the job takes, or 0 if its rule does not say."""
    share = amount if amount < 1 else Fraction(0)
    if not jobs_per_gpu:
        return share
    with about(f"jobs_per_gpu='{plain(jobs_per_gpu)}'"):
        return max(share, Fraction(1, parse_count(jobs_per_gpu, MAX_JOBS_PER_GPU)))


def _amount(name: str, text: str) -> _Amount | None:
    """Read one resource. Return None if its text says nothing of GPUs."""
    if name in dialects.OPTIONS:
        return _largest(filter(None, (_amount("gres", gres) for gres in dialects.as_gres(text))))
    if name == "nvidia_gpu" and text.lower().startswith("nvidia-"):  # Google Batch names a model so.
        return WHOLE, text
    entries = [entry.strip().removeprefix("gres/") for entry in text.split(",")]
    if found := _part_of_a_gpu(entries) or _whole_gpus(entries):
        return found
    if name == "gres" and not text.isdecimal():
        return None
    model, _, number = text.rpartition(":")
    return _number(number if text else "0"), model or None


def _part_of_a_gpu(gres: list[str]) -> _Amount | None:
    for kind, *rest in (entry.lower().split(":") for entry in gres):
        if kind == "mps" and rest and rest[-1].isdecimal():  # The number is in percent.
            return _number(f"{min(int(rest[-1][:6]), 100)}/100"), None
        if kind == "shard":  # Only the cluster knows how many shards make a GPU.
            return WHOLE, rest[0] if rest and not rest[0].isdecimal() else None
    return None


def _whole_gpus(gres: list[str]) -> _Amount | None:
    amounts = [_gres_entry(entry) for entry in gres if re.match(r"(?i)gpu($|[:=])", entry)]
    if len(amounts) > 1:
        return Fraction(sum(amount for amount, _ in amounts)), None
    return amounts[0] if amounts else None


def _gres_entry(entry: str) -> _Amount:
    """Read an entry such as `gpu`, `gpu:2`, `gpu:tesla` or `gpu:tesla:2`."""
    parts = re.split("[:=]", entry)[1:]
    if not parts or (len(parts) == 1 and re.search("[A-Za-z]", parts[0])):
        parts.append("1")
    return _number(parts[-1]), " ".join(parts[:-1]) or None


def _number(text: str) -> Fraction:
    if text.startswith("-"):
        raise Refusal("a number of GPUs cannot be negative. Write 0 for none.")
    if not re.fullmatch(_NUMBER, text.strip()):
        raise Refusal('it is not a number of GPUs. Write it like 1, "a100:2" or "gpu:2".')
    number = Fraction(text)
    if number > 1 and number.denominator > 1:
        raise Refusal(
            "only a single GPU can be split. Write a whole number, with jobs_per_gpu to share each."
        )
    # This makes a third of str(1 / 3), and lets no share round to nothing.
    return number and max(number.limit_denominator(MAX_JOBS_PER_GPU), Fraction(1, MAX_JOBS_PER_GPU))


def _memory(given: Mapping[str, str], overridden: Collection[str]) -> tuple[int | None, str | None]:
    """Return the GPU memory that the job asks for, both in MiB and as its user wrote it."""
    sizes = []
    for name in filter(given.get, [name for name in _MEMORY if name in overridden] or _MEMORY):
        text = given[name]
        unit = _MEMORY[name]
        try:
            if unit and not re.fullmatch("[0-9]{1,15}", text):
                raise Refusal('it is not a whole number. Write one, or a size like gpu_mem="8GB".')
            sizes.append((parse_mib(text + unit), f"{text} {unit or 'MB'}" if text.isdecimal() else text))
        except Refusal as refusal:
            raise BadSize(f"{name}='{plain(text)}': {refusal}") from None
    return max((size for size in sizes if size[0]), default=(None, None))
