import functools

import pytest

from ..lab import require
from . import COMMITS, install


@pytest.fixture(scope="session")
def installed(public):
    """Gives a release's variables. Each is installed once."""

    @functools.cache
    def variables(version):
        env = install(public / version, version)
        require(env, f"git, and a clone that has commit {COMMITS[version]}")
        return env

    return variables


@pytest.fixture(params=COMMITS)
def version(request):
    return request.param


@pytest.fixture
def release(installed, version):
    return installed(version)
