"""Whether Muon reaches AdamW's held-out loss on the demo in fewer steps.

Each optimizer gets the same search for its learning rate. Muon's best is then run again with fewer
steps. Those are whole, shorter schedules: midway through a long one the rate has not yet decayed.
"""

import argparse
import contextlib
import functools
import io
import json
import sysconfig
import tempfile
from pathlib import Path

from benchmarks import measure
from maxtext.cli.main import main as maxtext

STEPS, RATE = 250, 0.004  # The demo's own.
OPTIMIZERS = {
    "AdamW": ["opt_type=adamw"],
    # As in MaxText's recipes. The decay is then AdamW's, and so is the size of an update.
    "Muon": ["opt_type=muon", "muon_consistent_rms=0.2", "muon_weight_decay=0.1"],
}
# The demo trains on the library's top folder only.
HELD_OUT = f"{sysconfig.get_path('stdlib')}/*/util*.py"


@functools.cache
def held_out_loss(optimizer: str, rate: float, steps: int, seed: int) -> float:
    """Trains the demo, and returns its held-out loss after the last step."""
    with tempfile.TemporaryDirectory() as folder:
        keys = [
            *OPTIMIZERS[optimizer],
            *(f"learning_rate={rate}", f"steps={steps}"),
            *(f"init_weights_seed={seed}", f"data_shuffle_seed={seed}"),
            *(f"eval_files={HELD_OUT}", f"eval_interval={steps}", f"eval_start_step={steps - 1}"),
            *(f"base_output_directory={folder}", f"metrics_file={folder}/metrics"),
            *("enable_checkpointing=False", "sample_after_training=False"),
        ]
        with contextlib.redirect_stderr(io.StringIO()) as log:
            if maxtext(["train", "demo.yml", *keys]):
                raise SystemExit(log.getvalue())
        records = map(json.loads, Path(folder, "metrics").read_text().splitlines())
        loss = [record["eval/avg_loss"] for record in records if "eval/avg_loss" in record][-1]
    print(f"{optimizer} at {rate:g} for {steps} steps: {loss:.3f}", flush=True)
    return loss


def search(optimizer: str, seed: int) -> dict[float, float]:
    """Returns the loss at rates a factor of 2 apart, of which the best has a worse on each side."""
    losses, best = {}, RATE
    while missing := [rate for rate in (best, best * 2, best / 2) if rate not in losses]:
        losses[missing[0]] = held_out_loss(optimizer, missing[0], STEPS, seed)
        best = min(losses, key=losses.__getitem__)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the shuffle")
    parser.add_argument("--fewer", type=int, nargs="*", default=[125, 175], help="steps for Muon")
    options = parser.parse_args()
    losses = {name: search(name, options.seed) for name in OPTIMIZERS}
    runs = [(name, rate, STEPS) for name in losses for rate in sorted(losses[name])]
    best = min(losses["Muon"], key=losses["Muon"].__getitem__)
    runs += [("Muon", best, steps) for steps in options.fewer]
    rows = [
        {
            "Optimizer": name,
            "Rate": f"{rate:g}",
            "Steps": str(steps),
            "Held-out loss": f"{held_out_loss(name, rate, steps, options.seed):.3f}",
        }
        for name, rate, steps in runs
    ]
    measure.print_table(rows)


if __name__ == "__main__":
    main()
