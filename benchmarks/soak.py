"""Kills random ranks of a job at random moments, and compares its losses with an unbroken run's."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

JOB = [
    *("demo.yml", "base_emb_dim=32", "base_mlp_dim=64", "base_num_decoder_layers=1"),
    *("max_target_length=32", "per_device_batch_size=2", "max_documents=20", "dropout_rate=0.1"),
    *("checkpoint_period=5", "max_num_checkpoints_to_keep=2", "sample_after_training=False"),
    "learning_rate_schedule_steps=100000",
]


def start(folder: Path, name: str, processes: int, steps: int, restarts: int) -> subprocess.Popen:
    """Launches the job on so many processes, with its log and metrics in the folder."""
    command = [sys.executable, "-m", "maxtext", "launch", f"--processes={processes}"]
    command += [f"--restarts={restarts}", "train", *JOB, f"steps={steps}", f"run_name={name}"]
    command += [f"base_output_directory={folder}", f"metrics_file={folder}/{name}.jsonl"]
    if not restarts:  # Nothing will resume from it.
        command.append(f"checkpoint_period={steps}")
    with open(folder / f"{name}.log", "a") as log:
        return subprocess.Popen(command, stderr=log)


def children(launcher: subprocess.Popen) -> list[int]:
    """Returns the ids of the launcher's processes."""
    listed = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
    return list(map(int, listed.split()))


def losses(path: Path) -> list[tuple[int, float]]:
    """Returns the step and the loss of each line of a metrics file."""
    records = map(json.loads, path.read_text().splitlines())
    return [(int(record["step"]), record["learning/loss"]) for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="soak_"))
    rng, metrics = random.Random(options.seed), folder / "killed.jsonl"
    print(f"The logs are in {folder}", flush=True)
    metrics.touch()
    launcher = start(folder, "killed", options.processes, 100_000, options.kills)

    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            if launcher.poll() is not None:
                sys.exit(f"The job ended by itself, with status {launcher.returncode}")
            time.sleep(0.02)

    def has_grown(size: int) -> None:
        wait_until(lambda: metrics.stat().st_size > size)

    gone: set[int] = set()
    early, start_up = 0, 3.0
    for _ in range(options.kills):
        wait_until(lambda: len(set(children(launcher)) - gone) == options.processes)
        ranks, started, size = children(launcher), time.monotonic(), metrics.stat().st_size
        if rng.random() < 0.3:  # While importing, connecting, restoring or compiling.
            time.sleep(rng.uniform(0, start_up))
            early += metrics.stat().st_size == size
        else:  # While stepping, saving or pruning.
            has_grown(size)
            start_up = time.monotonic() - started
            time.sleep(rng.uniform(0, 2))
        os.kill(rng.choice(ranks), signal.SIGKILL)
        gone.update(ranks)
    wait_until(lambda: len(set(children(launcher)) - gone) == options.processes)
    has_grown(metrics.stat().st_size)
    launcher.terminate()
    launcher.wait()

    killed = losses(metrics)
    steps = max(killed)[0] + 1
    start(folder, "unbroken", options.processes, steps, 0).wait()
    unbroken = dict(losses(folder / "unbroken.jsonl"))
    absent = unbroken.keys() - dict(killed).keys()
    wrong = [step for step, loss in killed if loss != unbroken[step]]
    print(
        f"{options.kills} kills, {early} of them before a first step; {steps} steps, and "
        f"{len(killed) - steps} made again; {len(absent)} missing, {len(wrong)} with another loss"
    )
    sys.exit(bool(absent or wrong))


if __name__ == "__main__":
    main()
