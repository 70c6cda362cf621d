import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from . import standin
from .lab import QUICK_START, Lab, require
from .users import open_to_users, shared_python

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# Under `&` or nohup, the processes under test would inherit ignored signals. A handler is not inherited.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def public():
    """A folder that other users can enter, which pytest's own is not."""
    folder = Path(tempfile.mkdtemp(prefix="gpuslots-tests-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def library(public):
    return standin.build(public / "library")


@pytest.fixture
def lab(public, library):
    lab = Lab(Path(tempfile.mkdtemp(dir=public)), library)
    lab.add_to_python_path(QUICK_START)
    yield lab
    lab.close()
    # pytest shows this only for a test that has failed.
    for process in lab.processes[-12:]:
        print(f"--- {process.args}\n{process.output[-3000:]}")


@pytest.fixture(scope="session")
def python(public):
    found = shared_python(public)
    require(found, "root, and a Python of this version that other users can run")
    return found


@pytest.fixture
def by(lab, python):
    return open_to_users(lab, python)
