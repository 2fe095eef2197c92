"""Reads a unit of files piece by piece, and notices when it has changed or cannot be reached."""

import itertools
import logging
import threading
from collections.abc import Generator, Sequence, Sized
from typing import NamedTuple

from maxtext.data.cache.recipe import Recipe, item_size
from maxtext.data.readers.stream import open_stream
from maxtext.data.streaming import order
from maxtext.errors import UserError
from maxtext.io import storage

PAUSES = (1, 2, 4, 8, 15)  # In seconds, before each further attempt to read.
log = logging.getLogger(__name__)


class Closed(Exception):
    """The run has ended, so the work on its next window is given up."""


class Text(NamedTuple):
    """A piece before it is tokenised: its documents, with None for an empty one."""

    documents: list[Sized | None]
    files: list[storage.File]  # Those that it was read from.
    is_last: bool


class UnitReader:
    """Reads one unit's pieces. Its file stays open, so the next piece costs only its own length."""

    def __init__(
        self, recipe: Recipe, files: Sequence[storage.File], closed: threading.Event
    ) -> None:
        self._recipe, self._files, self._closed = recipe, files, closed
        self._file = files[0]  # The one that is being read.
        self._pieces, self._next = self._read(), 0

    def piece(self, number: int) -> Text:
        """Returns a piece after any that was asked for before. Those between are only read.

        Raises:
          UserError: for a bad record; or a file that has changed, or stays out of reach.
        """
        for pause in *PAUSES, None:
            try:
                return self._checked_piece(number)
            except (Closed, MemoryError):
                raise
            except UserError as error:
                if not isinstance(error.__context__, OSError):  # A bad record stays bad.
                    raise
                said = str(error)
            except Exception as error:  # The clients' errors share no base class.
                # Their own text is left out, as it may quote a request with its token.
                cause = getattr(error, "strerror", None) or type(error).__name__
                said = f"{self._file.path} cannot be read: {cause}"
            if pause is None:
                break
            log.warning(f"{said}; trying again in {pause} s")
            self.close()
            self._pieces, self._next = self._read(), 0
            if self._closed.wait(pause):
                raise Closed
        raise UserError(
            f"{said}. It was tried {len(PAUSES) + 1} times; the same command goes on from here"
        )

    def close(self) -> None:
        """Closes the file."""
        self._pieces.close()

    def _checked_piece(self, number: int) -> Text:
        try:
            text = next(itertools.islice(self._pieces, number - self._next, None), None)
        except UserError:  # A file that is being rewritten may also look damaged.
            self._require_unchanged(self._file)
            raise
        self._next = number + 1
        for file in text.files if text else self._files:
            self._require_unchanged(file)
        if text is None:
            raise UserError(
                f"{self._file.path} has become shorter; put the old file back, or set "
                "restart_data=True"
            )
        return text

    def _require_unchanged(self, file: storage.File) -> None:
        self._file = file
        try:
            is_unchanged = file.is_unchanged()
        except UserError as error:  # Its bucket is out of reach.
            raise OSError(None, str(error)) from None
        if not is_unchanged:
            raise UserError(
                f"{file.path} has changed since the run began. Put the old file back, with its "
                "modification time, or set stream_changed_files=True to go on in the new one"
            )

    def _read(self) -> Generator[Text, None, None]:
        """Yields the pieces. One is closed by the next document, so it knows if it is the last."""
        documents: list[Sized | None] = []
        files, size = list[storage.File](), 0
        for file in self._files:
            self._file = file
            files.append(file)
            with open_stream(file) as stream:
                for document in self._recipe.read(stream):
                    if size >= order.PIECE_SIZE:
                        yield Text(documents, files, is_last=False)
                        if self._closed.is_set():
                            raise Closed
                        documents, files, size = [], [file], 0
                    documents.append(document)
                    size += item_size(document)
        yield Text(documents, files, is_last=True)
