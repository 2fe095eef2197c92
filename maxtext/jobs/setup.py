"""`Setup` holds a command's config, and opens its tokenizer and stored weights only once.

`setup.config` is replaced as more becomes known: by what the weights and the tokenizer say, by
sizes chosen from the data, and by the values chosen for `auto`. So do not keep an early copy of it.
"""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh

from maxtext.checkpoints import adapt
from maxtext.checkpoints.adapters.stored import StoredAdapter
from maxtext.checkpoints.directory import Saved
from maxtext.checkpoints.source import OrbaxSource, WeightSource, open_weights
from maxtext.checkpoints.tokenizer_copy import TokenizerCopy
from maxtext.configs.schema import Config
from maxtext.configs.teacher import change_student_alone
from maxtext.data.text import bundled
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError
from maxtext.io import hub
from maxtext.jobs import default_tokenizer, tokenizer_choice
from maxtext.jobs.stored_keys import follow_adapter, follow_weights, separate_adapter
from maxtext.models.config import ModelConfig
from maxtext.models.model import Model
from maxtext.models.weights import Tree

_VOCABULARY_MULTIPLE = 64
log = logging.getLogger(__name__)


class Setup:
    """A run's keys, and the files that they name. Each file is opened when it is first asked for.

    Attributes:
      config: Every key as an attribute, such as `setup.config.max_target_length`, with what the
        loaded weights decide. Use `getattr` for a key with a dot in its name.
      may_download: the command will run the model, so what is on the hub may be fetched now.
      resumed_keys: those of the run that is being resumed; empty if there is none.
      resumed_origin: that run's, which says where its first weights were.
      training_files: the paths of the training data that has been opened.
    """

    def __init__(
        self, config: Config, may_download: bool = False, resumed: Saved | None = None
    ) -> None:
        """`resumed` is the checkpoint of the run that is being resumed, if there is one."""
        self._is_resuming = resumed is not None
        self._copy = resumed.tokenizer if resumed else _tokenizer_copy_of_weights(config)
        config = tokenizer_choice.with_recorded_paths(config, self._copy)
        self.resumed_keys = resumed.record.config if resumed else {}
        self.resumed_origin = resumed.record.origin if resumed else {}
        config = follow_weights(config, may_download, self.resumed_keys)
        self.config = follow_adapter(config, self.resumed_keys)
        self.may_download, self.training_files = may_download, set[str]()
        self._make_room_for_tags()

    @classmethod
    def for_weights(cls, config: Config) -> "Setup":
        """Returns the setup of a command that runs stored weights.

        Raises:
          UserError: if there are none, so that this is not mistaken for a lack of their keys.
        """
        setup = cls(config, may_download=True)
        setup.weights.require_present()
        return setup

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer, or None if neither the keys nor the weights name one."""
        return self._opened_tokenizer.tokenizer

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        """The files of a copy of the tokenizer and the chat template, by name."""
        return self._opened_tokenizer.files

    @functools.cached_property
    def _opened_tokenizer(self) -> tokenizer_choice.Opened:
        opened = tokenizer_choice.open_tokenizer(self.config, self._copy, self._is_resuming)
        if opened.tokenizer:
            self._set_tokenizer_keys({"tokenizer_type": opened.tokenizer.config.kind})
        return opened

    def tokenizer_for_text(self) -> Tokenizer | None:
        """Returns the tokenizer, which is the model's default from now on if the keys name none.

        Only a caller that has text asks, so that token ids need neither a tokenizer nor the hub.
        """
        c = self.config
        keys = default_tokenizer.default_keys(c) if default_tokenizer.may_have_default(c) else {}
        if not keys:
            return self.tokenizer
        self.use_tokenizer(keys)
        try:
            tokenizer = self.tokenizer
        except hub.Unavailable as error:
            raise UserError(
                "this is text, and no tokenizer_path is set. The model's tokenizer is on the "
                f"Hugging Face hub, but {error.cause}. Or set tokenizer_path to a tokenizer of "
                "your own, or tokenizer_type=bytes"
            ) from None
        self._make_room_for_tags()
        return tokenizer

    def use_tokenizer(self, keys: Mapping[str, Any]) -> None:
        """Takes these keys, and opens the tokenizer that they name when it is next asked for."""
        self._set_tokenizer_keys(keys)
        self.__dict__.pop("_opened_tokenizer", None)

    def forgo_download_of_tokenizer(self) -> None:
        """Drops a tokenizer_path of MaxText's that leads nowhere, for a job that has no text."""
        path = self.config.tokenizer_path
        is_at_hand = "_opened_tokenizer" in self.__dict__ or (
            self._copy and self._copy.is_copy_of("tokenizer_path", path)
        )
        if not is_at_hand and bundled.absent_tokenizer(path):
            log.info(f"MaxText's {path} is not here, and this data needs no tokenizer")
            self._set_tokenizer_keys({"tokenizer_path": ""})

    def _set_tokenizer_keys(self, keys: Mapping[str, Any]) -> None:
        c = self.config
        if all(getattr(c, key) == value for key, value in keys.items()):
            return
        if "tokenizer_path" in c.teacher_overrides:  # The teacher has a tokenizer of its own.
            self.config = change_student_alone(c, keys)
        else:
            self.config = c.model_copy(update=keys)

    def _make_room_for_tags(self) -> None:
        if self.config.parallel_threads and (tokenizer := self.tokenizer):
            self.config = resolve_vocab_size(self.config, tokenizer)

    @functools.cached_property
    def weights(self) -> WeightSource:
        """What load_parameters_path names. That key must be set."""
        return open_weights(self.config.load_parameters_path, self.config.hf_access_token)

    @functools.cached_property
    def adapter(self) -> StoredAdapter | None:
        """What lora.lora_restore_path names, if it is set, and `weights` do not hold it."""
        return separate_adapter(self.config)

    @property
    def is_all_bfloat16(self) -> bool:
        """Whether bfloat16 holds all that is loaded. New rows and adapters may be finer."""
        return self.weights.is_all_bfloat16 and not (self.config.parallel_threads or self.adapter)

    def load_parameters(self, model: Model, mesh: Mesh, source: WeightSource | None = None) -> Tree:
        """Returns the stored weights, with any adapters and tags that they lack added.

        They are those of load_parameters_path and lora.lora_restore_path, unless
        another source is given.
        """
        config, source = self.config, source or self.weights
        adapter = self.adapter if source is self.weights else None
        has_tags = any(own.keys.get("parallel_threads") for own in (source, adapter) if own)
        lacks_tags = config.parallel_threads and not has_tags
        additions = adapt.Additions(
            adapters=not source.keys.get("lora.enable_lora"),
            tokens_of=self.tokenizer if lacks_tags else None,
            seed=config.init_weights_seed,
            restored=(adapter, config) if adapter else None,
        )
        if source is self.weights:
            _warn_of_rounding(model.config, source)
        return adapt.load_parameters(source, model, mesh, additions)


def _tokenizer_copy_of_weights(config: Config) -> TokenizerCopy | None:
    if (adapter := separate_adapter(config)) and adapter.tokenizer_copy:
        return adapter.tokenizer_copy
    path = config.load_parameters_path or config.load_full_state_path
    return OrbaxSource(path).tokenizer_copy if path else None


def _warn_of_rounding(config: ModelConfig, source: WeightSource) -> None:
    """Warns if a fine-tune that bfloat16 can undo is about to run in it."""
    narrow = [key for key in ("dtype", "weight_dtype") if getattr(config, key) == "bfloat16"]
    if narrow and source.is_undone_by_bfloat16:
        fix = " ".join(f"{key}=float32" for key in narrow)
        log.warning(
            f"{source.name} holds a fine-tune that is finer than bfloat16, so rounding can undo "
            f"part of it. To run it as it was trained, set {fix}"
        )


def resolve_vocab_size(config: Config, tokenizer: Tokenizer) -> Config:
    """Returns the config with room for the tokenizer's added tags. It never shrinks."""
    if tokenizer.size <= config.vocab_size:
        return config
    size = tokenizer.size + -tokenizer.size % _VOCABULARY_MULTIPLE
    log.info(
        f"vocab_size grows from {config.vocab_size} to {size}, for the tags of parallel_threads"
    )
    return config.model_copy(update={"vocab_size": size})
