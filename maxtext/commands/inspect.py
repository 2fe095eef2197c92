"""`maxtext inspect`: shows what a job's data looks like as rows."""

import jax
from rich.console import Console

from maxtext.commands import inspection
from maxtext.commands.prepare import corpora
from maxtext.jobs.builders import devices
from maxtext.jobs.corpus import PREPARE_TIMEOUT_SECONDS
from maxtext.jobs.definition import Invocation


def inspect(invocation: Invocation) -> None:
    """Prints each source's sizes, a histogram of its lengths, and its first row."""
    console = Console(highlight=False, markup=False, soft_wrap=True)
    found = corpora(invocation)
    devices.connect(invocation.config)
    for corpus in found:
        batch_size = invocation.job.nominal_batch_size(
            corpus.config, corpus.split, jax.device_count()
        )
        for source, rows in corpus.open(PREPARE_TIMEOUT_SECONDS):
            title = f"{corpus.split}: {source.name} ({len(source.files)} files)"
            console.print(title, style="bold")
            for section in inspection.describe(rows, batch_size, corpus.setup.tokenizer):
                console.print(section)
