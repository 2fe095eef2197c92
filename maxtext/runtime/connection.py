"""Messages between the processes of a job: one JSON object on each line."""

import contextlib
import json
import socket
from typing import Any

MAX_MESSAGE_BYTES = 2**16
_SEND_SECONDS = 5


class Connection:
    """A socket to another process of the job, which a selector can wait on."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SEND_SECONDS)
        self._connection, self._buffer = connection, b""

    def fileno(self) -> int:
        """Returns the socket's file descriptor, or -1 once it is closed."""
        return self._connection.fileno()

    def send(self, **message: Any) -> None:
        """Sends the keyword arguments as one message. A failure is ignored."""
        with contextlib.suppress(OSError):  # A peer that has gone shows when reading.
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """Returns the whole messages that have arrived. Call it only when the socket is readable.

        Returns None if the peer has gone, or does not speak this protocol.
        """
        try:
            data = self._connection.recv(MAX_MESSAGE_BYTES)
            *lines, self._buffer = (self._buffer + data).split(b"\n")
            messages = list(map(json.loads, lines))
        except (OSError, ValueError, RecursionError):
            return None
        is_ours = len(self._buffer) < MAX_MESSAGE_BYTES and all(type(m) is dict for m in messages)
        return messages if data and is_ours else None

    def close(self) -> None:
        """Closes the socket."""
        self._connection.close()


def listed(ranks: list[int]) -> str:
    """Returns ranks for a message, as in "process 1, 3". Only the first 32 are named."""
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return f"process {', '.join(map(str, ranks[:32]))}{more}"
