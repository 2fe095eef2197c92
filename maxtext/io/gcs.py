"""Adjusts gcsfs, the client for Google Cloud Storage, and adds a faster read of many ranges."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

_TIMEOUT_SECONDS = 60


def adjust(client: Any, connections: int) -> None:
    """Lifts aiohttp's limit of 100 connections, and keeps gcsfs from logging what it raises."""
    import aiohttp
    import fsspec.asyn

    async def connector() -> aiohttp.TCPConnector:  # It must be made on the client's event loop.
        return aiohttp.TCPConnector(limit=connections)

    _let_forbidden_buckets_exist(type(client))
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)
    # For mutual TLS, gcsfs must make the connector itself.
    if not getattr(client, "_use_client_cert", False):
        ours = {"connector": fsspec.asyn.sync(client.loop, connector)}
        client.session_kwargs = ours | client.session_kwargs


def _let_forbidden_buckets_exist(file_system: Any) -> None:
    """Lets Orbax, which has clients of its own, save with credentials for only one prefix.

    Before gcsfs makes a folder, it asks whether the bucket exists, and fails if it may not see the
    bucket's root. But only a bucket that exists can forbid that.
    """
    exists = file_system._exists

    @functools.wraps(exists)
    async def exists_or_forbids(self: Any, path: str, **options: Any) -> bool:
        try:
            return await exists(self, path, **options)
        except OSError as error:
            if str(error).startswith("Forbidden") and not self.split_path(path)[1]:
                return True
            raise

    file_system._exists = exists_or_forbids


def try_ranges(
    client: Any, ranges: Sequence[tuple[str, int, int]], requests: int
) -> list[bytes | None]:
    """Returns the bytes of each (path, start, stop), or None where one plain request fails.

    It uses gcsfs's session and credentials, but not its layers, which take more than half of a
    small request's processor time. What fails here is for gcsfs to try again, and to explain.
    """
    import aiohttp
    import fsspec.asyn

    found: list[bytes | None] = [None] * len(ranges)
    if client.session is None or client.requester_pays:
        return found
    authorisation: dict[str, str] = {}
    client.credentials.apply(authorisation)
    left, timeout = iter(enumerate(ranges)), aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)

    async def fetch_in_turn() -> None:
        for index, (path, start, stop) in left:
            headers = authorisation | {"Range": f"bytes={start}-{stop - 1}"}
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                request = client.session.get(client.url(path), headers=headers, timeout=timeout)
                async with request as response:
                    content = await response.read()
                    found[index] = content if response.status == 206 else None

    async def fetch_all() -> None:
        await asyncio.gather(*(fetch_in_turn() for _ in range(min(requests, len(ranges)))))

    fsspec.asyn.sync(client.loop, fetch_all)
    return found
