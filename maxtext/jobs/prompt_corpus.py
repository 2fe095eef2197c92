"""The prompts that the data keys name, for `maxtext rl`."""

import functools
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from maxtext.configs import data_keys, namespace, post_training_keys
from maxtext.data.conversations import questions
from maxtext.data.datasets import prompts
from maxtext.data.sources import Source
from maxtext.data.text.as_transformers import AsTransformers
from maxtext.errors import UserError, shorten
from maxtext.io import storage, user_code
from maxtext.jobs.corpus import Corpus
from maxtext.jobs.item_corpus import ItemCorpus

_TAGS = "reasoning_start_token", "reasoning_end_token", "solution_start_token", "solution_end_token"
_MAXTEXTS_TEMPLATE = "maxtext/examples/chat_templates/gsm8k_rl.json"
log = logging.getLogger(__name__)


class Prompts(ItemCorpus):
    """One epoch of prompts. `PromptOrder` repeats them."""

    cache_keys = (
        *Corpus.cache_keys,
        *post_training_keys.Reinforcing.model_fields,
        *(*_TAGS, "max_prefill_predict_length", "use_chat_template", "system_prompt"),
    )

    @property
    def epochs(self) -> int:
        return 1

    def recipe(self, source: Source) -> prompts.PromptRecipe:
        c, tags = self.config, {name: getattr(self.config, name) for name in _TAGS}
        try:
            template = questions.Template.of_fields(self._template_fields, tags)
        except ValueError as error:
            raise UserError(f"data_template_path={c.data_template_path}: {error}") from None
        file = self._processor_file
        # A processor is given every key, and might read any that says what the data is.
        read = file and [
            file.checksum,
            self._template_fields,
            *map(c.public().get, self.cache_keys),
        ]
        return prompts.PromptRecipe(
            *self._recipe_arguments(source),
            columns=getattr(c, f"{self._files_split}_data_columns"),
            vocab_size=c.vocab_size,
            length=c.max_prefill_predict_length,
            template=template,
            asks_always=data_keys.takes_questions(c),
            use_chat_template=c.use_chat_template,
            system_prompt=c.system_prompt,
            processor=self._processor() if file else None,
            processor_digest=json.dumps(read) if file else "",
        )

    def decode(self, source: Source, document: np.ndarray, number: int) -> prompts.Prompt:
        return prompts.from_document(source.files, document)

    @functools.cached_property
    def _template_fields(self) -> Any:
        if not (path := self.config.data_template_path):
            return questions.DEFAULT_FIELDS
        if path.endswith(_MAXTEXTS_TEMPLATE) and not os.path.exists(path):
            log.warning(f"MaxText's {path} is not here, so questions are asked in our own words")
            return questions.DEFAULT_FIELDS
        try:
            return json.loads(storage.read(storage.absolute(path)))
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"data_template_path: {path} cannot be read as JSON: {error}") from None

    @functools.cached_property
    def _processor_file(self) -> user_code.UserCode | None:
        path = self.config.dataset_processor_path
        return user_code.load("dataset_processor_path", path) if path else None

    def _processor(self) -> prompts.Processor:
        """Returns the user's `process_data`, with all of MaxText's arguments but the row."""
        assert self._processor_file
        c, function = self.config, self._processor_file.function("process_data")
        tokenizer = self.setup.tokenizer and AsTransformers(self.setup.tokenizer)
        given = (
            data_keys.questions_name(c, self._files_split),
            tokenizer,
            self._template_fields,
            namespace.of(c),
        )

        def process(row: dict[str, Any]) -> Mapping[str, Any]:
            try:
                made = function(*given, row)
            except user_code.FAILURES as error:
                raise ValueError(f"process_data raised {user_code.describe(error)}") from None
            if not (isinstance(made, Mapping) and isinstance(made.get("prompts"), str)):
                raise ValueError(f'process_data must give "prompts" as text, not {shorten(made)}')
            return made

        return process
