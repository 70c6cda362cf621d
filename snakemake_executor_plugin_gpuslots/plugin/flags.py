"""This module offers our settings as Snakemake's --gpuslots-... flags."""

from dataclasses import field, make_dataclass
from typing import Any, Optional

from snakemake_interface_executor_plugins.settings import ExecutorSettingsBase

from ..model.terms import Terms
from ..settings.table import Options, Setting, flags_of, parse_options
from .errors import as_api_error


def options_of(settings: object) -> Options:
    with as_api_error():
        return parse_options(vars(settings) if settings else {}, Terms.RULE)


def _as_field(name: str, setting: Setting) -> tuple[str, Any, Any]:
    metadata = {"help": setting.help, "metavar": setting.metavar, "env_var": bool(setting.variable)}
    if setting.metavar:
        return name, Optional[str], field(default=None, metadata=metadata)  # Snakemake cannot read `| None`.
    return name, bool, field(default=False, metadata=metadata)


def _check(settings: object) -> None:
    """Refuse a typo at once, and make paths absolute before Snakemake changes directory."""
    options = options_of(settings)
    for name, setting in flags_of("snakemake").items():
        if setting.is_path and getattr(settings, name) and getattr(options, name):
            setattr(settings, name, getattr(options, name))


ExecutorSettings = make_dataclass(
    "ExecutorSettings",
    [_as_field(name, setting) for name, setting in flags_of("snakemake").items()],
    bases=(ExecutorSettingsBase,),
    namespace={"__post_init__": _check, "__module__": __name__},
)
