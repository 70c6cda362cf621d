"""This module reads how clusters' executors ask for GPUs, and names what we do not understand."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping

from ..settings.parsing import parse_mib

OPTIONS = ("slurm_extra", "lsf_extra", "sge_extra", "pbs_extra")  # These hold flags for a cluster's command.
_LEAST_SIZES = ("gpus_minimum_memory", "htcondor_gpus_min_mem_mb")
WISHES = (*_LEAST_SIZES, "constraint")  # These say which GPUs will do, but ask for none.

_VALUE = r"""(?:=|\s+|(?<=-[GC]))['"]?([^\s'"]+)"""
_GRES = re.compile(rf"""(?:^|[\s'"])(?:--gres|--tres-per-task){_VALUE}""")
_SLURM_COUNT = re.compile(rf"""(?:^|[\s'"])(?:--gpus(?:-per-node|-per-task|-per-socket)?|-G){_VALUE}""")
_OTHER_COUNT = re.compile(
    r"""(?<![\w/-])(?:n?gpus?(?:_physical)?=|-gpu\s+['"]?(?:\S*:)?num=)([0-9]+)|(?<!\S)-gpu\b"""
)
_SIZE = re.compile(r"(?i)\b(?:gpu_?mem|gmem|vram)[:=_]?([0-9]{1,9}(?:\.[0-9]+)? ?[MGT]?)B?\b")
_MODEL = re.compile(
    r"(?i)(?<![a-z0-9])(?:(?:[gr]tx_?|mi|g?[abhlpkv])[0-9]{2,4}(?:ti|[sx])?|[tl]4)(?![a-z0-9])"
)
_OF_GPUS = re.compile(
    rf"(?i)gpu|cuda|vram|nvidia|rocm|tesla|accelerator|\b(?:shard|mps):|{_MODEL.pattern[4:]}"
)
# These flags are harmless beside a request that we have understood.
_BESIDE = re.compile(
    r"(?i)(?:partition|queue|qos|account|project|-[pqA])[= ]+\S+"
    r"|[\w-]+[-_]per[-_]gpu\S*|--gpu-(?:bind|freq)\S*"
)
_HINTS = {
    r"ids?|index|idx|devices?": "gpu_devices",
    r"mem|memory|vram|ram": "gpu_mem",
    r"type|model|name|kind": "gpu_model",
    r"count|num|number|n|ngpus?": "gpu",
}


def as_gres(options: str) -> Iterator[str]:
    """Yield each request for GPUs among a cluster's flags, as Slurm's `--gres` would have it."""
    yield from _GRES.findall(options)
    for value in _SLURM_COUNT.findall(options):
        yield ",".join(f"gpu:{entry}" for entry in value.split(","))
    for count in _OTHER_COUNT.findall(options):
        if count or "num=" not in options:
            yield f"gpu:{count or 1}"


def least_size(given: Mapping[str, str]) -> int | None:
    """Return the least size of the GPU itself, in MiB. Clusters' `80g` means one that is sold as 80 GB."""
    texts = [given[name] for name in _LEAST_SIZES if name in given]
    texts += [
        found for name in ("gres", "constraint", *OPTIONS) for found in _SIZE.findall(given.get(name, ""))
    ]
    sizes = (f"{text}MB" if text.isdecimal() else text for text in texts)
    return max(
        (parse_mib(text) for text in sizes if re.fullmatch(r"(?i)[0-9.]+ ?[MGT]i?B?", text)), default=None
    )


def models_in(given: Mapping[str, str]) -> Iterator[str]:
    """Yield the models that a constraint names, as in `--constraint="a100|h100"` or LSF's `-R a100`."""
    for name in ("constraint", *OPTIONS):
        if models := _MODEL.findall(_without_counts(_BESIDE.sub("", given.get(name, "")))):
            yield "|".join(models)


def ignored(resources: Mapping[str, object], known: Collection[str], has_gpu: bool) -> dict[str, str]:
    """Return the resources that speak of GPUs in a way that we ignore, each with a hint if we have one."""
    found = {}
    for name, value in resources.items():
        text = f"{name}={value}"
        if name in ("gres", "constraint", *OPTIONS):
            text = str(value)
            if has_gpu:
                text = _MODEL.sub("", _SIZE.sub("", _without_counts(text)))
                text = re.sub(r"(?i)(?<![^,'\"])\s*(gres/)?(gpu|shard|mps)([:=][^,]*)?(?![^,'\"])", "", text)
            elif re.search(r"(?i)gpus?[:=]0", text):
                continue
        elif name in known and (has_gpu or name not in WISHES):
            continue
        if "/" in str(value) and name not in known:  # A path may mention GPUs by chance.
            text = name
        if _OF_GPUS.search(_BESIDE.sub("", text) if has_gpu else text):
            found[name] = _hint(name, known, has_gpu)
    return found


def _without_counts(options: str) -> str:
    def rest(gres: re.Match[str]) -> str:
        return " " + " ".join(
            e for e in gres[1].split(",") if not re.match(r"(?i)(gres/)?(gpu|shard|mps)($|[:=])", e)
        )

    return _OTHER_COUNT.sub("", _SLURM_COUNT.sub("", _GRES.sub(rest, options)))


def _hint(name: str, known: Collection[str], has_gpu: bool) -> str:
    if name not in known and _OF_GPUS.search(name):
        words = [word for word in re.split(r"[_-]", name.lower()) if word not in ("gpu", "gpus")]
        meant = [
            ours for pattern, ours in _HINTS.items() if any(re.fullmatch(pattern, word) for word in words)
        ]
        if meant := meant or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85):
            return f" Did you mean '{meant[0]}'?"
    return "" if has_gpu else " If the rule needs a GPU, add gpu=1."
