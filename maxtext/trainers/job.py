"""What every training job does with its model, objective and rows."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import jax
from jax.sharding import Mesh

from maxtext import storage
from maxtext.checkpoints.record import Record
from maxtext.configs import data, training
from maxtext.configs.data import Split
from maxtext.configs.schema import Config
from maxtext.data.loader import Loader, abstract_batch
from maxtext.errors import RunError, Stopped, UserError
from maxtext.models.model import Model
from maxtext.parallel import cluster, hardware
from maxtext.reporting import console
from maxtext.reporting.reporter import Reporter
from maxtext.trainers import devices, hooks, pretrained
from maxtext.trainers.generate import Request
from maxtext.trainers.inputs import Inputs
from maxtext.trainers.start import Start, find_start, set_aside
from maxtext.training import loop
from maxtext.training.objectives import Objective
from maxtext.training.pulse import Pulse
from maxtext.training.step import State, abstract_state, initial_state, make_step

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    mesh: Mesh
    model: Model
    objective: Objective
    inputs: Inputs

    def run(self) -> None:
        """All that can be refused is refused before anything is compiled."""
        config = self.config
        devices.check_sharding(config, self.model.abstract_params(self.mesh), self.mesh)
        splits: list[Split] = ["train", "eval"] if config.eval_interval > 0 else ["train"]
        if config.eval_files and "eval" not in splits:
            log.warning("eval_files is not read, as eval_interval is not positive")
        loaders = {split: self._loader(split) for split in splits}
        if training.total_steps(config) < 0:
            if (count := loaders["train"].batches_left(0)) >= 2**31:
                raise UserError("steps=-1 follows the data, which has no end here; set steps")
            log.info("num_epoch=%d takes %d steps", config.num_epoch, count)
            config = config.model_copy(update={"steps": int(count)})
        with _holding(training.run_folder(config)):
            dataclasses.replace(self, config=config)._train(loaders)

    def _train(self, loaders: dict[Split, Loader]) -> None:
        config, abstract = self.config, self.abstract_state()
        folder = training.run_folder(config)
        loader, identity = loaders["train"], self.inputs.identity(loaders["train"].rows)
        load = functools.partial(pretrained.load_parameters, config, self.model, self.mesh)
        start = find_start(config, abstract, identity, loader.batch_size, load)
        if not (steps := self._steps_left(start, loader)):
            return
        storage.require_writable(folder, "base_output_directory")
        set_aside(config, start.unusable)

        pulse = Pulse(config.checkpoint_period_seconds)
        with ExitStack() as listening, ExitStack() as cleanup:  # Until the last save is written.
            attached = self._hooks(loaders, identity, start, steps, cleanup)
            batches = cleanup.enter_context(closing(loader.batches(start.rows, len(steps))))
            step = self.lower(abstract)
            with ThreadPoolExecutor(1) as compiler:  # The weights are made meanwhile.
                compiling, state = compiler.submit(step.compile), self._state(start, abstract)
            listening.enter_context(pulse.hearing_signals())
            last, signal = loop.train(state, compiling.result(), batches, steps, attached, pulse)
        if signal:
            fate = "saved; the same command goes on" if config.enable_checkpointing else "not saved"
            raise Stopped(signal, f"step {last} is {fate}")
        if steps.stop < training.total_steps(config):
            log.warning("The data ran out after step %d; raise num_epoch to go on", steps[-1])
        log.info("Finished at step %d. The run is in %s", steps[-1], folder)

    def abstract_state(self) -> State:
        params = self.model.abstract_params(self.mesh)
        return abstract_state(training.step_config(self.config, self.mesh), params)

    def lower(self, abstract: State) -> jax.stages.Lowered:
        c = self.config
        batch = abstract_batch(self.batch_size("train"), c.max_target_length, self.mesh, c.use_sft)
        step = make_step(training.step_config(c, self.mesh), self.objective, abstract)
        return step.lower(abstract, batch)

    def batch_size(self, split: Split) -> int:
        return training.batch_size(self.config, split, self.mesh)

    def flops_per_row(self) -> float:
        return self.model.flops_per_row(self.config.max_target_length)

    def _state(self, start: Start, abstract: State) -> State:
        if start.state:
            return start.state
        params = start.params or self.model.initial_params(self.config.init_weights_seed, self.mesh)
        return initial_state(abstract, params)

    def _loader(self, split: Split) -> Loader:
        c, size = self.config, self.batch_size(split)
        return Loader(
            self.inputs.rows(split, size),
            size,
            c.max_target_length,
            self.mesh,
            workers=max(1, c.grain_worker_count),
            requests=c.grain_num_threads if storage.is_remote(data.cache_folder(c)) else 1,
        )

    def _steps_left(self, start: Start, loader: Loader) -> range:
        wanted = training.total_steps(self.config)
        steps = range(start.step, int(min(wanted, start.step + loader.batches_left(start.rows))))
        if start.step >= wanted:
            log.info(
                f"This run is already finished: it has made {start.step} of its {wanted} steps. "
                f"Raise steps (say, steps={2 * start.step}) to go on, or choose another run_name"
            )
        elif not steps:
            log.warning("The data ran out after step %d; raise num_epoch to go on", start.step - 1)
        elif steps.stop < wanted:
            log.warning(
                f"The data will run out after step {steps[-1]}, short of steps={wanted}; "
                "the run will end there, unless you raise num_epoch"
            )
        return steps

    def _hooks(
        self,
        loaders: dict[Split, Loader],
        identity: dict[str, Any],
        start: Start,
        steps: range,
        cleanup: ExitStack,
    ) -> list[loop.Hook]:
        c, loader = self.config, loaders["train"]
        rows_per_device = loader.batch_size / self.mesh.size
        parameters = sum(x.size for x in jax.tree.leaves(self.model.abstract_params(self.mesh)))
        reporter = Reporter(
            hooks.open_trackers(c, parameters),
            steps=steps.stop,
            flush_period=c.log_period,
            tflops=rows_per_device * self.flops_per_row() / 1e12,
            tokens=rows_per_device * c.max_target_length,
            devices=self.mesh.size,
            peak_tflops=hardware.peak_tflops(self.mesh.devices.flat[0]),
            show_progress=cleanup.enter_context(console.progress_bar("Training")),
            line_period=c.log_period if console.on_terminal() else 1,
        )

        def record(step: int) -> Record:
            rows = start.rows + (step + 1 - start.step) * loader.batch_size
            position = int(min(rows, loader.rows.count))
            return Record(training.recorded(c), position, loader.batch_size, identity, start.origin)

        attached = [hooks.reporting(reporter, cleanup)]
        if "eval" in loaders:
            attached.append(hooks.evaluation(c, self.objective, loaders["eval"], reporter))
        if c.profiler:
            attached.append(hooks.profiling(c, steps, cleanup))
        if c.enable_checkpointing:
            attached.append(hooks.saving(c, record, reporter, cleanup))
        if c.sample_after_training and not self.inputs.tokenizer:
            log.warning("sample_after_training prints nothing, as there is no tokenizer")
        elif c.sample_after_training:
            attached.append(
                hooks.sampling(Request(c, self.inputs.tokenizer, start.origin), self.model)
            )
        return attached


def run(config: Config, make_job: Callable[[Config, Mesh], Job]) -> None:
    # What is simply missing is said before any device is touched or any other host awaited.
    data.require_named(config, "train")
    training.run_name(config)
    try:
        with devices.on_mesh(config) as mesh:
            make_job(config, mesh).run()
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise RunError(
            f"out of memory ({str(error).partition(chr(10))[0][:200]}). Lower "
            "per_device_batch_size and raise gradient_accumulation_steps, lower max_target_length, "
            "or set remat_policy=full. `maxtext plan`, with the same arguments, says what takes it"
        ) from None


@contextmanager
def _holding(folder: str) -> Iterator[None]:
    """Process 0 keeps other jobs out. A folder that was made for that, and not used, is removed."""
    with ExitStack() as cleanup:
        if jax.process_index() == 0 and not storage.is_remote(folder):
            is_new = not storage.exists(folder)
            if is_new:
                storage.require_writable(folder, "base_output_directory")
            cleanup.enter_context(storage.exclusive(folder))
            if is_new:
                cleanup.callback(lambda: None if storage.children(folder) else os.rmdir(folder))
        cluster.gather(0)  # No process looks at the checkpoints before then.
        yield
