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


class HuggingFaceFormat(abc.ABC):
    """How transformers stores a family: its config.json in both directions, and its tensors.

    Attributes:
      model_type: in config.json.
      class_name: its entry in "architectures".
      tensors: the tensor's name for each of our weights. A block's weight is listed by its path
        inside the block, and "{layer}" stands for the block's number.
      fixed_keys: architecture keys that a user may not change, as the weights would be misread.
      tokenizer_warning: is logged if an export has a tokenizer that was not Hugging Face's own.
    """

    model_type: str
    class_name: str
    tensors: Mapping[str, str]
    fixed_keys: Sequence[str] = ()
    tokenizer_warning: str = ""

    @abc.abstractmethod
    def read_settings(self, settings: Settings) -> dict[str, Any]:
        """Returns the architecture keys for a config.json.

        Raises:
          KeyError: for a setting that is missing.
          ValueError: for one that we cannot compute.
        """

    @abc.abstractmethod
    def write_settings(self, architecture: Architecture, positions: int) -> Settings:
        """Returns the config.json of a model that was trained on up to so many positions.

        The caller adds the model type, the class, the dtype and the special tokens.

        Raises:
          UserError: for a key that transformers' class cannot express.
        """

    def export_weight(self, architecture: Architecture, name: str, x: np.ndarray) -> np.ndarray:
        """Returns one layer's weight with the values that transformers computes with.

        `name` is a key of `tensors`, and x is float32, in our shape. A family whose conventions
        differ from transformers' (a folded scale, say) undoes them here.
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
