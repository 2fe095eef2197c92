"""The reference model's log-probabilities of every pair, computed once and kept beside the pairs.

They are stored in parts, so work that is interrupted goes on. A part's name is a hash of the
weights and of all the keys that decide its values, so any run with that reference finds it.
"""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from maxtext import errors
from maxtext.checkpoints.checksum import checksum
from maxtext.configs import schema
from maxtext.data import answer_loader
from maxtext.data.answers import AnswerLayout, Scored
from maxtext.data.datasets.items import Items
from maxtext.io import sealed, storage
from maxtext.jobs.reference import CHECKSUM, Reference
from maxtext.jobs.setup import Setup
from maxtext.models.weights import Tree
from maxtext.reporting import console
from maxtext.runtime import cluster
from maxtext.training.objectives import scoring

FOLDER = "reference_logprobs"  # In a token cache's.
FORMAT_VERSION = 1
_PAIRS_IN_A_PART = 4096
_DECIDING_KEYS = (
    *schema.MODEL_KEYS,
    *("dtype", "weight_dtype", "logits_dot_in_fp32", "matmul_precision", "quantization"),
    *("sparse_matmul", "capacity_factor"),
)
_WHOLE_CHECKSUM = "reference_weights_checksum"
log = logging.getLogger(__name__)


class ReferenceCache:
    """Reads the values, and computes those that are missing. Every process must use it alike.

    The weights are loaded only if they are needed, and are gone with this object.
    """

    def __init__(
        self, setup: Setup, reference: Reference, mesh: Mesh, layout: AnswerLayout
    ) -> None:
        """`layout` is that of a microbatch."""
        self._setup, self._reference, self._mesh = setup, reference, mesh
        self._layout = dataclasses.replace(layout, numbers=())
        self._logprobs = scoring.scorer(reference.model)

    @functools.cached_property
    def _params(self) -> Tree:
        return self._reference.load()

    @functools.cached_property
    def checksums(self) -> dict[str, int]:
        """The checksums for a run's keys. With them it resumes without those weights."""
        c, resumed = self._setup.config, self._setup.resumed_keys
        keys = "load_parameters_path", "reference_parameters_path", "weight_dtype"
        if _WHOLE_CHECKSUM in resumed and all(resumed[key] == getattr(c, key) for key in keys):
            return {name: resumed[name] for name in (CHECKSUM, _WHOLE_CHECKSUM)}
        own = self._reference.own_part(self._params)
        return {CHECKSUM: checksum(own), _WHOLE_CHECKSUM: checksum(self._params)}

    def table(self, rows: Items, source: str) -> np.ndarray:
        """Returns [documents, 2]: of the chosen and the rejected answer of each pair of a cache."""
        keys = self._setup.config.public()
        facts = [
            self.checksums[_WHOLE_CHECKSUM],
            rows.cache.digest,
            [keys[x] for x in _DECIDING_KEYS],
        ]
        name = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
        parts, total, computed = [], rows.cache.documents, 0
        with console.progress(f"Scoring {source} with the reference model") as show:
            for start in range(0, total, _PAIRS_IN_A_PART):
                path = f"{rows.cache.folder}/{FOLDER}/{name}-{start // _PAIRS_IN_A_PART:05}.json"
                numbers, values = range(start, min(total, start + _PAIRS_IN_A_PART)), _read(path)
                if cluster.gather(values is None).any() or values is None:
                    values = self._computed(rows, numbers, lambda done: show(done / total))
                    computed += len(numbers)
                    _write(path, values)
                parts.append(values)
        log.info(
            f"The reference model's log-probabilities of {source}: {computed:,} pairs were "
            f"computed, and {total - computed:,} were in the cache"
        )
        return np.concatenate(parts)

    def _computed(self, rows: Items, numbers: range, show: Callable[[int], None]) -> np.ndarray:
        size, values = self._layout.rows * self._layout.groups_in_a_row, []
        for start in range(0, len(numbers), size):
            cluster.heartbeat("scoring pairs with the reference model")
            pairs = map(rows.item, numbers[start : start + size])
            batch, places = self._layout.pack([[Scored([x]) for x in own.paths] for own in pairs])
            on_devices = answer_loader.on_devices(batch, self._mesh)
            sums = np.asarray(self._logprobs(self._params, on_devices)).sum(2)
            values += [sums[row, first : first + 2] for row, first in places]
            show(numbers.start + len(values))
        if not np.isfinite(values).all():
            raise errors.Overflow("the reference model's log-probabilities")
        return np.array(values, np.float32)


def _read(path: str) -> np.ndarray | None:
    """Returns a part's values; None if it is missing, damaged or of another version."""
    try:
        fields = sealed.unseal(json.loads(storage.read(path)), is_required=True)
        is_ours = fields["format_version"] == FORMAT_VERSION
        return np.array(fields["logprobs"], np.float32) if is_ours else None
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _write(path: str, values: np.ndarray) -> None:
    """Stores a part. Each host may have a disk of its own, but only one may write to a bucket."""
    if storage.is_remote(path) and jax.process_index():
        return
    fields = {"format_version": FORMAT_VERSION, "logprobs": values.tolist()}
    try:
        storage.write(path, json.dumps(sealed.seal(fields)).encode())
    except OSError as error:  # A finished cache may be read-only.
        log.warning(f"The next start will compute these again, as {errors.describe(error)}")
