"""Which cards the machine has, and which of them this process may use."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import replace

from ..policy.device import Device, entries, labels, named, visible
from ..policy.errors import Refusal
from ..policy.text import MIB, counted, plain, size
from .nvml import CardLost, NoGpu, Nvml, Reading
from .options import MAX_CARDS, Options, parse_flag


class Machine:
    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        self._options, self._warn = options, warn
        self.nvml: Nvml | None = None
        self.pretend = False
        self._lost: set[str] = set()
        try:
            self.nvml = Nvml()
        except NoGpu as absence:
            self.devices = self._without_nvml(str(absence))
            return
        self.devices = self.nvml.devices
        for index, why in self.nvml.unusable.items():
            warn(f"card {index} is left out: {why}.")
        if not self.devices:
            raise Refusal("none of this machine's cards can be used. See what nvidia-smi says of them.")

    def pool(self) -> list[Device]:
        """The cards to choose from, in order of preference."""
        allowed, flag = self._inherited(), f"{self._options.prefix}devices"
        if self._options.devices is None:
            return allowed
        chosen: list[Device] = parse_flag(flag, self._options.devices, lambda text: named(text, self.devices))
        if outside := [device for device in chosen if device not in allowed]:
            raise Refusal(
                f"{flag} names card {labels(outside)}, but the inherited CUDA_VISIBLE_DEVICES allows only "
                f"{labels(allowed)}. Choose among those, or unset the variable."
            )
        return chosen

    def within_lease(self, pool: list[Device]) -> list[Device]:
        """Only the enclosing lease's cards. From now on, a card is as large as that lease's share of it."""
        granted = os.environ.get("GPUSLOTS_UUIDS", "").split(",")
        share = os.environ.get("GPUSLOTS_MEM_MB", "")
        if share.isdecimal():
            mib = math.ceil(int(share) * 1e6 / MIB)
            self.devices = [replace(device, memory_mib=mib) for device in self.devices]
            pool = [replace(device, memory_mib=mib) for device in pool]
        inside = [device for device in pool if device.uuid in granted]
        if not inside:
            raise Refusal(
                "this runs inside a lease, and CUDA_VISIBLE_DEVICES names none of that lease's cards. "
                "Leave the variable as gpuslots set it."
            )
        return inside

    def read(self) -> dict[str, Reading]:
        """A card that does not answer is missing from the result."""
        readings = {}
        for device in self.devices:
            try:
                readings[device.uuid] = self.nvml.read(device) if self.nvml else Reading()
            except CardLost as error:
                if device.uuid not in self._lost:
                    self._lost.add(device.uuid)
                    self._warn(
                        f"card {device.label} does not answer ({error}), and gets no jobs until it does."
                    )
        return readings

    def cuda_names(self, devices: list[Device]) -> str:
        """Indices, which every tool can read, unless CUDA may count the cards differently."""
        if self.nvml is None:
            return labels(devices)
        mps = os.path.exists(
            os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control")
        )
        if mps or self._lost or self.nvml.unusable or any(d.mig is not None for d in self.devices):
            return ",".join(device.uuid for device in devices)
        return labels(devices)

    def describe(self, devices: list[Device]) -> str:
        kinds: dict[str, list[Device]] = {}
        for device in devices:
            memory = f", {size(device.memory_mib)}" if device.memory_mib else ""
            kinds.setdefault(device.name + memory, []).append(device)
        listed = "; ".join(f"{labels(cards)} ({kind})" for kind, cards in kinds.items())
        return f"{'no GPU here, so ' if self.pretend else ''}{counted(len(devices), 'card')}: {listed}"

    def _inherited(self) -> list[Device]:
        inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
        if inherited is None:
            return self.devices
        # Cards that are taken on trust are only some of the machine's, so an unknown entry ends nothing.
        trusted = self.nvml is None and not self.pretend
        indices = set(self.nvml.unusable if self.nvml else range(MAX_CARDS if trusted else 0))
        unusable = indices - {device.index for device in self.devices}
        allowed, bad = visible(inherited, self.devices, unusable)
        if not allowed:
            raise Refusal(
                f"the inherited CUDA_VISIBLE_DEVICES='{plain(inherited)}' allows no card. "
                f"Unset it, or set it to some of {labels(self.devices)}."
            )
        if bad is not None and not trusted:
            self._warn(f"CUDA_VISIBLE_DEVICES ends at '{plain(bad)}', which names no single card.")
        mixed = len({device.name for device in self.devices}) > 1
        if mixed and inherited.strip()[0].isdigit() and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            self._warn(
                f"CUDA_VISIBLE_DEVICES={plain(inherited)} is read as nvidia-smi's indices, but CUDA may "
                "number mixed cards differently. To be sure, name the cards by UUID."
            )
        return allowed

    def _without_nvml(self, why: str) -> list[Device]:
        options, environ = self._options, os.environ
        if options.fallback_gpus:
            self.pretend = True
            count, mib = options.fallback_gpus
            return [Device(index, f"GPU-pretend-{index:02}", "pretend", mib) for index in range(count)]
        flag = f"{options.prefix}devices"
        if environ.get("GPUSLOTS_UUIDS") and environ.get("CUDA_VISIBLE_DEVICES"):
            # Inside a lease, whose owner knew of these cards.
            cards = [
                parse_flag("CUDA_VISIBLE_DEVICES", e, _trusted)
                for e in entries(environ["CUDA_VISIBLE_DEVICES"])
            ]
            return [
                replace(d, uuid=u) for d, u in zip(cards, entries(environ["GPUSLOTS_UUIDS"]), strict=False)
            ]
        if options.devices:
            return list(
                dict.fromkeys(parse_flag(flag, entry, _trusted) for entry in entries(options.devices))
            )
        raise Refusal(
            f"this machine has no GPU that NVML can see ({why}). To go on without one, add "
            f"{options.prefix}fallback-gpus 4x24GB. If it does have cards, name them with {flag}."
        )


def _trusted(entry: str) -> Device:
    """A card that we cannot check."""
    if re.fullmatch(r"[0-9]{1,2}", entry):
        return Device(int(entry), f"GPU-index-{int(entry):02}", "unchecked")
    if re.fullmatch(r"(GPU|MIG)-[\w/-]{1,90}", entry):
        return Device(-1, entry, "unchecked")
    raise Refusal("it is neither an index nor a UUID. List cards like 0,2.")
