"""Where a chat's messages come from: a terminal with line editing and a history, or a pipe."""

import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from maxtext.errors import UserError, describe
from maxtext.reporting import model_text

QUOTES = '"""'
HISTORY_VARIABLE = "MAXTEXT_CHAT_HISTORY"
_HISTORY_VERSION, _HISTORY_ENTRIES = 1, 1000
_PROMPT, _PROMPT_IN_QUOTES = ">>> ", "... "
_OPENS_QUOTES = re.compile(rf"\s*(/[a-z]+ +(?:system +)?)?{QUOTES}")
_NOT_TEXT = "[\0\ud800-\udfff]"  # Bytes that were not UTF-8 are read as surrogates.


def say(words: str) -> None:
    """Prints the chat's own words, on standard error. They may quote a file or a template."""
    words = model_text.harmless(words)
    is_styled = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    is_styled = is_styled and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{words}\x1b[0m" if is_styled else words, file=sys.stderr, flush=True)


class Keyboard:
    """Reads messages from standard input, without line editing or a history.

    Attributes:
      is_interactive: somebody is typing.
    """

    def __init__(self) -> None:
        self.is_interactive = bool(sys.stdin and sys.stdin.isatty())
        if isinstance(sys.stdin, io.TextIOWrapper):  # One bad byte must not end the chat.
            sys.stdin.reconfigure(errors="surrogateescape")

    def read(self) -> str:
        """Returns the next entry: one line, or all the lines between two QUOTES, with the QUOTES.

        Raises:
          EOFError: at the end of the input.
          UserError: for an entry that is not text, or is not closed.
        """
        lines = [self._line(_PROMPT).removeprefix("\ufeff")]
        if opening := _OPENS_QUOTES.match(lines[0]):
            is_closed = QUOTES in lines[0][opening.end() :]
            while not is_closed:
                try:
                    lines.append(self._line(_PROMPT_IN_QUOTES))
                except EOFError:
                    raise UserError(f"the input ended before the closing {QUOTES}") from None
                is_closed = lines[-1].rstrip().endswith(QUOTES)
        entry = "\n".join(lines)
        if re.search(_NOT_TEXT, entry):
            raise UserError("this line is not valid text, and was not sent; give it as UTF-8")
        self._remember(entry)
        return entry

    def _line(self, prompt: str) -> str:
        if self.is_interactive:
            print(prompt, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline() if sys.stdin else ""):
            raise EOFError
        return line.removesuffix("\n").removesuffix("\r")

    def _remember(self, entry: str) -> None:
        """Adds an entry to the history. The plain reader has none, so it does nothing."""


class EditingKeyboard(Keyboard):
    """Reads a terminal through readline, and keeps the history in a file for later chats."""

    def __init__(self) -> None:
        import readline  # Importing it is what gives `input` its line editing.

        super().__init__()
        self._readline, self._path, self._last = readline, history_path(), ""
        readline.set_auto_history(False)
        if "libedit" not in (readline.__doc__ or ""):  # So lines that are pasted are one message.
            readline.parse_and_bind("set enable-bracketed-paste on")
        with self._using_the_file():
            for entry in _load_history(self._path) if self._path else []:
                readline.add_history(entry)
                self._last = entry

    def _line(self, prompt: str) -> str:
        return input(prompt)

    def _remember(self, entry: str) -> None:
        if not entry.strip() or entry.startswith(" ") or entry == self._last:  # As shells do.
            return
        self._readline.add_history(entry)
        self._last = entry
        if self._path:
            with self._using_the_file():
                _append_to_history(self._path, entry)

    @contextlib.contextmanager
    def _using_the_file(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = describe(error) if isinstance(error, OSError) else error
            say(f"What you type is not kept for later sittings ({cause})")
            self._path = None


def open_keyboard() -> Keyboard:
    """Returns a reader with line editing if there is a terminal, and else the plain one.

    Standard output must be a terminal too, because readline draws the line there.
    """
    if sys.stdin and sys.stdin.isatty() and sys.stdout.isatty():
        try:
            return EditingKeyboard()
        except ImportError:
            say("This Python has no readline, so there is no line editing, and no history")
    return Keyboard()


def unquoted(text: str) -> str:
    """Returns what is between QUOTES, without the line ends next to them; or else the text."""
    bare = text.strip()
    if len(bare) < 2 * len(QUOTES) or not (bare.startswith(QUOTES) and bare.endswith(QUOTES)):
        return text
    return bare[len(QUOTES) : -len(QUOTES)].removeprefix("\n").removesuffix("\n")


def history_path() -> Path | None:
    """Returns the file of what was typed, or None if none is wanted."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    path = os.environ.get(HISTORY_VARIABLE, f"{state}/maxtext/chat_history.jsonl")
    return Path(os.path.expanduser(path)) if path else None


def _load_history(path: Path) -> list[str]:
    """Returns the newest entries, and from time to time drops the others from the file."""
    header, *lines = (path.read_bytes() if path.exists() else b"").splitlines() or [_header()]
    if header.strip() != _header().strip():
        raise ValueError(f"{path} is not a history of version {_HISTORY_VERSION}")
    if len(lines) > 2 * _HISTORY_ENTRIES:
        path.write_bytes(_header() + b"".join(x + b"\n" for x in lines[-_HISTORY_ENTRIES:]))
    entries = []
    for line in lines[-_HISTORY_ENTRIES:]:
        with contextlib.suppress(ValueError, RecursionError):  # A full disk may have torn one.
            entries.append(json.loads(line))
    return [x for x in entries if isinstance(x, str) and not re.search(_NOT_TEXT, x)]


def _append_to_history(path: Path, entry: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write((b"" if file.tell() else _header()) + json.dumps(entry).encode() + b"\n")


def _header() -> bytes:
    return json.dumps({"format_version": _HISTORY_VERSION}).encode() + b"\n"
