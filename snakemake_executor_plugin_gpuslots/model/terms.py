"""How a front end's users spell what they ask for, so that our messages can be pasted."""

from enum import StrEnum

_FLAGS = {"gpu": "--gpus", "gpu_devices": "--devices", "gpu_time_limit": "--time-limit"}


class Terms(StrEnum):
    """The values are stored in the history."""

    RULE = "rule"  # The user writes a Snakefile, and the flags of `snakemake`.
    COMMAND = "command"  # The user writes the flags of `gpuslots`.

    def flag(self, setting: str) -> str:
        prefix = "--gpuslots-" if self is Terms.RULE else "--"
        return prefix + setting.replace("_", "-")

    def spell(self, resource: str) -> str:
        """Return a name such as `gpu_mem` or `--gpu-mem`."""
        if self is Terms.RULE:
            return resource
        return _FLAGS.get(resource) or self.flag(resource)

    def asking(self, resource: str, value: int | str) -> str:
        """Return a text such as `gpu_mem="4GB"` or `--gpu-mem 4GB`."""
        if self is Terms.COMMAND:
            return f"{self.spell(resource)} {value}"
        return f'{resource}="{value}"' if isinstance(value, str) else f"{resource}={value}"
