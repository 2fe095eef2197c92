"""Training's rows from stored teacher logits, which hold the tokens too."""

import functools
import logging
from typing import Any

from maxtext.configs import data
from maxtext.configs.data import Split
from maxtext.data.batch import Batch
from maxtext.data.dataset import Dataset
from maxtext.data.datasets.teacher_rows import TeacherRows
from maxtext.trainers.inputs import Inputs

log = logging.getLogger(__name__)


class OfflineInputs(Inputs):
    def rows(self, split: Split, batch_size: int) -> Dataset:
        return self._stored if split == "train" else super().rows(split, batch_size)

    def empty_batch(self) -> Batch:
        return self._stored.pack([], self._config.max_target_length)

    def identity(self, rows: Dataset) -> dict[str, Any]:
        return rows.identity()

    @functools.cached_property
    def _stored(self) -> TeacherRows:
        c, seed = self._config, data.layout(self._config, "train").shuffle_seed
        meanings = self.tokenizer.vocabulary_digest if self.tokenizer else None
        rows = TeacherRows(
            c.offline_data_dir, c.max_target_length, c.vocab_size, meanings, c.num_epoch, seed
        )
        log.info(
            f"train data: {rows.rows_per_pass:,} rows with their top {rows.top_k} logits, from "
            f"{c.offline_data_dir}. No teacher is loaded, and no other training data is read"
        )
        if not rows.manifest:
            log.warning(
                "These files are MaxText's: they name no tokenizer to check, and lack the mass "
                "outside the top k, so both models are normalised over those k tokens"
            )
        return rows
