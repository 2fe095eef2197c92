"""One server for each URL scheme, shared by all tests, since a process keeps its clients."""

import contextlib
import functools
import os

import pytest

from tests.io import servers


@pytest.fixture(scope="session")
def new_bucket():
    """Returns a function from a scheme to a new bucket. Its server starts on the first call."""
    with contextlib.ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_", "GOOGLE_", "TENSORSTORE_")):
                patch.delenv(name)
        idle = {scheme: make() for scheme, make in servers.SERVERS.items()}
        for server in idle.values():
            for name, value in server.variables.items():
                patch.setenv(name, value)

        @functools.cache
        def started(scheme):
            return cleanup.enter_context(idle[scheme].running())

        import fsspec.config

        fsspec.config.set_conf_env(fsspec.config.conf)  # It reads the environment on import only.
        yield lambda scheme: servers.Bucket(started(scheme))


@pytest.fixture(scope="session")
def strict_server(new_bucket):
    with servers.StrictGcs().running() as server:
        yield server


@pytest.fixture
def strict_bucket(strict_server, monkeypatch):
    """A bucket with the real service's limits. In this process, Orbax cannot be sent to it."""
    for name, value in strict_server.variables.items():
        monkeypatch.setenv(name, value)
    return servers.StrictBucket(strict_server)
