"""Opening data in a bucket, and reading batches from it, when every request takes 30 ms.

The tests' stand-in for Google Cloud Storage runs in another process. Its caches have parts of the
real size, all with one content, so that 60,000 of them fit in memory. Each start is timed in a new
process, from the config on.
"""

import dataclasses
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import measure
from maxtext.cli import process
from maxtext.configs import loader
from maxtext.data import trees
from maxtext.data.batch import pack_chains
from maxtext.data.cache import part as part_files
from maxtext.data.cache import token_cache
from maxtext.data.datasets import examples, teacher_logits
from maxtext.data.top_k import TAIL_TEMPERATURES, TEACHER, TopK
from maxtext.io import storage
from maxtext.jobs.builders import data, devices
from maxtext.jobs.definition import JobDefinition
from maxtext.jobs.distill import KnowledgeDistillation
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.jobs.sft import SupervisedFineTuning
from tests.io import servers, strict_gcs

DEVICES, LENGTH, VOCABULARY, BATCHES = 8, 8192, 32_000, 24
PART_DOCUMENTS = 8000  # Of about 500 tokens: 16 million characters.
PART_ROWS = 32  # Of teacher logits.
ROOT = "gs://bucket"


@dataclasses.dataclass(frozen=True)
class Case:
    """What is in the bucket, and the keys that read it."""

    name: str
    parts: int
    keys: tuple[str, ...] = ()
    job: type[JobDefinition] = Pretraining
    files: int = 1  # Of each source.
    sources: int = 1
    version: int = token_cache.FORMAT_VERSION

    def setup(self, *more: str) -> Setup:
        patterns = [f"{ROOT}/source_{index}/*.jsonl" for index in range(self.sources)]
        files = ";".join(f"{p},1" for p in patterns) if self.sources > 1 else patterns[0]
        keys = [
            *("dataset_type=files", f"train_files={files}", f"data_cache_dir={ROOT}/cache"),
            *("tokenizer_type=bytes", f"vocab_size={VOCABULARY}", "num_epoch=1000"),
            *("hardware=cpu", "jax_cache_dir="),
            *(f"max_target_length={LENGTH}", "per_device_batch_size=1", *self.keys, *more),
        ]
        return Setup(loader.load(keys).config)


_LOGITS = (f"offline_data_dir={ROOT}/logits",)
CASES = [
    Case("256,000 documents", 32),
    Case("320,000 documents", 40),
    Case("8 million documents", 1000),
    Case("Unpacked", 32, ("packing=False",)),
    Case("A mixture of three", 32, sources=3),
    Case("Examples for sft", 32, ("use_sft=True",), SupervisedFineTuning),
    Case("Teacher logits, top 32", 1000, (*_LOGITS, "top_k=32"), KnowledgeDistillation),
    Case("Teacher logits, top 128", 1000, _LOGITS, KnowledgeDistillation),
    Case("60,000 parts of one file", 60_000),
    Case("60,000 parts of as many files, unpacked", 60_000, ("packing=False",), files=60_000),
    Case("60,000 parts of version 1", 60_000, version=1),
]


def _documents(count: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    for length in rng.integers(250, 751, count):
        yield rng.integers(VOCABULARY, size=length, dtype=np.int32)


def _fill_cache(bucket: strict_gcs.Bucket, case: Case, folder: str, scratch: Path) -> None:
    documents = list(_documents(PART_DOCUMENTS))
    if case.job is SupervisedFineTuning:
        chains = (trees.checked_forest(ids.tolist(), None, None, "tokens") for ids in documents)
        documents = list(map(examples.to_document, chains))
    part_files.write_part(str(scratch), one := part_files.describe("one", documents, 0), documents)
    tokens, checksums = ((scratch / f"one.{kind}").read_bytes() for kind in ("tokens", "crc"))
    places = ((i, 0) if case.files > 1 else (0, i) for i in range(case.parts))
    parts = [dataclasses.replace(one, name="{:05}-{:05}".format(*place)) for place in places]
    prefix = folder.removeprefix(f"{ROOT}/")
    for part in parts:
        bucket.put(f"{prefix}/{part.name}.tokens", tokens)
        bucket.put(f"{prefix}/{part.name}.json", json.dumps(vars(part)).encode())
        if case.version > 1:
            own = part.checksum.to_bytes(4, "little") + checksums[4:]
            bucket.put(f"{prefix}/{part.name}.crc", own)
    if case.version > 1:
        token_cache.write_manifest(folder, parts)
    else:
        manifest = {"format_version": 1, "parts": list(map(vars, parts))}
        storage.write(f"{folder}/manifest.json", json.dumps(manifest).encode())


def _fill_logits(bucket: strict_gcs.Bucket, case: Case, top_k: int, scratch: Path) -> None:
    rng = np.random.default_rng(0)

    def row() -> Any:
        shapes = (LENGTH, top_k), LENGTH, LENGTH, (LENGTH, len(TAIL_TEMPERATURES))
        floats = (rng.standard_normal(shape, np.float32) for shape in shapes)
        top = TopK(rng.integers(VOCABULARY, size=(LENGTH, top_k)), *floats)
        batch = pack_chains([[rng.integers(VOCABULARY, size=LENGTH + 1)]], LENGTH)
        return jax.tree.map(lambda field: field[0], batch).replace(extras={TEACHER: top})

    teacher_logits.write_part(str(scratch), 0, 0, (row() for _ in range(PART_ROWS)))
    content, rows = next(scratch.glob("*.array_record")).read_bytes(), case.parts * PART_ROWS
    for part in range(case.parts):
        bucket.put(f"logits/teacher_top_k_part_{part:05}_host_000.array_record", content)
    sizes = rows, rows, PART_ROWS  # In all, in an epoch and in a part.
    manifest = teacher_logits.Manifest(LENGTH, VOCABULARY, top_k, None, {}, {}, {}, *sizes)
    manifest.write(f"{ROOT}/logits")


def serve(case: Case, port: int, delay: float, ready: Any) -> None:
    """Fills a bucket for the case, and serves it until this process is ended."""
    service = strict_gcs.Service()
    bucket = service.buckets["bucket"] = strict_gcs.Bucket("bucket")
    for source, file in itertools.product(range(case.sources), range(case.files)):
        bucket.put(f"source_{source}/{file:05}.jsonl", b"never read")
    threading.Thread(target=service.serve, args=[port]).start()
    service.is_listening.wait()
    setup = case.setup()
    with tempfile.TemporaryDirectory() as scratch:
        if setup.config.offline_data_dir:
            _fill_logits(bucket, case, setup.config.top_k, Path(scratch))
        else:
            for found in data.find_sources(setup.config, "train"):
                folder = case.job().corpus(setup, "train").recipe(found).folder(f"{ROOT}/cache")
                _fill_cache(bucket, case, folder, Path(scratch))
    bucket.rules.delay = delay
    ready.set()


def start(case: Case, keys: list[str], count: int) -> tuple[float, float, list[float]]:
    """Does what a run does for its data, and reads so many batches.

    Returns the seconds to open it, the processor's seconds among those, and each batch's seconds.
    """
    process.tune()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    began, used = time.perf_counter(), time.process_time()
    setup = case.setup(*keys)
    with devices.on_mesh(setup.config) as mesh:
        batches = case.job().loader(setup, "train", mesh)
        batches.rows.identity()
        times, used = [time.perf_counter()], time.process_time() - used
        times += [time.perf_counter() for _ in batches.batches(1000 * DEVICES, count)]
    return times[0] - began, used, np.diff(times).tolist()


def measure_case(case: Case, delay: float, keys: list[str]) -> dict[str, str]:
    """Returns a row of the table: two starts, one after the other, on one bucket."""
    server, spawn = servers.StrictGcs(), multiprocessing.get_context("spawn")
    os.environ |= server.variables | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "true"}  # The default.
    ready, starts = spawn.Event(), []
    serving = spawn.Process(target=serve, args=(case, server.port, delay, ready))
    serving.start()
    try:
        while not ready.wait(0.1):
            if not serving.is_alive():
                raise SystemExit("the server did not start")
        for count in BATCHES + 1, 0:
            with ProcessPoolExecutor(1, spawn) as fresh:
                starts.append(fresh.submit(start, case, keys, count).result())
    finally:
        serving.kill()
    (opening, used, (first, *later)), (again, _, _) = starts
    print(
        f"{case.name}: {opening:.1f} s to open, {statistics.mean(later):.3f} s a batch", flush=True
    )
    return {
        "Data": case.name,
        "Opening": f"{opening:.1f} s",
        "Of that, processor": f"{used:.1f} s",
        "Opening again": f"{again:.1f} s",
        "First batch": f"{first:.2f} s",
        "A batch": f"{statistics.mean(later):.3f} s",
    }


def main() -> None:
    parser = measure.parser(__doc__, shared=["only"])
    parser.add_argument("--delay", type=float, default=0.03, help="seconds for each request")
    parser.add_argument("keys", nargs="*", help="such as grain_num_threads=16")
    options = parser.parse_args()
    measure.describe_machine()
    cases = [case for case in CASES if options.only in case.name]
    measure.print_table([measure_case(case, options.delay, options.keys) for case in cases])


if __name__ == "__main__":
    main()
