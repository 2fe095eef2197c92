"""usage: maxtext cache [list] [data_cache_dir=FOLDER]
       maxtext cache remove NAME [NAME ...] [data_cache_dir=FOLDER]

Lists the token caches with their sizes and sources, or removes those that are named. A NAME is one
from the list, or any other start of a cache's name that has four characters or more. A cache that
is in use is never removed. One that is needed later is made again.

FOLDER is local or in a bucket, and is ~/.cache/maxtext/data unless it is given.

Example:
  maxtext cache
"""

import os
import time
from collections.abc import Sequence

from maxtext.cli import options
from maxtext.data.cache import catalog
from maxtext.errors import UserError, describe, shorten
from maxtext.io import storage

_SHOWN_CHARACTERS, _LEAST_CHARACTERS = 8, 4  # Of a name.
_COLUMNS = "NAME", "SIZE", "STATE", "LAST USED", "HOLDS", "TOKENIZER", "SOURCE"


def main(arguments: Sequence[str]) -> None:
    """Runs the command."""
    if options.asks_for_help(arguments):
        print(__doc__)
        return
    default = os.environ.get("M_DATA_CACHE_DIR", "")
    given, words = options.split(arguments, {"data_cache_dir": default})
    root = catalog.root_folder(given["data_cache_dir"])
    if given["data_cache_dir"] and not (storage.is_remote(root) or storage.is_folder(root)):
        raise UserError(f"data_cache_dir: there is no folder {root}")
    if words == ["remove"]:
        raise UserError("name the caches to remove, as `maxtext cache` lists them")
    if words[:1] == ["remove"]:
        _remove(root, words[1:])
    elif words in ([], ["list"]):
        _list(root)
    else:
        raise UserError(
            f"`maxtext cache` does not take {shorten(' '.join(words))}; give nothing to list the "
            "caches, or `remove NAME`, and data_cache_dir=FOLDER if they lie elsewhere"
        )


def _list(root: str) -> None:
    if not (entries := catalog.entries(root)):
        print(f"There is no token cache in {root}")
        return
    length = _SHOWN_CHARACTERS
    while len({entry.name[:length] for entry in entries}) < len(entries):
        length += 1
    rows = [_COLUMNS, *((entry.name[:length], *_cells(entry)) for entry in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    total = _size(sum(entry.size for entry in entries))
    print(f"\n{len(entries):,} in {root}, {total} in all. `maxtext cache remove NAME` removes one")
    if not all(entry.about for entry in entries):
        print("? is not recorded, as by earlier releases. The next use of that cache records it")


def _cells(entry: catalog.Entry) -> list[str]:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_use or 0))
    used = "in use" if entry.is_in_use else used if entry.last_use else "?"
    said = (own.content, own.tokenizer, own.source) if (own := entry.about) else "???"
    printable = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in text) for text in said)
    return [_size(entry.size), entry.state, used, *printable]


def _size(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"


def _remove(root: str, words: Sequence[str]) -> None:
    names, kept = catalog.names(root), []
    named = {entry.name: entry for entry in [_named(root, names, word) for word in words]}
    for name, entry in named.items():
        try:
            catalog.remove(entry.folder)
        except (UserError, OSError) as error:
            cause = describe(error) if isinstance(error, OSError) else error
            kept.append(f"{name[:_SHOWN_CHARACTERS]} was not removed: {cause}")
        else:
            is_left = storage.children(entry.folder) and not catalog.entry(entry.folder)
            rest = ", but for files that are not a cache's" if is_left else ""
            print(f"Removed {entry.folder} ({_size(entry.size)}){rest}")
    if kept:
        raise UserError("\n".join(kept))


def _named(root: str, names: Sequence[str], word: str) -> catalog.Entry:
    """Returns the one cache that a word names: by the start of its name, or by its whole path."""
    start = word.removeprefix(f"{root}/").rstrip("/")
    if len(start) < _LEAST_CHARACTERS:
        raise UserError(f"{word!r} is too short for a cache's name; take one from `maxtext cache`")
    folders = (f"{root}/{name}" for name in names if name.startswith(start))
    found = list(filter(None, map(catalog.entry, folders)))
    if len(found) > 1:
        choices = ", ".join(entry.name for entry in found)
        raise UserError(f"{word} starts the names of several caches: {choices}; give more of it")
    if not found:
        raise UserError(
            f"there is no token cache {shorten(word, 200)} in {root}, so nothing was removed; "
            "`maxtext cache` lists them, and data_cache_dir=FOLDER looks elsewhere"
        )
    return found[0]
