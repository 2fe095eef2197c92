"""What a model family defines: its layers and, if it has one, its form on Hugging Face."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from maxtext.errors import shorten
from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig

Settings = dict[str, Any]  # The content of a config.json.


@dataclasses.dataclass(frozen=True)
class Stored:
    """How a weight lies in transformers' files. A plain string stands for `Stored(string)`.

    Attributes:
      name: of the tensor. "{layer}" stands for the block's number in the whole model. With
        "{expert}", each expert has a tensor; without it, the experts are the tensor's first axis.
      inputs_first: a matrix is [inputs, outputs], and not [outputs, inputs].
      part: which of `parts` this weight is, from 0.
      parts: so many weights of one shape share the tensor, side by side along their outputs.
      interleaved: they take those outputs in turn, one each, and not in consecutive runs.
    """

    name: str
    inputs_first: bool = False
    part: int = 0
    parts: int = 1
    interleaved: bool = False


# For each of our weights, how it is stored. Of a tuple of layouts, reading takes the first that
# the files have, and an export the first of all.
TensorMap = Mapping[str, str | Stored | tuple[str | Stored, ...]]


class HuggingFaceFormat(abc.ABC):
    """How transformers stores a family: its config.json in both directions, and its tensors.

    Quantised weights, and a text_config around the settings, are dealt with for every format.

    Attributes:
      model_type: in config.json.
      class_name: its entry in "architectures".
      other_types: more values of model_type that it reads.
      other_classes: more entries of "architectures" that it reads.
      defaults: the settings that transformers assumes where config.json leaves them out.
      nullable: settings whose null `read_settings` gets as None. Any other null is removed, with
        its entry in `defaults`.
      positions_setting: the one that gives the longest sequence.
      tensors: our weights, of which a block's is listed by its path inside the block.
      other_prefixes: for a start of those tensors' names, what files may have in its place.
      prefixes_with_images: the same, for the modules that AutoModelForCausalLM builds of a folder
        with a text_config. Empty if it builds the text model alone.
      skipped: shell patterns for the names of tensors that are no weights of the text model.
      skips_later_layers: so are those of layers past the last, which predict further tokens.
      fixed_keys: architecture keys that a user may not change, as the weights would be misread.
      tokenizer_warning: is logged if an export has a tokenizer that was not Hugging Face's own.
    """

    model_type: str
    class_name: str
    other_types: Sequence[str] = ()
    other_classes: Sequence[str] = ()
    defaults: Mapping[str, Any] = {}
    nullable: Sequence[str] = ("sliding_window", "max_window_layers")
    positions_setting: str = "max_position_embeddings"
    tensors: TensorMap
    other_prefixes: Mapping[str, Sequence[str]] = {}
    prefixes_with_images: Mapping[str, str] = {"model.": "model.language_model."}
    skipped: Sequence[str] = ()
    skips_later_layers: bool = False
    fixed_keys: Sequence[str] = ()
    tokenizer_warning: str = ""

    @abc.abstractmethod
    def read_settings(self, settings: Settings) -> dict[str, Any]:
        """Returns the architecture keys for a config.json.

        Raises:
          KeyError: for a setting that is missing.
          ValueError: for one that we cannot compute.
        """

    def remarks(self, settings: Settings) -> Iterable[str]:
        """Yields a line for the log for each setting that only steers transformers' training."""
        return ()

    @abc.abstractmethod
    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        """Returns the config.json of a model that was trained on up to so many positions.

        The caller adds the dtype and the special tokens; and the model type and the class, unless
        these settings name others.

        Raises:
          UserError: for a key that transformers' class cannot express.
        """

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Returns one layer's weight with the values that transformers computes with.

        `name` is a key of `tensors`, and x is float32, in our shape, but of experts' kernels it has
        one expert at a time. A family whose conventions differ from transformers' (a folded scale,
        say) undoes them here.
        """
        return x


@dataclasses.dataclass(frozen=True)
class Family:
    """A model family: one value of `decoder_block`.

    Attributes:
      decoder: returns the layers for the architecture keys, or raises UserError.
      huggingface: None if transformers has no such model.
      exported_as: returns the name of the family whose format an export takes. None means this
        one. It is for keys that can turn one of transformers' classes into another.
      keys: those of `architecture.FAMILY_KEYS` that it reads. The others must be at their defaults.
    """

    decoder: Callable[[Architecture], DecoderConfig]
    huggingface: HuggingFaceFormat | None = None
    exported_as: Callable[[Architecture], str] | None = None
    keys: Sequence[str] = ()


def require_one_of(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raises ValueError, which names the setting, unless its value is one of the choices."""
    choices = list(choices)
    if value not in choices:
        allowed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}={shorten(value)} is not supported, only {allowed}")


def require_sizes(settings: Settings, *names: str, most: int = 2**31 - 1) -> None:
    """Raises ValueError, which names the setting, unless each that is present is a size."""
    for name in names:
        value = settings.get(name, 1)
        if not (_is_number(value) and 1 <= value <= most and value == int(value)):
            raise ValueError(f"{name}={shorten(value)} must be a whole number from 1 to {most:,}")


def require_between(settings: Settings, name: str, least: float, most: float) -> None:
    """Raises ValueError, which names the setting, if it is present and not a number in a range."""
    value = settings.get(name, least)
    if not (_is_number(value) and least <= value <= most):
        raise ValueError(f"{name}={shorten(value)} must be a number from {least:g} to {most:g}")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
