"""`gpuslots doctor` runs this to try our hooks on the Snakefile here. It writes its findings to a file."""

import json
import sys
from importlib import import_module
from pathlib import Path

from snakemake_interface_common.exceptions import ApiError


def _run_workflow() -> str | None:
    """Run the workflow, and return a warning about Snakemake's version if there is one."""
    api = import_module("snakemake.api")
    types = import_module("snakemake.settings.types")
    with api.SnakemakeApi(types.OutputSettings()) as snakemake:
        workflow = snakemake.workflow(types.ResourceSettings(cores=1), snakefile=Path("Snakefile"))
        workflow.dag().execute_workflow(executor="gpuslots")
    from .internals import version_warning  # We import it late, since that import may be what fails.

    return version_warning()


def main() -> None:
    try:
        findings = {"warning": _run_workflow()}
    except ApiError as error:  # Such an error names the fix.
        findings = {"error": str(error)}
    except Exception as error:
        findings = {"error": f"a trial workflow failed ({error}). Reinstall Snakemake and gpuslots."}
    Path(sys.argv[1]).write_text(json.dumps(findings))


if __name__ == "__main__":
    main()
