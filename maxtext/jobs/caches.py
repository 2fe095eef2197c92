"""Opens a job's token caches, and keeps `maxtext cache` from removing them while they are used."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence

import numpy as np

from maxtext.data.cache import about, catalog, prepare, token_cache, tokenizer_cache, usage
from maxtext.data.cache import index as indices
from maxtext.data.cache.recipe import Recipe
from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.datasets import example_index
from maxtext.data.datasets.examples import ExampleRecipe
from maxtext.data.sources import Source
from maxtext.errors import UserError, describe
from maxtext.io import storage
from maxtext.reporting import console
from maxtext.runtime.cluster import Place

_USUAL_LENGTHS = [2**power for power in range(5, 21)]


@dataclasses.dataclass(frozen=True)
class Opened:
    """A token cache, with its index if that was asked for and it has one."""

    cache: TokenCache
    index: TokenCache | None
    hold: usage.Hold

    def entries(self) -> np.ndarray:
        """Returns the index of a cache of examples, as `example_index.read` does."""
        assert self.index
        return example_index.read(self.index)


def open_cache(
    recipe: Recipe,
    source: Source,
    root: str,
    place: Place,
    timeout_seconds: float,
    needs_index: bool,
) -> Opened:
    """Returns the recipe's cache, and first makes what it lacks. Raises `prepare.TooSlow`."""
    folder, said = recipe.folder(root), described(recipe, source)
    if not token_cache.is_complete(folder):  # A finished cache may be read-only.
        storage.require_writable(root, "data_cache_dir")
    with filling(folder, said, place) as hold, console.progress(f"Preparing {source.name}") as show:
        cache = prepare.prepare(recipe, root, place, show, timeout_seconds)
        cache.hold, index = hold, None
        if needs_index:
            index = prepare.prepare_index(recipe, root, place, show, timeout_seconds)
        elif recipe.has_use_for_index:
            index = prepare.stored_index(recipe, root, place)
    return Opened(cache, index, hold)


def described(recipe: Recipe, source: Source) -> about.About:
    """Returns what `maxtext cache` is to show of the recipe's cache."""
    config = recipe.tokenizer and recipe.tokenizer.config
    tokenizer = _tokenizer_name(config.kind, config.path) if config else "none"
    return about.About(recipe.content, source_name([source]), tokenizer)


def stand_in(recipe: ExampleRecipe, root: str) -> ExampleRecipe | None:
    """Returns the recipe of a cache for longer rows, if there is one and this recipe has none.

    The two have the same content if every example there fits the shorter rows.
    """
    if token_cache.is_complete(recipe.folder(root)):
        return None
    longer = (recipe.for_length(own) for own in _USUAL_LENGTHS if own > recipe.config.length)
    return next(
        (r for r in longer if token_cache.is_complete(indices.folder(r.folder(root)))), None
    )


@contextlib.contextmanager
def filling(folder: str, said: about.About, place: Place) -> Iterator[usage.Hold]:
    """Yields a hold on a cache's folder, which outlasts the context unless that fails."""
    try:
        hold = usage.Hold(folder, is_first=place.index == 0)
        try:
            if place.index == 0 or not storage.is_remote(folder):
                about.write(folder, said)
            yield hold
        except Exception:
            hold.release()
            with contextlib.suppress(UserError, OSError):  # Bad data leaves no empty cache behind.
                catalog.remove_if_empty(folder)
            raise
    except OSError as error:
        root = folder.rpartition("/")[0]
        raise UserError(f"data_cache_dir: cannot write to {root}: {describe(error)}") from None


def source_name(sources: Sequence[Source]) -> str:
    """Returns a name for the sources that means the same in any working folder."""
    paths = [file.path for source in sources for file in source.files]
    if len(paths) == 1:
        return paths[0]
    shared = os.path.commonprefix(paths)  # noqa: RUF071
    return f"{shared}* ({len(paths):,} files)"


def _tokenizer_name(kind: str, path: str) -> str:
    if tokenizer_cache.is_trained_tokenizer(path):
        return f"trained, {path.split('/')[-2][:8]}"
    return (storage.absolute(path) if os.path.exists(path) else path) or kind
