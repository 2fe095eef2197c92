"""The checks that run `maxtext train` on real text: saving and resuming, and the MFU."""

import contextlib
import json
import os
import re
import statistics
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from maxtext.commands.doctor.children import Children
from maxtext.commands.doctor.findings import Finding, Status, verdict
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.runtime.hardware import GIB

# The demo's text, which is Python's own library, in packed rows.
_COMMON = [
    *("demo.yml", "max_documents=40", "sample_after_training=False", "enable_tensorboard=False"),
    "sharding_tolerance=1000000",  # The models are not made to divide among any number of devices.
]
_STEPS, _SAVED_STEP = 12, 6
_GPU_TOLERANCE = 0.01  # Without deterministic=True, a GPU adds some sums in no fixed order.
# The least memory of a device; then the width, the layers and the rows on a device.
_MODELS = [
    (45 * GIB, 2048, 16, 4),
    (26 * GIB, 2048, 16, 1),
    (13 * GIB, 1024, 16, 2),
    (0, 512, 8, 1),
]
_UNTIMED_STEPS = 2


def check_resuming(
    children: Children, devices: Mapping[str, Any], base_output_directory: str
) -> list[Finding]:
    """Trains a small model, saves it halfway, and makes the second half again from that save."""
    keys = [
        *("base_num_query_heads=2", "base_num_kv_heads=1", "head_dim=64", "scan_layers=True"),
        *("per_device_batch_size=2", "gradient_accumulation_steps=2"),
        *(f"steps={_STEPS}", f"checkpoint_period={_SAVED_STEP}"),
        "save_checkpoint_on_completion=False",
        f"dtype={'float32' if devices['platform'] == 'cpu' else 'bfloat16'}",
    ]
    with _run_folder(children, base_output_directory) as (folder, is_shared):
        keys += [f"base_output_directory={folder}", f"enable_checkpointing={is_shared}"]
        found, first, _ = _train(children, "training", keys)
        if found:
            return found
        found = children.share([_learned(first)] if first else [])
        if not is_shared:
            cause = "the processes share no folder; name one as base_output_directory"
            return [*found, Finding("resuming", Status.SKIPPED, cause)]
        failure, second, _ = _train(children, "resuming", keys)
    tolerance = _GPU_TOLERANCE if devices["platform"] == "gpu" else 0
    return found + (
        failure or children.share([_resumed(first, second, tolerance)] if first else [])
    )


def check_utilisation(
    children: Children, devices: Mapping[str, Any], matmul_tflops: float | None
) -> list[Finding]:
    """Trains a Llama that suits the device's memory, and returns its share of the peak."""
    keys = [*utilisation_keys(devices), "enable_checkpointing=False"]
    with _run_folder(children, "") as (folder, _):
        failure, records, log = _train(children, "MFU", [*keys, f"base_output_directory={folder}"])
    if failure:
        return failure
    return children.share([_utilisation(records, log, keys, matmul_tflops)] if records else [])


def utilisation_keys(devices: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the model and the batch whose MFU is measured on such devices."""
    if devices["platform"] == "cpu":
        width, layers, rows = 512, 4, 2
        own = ["max_target_length=512", "vocab_size=8192", "steps=5"]
    else:
        memory = devices["memory_bytes"] or 0
        _, width, layers, rows = next(model for model in _MODELS if memory >= model[0])
        own = ["max_target_length=4096", "vocab_size=32768", "steps=12", "dtype=bfloat16"]
        own += ["remat_policy=minimal", "scan_layers=True"]
    return [
        *(f"base_emb_dim={width}", f"base_mlp_dim={width * 7 // 2}", "head_dim=128"),
        *(f"base_num_query_heads={width // 128}", f"base_num_kv_heads={width // 256}"),
        *(f"base_num_decoder_layers={layers}", f"per_device_batch_size={rows}"),
        *("learning_rate=0.0001", *own),
    ]


def _train(
    children: Children, name: str, keys: list[str]
) -> tuple[list[Finding], list[dict[str, Any]], str]:
    """Returns any failure, each step's metrics, and the log. Only process 0 has the last two."""
    path = children.scratch / f"{name}.jsonl"
    path.write_text("")
    own = f"metrics_file={path}", f"data_cache_dir={children.scratch}/data", "run_name=doctor"
    failure, log = children.train(name, [*_COMMON, *keys, *own])
    return failure, [] if failure else list(map(json.loads, path.read_text().splitlines())), log


@contextlib.contextmanager
def _run_folder(children: Children, given: str) -> Iterator[tuple[str, bool]]:
    """Yields a new folder, and whether all processes see it. It is removed afterwards.

    If none is given, it lies in the temporary folder, or else in the current one.
    """
    peers, name = children.peers, f"maxtext_doctor_{uuid.uuid4().hex[:8]}"
    parents = [given] if given else [tempfile.gettempdir(), os.getcwd()]
    folders = peers.combine([f"{parent}/{name}" for parent in parents], lambda each: each[0])
    try:
        for folder in folders:
            if peers.index == 0:
                with contextlib.suppress(OSError, UserError):  # It then counts as not shared.
                    storage.write(f"{folder}/marker", b"")
            peers.combine(None, len)  # The others look only once it is written.
            if peers.combine(storage.exists(f"{folder}/marker"), all):
                yield folder, True
                return
        yield folders[0], False
    finally:
        for folder in folders:
            if peers.index == 0 and storage.exists(folder):
                storage.remove_folder(folder)


def _losses(records: list[dict[str, Any]]) -> dict[int, float]:
    return {int(record["step"]): record["learning/loss"] for record in records}


def _learned(records: list[dict[str, Any]]) -> Finding:
    losses = list(_losses(records).values())
    detail = f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
    return Finding("training", verdict(losses[-1] < 0.9 * losses[0]), detail, {"losses": losses})


def _resumed(
    first: list[dict[str, Any]], second: list[dict[str, Any]], tolerance: float
) -> Finding:
    unbroken, resumed = _losses(first), _losses(second)
    if list(resumed) != list(range(_SAVED_STEP + 1, _STEPS)):
        detail = f"after a save of step {_SAVED_STEP}, it made steps {list(resumed)}"
        return Finding("resuming", Status.WRONG, detail)
    error = max(abs(loss / unbroken[step] - 1) for step, loss in resumed.items())
    alike = f"differ by up to {error:.1e}" if error else "are the same, bit for bit"
    detail = f"the {len(resumed)} losses after a save and a restart {alike}"
    return Finding("resuming", verdict(error <= tolerance), detail, {"error": error})


def _utilisation(
    records: list[dict[str, Any]], log: str, keys: list[str], matmul_tflops: float | None
) -> Finding:
    def median(name: str) -> float:
        return statistics.median(record[f"perf/{name}"] for record in records[_UNTIMED_STEPS:])

    def logged(pattern: str) -> str:
        return match[1] if (match := re.search(pattern, log)) else "unknown"

    tflops, is_published = median("per_device_tflops_per_sec"), "perf/mfu" in records[0]
    mfu = median("mfu") if is_published else matmul_tflops and tflops / matmul_tflops
    figures: dict[str, Any] = {
        "mfu": mfu,
        "peak": "published" if is_published else "measured",
        "tflops": tflops,
        "seconds": median("step_time_seconds"),
        "tokens_per_second": median("per_device_tokens_per_sec"),
        "parameters": logged(r"number parameters: (\S+ billion)"),
        "attention": logged(r"; attention: (\w+)"),
        "keys": keys,
    }
    detail = (
        "{tflops:.3g} TFLOP/s and {tokens_per_second:,.0f} tokens/s on each device, with "
        "{parameters} parameters and attention by {attention}"
    ).format(**figures)
    if mfu:
        detail = f"{mfu:.1%} of the {figures['peak']} peak: {detail}"
    return Finding("MFU", Status.OK, detail, figures)
