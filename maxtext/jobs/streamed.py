"""The training files of stream_data=True, as a data set."""

import functools
import logging
from typing import NoReturn

from maxtext.configs.data_keys import Split
from maxtext.configs.rules import streaming as rules
from maxtext.data.cache import usage
from maxtext.data.cache.team import Team
from maxtext.data.dataset import Dataset
from maxtext.data.datasets.mixture import Mixture
from maxtext.data.sources import Source
from maxtext.data.streaming.listing import Listing
from maxtext.data.streaming.piece_cache import PieceCache
from maxtext.data.streaming.pieces import Pieces, StreamRecipe
from maxtext.data.streaming.rows import StreamedRows
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs import caches
from maxtext.jobs.builders import data
from maxtext.jobs.corpus import Documents, own_place
from maxtext.jobs.setup import Setup
from maxtext.runtime import cluster

log = logging.getLogger(__name__)


def documents(setup: Setup, split: Split) -> Documents:
    """Returns a split's documents. Those of evaluation are never streamed."""
    is_streamed = split == "train" and rules.is_streamed(setup.config)
    return (StreamedDocuments if is_streamed else Documents)(setup, split)


class StreamedDocuments(Documents):
    """Documents that are tokenised while the run trains. It is a `Streamed` data set."""

    def positions(self, position: int) -> dict[StreamedRows, int]:
        """See `Streamed.positions`."""
        mixed = self._rows
        taken = mixed.positions(position) if isinstance(mixed, Mixture) else [position]
        return dict(zip(self._streams, taken, strict=True))

    def open(self, timeout_seconds: float) -> NoReturn:
        raise UserError(
            "stream_data=True tokenises only while a run trains; remove it for this command, where "
            "max_documents=N takes a part of the data"
        )

    @functools.cached_property
    def _rows(self) -> Dataset:
        streams = self._streams
        weights = [own.source.weight for own in streams]
        return Mixture(streams, weights) if len(streams) > 1 else streams[0]

    @functools.cached_property
    def _streams(self) -> list[StreamedRows]:
        self.choose_tokenizer()
        storage.require_writable(data.cache_folder(self.config), "data_cache_dir")
        total = sum(source.weight for source in self._sources)
        return [self._stream(source, source.weight / total) for source in self._sources]

    def _stream(self, source: Source, share: float) -> StreamedRows:
        c, layout = self.config, data.layout(self.config, "train")
        self._note_files(source)
        recipe = StreamRecipe(*self._recipe_arguments(source))
        folder, place = recipe.folder(data.cache_folder(c)), own_place()
        with caches.filling(folder, caches.described(recipe, source), place):
            sharers = _sharers(folder, place)
            limit = c.stream_cache_gb * 1e9 * share
            cache = PieceCache(folder, limit, sharers.index(place.index), len(sharers))
        listing, pieces = Listing(source.name, recipe), Pieces(recipe, cache, c.vocab_size)
        rows = StreamedRows(source, listing, pieces, layout, c.stream_window, c.num_epoch)
        usage.at_end_of_scope(functools.partial(_finish, rows))
        size, units = sum(file.size for file in source.files), len(pieces.units)
        log.info(
            f"train data: streaming {len(source.files):,} file(s) of {size / 1e9:,.2f} GB, in "
            f"{units:,} unit(s), from {source.name}"
        )
        if len(sharers) < place.count:
            log.warning(
                f"Only {len(sharers)} of the {place.count} processes see {folder}, so the others "
                "tokenise the same text again. Give all one data_cache_dir, as in a bucket"
            )
        if layout.shuffle_seed is not None and units < c.stream_window and size > units * 2**24:
            log.warning(
                f"A file is read from front to back, and {source.name} has fewer than "
                f"stream_window={c.stream_window}, so it is only weakly shuffled. Split it into "
                "more files, or shuffle it beforehand"
            )
        return rows


def _sharers(folder: str, place: cluster.Place) -> list[int]:
    """Returns the processes that see the same folder as this one. All must call it."""
    if place.count == 1:
        return [place.index]
    with Team(f"{folder}/preparing", place) as team:
        cluster.barrier()
        members = team.members()
        cluster.barrier()
    return members


def _finish(rows: StreamedRows) -> None:
    rows.close()
    if counts := ", ".join(f"{count:,} {what}" for what, count in rows.counts.items() if count):
        log.info(f"train data: this start read {counts}, from {rows.source.name}")
