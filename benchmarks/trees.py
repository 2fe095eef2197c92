"""A tree beside its paths as separate rows, and the memory of one tree of 40,960 tokens."""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import measure, train_step

PREFIX, BRANCH, BRANCHES = 3072, 128, 8
LONG, QWEN3_VOCABULARY = 40_960, 151_936


def tree(prefix: int, branch: int, vocabulary: int) -> dict[str, list[int]]:
    """Returns a row of random tokens: a prefix, and BRANCHES branches from its end."""
    parents = np.arange(prefix + BRANCHES * branch) - 1
    parents[prefix::branch] = prefix - 1
    tokens = np.random.default_rng(0).integers(vocabulary, size=len(parents))
    return {"tokens": tokens.tolist(), "parents": parents.tolist()}


def train(rows: list[dict[str, list[int]]], steps: int, **model: int) -> tuple[float, int]:
    """Returns the seconds of one step on all of the rows, and the process's peak bytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        arguments = [
            *train_step.keys(len(rows), len(rows[0]["tokens"]), **model),
            *("dataset_type=files", f"train_files={folder}/rows.jsonl", f"num_epoch={steps}"),
            *(f"data_cache_dir={folder}/cache", "enable_checkpointing=False", "dtype=float32"),
        ]
        run = train_step.launch(sys.executable, arguments, train_step.SFT)
    return statistics.median(taken for _, taken in run.steps[-3:]), run.peak_bytes


def main() -> None:
    options = measure.parser(__doc__, shared=["only"]).parse_args()
    measure.describe_machine()
    if options.only in "memory":
        model = {"width": 64, "mlp": 256, "layers": 2, "heads": 1, "vocab": QWEN3_VOCABULARY}
        taken, peak = train([tree(LONG // 5, LONG // 10, QWEN3_VOCABULARY)], 1, **model)
        print(f"One tree of {LONG:,} tokens: {taken:.0f} s a step, in {peak / 1e9:.2f} GB at most")
    if options.only in "paths":
        whole = tree(PREFIX, BRANCH, train_step.SMALL["vocab"])
        tokens, starts = whole["tokens"], range(PREFIX, len(whole["tokens"]), BRANCH)
        paths = [{"tokens": tokens[:PREFIX] + tokens[at : at + BRANCH]} for at in starts]
        merged, separate = (train(rows, 4, **train_step.SMALL)[0] for rows in ([whole], paths))
        print(
            f"{PREFIX:,} shared tokens and {BRANCHES} branches of {BRANCH}: {merged:.2f} s a step "
            f"as a tree, {separate:.2f} s as separate rows ({separate / merged:.1f}x)"
        )


if __name__ == "__main__":
    main()
