"""`maxtext teacher-logits`: stores a teacher's top k logits for the rows of a job.

The rows are cut into parts of one file each, and the parts are dealt out to the processes. A
process fills its own share of each batch with rows from its own parts, so no logits cross between
hosts. An interrupted command can be finished on any number of hosts.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import jax
import numpy as np

from maxtext.checkpoints import tokenizer_copy
from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.record import TOKENIZER_FOLDER
from maxtext.configs import schema
from maxtext.configs.rules import data as data_rules
from maxtext.configs.rules import model as model_rules
from maxtext.configs.rules.jobs import distill as distill_rules
from maxtext.data.batch import Batch
from maxtext.data.dataset import Dataset
from maxtext.data.datasets import teacher_logits
from maxtext.data.datasets.teacher_logits import Manifest
from maxtext.data.loader import Loader, rows_by_process
from maxtext.data.top_k import TEACHER
from maxtext.errors import Overflow, UserError, refuse, shorten
from maxtext.io import storage
from maxtext.jobs import teacher
from maxtext.jobs.builders import automatic, batches, devices, room
from maxtext.jobs.definition import Invocation, make_loader, total_steps
from maxtext.jobs.run_config import recorded_keys
from maxtext.jobs.setup import Setup
from maxtext.models.weights import Tree
from maxtext.parallel import axes
from maxtext.reporting import console
from maxtext.runtime import cluster
from maxtext.training.losses import divergence

_STEPS_IN_A_PART = 50
_DECIDING_KEYS = *schema.MODEL_KEYS, "dtype", "logits_dot_in_fp32", "quantization"
# These count only if they are set, so that a folder that was begun without them can be finished.
_LATER_KEYS = "lora.lora_module_path", "lora.lora_weight_qtype", "lora.lora_tile_size"
log = logging.getLogger(__name__)


def write_logits(invocation: Invocation) -> None:
    """Writes the parts that offline_data_dir lacks."""
    refuse(distill_rules.idle_fine_tuning(invocation.config))
    refuse(distill_rules.missing_weights(invocation.config))
    refuse(data_rules.unnamed(invocation.config, "train"))
    if not invocation.config.offline_data_dir:
        raise UserError("`maxtext teacher-logits` needs offline_data_dir, the folder to write")
    setup = Setup(invocation.config, may_download=True)
    invocation.job.corpus(setup, "train").choose_tokenizer()
    config, folder = setup.config, storage.absolute(setup.config.offline_data_dir)
    if config.top_k > config.vocab_size:
        raise UserError(f"top_k={config.top_k} is over vocab_size={config.vocab_size}; lower it")
    with devices.on_mesh(config) as mesh:
        begun = teacher_logits.read_manifest(folder)
        setup.config = automatic.with_dtype(config, begun.teacher if begun else {})
        source = teacher.build_teacher(setup, mesh)
        refuse(model_rules.obstacles_to_a_step(source.config))
        room.require_room_to_run(source.config, mesh, "per_device_batch_size")
        step_rows = batches.batch_size(config, "train", mesh)
        dataset = invocation.job.corpus(setup, "train").dataset(step_rows)
        loader = make_loader(config, dataset, step_rows, mesh)
        rows = int(min(total_steps(config, loader) * step_rows, dataset.count))
        # A step's rows would all be in memory at once, where training takes them in turns.
        size = step_rows // batches.microbatches(config, mesh)
        places, params = rows_by_process(size, mesh), source.load()
        own, theirs = recorded_keys(config), source.config.public()
        wanted = Manifest(
            config.max_target_length,
            config.vocab_size,
            config.top_k,
            tokenizer=setup.tokenizer.vocabulary_digest if setup.tokenizer else None,
            tokenizer_keys={key: own[key] for key in schema.Tokenizing.model_fields},
            teacher={"weights": checksum(params)}
            | {key: theirs[key] for key in _DECIDING_KEYS if theirs[key] or key not in _LATER_KEYS},
            data=dataset.identity(),
            rows=rows,
            rows_per_epoch=int(min(rows, dataset.count / config.num_epoch)),
            rows_per_part=-(-min(rows, _STEPS_IN_A_PART * size) // len(places)),
            tokenizer_files=tokenizer_copy.digests(setup.tokenizer_files),
        )
        manifest, missing = _begin(folder, wanted, setup.tokenizer_files)
        shares = {host: missing[i :: len(places)] for i, host in enumerate(sorted(places))}
        by_owner = _RowsByOwner(dataset, size, places, manifest, shares)
        loader = dataclasses.replace(loader, rows=by_owner, batch_size=size)
        with closing(_local_answers(source, params, loader, config.top_k)) as answers:
            for part in shares.get(jax.process_index(), []):
                content = itertools.islice(answers, len(manifest.rows_of(part)))
                teacher_logits.write_part(folder, part, jax.process_index(), content)
            for _ in answers:  # The others may need this process for their last rows.
                pass
        cluster.barrier()
    log.info("%s has the top %d logits of %s rows", folder, config.top_k, f"{rows:,}")


def _begin(
    folder: str, wanted: Manifest, tokenizer_files: dict[str, bytes]
) -> tuple[Manifest, list[int]]:
    """Writes the manifest, or checks the one that is there. Returns it, and the missing parts."""
    storage.require_writable(folder, "offline_data_dir")
    found, parts = teacher_logits.read_manifest(folder), teacher_logits.find_parts(folder)
    if parts and not found:
        raise UserError(f"offline_data_dir={folder} holds other teacher logits; name a new folder")
    begun = wanted.content() | (found.content() if found else {})
    for name, value in wanted.content().items():
        if (old := begun[name]) != value:
            hint = " (steps x the rows of a step: see global_batch_size)" if name == "rows" else ""
            raise UserError(
                f"offline_data_dir={folder} was begun with another {name}{hint}: {shorten(old)}, "
                f"not {shorten(value)}. Give the same arguments to go on, or name a new folder"
            )
    cluster.barrier()  # Every process has looked.
    manifest = found or wanted
    if jax.process_index() == 0:
        if manifest.tokenizer_files == wanted.tokenizer_files:
            tokenizer_copy.write(f"{folder}/{TOKENIZER_FOLDER}", tokenizer_files)
        if not found:
            wanted.write(folder)
    cluster.barrier()
    missing = sorted(set(manifest.parts) - {part for part, _ in parts})
    log.info("%d of %d parts are left to write", len(missing), len(manifest.parts))
    return manifest, missing


class _RowsByOwner:
    """Reorders a data set, so that each process loads the rows of the parts that it will write.

    For each process, `places` has the indices of its rows in a batch, and `shares` has its parts.
    """

    def __init__(
        self,
        rows: Dataset,
        size: int,
        places: dict[int, list[int]],
        manifest: Manifest,
        shares: dict[int, list[int]],
    ) -> None:
        self._rows, self._size, self._manifest = rows, size, manifest
        self.pack, self.identity = rows.pack, rows.identity
        self._places = {
            place: (index, len(own), shares[host])
            for host, own in places.items()
            for index, place in enumerate(own)
        }
        steps = (
            -(-sum(len(manifest.rows_of(part)) for part in shares[host]) // len(own))
            for host, own in places.items()
        )
        self.count: float = size * max(steps)

    def row(self, index: int) -> list[Any]:
        """Returns the row for this place in this step. It is empty once the parts have run out."""
        step, place = divmod(index, self._size)
        turn, turns, parts = self._places[place]
        part, within = divmod(step * turns + turn, self._manifest.rows_per_part)
        rows: Sequence[int] = self._manifest.rows_of(parts[part]) if part < len(parts) else ()
        return self._rows.row(rows[within]) if within < len(rows) else []


def _local_answers(
    source: teacher.Teacher, params: Tree, loader: Loader, top_k: int
) -> Generator[Batch, None, None]:
    """Yields this process's rows, one by one, with their logits."""

    @functools.partial(jax.jit, out_shardings=jax.P(axes.ROWS))
    def answer(params: Tree, batch: Batch) -> Batch:
        with jax.default_matmul_precision(source.config.matmul_precision):
            output = source.model.output(params, batch)
        return batch.replace(extras={TEACHER: divergence.top_k(output, batch.targets, top_k)})

    own = rows_by_process(loader.batch_size, loader.mesh).get(jax.process_index(), [])
    steps = int(loader.batches_left(0))
    with console.progress("Teacher logits") as show, closing(loader.batches(0, steps)) as stream:
        for step, batch in enumerate(stream):
            arrays, tree = jax.tree.flatten(answer(params, batch))
            fields = list(map(_local_rows, arrays))
            cluster.heartbeat(f"storing the teacher's logits of batch {step}")
            show((step + 1) / steps)
            for index in own:
                row = jax.tree.unflatten(tree, [field[index] for field in fields])
                if not np.isfinite(row.extras[TEACHER].logsumexp).all():
                    raise Overflow("the teacher's logits")
                yield row


def _local_rows(array: jax.Array) -> dict[int, np.ndarray]:
    """Returns the rows of an array that this process holds, by their index."""
    shards = {range(len(array))[shard.index[0]]: shard.data for shard in array.addressable_shards}
    return {
        row: values
        for rows, shard in shards.items()
        for row, values in zip(rows, np.asarray(shard), strict=True)
    }
