"""What the benchmarks share: a stand-in machine, as in the tests."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests import standin
from tests.lab import Lab

LOCAL = ("snakemake", "--resources", "gpu=4")
OURS = ("snakemake", "--executor", "gpuslots")


@contextmanager
def machine(gpus=4):
    with tempfile.TemporaryDirectory(prefix="gpuslots-bench-") as folder:
        root = Path(folder)
        root.chmod(0o755)
        lab = Lab(root, standin.build(root / "library"))
        lab.gpus.show(gpus)
        try:
            yield lab
        finally:
            lab.close()


def seconds(lab, *command):
    """A whole process's wall time."""
    began = time.monotonic()
    process = lab.start(*command)
    assert process.wait() == 0, process.output[-2000:]
    return time.monotonic() - began


def span(jobs):
    return max(job.end for job in jobs) - min(job.start for job in jobs)
