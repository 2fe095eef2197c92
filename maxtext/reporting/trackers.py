"""Where metrics are kept."""

import json
import socket
import time
from collections.abc import Mapping
from typing import Any, Protocol

from maxtext import storage
from maxtext.data.readers.tf_example import frame, message_class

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


class Tracker(Protocol):
    def write(self, step: int, values: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...


class JsonLines:
    """MaxText's `metrics_file`, but only ever appended to."""

    def __init__(self, path: str, run_name: str) -> None:
        self._log, self._run_name = storage.Log(path), run_name
        for file in storage.find(path) if storage.exists(path) else []:
            if (
                file.size and storage.read(path, file.size - 1) != b"\n"
            ):  # A crash cut its last line.
                self._log.append(b"\n")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        record = {**values, "step": float(step), "run_name": self._run_name}
        self._log.append(json.dumps(record).encode() + b"\n")

    def flush(self) -> None:
        self._log.flush()


class TensorBoard:
    """Written here: tensorboardX takes half a second to import, and brings its own gs:// client."""

    def __init__(self, folder: str, texts: Mapping[str, str]) -> None:
        self._event = message_class(_EVENT_SCHEMA, "Event")
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._log = storage.Log(f"{folder}/{name}")
        self._append(file_version="brain.Event:2")
        for tag, text in texts.items():
            value = {
                "tag": f"{tag}/text_summary",
                "tensor": {"dtype": _STRING, "string_val": [text.encode(errors="replace")]},
                "metadata": {"plugin_data": {"plugin_name": "text"}},
            }
            self._append(summary={"value": [value]})

    def write(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._append(step=step, summary={"value": scalars})

    def flush(self) -> None:
        self._log.flush()

    def _append(self, **fields: Any) -> None:
        self._log.append(frame(self._event(wall_time=time.time(), **fields).SerializeToString()))
