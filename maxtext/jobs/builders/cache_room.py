"""Sizes the KV cache for generation to fit the devices' memory, before any weight is loaded."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext.errors import UserError
from maxtext.inference.capacity import Capacity, fewest_pages
from maxtext.inference.decoder import PAGE, Decoder
from maxtext.inference.engine import shares_prefixes
from maxtext.inference.requests import Request
from maxtext.jobs.builders.memory import device_bytes
from maxtext.runtime import cluster, hardware

_SHARE = 0.75  # Of the memory that the weights leave. The rest is for a chunk's activations.
_BYTES_OF_A_LOGIT = 16  # Sampling holds a few float32 arrays of the logits' size.
_MIB = 2**20
_ROWS_ON_A_CPU, _ROWS_ON_ACCELERATORS = 32, 128
log = logging.getLogger(__name__)


def most_rows(max_num_seqs: int | None) -> int:
    """Returns how many answers to work on at once: as many as the key says, or the platform's."""
    default = _ROWS_ON_A_CPU if jax.default_backend() == "cpu" else _ROWS_ON_ACCELERATORS
    return max_num_seqs or default


def free_bytes(mesh: Mesh, resident: Any) -> float:
    """Returns what a cache may take of each device, beside these arrays. All must call it."""
    limit = hardware.memory_limit(list(mesh.devices.flat))
    if not limit:
        return math.inf
    limit = int(cluster.gather(limit // _MIB).min()) * _MIB  # So that all processes decide alike.
    return _SHARE * max(0, limit - device_bytes(resident))


def fitted_capacity(
    decoder: Decoder,
    requests: Sequence[Request],
    places: Sequence[str],
    rows: int,
    room: float,
    forks: bool = False,
) -> Capacity:
    """Returns the capacity for `rows` answers at once, or the largest that takes `room` bytes.

    If the answers may fork, each thread takes a row.

    Raises:
      UserError: if one answer alone does not fit. `places` name the requests for its message.
    """
    wanted = Capacity.for_requests(requests, rows, shares_prefixes(decoder))
    wanted = wanted.with_threads(rows, shares_prefixes(decoder)) if forks else wanted

    def smaller(pages: int, rows: int) -> Capacity:
        return dataclasses.replace(wanted.with_rows(rows), pages=pages)

    def size(pages: int, rows: int) -> int:
        logits = rows * decoder.model.config.vocab_size * _BYTES_OF_A_LOGIT
        return decoder.cache_bytes(*smaller(pages, rows).cache_size) + logits

    if (wanted_size := size(wanted.pages, wanted.rows)) <= room:
        return wanted
    place, longest = max(zip(places, requests, strict=True), key=lambda own: fewest_pages(own[1]))
    fewest, rows = fewest_pages(longest), wanted.rows
    if size(fewest, 1) > room:
        raise UserError(
            f"{place}: a cache of {longest.cached_tokens + 1:,} tokens, for it and its answer, "
            f"would take {_amount(size(fewest, 1))} of each device, and the weights leave "
            f"{_amount(room)} for one. Lower max_new_tokens, shorten the prompt, or use more "
            "devices with ici_tensor_parallelism"
        )
    while size(max(fewest, rows + 1), rows) > room and rows > 1:
        rows //= 2
    pages = bisect.bisect_right(range(1, wanted.pages + 1), room, key=lambda n: size(n, rows))
    if wanted.rows > 1:
        log.warning(
            f"The batch is made smaller: {wanted.rows:,} answers at once could take "
            f"{_amount(wanted_size)} of each device, which has {_amount(room)} for them. Answers "
            f"wait for room in a cache of {(pages - 1) * PAGE:,} tokens"
        )
    return smaller(pages, rows)


def _amount(size: float) -> str:
    return f"{size / hardware.GIB:,.1f} GiB" if size >= hardware.GIB else f"{size / _MIB:,.1f} MiB"
