"""A whole training step beside PyTorch's and MaxText's, then the time from launch to first step."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax

from benchmarks import measure
from maxtext.configs import loader
from maxtext.jobs.builders import devices
from maxtext.jobs.definition import JobDefinition
from maxtext.jobs.pretrain import Pretraining
from maxtext.jobs.setup import Setup
from maxtext.runtime import hardware

MODEL = {"width": 512, "mlp": 1408, "layers": 4, "heads": 8, "vocab": 8192}
SMALL = {"width": 256, "mlp": 1024, "layers": 4, "heads": 4, "vocab": 2048}
SHAPES = [(4, 512), (1, 2048), (1, 8192)]
SFT = "maxtext.trainers.post_train.sft.train_sft"
MAXTEXT_LIMIT = 2048  # Its attention on a CPU is dense.


def keys(
    rows: int, length: int, width: int, mlp: int, layers: int, heads: int, vocab: int
) -> list[str]:
    """Returns the keys of a run of this shape on synthetic data."""
    return [
        *(f"per_device_batch_size={rows}", f"max_target_length={length}", f"vocab_size={vocab}"),
        *(f"base_emb_dim={width}", f"base_mlp_dim={mlp}", f"base_num_decoder_layers={layers}"),
        *(f"base_num_query_heads={heads}", f"base_num_kv_heads={heads}"),
        *(f"head_dim={width // heads}", "dataset_type=synthetic", "run_name=benchmark"),
    ]


def our_step(
    arguments: Sequence[str], definition: type[JobDefinition] = Pretraining
) -> tuple[measure.Timer, float]:
    """Returns a timer, and the FLOPs of a step."""
    config = loader.load([*arguments, "jax_cache_dir="]).config
    with devices.on_mesh(config) as mesh:
        job = definition().make_job(Setup(config), mesh)
        (batch,), abstract = job.loader.batches(0, 1), job.abstract_state()
        step = job.lower(abstract).compile()
        state = job.initial_state(abstract, job.model.initial_params(0, mesh))
        frozen = {name: own.model.initial_params(1, mesh) for name, own in job.frozen.items()}

    def run() -> object:
        nonlocal state
        state, metrics = step(state, batch, frozen)
        return jax.device_get(metrics)

    return measure.timer(run), job.tflops * 1e12


class Launched(NamedTuple):
    """What a trainer's process did."""

    steps: list[tuple[float, float]]  # When each step's line came, and the seconds that it gives.
    peak_bytes: int  # Resident, up to its last line.


def launch(
    python: str, arguments: Sequence[str], module: str = "maxtext.trainers.pre_train.train"
) -> Launched:
    """Runs a trainer to its end."""
    ours = python == sys.executable
    quiet = {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu", "NO_GCE_CHECK": "true"}
    local = [] if ours else ["skip_jax_distributed_system=True", "attention=dot_product"]
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-m", module, *arguments, *local]
        started, steps, lines, peak_bytes = time.perf_counter(), [], [], 0
        with subprocess.Popen(
            [*command, f"base_output_directory={folder}"],
            env=os.environ if ours else measure.peer_environment() | quiet,
            cwd=None if ours else folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            for line in process.stdout or []:
                lines.append(line)
                peak_bytes = max(peak_bytes, measure.peak_bytes(process))
                if match := re.search(r"completed step: \d+,.*? seconds: ([\d.]+)", line):
                    steps.append((time.perf_counter() - started, float(match[1])))
    if process.returncode:
        sys.exit(f"{python} failed:\n{''.join(lines[-20:])}")
    return Launched(steps, peak_bytes)


def pace(steps: Sequence[tuple[float, float]]) -> float:
    """Returns the seconds from one step's line to the next, after the first three."""
    return (steps[-1][0] - steps[2][0]) / (len(steps) - 3)


def start_up(maxtext: str, rounds: int) -> None:
    """Prints the time from launch to the first step, and what the loop adds to a step."""
    arguments, rows = [*keys(4, 128, **SMALL), "steps=1"], []
    for name, python in {"ours": sys.executable, "MaxText": maxtext}.items():
        times = []
        for _ in range(rounds if python else 0):
            with tempfile.TemporaryDirectory() as cache:
                runs = [launch(python, [*arguments, f"jax_cache_dir={cache}"]) for _ in range(2)]
            times.append([run.steps[0][0] for run in runs])
        if times:
            cold, cached = map(statistics.median, zip(*times, strict=True))
            rows.append(
                {"Launch to first step": name, "Cold": f"{cold:.1f} s", "Cached": f"{cached:.1f} s"}
            )
    measure.print_table(rows)
    steps, _ = launch(
        sys.executable, [*arguments, "steps=40", "save_checkpoint_on_start=False", "jax_cache_dir="]
    )
    inside = statistics.mean(seconds for _, seconds in steps[3:])
    print(f"The loop adds {pace(steps) / inside - 1:.1%} to this model's step of {inside:.3f} s.")


def utilisation(rounds: int) -> None:
    """Prints the MFU of a Llama of a billion parameters, over all of the accelerators."""
    model = {"width": 2048, "mlp": 7168, "layers": 16, "heads": 16, "vocab": 32_000}
    rows, device = [], jax.devices()[0]
    for policy in "minimal", "full":
        timer, flops = our_step([*keys(4, 4096, **model), f"remat_policy={policy}"])
        seconds = measure.race({"ours": timer}, rounds)["ours"]
        tflops, peak = flops / seconds / 1e12 / jax.device_count(), hardware.peak_tflops(device)
        row = {"remat_policy": policy, "Step": f"{seconds:.3f} s", "TFLOP/s": f"{tflops:.0f}"}
        rows.append(row | {"MFU": f"{tflops / peak:.1%}" if peak else "-"})
        del timer
    print(f"{jax.device_count()} x {device.device_kind}, 4 rows of 4,096 tokens on each")
    measure.print_table(rows)


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--maxtext", default="", help="an interpreter that has Google's MaxText")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    options, rows, results = parser.parse_args(), [], {}
    if jax.default_backend() != "cpu":
        return utilisation(options.rounds)
    peak = measure.describe_machine()
    torch = measure.TorchPeer(options.torch, "train_step")
    for count, length in SHAPES:
        if options.only not in (name := f"{count} x {length}"):
            continue
        arguments = [*keys(count, length, **MODEL), f"dtype={options.dtype}"]
        timer, flops = our_step(arguments)
        peer = torch.timers(rows=count, length=length, dtype=options.dtype, **MODEL)
        timers = {"ours": timer} | peer
        seconds = measure.race(timers | peak, options.rounds)
        if options.maxtext and length <= MAXTEXT_LIMIT:
            extra = "steps=6", "remat_policy=none", "enable_checkpointing=False", "jax_cache_dir="
            seconds["MaxText"] = pace(launch(options.maxtext, [*arguments, *extra]).steps)
        rows.append({"Rows x length": name} | measure.cells(seconds, flops))
        results[name] = seconds
    measure.print_table(rows)
    measure.write_json(options.json, results)
    if options.only in "start-up":
        start_up(options.maxtext, min(3, options.rounds))


if __name__ == "__main__":
    main()
