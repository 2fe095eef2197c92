"""Makes a user's text fit for a page that will be published: no private path, and no markup."""

import json
import re
from typing import Any
from urllib.parse import urlsplit

import yaml

_SECRET_KEY = "hf_access_token"
_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")  # As the hub makes them.
_URL = re.compile(r"\b[a-z][a-z0-9+.-]*://[^\s\"']+", re.IGNORECASE)
_OUTSIDE = ("/", "~", "../")  # Such a path says more than the layout of a project.
_IN_A_RUN = re.compile(r"[^/]+/(checkpoints|best)(/\d+(/items)?)?$")


def public(value: Any) -> Any:
    """Returns a key's value, with only the last part of each path or URL, and with no secret.

    A path may hold the name of a person or a bucket, and a URL a password or a signature.
    """
    if isinstance(value, dict):
        return {key: public(x) for key, x in value.items() if not str(key).endswith(_SECRET_KEY)}
    if isinstance(value, list | tuple):
        return list(map(public, value))
    if not isinstance(value, str):
        return value
    return _TOKEN.sub("...", ";".join(map(_without_places, value.split(";"))))


def _without_places(text: str) -> str:
    if text.strip().startswith((*_OUTSIDE, "gs://", "s3://")) and "\n" not in text:
        text = _last_part(text.partition("?")[0] if re.search(r"\?.*=", text) else text)
    text = _URL.sub(lambda url: _last_part(urlsplit(re.sub(r"[][]", "", url[0])).path), text)
    return re.sub(r"(?<==)/\S+", lambda path: _last_part(path[0]), text)  # As in a compiler's flag.


def _last_part(path: str) -> str:
    path = path.rstrip("/")
    in_run = _IN_A_RUN.search(path)
    return ".../" + (in_run[0] if in_run else path.rpartition("/")[2])


def code(text: str) -> str:
    """Returns Markdown that shows a text as it is, within a line."""
    text = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
    fence = _fence(text, least=1)
    space = " " * ("`" in text or not text)
    return f"{fence}{space}{text}{space}{fence}"


def yaml_block(values: dict[str, Any]) -> str:
    """Returns Markdown that shows keys as YAML, which a config file can take."""
    # PyYAML would not read these line breaks back, unless it escapes all that is not ASCII.
    has_breaks = re.search("[\x85\u2028\u2029]", json.dumps(values, ensure_ascii=False))
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=not has_breaks, width=100)
    fence = _fence(text, least=3)
    return f"{fence}yaml\n{text}{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
