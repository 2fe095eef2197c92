"""Renders HTML pages. Every value is escaped, and a page may run only its own script."""

import base64
import datetime
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2

from maxtext.io import storage

_HERE = Path(__file__).parent


def write(path: str, template: str, **values: Any) -> None:
    """Renders one of this folder's Jinja templates with the values, and writes it to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": _duration, "moment": _moment, "count": _count}
    environment.filters["words"] = _words
    script = (_HERE / "page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template).render(script=script, digest=digest, **values)
    storage.write(path, page.encode(errors="replace"))


def _words(name: str) -> list[str]:
    """Splits a name or a path after each "_" and "/", where a line may break."""
    return re.split(r"(?<=[_/])", name)


def _duration(seconds: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _moment(time: float) -> str:
    return datetime.datetime.fromtimestamp(time, datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _count(number: float) -> str:
    for unit, size in ("T", 1e12), ("B", 1e9), ("M", 1e6):
        if number >= size:
            return f"{number / size:.3g} {unit}"
    return f"{number:,.0f}"
