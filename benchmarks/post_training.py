"""Steps of `maxtext dpo` and `maxtext rl` beside TRL's; and threads beside decoding in sequence."""

import argparse
import functools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import measure, train_step
from maxtext.configs import loader
from maxtext.inference.capacity import Capacity
from maxtext.inference.engine import Drawing, Engine
from maxtext.inference.requests import Request
from maxtext.inference.threads import Syntax, with_threads
from maxtext.jobs import generation
from maxtext.jobs.builders import devices
from maxtext.jobs.setup import Setup

ANSWER, GROUP, RANK, STEPS = 64, 8, 16, 5
THREADS, THREAD_LENGTHS = 4, (64, 256)


class Case(NamedTuple):
    """A job, its prompts' tokens, the pairs or prompts of a step, LoRA's rank, and beta."""

    job: str
    prompt: int
    batch: int
    rank: int
    beta: float


CASES = {
    "DPO, all weights": Case("dpo", 384, 2, 0, 0.1),
    "DPO, LoRA": Case("dpo", 384, 2, RANK, 0.1),
    "GRPO, all weights": Case("rl", 256, 1, 0, 0.0),
    "GRPO with KL, LoRA": Case("rl", 256, 1, RANK, 0.04),
}


def write_rows(path: Path, case: Case, model: str) -> None:
    """Writes rows of random words of one token each. An answer's last token is the end token."""
    tokenizer = Setup(loader.load([f"load_parameters_path={model}"]).config).tokenizer
    assert tokenizer
    pieces = map(tokenizer.piece, range(tokenizer.size))
    words = [x for x in pieces if re.fullmatch(" [a-z]{4,}", x)]
    words = [
        x for x, ids in zip(words, tokenizer.encode_marked(words), strict=True) if len(ids) == 1
    ]
    rng = np.random.default_rng(0)
    sizes = {"prompt": case.prompt - len(tokenizer.prefix)}
    sizes |= dict.fromkeys(["chosen", "rejected"] * (case.job == "dpo"), ANSWER - 1)
    rows = [
        {name: "".join(rng.choice(words, size)) for name, size in sizes.items()}
        for _ in range(STEPS * case.batch)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def pace(ends: list[float]) -> float:
    """Returns the median seconds from one step's end to the next, once two have warmed up."""
    return statistics.median(np.diff(ends[1:]))


def ours(case: Case, model: str, rows: Path) -> float:
    """Runs our command with default performance settings, and returns its seconds for a step."""
    keys = [
        *(f"load_parameters_path={model}", f"train_files={rows}", "run_name=benchmark"),
        *(f"data_cache_dir={rows.parent}/cache", "enable_checkpointing=False", "dtype=float32"),
        f"max_target_length={case.prompt + ANSWER}",
        *(["lora.enable_lora=True", f"lora.lora_rank={case.rank}"] if case.rank else []),
    ]
    if case.job == "dpo":
        keys += [f"per_device_batch_size={case.batch}", f"dpo.max_prompt_length={case.prompt}"]
    else:
        rewards = rows.with_name("rewards.py")
        rewards.write_text("def length(completions): return [len(x) for x in completions]\n")
        keys += [
            *(f"batch_size={case.batch}", f"rl.num_generations={GROUP}", "stop_tokens=[]"),
            *(f"max_prefill_predict_length={case.prompt}", f"rl.grpo_beta={case.beta}"),
            *("decode_sampling_temperature=1", "decode_sampling_top_k=0"),  # TRL's defaults.
            *(f"reward_functions_path={rewards}", "reward_functions=length"),
        ]
    module = f"maxtext.trainers.post_train.{case.job}.train_{case.job}"
    return pace([when for when, _ in train_step.launch(sys.executable, keys, module).steps])


def trl(python: str, case: Case, model: str, rows: Path) -> float:
    """Runs TRL's trainer on the same rows, and returns its pace."""
    request = {"model": model, "file": str(rows), "answers": GROUP, "tokens": ANSWER}
    request |= {name: x for name, x in case._asdict().items() if name != "prompt"}
    command = [python, str(measure.HERE / "post_training_peer.py"), json.dumps(request)]
    done = subprocess.run(command, env=measure.torch_environment(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"TRL failed (see --torch):\n{done.stderr[-2000:]}")
    return pace(json.loads(done.stdout.splitlines()[-1])["ends"])


def compare(options: argparse.Namespace, case: Case) -> dict[str, float]:
    """Returns each trainer's median pace. They take turns, each with a whole run."""
    with tempfile.TemporaryDirectory() as folder:
        write_rows(rows := Path(folder, "rows.jsonl"), case, options.model)
        turns = [
            (ours(case, options.model, rows), trl(options.torch, case, options.model, rows))
            for _ in range(options.rounds)
        ]
    return dict(zip(["ours", "TRL"], map(statistics.median, zip(*turns, strict=True)), strict=True))


def threads(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Times a block of equal threads, and as many tokens in sequence, each with one token after.

    The prompt ends with the outlines, and each thread runs to its share of the limit. The token
    after the block makes the joined threads be prefilled, as any further text would.
    """
    keys = f"load_parameters_path={options.model}", "parallel_threads=True"
    setup, results = Setup.for_weights(loader.load(keys).config), {}
    assert setup.tokenizer
    outlines = "".join(f"<Outline>{n + 1}: part {n + 1}</Outline>\n" for n in range(THREADS))
    text = f"Work out each part, and add them up.\n<Parallel>\n<Outlines>\n{outlines}</Outlines>"
    prompt = setup.tokenizer.encode_start(text)
    with devices.on_mesh(setup.config) as mesh:
        decoder = generation.decoder_of_stored_weights(setup, mesh)
        weights = decoder.prepare(setup.load_parameters(decoder.model, mesh), donate=True)

        def seconds(syntax: Syntax | None, limit: int) -> float:
            started, request = time.perf_counter(), Request(prompt, limit)
            capacity = Capacity.for_requests([Request(prompt, limit + 2)], 1).with_threads(THREADS)
            make = functools.partial(Engine, decoder, weights, capacity)
            engine = with_threads(make, Drawing(), syntax)
            (answer,) = engine.generate([request])
            assert len(answer.blocks) == bool(syntax) and limit - len(answer.tokens) < 2 * THREADS
            engine.generate([Request([*prompt, *answer.tokens], 1)])
            return time.perf_counter() - started

        for length in THREAD_LENGTHS:
            timers = {
                "ours": functools.partial(seconds, Syntax(setup.tokenizer), THREADS * length),
                "in sequence": functools.partial(seconds, None, THREADS * length),
            }
            results[f"{THREADS} threads of {length}"] = measure.race(timers, options.rounds)
    return results


def main() -> None:
    parser = measure.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--model", default=measure.DEFAULT_MODEL)
    options = parser.parse_args()
    measure.describe_machine()
    results = {name: compare(options, case) for name, case in CASES.items() if options.only in name}
    results |= threads(options) if options.only in "threads" else {}
    rows = []
    for name, seconds in results.items():
        own, (peer, theirs) = seconds["ours"], list(seconds.items())[1]
        rows.append(
            {"Case": name, "Ours": f"{own:.2f} s", peer: f"{theirs:.2f} s ({theirs / own:.2f}x)"}
        )
    measure.print_table(rows)
    measure.write_json(options.json, results)


if __name__ == "__main__":
    main()
