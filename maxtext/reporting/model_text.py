"""Prints a model's text, without control characters that a terminal would act on."""

import re
import sys

import jax

_CONTROL_CHARACTERS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def harmless(text: str) -> str:
    """Returns the text with no control character but tabs and line feeds."""
    return re.sub(_CONTROL_CHARACTERS, "\ufffd", text.replace("\r", ""))


def write(piece: str) -> None:
    """Prints a piece at once, in process 0. A file or a pipe gets it as it is."""
    if piece and jax.process_index() == 0:
        print(harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
