"""Logs a summary of a fine-tuning run's data, steps and memory, before anything is compiled."""

import logging

from maxtext.configs.run_folder import run_folder, run_name
from maxtext.configs.schema import Config
from maxtext.data.datasets.example_summary import ExampleSummary
from maxtext.jobs.builders import room
from maxtext.models import params
from maxtext.run.job import Job

log = logging.getLogger(__name__)


def describe_examples(c: Config, summary: ExampleSummary) -> None:
    """Logs the layout of the training examples, and what becomes of them."""
    layouts = [f"{name} ({count:,})" for name, count in summary.layouts.items()]
    if layouts:  # The caches of earlier releases do not say.
        log.info("Layout: %s", ", ".join(layouts))
    share = summary.trained_tokens / summary.tokens
    log.info(
        f"Examples: {summary.examples:,}, with {summary.tokens:,} tokens, of which "
        f"{summary.trained_tokens:,} ({share:.0%}) are trained on"
    )
    if not summary.lost_tokens:
        log.info(f"Cut: nothing. The longest example has {summary.longest:,} tokens")
        return
    fates = [f"{summary.cut:,} example(s) lose their end"] if summary.cut else []
    if summary.lost_tokens > summary.cut_tokens:
        cause = "as no answer starts within it" if c.use_truncation else "as use_truncation=False"
        whole = summary.lost_tokens - summary.cut_tokens
        fates.append(f"examples with {whole:,} tokens are skipped whole, {cause}")
    log.warning(
        f"Cut: {summary.lost_tokens:,} tokens, by max_target_length={c.max_target_length}: "
        f"{'; '.join(fates)}. The longest has {summary.longest:,} tokens"
    )


def warn_of_random_weights(c: Config) -> None:
    """Warns if there is no model to fine-tune."""
    if not (c.load_parameters_path or c.load_full_state_path):
        log.warning("load_parameters_path is not set, so a new run starts from random weights")


def describe_run(c: Config, job: Job, batch: str) -> None:
    """Logs the run's folder, its steps and its memory. `batch` says what a step takes."""
    log.info("Run: %s, in %s", run_name(c), run_folder(c))
    _describe_steps(c, job, batch)
    at_most = "" if job.loader.has_one_shape else "with the longest rows, "
    log.info("Memory: %s%s", at_most, room.describe(c, job))


def _describe_steps(c: Config, job: Job, batch: str) -> None:
    loader, steps, total = job.loader, job.step.steps, job.model.parameter_count
    in_an_epoch = loader.rows.count / c.num_epoch / loader.batch_size
    epochs = min(steps / in_an_epoch, c.num_epoch)
    weights = params.flatten(job.model.weights)
    paths = weights if job.step.trained is None else job.step.trained
    trained = sum(weights[path].parameter_count for path in paths)
    log.info(
        f"Steps: {steps:,} of {batch}, for {epochs:.3g} "
        f"epoch(s), at learning_rate={c.learning_rate:g}. They train {trained:,} parameters"
        + (f" ({trained / total:.2%})" if trained < total else "")
    )
