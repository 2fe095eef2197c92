"""A step of `maxtext sft` on a real model, beside transformers and PEFT on PyTorch."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import measure, train_step
from maxtext.configs import loader
from maxtext_kernels import cpu

ROWS, LENGTH, RANK = 2, 512, 16
_STEPS = 6


def keys(model: str, rank: int, dtype: str) -> list[str]:
    """Returns the keys of the run. Apart from the dtype, all performance settings are defaults."""
    lora = ["lora.enable_lora=True", f"lora.lora_rank={rank}"] if rank else []
    shape = f"per_device_batch_size={ROWS}", f"max_target_length={LENGTH}"
    return [f"load_parameters_path={model}", *shape, *lora, f"dtype={dtype}", "run_name=benchmark"]


def whole_command(arguments: list[str]) -> train_step.Launched:
    """Runs `maxtext sft` on full rows of random tokens, from loading the model to saving it."""
    vocabulary = loader.load(arguments).config.vocab_size
    rows = np.random.default_rng(0).integers(vocabulary, size=(ROWS * _STEPS, LENGTH)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        path.write_text("".join(json.dumps({"tokens": row}) + "\n" for row in rows))
        data = "dataset_type=files", f"train_files={path}", f"data_cache_dir={folder}/cache"
        return train_step.launch(sys.executable, [*arguments, *data], train_step.SFT)


def compare(
    options: argparse.Namespace, rank: int, dtype: str, peak: dict[str, measure.Timer]
) -> tuple[dict[str, float], dict[str, str]]:
    """Returns the contenders' seconds for one case, and its row of the table."""
    arguments, memory = keys(options.model, rank, dtype), {}
    if not options.no_memory:
        run = whole_command(arguments)
        memory = {"Our memory": f"{run.peak_bytes / 1e9:.2f} GB"}
    timer, flops = train_step.our_step([*arguments, "dataset_type=synthetic"])
    if rank:  # A frozen weight has no gradient, which is one of its three matmuls.
        flops *= 2 / 3
    case = {"model": options.model, "rows": ROWS, "length": LENGTH, "rank": rank, "dtype": dtype}
    with measure.TorchPeer(options.torch, "fine_tuning") as torch:
        timers = {"ours": timer} | torch.timers(**case, compiled=options.compile) | peak
        seconds = measure.race(timers, options.rounds)
    if torch.version and not options.no_memory:
        # Keeping freed memory makes it faster, and larger. Here it gets the better of each.
        with measure.TorchPeer(options.torch, "fine_tuning", GLIBC_TUNABLES="") as plain:
            step = plain.timers(**case, compiled=False)["PyTorch"]
            step(), step()  # The second has the optimizer's state.
        memory["PyTorch's"] = f"{min(torch.peak_bytes, plain.peak_bytes) / 1e9:.2f} GB"
    return seconds, measure.cells(seconds, flops) | memory


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--model", default=measure.DEFAULT_MODEL)
    parser.add_argument("--compile", action="store_true", help="give the peer torch.compile")
    parser.add_argument("--no-memory", action="store_true", help="leave out the whole commands")
    options, peak, rows, results = parser.parse_args(), measure.describe_machine(), [], {}
    for dtype in ["float32", *(["bfloat16"] if cpu.MULTIPLIES_BFLOAT16 else [])]:
        for kind, rank in ("all weights", 0), (f"LoRA of rank {RANK}", RANK):
            if options.only in (name := f"{kind}, {dtype}"):
                results[name], row = compare(options, rank, dtype, peak)
                rows.append({f"{ROWS} x {LENGTH}": name} | row)
    measure.print_table(rows)
    measure.write_json(options.json, results)


if __name__ == "__main__":
    main()
