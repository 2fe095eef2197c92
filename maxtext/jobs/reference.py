"""The reference model of `dpo` and `rl`: the weights that the run started from, frozen.

It has its own copy of only what the run trains. Under LoRA that is nothing: it is the trained
model's own weights, without the adapter.
"""

import dataclasses
import logging

from jax.sharding import Mesh

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.source import WeightSource, open_weights
from maxtext.errors import UserError
from maxtext.jobs.builders.model import validated_model
from maxtext.jobs.builders.trained import trained_paths
from maxtext.jobs.setup import Setup
from maxtext.models import params
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.run.job import Frozen
from maxtext.training.objectives.scoring import REFERENCE

CHECKSUM = f"{REFERENCE}_checksum"  # Of its own weights. The runner records it among the keys.
_KEY = "reference_parameters_path"
_HAS_ADAPTER = "reference_has_adapter"
log = logging.getLogger(__name__)


class Reference:
    """The reference model of a setup.

    Attributes:
      model: what is run.
      own_paths: of the weights that it does not share with the trained model; None for all.
    """

    def __init__(self, setup: Setup, mesh: Mesh) -> None:
        self._setup, self._mesh, c = setup, mesh, setup.config
        trained = validated_model(c)
        self.model = trained if self._keeps_adapter() else _without_adapters(trained)
        paths = None if c.reference_parameters_path else trained_paths(c, trained, logs=False)
        self.own_paths = paths and paths.intersection(params.flatten(self.model.weights))

    def frozen(self) -> Frozen:
        """Returns it as one of a job's frozen models."""
        return Frozen(self.model, self._load_own, own_paths=self.own_paths)

    def recorded(self) -> dict[str, bool]:
        """Returns what a run must record, to have the same reference without its first files."""
        return {_HAS_ADAPTER: bool(self.model.config.options.lora_rank)}

    def load(self) -> Tree:
        """Returns all of its weights. Raises UserError if a resumed run would get others."""
        setup, c = self._setup, self._setup.config
        if not (self._path or c.load_parameters_path):
            return self.model.initial_params(c.init_weights_seed, self._mesh)
        try:
            values = setup.load_parameters(self.model, self._mesh, self._open())
        except UserError as error:
            cause = str(error).removeprefix("load_parameters_path: ")
            if c.reference_parameters_path:
                raise UserError(f"{_KEY}: {cause}") from None
            if not setup.resumed_keys:
                raise
            raise UserError(
                f"this run's reference model is {self._path}, which cannot be read. Name a copy of "
                f"it with {_KEY}. The cause: {cause}"
            ) from None
        self._require_unchanged(values)
        return values

    def own_part(self, values: Tree) -> Tree:
        """Returns those of its weights that it does not share."""
        return values if self.own_paths is None else params.select(values, self.own_paths)

    def _load_own(self) -> Tree:
        if self.own_paths == frozenset():
            log.info("The reference model is the same weights without the adapter, with no copy")
            return {}
        log.info(f"The reference model is {self._path or 'the initial weights'}")
        return self.own_part(self.load())

    @property
    def _path(self) -> str:
        """Where its weights are. A run's folder means the checkpoint that this run began with."""
        c, started = self._setup.config, self._setup.resumed_origin.get("start", {})
        is_same = c.load_parameters_path == self._setup.resumed_keys.get("load_parameters_path")
        first = (is_same and not c.load_full_state_path and started.get("path")) or ""
        return (
            c.reference_parameters_path or first or c.load_parameters_path or c.load_full_state_path
        )

    def _open(self) -> WeightSource:
        source = open_weights(self._path, self._setup.config.hf_access_token)
        source.require_present()
        return source

    def _keeps_adapter(self) -> bool:
        """Returns whether the weights that are named have an adapter of their own, as a run's may.

        One that the keys add, new or from lora.lora_restore_path, is no part of the reference.
        """
        c, resumed = self._setup.config, self._setup.resumed_keys
        if _HAS_ADAPTER in resumed and resumed[_KEY] == c.reference_parameters_path:
            return resumed[_HAS_ADAPTER]
        is_added = getattr(c, "lora.lora_restore_path") and not c.reference_parameters_path
        if is_added or not self._path:
            return False
        has_adapter = open_weights(self._path, c.hf_access_token).keys.get("lora.enable_lora")
        if has_adapter and not getattr(c, "lora.enable_lora"):
            raise UserError(
                f"{_KEY}: {self._path} has an adapter, and the trained model has none; merge it "
                "with `maxtext export`, and name that folder"
            )
        return bool(has_adapter)

    def _require_unchanged(self, values: Tree) -> None:
        c, resumed = self._setup.config, self._setup.resumed_keys
        keys = "load_parameters_path", _KEY, "weight_dtype"
        is_meant_alike = all(resumed.get(key) == getattr(c, key) for key in keys)
        if is_meant_alike and resumed.get(CHECKSUM) not in (None, checksum(self.own_part(values))):
            raise UserError(
                f"{self._path} no longer holds the weights that this run has had for its reference "
                f"model. Name a copy of those with {_KEY}, or choose another run_name"
            )


def _without_adapters(model: Model) -> Model:
    config = model.config
    options = dataclasses.replace(config.options, lora_rank=0, lora_scale=0.0, lora_modules=None)
    return Model(dataclasses.replace(config, options=options, lora_targets=None))
