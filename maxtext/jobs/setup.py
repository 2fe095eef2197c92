"""What a command opens once, and shares: its tokenizer, its vocabulary and its stored weights."""

import functools
import logging

from jax.sharding import Mesh

from maxtext.checkpoints import adapt
from maxtext.checkpoints.source import WeightSource, open_weights
from maxtext.configs.schema import Config
from maxtext.data.text.tokenizers import Tokenizer, load_tokenizer
from maxtext.jobs.builders import data
from maxtext.models.model import Model
from maxtext.models.weights import Tree

_VOCABULARY_MULTIPLE = 64
log = logging.getLogger(__name__)


class Setup:
    """A config, and the files that it names. Each is opened when it is first asked for.

    Attributes:
      config: with the vocabulary grown for the tags of parallel_threads, if they need that.
      training_files: the paths of the training data that has been opened.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.training_files = config, set[str]()
        if config.parallel_threads and self.tokenizer:
            self.config = resolve_vocab_size(config, self.tokenizer)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer. None if the config names none, as for data of token ids."""
        return load_tokenizer(data.tokenizer_config(self.config), self.config.vocab_size)

    @functools.cached_property
    def weights(self) -> WeightSource:
        """What load_parameters_path names. That key must be set."""
        return open_weights(self.config.load_parameters_path, self.config.hf_access_token)

    def load_parameters(self, model: Model, mesh: Mesh) -> Tree:
        """Returns the stored weights, with any adapters and tags that they lack added."""
        config, stored_keys = self.config, self.weights.keys
        lacks_tags = config.parallel_threads and not stored_keys.get("parallel_threads")
        additions = adapt.Additions(
            adapters=not stored_keys.get("lora.enable_lora"),
            tokens_of=self.tokenizer if lacks_tags else None,
            seed=config.init_weights_seed,
        )
        return adapt.load_parameters(self.weights, model, mesh, additions)


def resolve_vocab_size(config: Config, tokenizer: Tokenizer) -> Config:
    """Returns the config with room for the tokenizer's added tags. It never shrinks."""
    if tokenizer.size <= config.vocab_size:
        return config
    size = tokenizer.size + -tokenizer.size % _VOCABULARY_MULTIPLE
    log.info(
        f"vocab_size grows from {config.vocab_size} to {size}, for the tags of parallel_threads"
    )
    return config.model_copy(update={"vocab_size": size})
