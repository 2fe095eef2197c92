"""stream_data=True on generated corpora: time to the first step, memory, and tokens a second."""

import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import data, measure
from maxtext.configs import loader
from maxtext.data.cache import usage
from maxtext.data.text.tokenizers import CORES
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup

FILE_MEGABYTES, BATCHES = 20, 300
MODEL = "model_name=demo", "per_device_batch_size=1", "max_target_length=256", "steps=30"


def write_corpus(folder: Path, gigabytes: int) -> None:
    """Writes copies of one file of JSON Lines, as what they hold does not change the work."""
    folder.mkdir()
    data.write_corpus(first := folder / "00000.jsonl", FILE_MEGABYTES)
    for number in range(1, gigabytes * 1000 // FILE_MEGABYTES):
        shutil.copy(first, folder / f"{number:05}.jsonl")


def first_step(keys: list[str]) -> tuple[float, int]:
    """Returns the seconds from a run's launch to its first step, and its peak of memory."""
    with tempfile.TemporaryDirectory() as folder:
        places = f"base_output_directory={folder}", f"data_cache_dir={folder}/cache"
        command = [sys.executable, "-m", "maxtext", "train", *MODEL, *keys, *places]
        command += ["run_name=run", "jax_cache_dir=", "enable_checkpointing=False"]
        variables = measure.own_environment()
        started, seconds, peak = time.perf_counter(), 0.0, 0
        with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as run:
            for line in run.stderr or ():
                if "completed step" in line:
                    seconds = seconds or time.perf_counter() - started
                peak = max(peak, measure.peak_bytes(run))
        assert run.returncode == 0, line
    return seconds, peak


def streamed_speed(keys: list[str]) -> float:
    """Returns the tokens a second of batches that are read, tokenised, cached and packed."""
    mesh = measure.one_device()
    shape = f"per_device_batch_size={data.ROWS}", f"max_target_length={data.LENGTH}"
    with tempfile.TemporaryDirectory() as folder, usage.scope():
        setup = Setup(loader.load([*keys, *shape, f"data_cache_dir={folder}"]).config)
        batches = Pretraining().loader(setup, "train", mesh)
        (rows,) = batches.rows.positions(0)  # type: ignore[attr-defined]
        # From the arrival of one window to that of another, so that nothing made ahead counts.
        arrivals: dict[int, float] = {}
        for _ in batches.batches(0, BATCHES):
            arrivals.setdefault(rows.counts["tokens"], time.perf_counter())
    (first, began), *_, (last, ended) = arrivals.items()
    return (last - first) / (ended - began)


def bare_speed(keys: list[str]) -> float:
    """Returns the tokens a second of the library alone, on all cores, on texts in memory."""
    tokenizer, corpus = Setup(loader.load(keys).config).tokenizer, data.documents()
    assert tokenizer
    batches = [list(itertools.islice(corpus, 4000)) for _ in range(3)]
    started = time.perf_counter()
    tokens = sum(len(ids) for texts in batches for ids in tokenizer.vocabulary.encode(texts))
    return tokens / (time.perf_counter() - started)


def main() -> None:
    parser = measure.parser(__doc__, shared=[])
    parser.add_argument("--gigabytes", type=int, nargs="+", default=[1, 10])
    parser.add_argument(
        "--keys",
        nargs="+",
        default=["tokenizer_path=HuggingFaceTB/SmolLM2-135M", "vocab_size=49152"],
        help="those of the tokenizer",
    )
    options, table = parser.parse_args(), []
    measure.describe_machine()
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(Path(folder, "corpus"), gigabytes)
            keys = [f"train_files={folder}/corpus", "stream_data=True", *options.keys]
            seconds, peak = np.median([first_step(keys) for _ in range(3)], axis=0)
            before, ours, after = bare_speed(keys), streamed_speed(keys), bare_speed(keys)
        bare = (before + after) / 2
        table.append(
            {
                "Corpus": f"{gigabytes} GB",
                "First step": f"{seconds:.1f} s",
                "Peak memory": f"{peak / 1e6:,.0f} MB",
                "Tokens/s for each core": f"{ours / CORES:,.0f}",
                "Of the bare tokenizer": f"{ours / bare:.0%} of {bare / CORES:,.0f}",
            }
        )
    measure.print_table(table)


if __name__ == "__main__":
    main()
