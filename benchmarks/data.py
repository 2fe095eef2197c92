"""Preparing and loading generated corpora: throughput, time to the first batch, and heap."""

import itertools
import json
import multiprocessing
import re
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import sentencepiece

from benchmarks import measure
from maxtext.configs import loader
from maxtext.data.loader import Loader
from maxtext.data.text.tokenizers import CORES
from maxtext.jobs.corpus import Documents
from maxtext.jobs.setup import Setup

ROWS, LENGTH, BATCHES = 32, 2048, 300
_SAMPLE_DOCUMENTS = 4000


def documents() -> Iterator[str]:
    """Yields documents of about 2 KB, of the words of Python's library at their own frequencies."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = re.findall(r"[A-Za-z]+[.,]?", "".join(f.read_text("utf-8") for f in files))
    rng = np.random.default_rng(0)
    text = " ".join(words[i] for i in rng.integers(len(words), size=2**21))
    while True:
        start = rng.integers(len(text))
        yield text[start : start + 50 + int(rng.lognormal(7.1, 1))]


def write_corpus(path: Path, megabytes: int) -> None:
    """Writes about so many megabytes of documents, as JSON Lines."""
    with path.open("w") as file:
        size = 0
        for text in documents():
            if (size := size + file.write(json.dumps({"text": text}) + "\n")) > megabytes * 1e6:
                return


def heap_megabytes() -> float:
    """Returns this process's anonymous memory. A mapped cache's pages belong to the system."""
    match = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) / 1024 if match else float("nan")


def _watched(work: Callable[[list[str]], dict[str, float]], keys: list[str]) -> dict[str, float]:
    jax.devices()
    readings, done = [heap_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(heap_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    result = work(keys)
    done.set()
    return result | {"heap": max(readings) - readings[0]}


def in_new_process(work: Callable[[list[str]], dict[str, float]], keys: list[str]) -> Any:
    """Returns the figures of `work(keys)`, with the peak memory of a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_watched, work, keys).result()


def prepare(keys: list[str]) -> dict[str, float]:
    """Tokenises the data, and returns the seconds that it took."""
    corpus, started = Documents(Setup(loader.load(keys).config), "train"), time.perf_counter()
    corpus.open(timeout_seconds=float("inf"))
    return {"seconds": time.perf_counter() - started}


def bare_speed(model: str) -> float:
    """Returns the MB/s of SentencePiece alone, on all cores, on texts that are in memory."""
    processor, corpus = sentencepiece.SentencePieceProcessor(model), documents()
    batches = [list(itertools.islice(corpus, _SAMPLE_DOCUMENTS)) for _ in range(6)]
    started = time.perf_counter()
    for texts in batches:
        processor.encode(texts, num_threads=CORES, return_type="numpy")
    seconds = time.perf_counter() - started
    return sum(len(text) for texts in batches for text in texts) / 1e6 / seconds


def load(keys: list[str]) -> dict[str, float]:
    """Reads batches from far into the data, and returns how fast they come."""
    mesh, started = measure.one_device(), time.perf_counter()
    ((_, rows),) = Documents(Setup(loader.load(keys).config), "train").open(float("inf"))
    # As after a resume at step 1,000,000.
    batches = Loader(rows, ROWS, LENGTH, mesh).batches(1_000_000 * ROWS, BATCHES + 1)
    arrivals = [time.perf_counter() for _ in batches]
    speed = BATCHES * ROWS * LENGTH / (arrivals[-1] - arrivals[0])
    return {"first": arrivals[0] - started, "speed": speed}


def main() -> None:
    parser = measure.parser(__doc__, shared=[])
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    options, table = parser.parse_args(), []
    measure.describe_machine()
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(Path(folder, "corpus.jsonl"), megabytes)
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=itertools.islice(documents(), _SAMPLE_DOCUMENTS),
                model_prefix=f"{folder}/tokenizer",
                vocab_size=4000,
                num_threads=CORES,
                minloglevel=2,
            )
            keys = [
                *("dataset_type=files", f"train_files={folder}/corpus.jsonl", "num_epoch=100000"),
                *(f"tokenizer_path={folder}/tokenizer.model", f"data_cache_dir={folder}/cache"),
            ]
            bare = bare_speed(f"{folder}/tokenizer.model")
            made = in_new_process(prepare, keys)
            bare = (bare + bare_speed(f"{folder}/tokenizer.model")) / 2
            read = in_new_process(load, keys)
        table.append(
            {
                "Corpus": f"{megabytes} MB",
                "Prepare": f"{megabytes / made['seconds']:.1f} MB/s",
                "Of the bare tokenizer": f"{megabytes / made['seconds'] / bare:.0%} of {bare:.1f}",
                "Heap, preparing": f"{made['heap']:.0f} MB",
                "First batch": f"{read['first']:.2f} s",
                "Tokens/s": f"{read['speed'] / 1e6:.1f} M",
                "Heap, loading": f"{read['heap']:.0f} MB",
            }
        )
    measure.print_table(table)


if __name__ == "__main__":
    main()
