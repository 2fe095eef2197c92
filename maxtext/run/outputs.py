"""Opens the files and trackers that a run reports to. Only process 0 writes."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import uuid
from collections.abc import Iterator
from typing import Any

import jax

from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.parallel.mesh import worth_naming
from maxtext.reporting import console, environment, journal, metric_files, trackers
from maxtext.reporting.background import Background
from maxtext.reporting.reporter import Reporter, StepSize
from maxtext.run.config import RunConfig
from maxtext.run.job import Job
from maxtext.runtime import hardware


@contextlib.contextmanager
def open_reporter(job: Job, config: RunConfig, steps: range) -> Iterator[Reporter]:
    """Yields the reporter of a start that will make these steps, and closes its trackers after."""
    reports, mesh = config.reports, job.mesh
    if reports.wandb and not importlib.util.find_spec("wandb"):
        raise UserError(
            "enable_wandb needs the `wandb` extra: run `pip install '.[wandb]'` in the project's "
            "folder"
        )
    is_leader = jax.process_index() == 0
    earlier = journal.read(config.folder) if is_leader else []
    run_id = earlier[0].facts.get("run_id", config.name) if earlier else uuid.uuid4().hex[:12]
    facts = {
        "run_id": run_id,
        "command": reports.command_line,
        "working_folder": os.getcwd(),
        "config": dict(config.keys),
        "parameters": job.model.parameter_count,
        "versions": environment.versions(),
        "devices": environment.devices() | {"mesh": worth_naming(mesh.shape)},
        "losses": [dataclasses.asdict(loss) for loss in job.objective.losses()],
        "vocabulary": reports.vocabulary,
        "data": _data_digests(job, config),
    }
    metrics_file, all_trackers, journal_writers = [], [], []
    if is_leader:
        if reports.config_text:
            storage.write(f"{config.folder}/config.yml", reports.config_text.encode())
        metrics_file = _metrics_file(config)
        all_trackers = metrics_file + _trackers(job, config, str(run_id), steps.start)
        journal_writers = [_json_lines(f"{config.folder}/{journal.FILE}", config.name)]
    size = StepSize(
        tflops=job.tflops / mesh.size,
        tokens=job.loader.batch_rows * job.loader.length / mesh.size,
        devices=mesh.size,
        peak_tflops=hardware.peak_tflops(mesh.devices.flat[0]),
        length=job.loader.length,
    )
    with contextlib.ExitStack() as cleanup:
        for tracker in *all_trackers, *journal_writers:
            cleanup.callback(tracker.close)
        own_journal = journal.Journal(journal_writers, earlier, steps.start, reports.began)
        cleanup.enter_context(own_journal.recording(facts))
        reporter = Reporter(
            all_trackers,
            eval_batch_trackers=metrics_file,
            journal=own_journal,
            describer=job.objective,
            size=size,
            steps=steps.stop,
            flush_period=reports.log_period,
            line_period=reports.log_period if console.on_terminal() else 1,
            goodput_seconds=reports.goodput_seconds,
            show_progress=cleanup.enter_context(console.progress_bar("Training")),
        )
        if reports.final_goodput:
            cleanup.callback(reporter.goodput)
        yield reporter


def _data_digests(job: Job, config: RunConfig) -> dict[str, Any]:
    """Returns the digest of each split's tokens, or None for data that has none."""
    loaders = {"train": job.loader}
    if config.evaluation:
        loaders["eval"] = config.evaluation.loader
    return {split: loader.rows.identity().get("tokens") for split, loader in loaders.items()}


def _json_lines(path: str, run_name: str, in_pieces: bool = True) -> Background:
    return Background(path, functools.partial(trackers.JsonLines, path, run_name, in_pieces))


def _metrics_file(config: RunConfig) -> list[Background]:
    """Returns the tracker of the user's own metrics file, if there is one."""
    path = config.reports.metrics_file and storage.absolute(config.reports.metrics_file)
    if path in ("", f"{config.folder}/{trackers.METRICS}"):
        return []
    storage.require_writable(os.path.dirname(path), "metrics_file")
    if storage.is_folder(path):
        raise UserError(f"metrics_file={path} is a folder; name a file")
    return [_json_lines(path, config.name, in_pieces=False)]


def _trackers(job: Job, config: RunConfig, run_id: str, first_step: int) -> list[Background]:
    name, folder, keys = config.name, config.folder, dict(config.keys)
    opened = [_json_lines(f"{folder}/{trackers.METRICS}", name)]
    if config.reports.metric_files:
        path, period = f"{folder}/{metric_files.FOLDER}", config.reports.log_period
        files = functools.partial(metric_files.MetricFiles, path, name, period, first_step)
        opened.append(Background(path, files))
    if config.reports.tensorboard:
        texts = keys | {
            "num_model_parameters": job.model.parameter_count,
            "libtpu_init_args": os.environ.get("LIBTPU_INIT_ARGS", ""),
        }
        events = functools.partial(trackers.TensorBoard, f"{folder}/tensorboard/{name}", texts)
        opened.append(Background("TensorBoard", events))
    if wandb := config.reports.wandb:
        names = wandb.project, wandb.run_name, run_id
        service = functools.partial(trackers.WeightsAndBiases, folder, *names, keys)
        opened.append(Background("Weights & Biases", service, timeout_seconds=0))
    return opened
