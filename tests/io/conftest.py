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
