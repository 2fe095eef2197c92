"""QLoRA beside plain LoRA on a real model: the memory, the time of a step, and the loss."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import jax

from benchmarks import measure, train_step
from maxtext.configs import loader
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.model import validated_model

CASES = {
    "LoRA, float32": [],
    "LoRA, bfloat16": ["weight_dtype=bfloat16"],
    "int8": ["lora.lora_weight_qtype=int8"],
    "nf4, tiles of 64": ["lora.lora_weight_qtype=nf4", "lora.lora_tile_size=64"],
}
_KEYS = (
    *("lora.enable_lora=True", "lora.lora_rank=16", "learning_rate=1e-3", "dtype=float32"),
    *("per_device_batch_size=1", "max_target_length=512", "remat_policy=full"),
    *("eval_at_ends=True", "eval_steps=4", "enable_checkpointing=False", "run_name=benchmark"),
    "jax_cache_dir=",  # Compiling takes memory too, so every case compiles.
)


def run(options: argparse.Namespace, keys: list[str], folder: str) -> dict[str, str]:
    """Trains in a process of its own, and returns a row of the table."""
    metrics = Path(tempfile.mkdtemp(dir=folder), "metrics.jsonl")
    arguments = [
        *(f"load_parameters_path={options.model}", f"steps={options.steps}", *_KEYS, *keys),
        *(f"train_files={options.train_files}", f"eval_files={options.eval_files}"),
        *(f"metrics_file={metrics}", f"data_cache_dir={folder}/cache"),
    ]
    before = measure.children_cpu_seconds()
    launched = train_step.launch(sys.executable, arguments)
    records = map(json.loads, metrics.read_text().splitlines())
    wholes = (x for x in records if "eval/step_time_seconds" not in x)  # Not of single batches.
    losses = [x["eval/avg_loss"] for x in wholes if "eval/avg_loss" in x]
    return {
        "Weights": f"{_weight_bytes(arguments) / 1e6:.0f} MB",
        "Peak memory": f"{launched.peak_bytes / 1e9:.2f} GB",
        "Step": f"{statistics.median(seconds for _, seconds in launched.steps[1:]):.2f} s",
        "CPU time of the run": f"{measure.children_cpu_seconds() - before:.0f} s",
        "Held-out loss before": f"{losses[0]:.3f}",
        "After": f"{losses[-1]:.3f}",
    }


def _weight_bytes(arguments: list[str]) -> int:
    config = loader.load(arguments).config
    with devices.on_mesh(config) as mesh:
        leaves = jax.tree.leaves(validated_model(config).abstract_params(mesh))
    return sum(x.size * x.dtype.itemsize for x in leaves)


def main() -> None:
    parser = measure.parser(__doc__, shared=["only", "json"])
    parser.add_argument("--train-files", default="{python_library}/a*.py", help="text to train on")
    parser.add_argument("--eval-files", default="{python_library}/d*.py", help="held-out text")
    parser.add_argument("--model", default=measure.DEFAULT_MODEL)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    measure.describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            {"Base": name} | run(options, keys, folder)
            for name, keys in CASES.items()
            if options.only in name
        ]
    measure.print_table(rows)
    measure.write_json(options.json, rows)


if __name__ == "__main__":
    main()
