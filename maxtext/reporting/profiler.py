"""An XProf trace of a few steps."""

import logging
import tempfile

import jax

from maxtext.io import storage

log = logging.getLogger(__name__)


class Profiler:
    """Traces a range of steps, and writes the trace into a folder."""

    def __init__(self, folder: str, steps: range) -> None:
        self._folder, self._steps = folder, steps
        self._scratch: tempfile.TemporaryDirectory | None = None

    def before_step(self, step: int) -> None:
        """Starts the trace before the range's first step, and ends it after its last."""
        if step == self._steps.start:
            # Written locally and copied, so that a bucket is reached through `storage` alone.
            self._scratch = tempfile.TemporaryDirectory()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            jax.profiler.start_trace(self._scratch.name, profiler_options=options)
        elif step == self._steps.stop:
            self.close()

    def close(self) -> None:
        """Ends the trace, if one is running, and writes it."""
        if self._scratch is None:
            return
        scratch, self._scratch = self._scratch, None
        with scratch as root:
            jax.profiler.stop_trace()
            for file in storage.find(root):
                storage.write(self._folder + file.path.removeprefix(root), storage.read(file.path))
        log.info("Wrote a profile; open it with `xprof --logdir %s`", self._folder)
