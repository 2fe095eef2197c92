"""Lets the processes of a job exchange small values without JAX, and so without its devices."""

import selectors
from collections.abc import Callable
from typing import Any

from maxtext.errors import RunError
from maxtext.runtime.connection import Connection
from maxtext.runtime.launchers import Place


class Peers:
    """This process's connections to the other processes of its job.

    Attributes:
      index: of this process.
      count: of all processes.
      variables: what a child of this process needs, beyond its environment, to meet theirs.
    """

    def __init__(
        self, place: Place, address: str, connections: dict[int, Connection], seconds: float
    ) -> None:
        """`connections` are the rendezvous's. A process may take `seconds` to answer."""
        self.index, self.count = place.index, place.count
        self.variables = {"JAX_COORDINATOR_ADDRESS": address} if connections else {}
        self._connections, self._seconds = connections, seconds

    def combine(self, own: Any, function: Callable[[list[Any]], Any]) -> Any:
        """Gathers each process's value in process 0, applies `function`, and broadcasts the result.

        All processes must call it. The values and the result are JSON data of under 64 KB. Raises
        RunError if a process has gone, or does not answer.
        """
        if self.index:
            self._connections[0].send(value=own)
            return self._receive(0)
        result = function([own, *map(self._receive, range(1, self.count))])
        for connection in self._connections.values():
            connection.send(value=result)
        return result

    def close(self) -> None:
        """Closes the connections."""
        for connection in self._connections.values():
            connection.close()

    def _receive(self, rank: int) -> Any:
        with selectors.DefaultSelector() as selector:
            selector.register(self._connections[rank], selectors.EVENT_READ)
            while selector.select(self._seconds):
                if (messages := self._connections[rank].receive()) is None:
                    raise RunError(f"process {rank} has gone; see its own output")
                if messages:
                    return messages[0]["value"]
        raise RunError(f"process {rank} has not answered for {self._seconds:g} s")
