"""The demo in two processes, by data parallelism and by DiLoCo: its loss, and the bytes sent.

The bytes are all that the loopback device has carried, so nothing else may be using it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import measure

DILOCO = "enable_diloco=True dcn_diloco_parallelism=2 diloco_sync_period=36"
CASES = {
    "Data parallelism": "dcn_data_parallelism=2",
    "DiLoCo": DILOCO,
    "DiLoCo, outer rate 1 without momentum": f"{DILOCO} diloco_outer_lr=1 diloco_outer_momentum=0",
    "Streaming, 3 fragments": f"{DILOCO} enable_streaming_diloco=True num_diloco_fragments=3",
}
SHARED = (
    *("per_device_batch_size=4", "eval_fraction=0.05", "eval_at_ends=True", "eval_steps=40"),
    *("enable_checkpointing=False", "sample_after_training=False", "run_name=run"),
)


def loopback_bytes() -> int:
    """Returns the bytes that the loopback device has sent."""
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def train(keys: list[str]) -> dict[str, str]:
    """Runs the demo, and returns a row of the table."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "maxtext", "launch", "--processes", "2", "train"]
        command += ["demo.yml", *SHARED, *keys, f"base_output_directory={folder}"]
        variables, before = measure.own_environment(), loopback_bytes()
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        sent, last = loopback_bytes() - before, dict[str, float]()
        for line in Path(folder, "run/metrics.jsonl").read_text().splitlines():
            last |= json.loads(line)
    return {
        "Last step's loss": f"{last['learning/loss']:.3f}",
        "Held-out loss": f"{last['eval/avg_loss']:.3f}",
        "Sent": f"{sent / 1e6:,.0f} MB",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=720)
    steps = f"steps={parser.parse_args().steps}"
    measure.print_table(
        [{"": name} | train([*keys.split(), steps]) for name, keys in CASES.items()]
    )


if __name__ == "__main__":
    main()
