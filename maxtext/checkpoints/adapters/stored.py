"""The interface of a stored LoRA adapter, which lora.lora_restore_path names in any format."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from maxtext.checkpoints.source import Keys, WeightSource
from maxtext.checkpoints.tokenizer_copy import TokenizerCopy
from maxtext.errors import UserError

if TYPE_CHECKING:  # The config's loader opens an adapter too, and should not load JAX for it.
    from jax.sharding import Mesh

    from maxtext.models.architecture import Architecture
    from maxtext.models.model import Model
    from maxtext.models.params import Leaves

KEY = "lora.lora_restore_path"
PEFT_SETTINGS, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclasses.dataclass(frozen=True)
class Base:
    """The weights that an adapter was trained on, as it records them.

    Attributes:
      path: a path, or a name on the hub; empty if it is not known.
      checksum: of the blocks' matrices; None if there is none.
      dtype: in which those were summed.
    """

    path: str = ""
    checksum: int | None = None
    dtype: str = ""


class StoredAdapter(abc.ABC):
    """A stored LoRA adapter: its matrices, the config keys that it brings, and its base model."""

    name: str  # For messages.
    tokenizer_copy: TokenizerCopy | None = None

    @property
    @abc.abstractmethod
    def keys(self) -> Keys:
        """The config keys that it brings: its rank and alpha, and any tokenizer's."""

    @property
    @abc.abstractmethod
    def base(self) -> Base:
        """The weights that the adapter was trained on."""

    @abc.abstractmethod
    def default_weights(self) -> str:
        """Returns the load_parameters_path to take if none is given, or raises UserError."""

    def is_part_of(self, weights_path: str) -> bool:
        """Returns whether the weights at this path are the very checkpoint that holds it."""
        return False

    def require_fit(self, weights: WeightSource) -> None:  # noqa: B027
        """Raises UserError if the keys that these weights bring show them to be another model."""

    @abc.abstractmethod
    def keys_for(self, model: "Model", architecture: "Architecture") -> Keys:
        """Returns the keys that say which of this model's weights it adapts, or replaces.

        Raises:
          UserError: if it does not fit the model.
        """

    @abc.abstractmethod
    def read(
        self,
        model: "Model",
        architecture: "Architecture",
        mesh: "Mesh",
        base_table: Callable[[str], "Leaves"],
    ) -> "Leaves":
        """Returns the model's adapters by path, and its embedding and head if it has its own.

        `base_table` gives the base's embedding or head by its path, for an adapter that changes it.
        """

    def for_another_base(self, cause: str) -> UserError:
        """Returns the error for weights that are not this adapter's base."""
        fix = f"its base, {self.base.path}" if self.base.path else "the model that it was made for"
        return UserError(
            f"{KEY}: {self.name} is an adapter for another base: {cause}. Set load_parameters_path "
            f"to {fix}"
        )
