"""Writes metrics to JSON Lines files, TensorBoard and Weights & Biases."""

import abc
import contextlib
import json
import logging
import os
import socket
import time
from collections.abc import Mapping
from typing import Any

from maxtext.data.readers.tf_example import frame, message_class
from maxtext.io import storage

METRICS = "metrics.jsonl"  # In every run's folder.
# The part of TensorBoard's event format that we write.
_EVENT_SCHEMA = """
name: "event.proto" syntax: "proto2"
message_type { name: "Plugin" field { name: "plugin_name" number: 1 type: TYPE_STRING } }
message_type { name: "Metadata" field { name: "plugin_data" number: 1 type_name: "Plugin" } }
message_type { name: "Tensor"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "string_val" number: 8 label: 3 type: TYPE_BYTES } }
message_type { name: "Value"
  field { name: "tag" number: 1 type: TYPE_STRING }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT }
  field { name: "tensor" number: 8 type_name: "Tensor" }
  field { name: "metadata" number: 9 type_name: "Metadata" } }
message_type { name: "Summary" field { name: "value" number: 1 label: 3 type_name: "Value" } }
message_type { name: "Event"
  field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "file_version" number: 3 type: TYPE_STRING }
  field { name: "summary" number: 5 type_name: "Summary" } }
"""
_STRING = 7  # TensorFlow's number for that dtype.
log = logging.getLogger(__name__)


class Tracker(abc.ABC):
    """A destination for metrics."""

    @abc.abstractmethod
    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Records one step's values, by name."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Makes what was recorded visible to readers."""

    def close(self) -> None:
        """Writes whatever is left, and ends the tracker."""
        self.flush()


class JsonLines(Tracker):
    """Appends one JSON object for each step to a file, in the form of MaxText's `metrics_file`.

    A record always starts on a line of its own, whatever a crash or a full disk left before it.
    """

    def __init__(self, path: str, run_name: str, in_pieces: bool) -> None:
        self._path, self._log, self._run_name = path, storage.Log(path, in_pieces), run_name
        starts_new_piece = in_pieces and storage.is_remote(path)
        self._is_mid_line = not starts_new_piece and _ends_mid_line(path)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Appends a line with the values, the step and the run's name: all of it, or nothing."""
        line = ("\n" if self._is_mid_line else "") + json_line(step, values, self._run_name)
        size = _local_size(self._path)
        try:
            self._log.append(line.encode())
        except OSError:
            self._is_mid_line = True
            with contextlib.suppress(OSError):
                os.truncate(self._path, size)  # A full disk may have taken a part of the line.
                self._is_mid_line = _ends_mid_line(self._path)
            raise
        self._is_mid_line = False

    def flush(self) -> None:
        """Uploads the lines, if the file is in a bucket."""
        self._log.flush()


def json_line(step: int, values: Mapping[str, Any], run_name: str) -> str:
    """Returns a record as MaxText writes it, with its line break."""
    return json.dumps({**values, "step": float(step), "run_name": run_name}) + "\n"


def _local_size(path: str) -> int:
    """Returns the size of a regular local file, and 0 for anything else, such as a pipe."""
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _ends_mid_line(path: str) -> bool:
    is_object = storage.is_remote(path) and storage.exists(path)
    size = storage.find(path)[0].size if is_object else _local_size(path)
    return size > 0 and storage.read(path, size - 1) != b"\n"


class TensorBoard(Tracker):
    """Writes a TensorBoard event file, which starts with `texts` as text summaries.

    tensorboardX is not used: it takes half a second to import, and brings its own bucket clients.
    """

    def __init__(self, folder: str, texts: Mapping[str, object]) -> None:
        self._event = message_class(_EVENT_SCHEMA, "Event")
        storage.require_writable(folder, "base_output_directory")
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._log = storage.Log(f"{folder}/{name}", in_pieces=True)
        self._append(file_version="brain.Event:2")
        for tag, text in texts.items():
            value = {
                "tag": f"{tag}/text_summary",
                "tensor": {"dtype": _STRING, "string_val": [str(text).encode(errors="replace")]},
                "metadata": {"plugin_data": {"plugin_name": "text"}},
            }
            self._append(summary={"value": [value]})

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Appends an event with each value as a scalar."""
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._append(step=step, summary={"value": scalars})

    def flush(self) -> None:
        """Uploads the events, if the file is in a bucket."""
        self._log.flush()

    def _append(self, **fields: Any) -> None:
        self._log.append(frame(self._event(wall_time=time.time(), **fields).SerializeToString()))


class WeightsAndBiases(Tracker):
    """Logs to Weights & Biases. All starts of a run have one id, so a resume continues it."""

    def __init__(
        self, folder: str, project: str, name: str, run_id: str, config: dict[str, object]
    ) -> None:
        import wandb

        # Its metadata would hold the command line, and with it any token.
        settings = wandb.Settings(x_disable_meta=True, disable_git=True, console="off", silent=True)
        self._run = wandb.init(
            project=project,
            name=name,
            id=run_id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR") or (None if storage.is_remote(folder) else folder),
            config=config,
            settings=settings,
        )
        log.info("Weights & Biases: %s", self._run.url or f"offline, in {self._run.dir}")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Logs the values at this step. The service has no step -1, so that one goes with 0."""
        if step < 0:
            values = {f"before_training/{name}": value for name, value in values.items()}
        self._run.log(dict(values), step=max(0, step))

    def flush(self) -> None:
        """Does nothing, as the client uploads by itself."""

    def close(self) -> None:
        """Waits for the client's uploads, and marks the run as finished."""
        self._run.finish()
