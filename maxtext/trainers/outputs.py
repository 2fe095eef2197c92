"""Opens what a run reports to. Only process 0 writes."""

import contextlib
import functools
import importlib.util
import os
import uuid
from collections.abc import Iterator

import jax

from maxtext.configs import training
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.reporting import console, environment, journal, trackers
from maxtext.reporting.background import Background
from maxtext.reporting.reporter import Reporter, StepSize
from maxtext.runtime import hardware
from maxtext.trainers.job import Job


@contextlib.contextmanager
def reporter(job: Job, steps: range) -> Iterator[Reporter]:
    c, mesh, is_leader = job.config, job.mesh, jax.process_index() == 0
    name, folder = training.run_name(c), training.run_folder(c)
    if c.enable_wandb and not importlib.util.find_spec("wandb"):
        raise UserError(
            "enable_wandb needs the `wandb` extra: run `pip install '.[wandb]'` in the project's "
            "folder"
        )
    earlier = journal.read(folder) if is_leader else []
    facts = {
        "run_id": earlier[0].facts.get("run_id", name) if earlier else uuid.uuid4().hex[:12],
        "command": c.invocation.command,
        "working_folder": os.getcwd(),
        "config": training.recorded(c),
        "parameters": job.model.parameter_count,
        "versions": environment.versions(),
        "devices": environment.devices() | {"mesh": dict(mesh.shape)},
    }
    asked = _metrics_file(c) if is_leader else []
    opened = asked + _trackers(job, str(facts["run_id"])) if is_leader else []
    writers = [_json_lines(f"{folder}/{journal.FILE}", name)] if is_leader else []
    size = StepSize(
        tflops=job.tflops / mesh.size,
        tokens=job.batch_size * c.max_target_length / mesh.size,
        devices=mesh.size,
        peak_tflops=hardware.peak_tflops(mesh.devices.flat[0]),
    )
    with contextlib.ExitStack() as cleanup:
        for tracker in *opened, *writers:
            cleanup.callback(tracker.close)
        kept = journal.Journal(writers, earlier, steps.start, c.invocation.began)
        cleanup.enter_context(kept.recording(facts))
        result = Reporter(
            opened,
            eval_batch_trackers=asked,
            journal=kept,
            size=size,
            steps=steps.stop,
            flush_period=c.log_period,
            line_period=c.log_period if console.on_terminal() else 1,
            goodput_seconds=c.goodput_upload_interval_seconds if c.monitor_goodput else 0,
            show_progress=cleanup.enter_context(console.progress_bar("Training")),
        )
        if c.enable_goodput_recording or c.monitor_goodput:
            cleanup.callback(result.goodput)
        yield result


def _json_lines(path: str, run_name: str, in_pieces: bool = True) -> Background:
    return Background(path, functools.partial(trackers.JsonLines, path, run_name, in_pieces))


def _metrics_file(c: Config) -> list[Background]:
    path = c.metrics_file and storage.absolute(c.metrics_file)
    if path in ("", f"{training.run_folder(c)}/{trackers.METRICS}"):
        return []
    storage.require_writable(os.path.dirname(path), "metrics_file")
    if storage.is_folder(path):
        raise UserError(f"metrics_file={path} is a folder; name a file")
    return [_json_lines(path, training.run_name(c), in_pieces=False)]


def _trackers(job: Job, run_id: str) -> list[Background]:
    c = job.config
    name, folder = training.run_name(c), training.run_folder(c)
    opened = [_json_lines(f"{folder}/{trackers.METRICS}", name)]
    if c.enable_tensorboard:
        texts = c.public() | {
            "num_model_parameters": job.model.parameter_count,
            "libtpu_init_args": os.environ.get("LIBTPU_INIT_ARGS", ""),
        }
        events = functools.partial(trackers.TensorBoard, f"{folder}/tensorboard/{name}", texts)
        opened.append(Background("TensorBoard", events))
    if c.enable_wandb:
        names = c.wandb_project_name, c.wandb_run_name or name, run_id
        service = functools.partial(trackers.WeightsAndBiases, folder, *names, c.public())
        opened.append(Background("Weights & Biases", service, timeout_seconds=0))
    return opened
