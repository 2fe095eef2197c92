"""`maxtext prepare`: tokenises a job's data ahead of time."""

import logging
import math

from maxtext.configs import data_keys
from maxtext.jobs.corpus import Corpus
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.reporting import console

log = logging.getLogger(__name__)


def prepare(invocation: Invocation) -> None:
    """Fills the token cache of each split, however long that takes, and checks all of it."""
    checked = set[str]()  # Under eval_fraction both splits have the same caches.
    for corpus in corpora(invocation):
        for source, rows in corpus.open(timeout_seconds=math.inf):
            if rows.cache.folder in checked:
                continue
            checked.add(rows.cache.folder)
            with console.progress(f"Checking the cache of {source.name}") as show:
                for cache in filter(None, (rows.cache, rows.index)):
                    cache.verify(show)
            log.info("Ready in %s", rows.cache.folder)


def corpora(invocation: Invocation) -> list[Corpus]:
    """Returns the job's training files, and its evaluation files if it names any."""
    setup = Setup(invocation.config)
    if setup.config.offline_data_dir:
        log.warning("offline_data_dir is not read: this is the data that its rows are made from")
    invocation.job.choose_sizes(setup)
    return [invocation.job.corpus(setup, split) for split in data_keys.named_splits(setup.config)]
