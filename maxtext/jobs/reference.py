"""The reference model, as in `dpo` and `rl`: the weights that the run started from, frozen.

It has its own copy of only what the run trains. Under LoRA that is nothing: it is the trained
model's own weights, without the adapter.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from jax.sharding import Mesh

from maxtext.checkpoints.checksum import checksum
from maxtext.checkpoints.source import OrbaxSource, open_weights
from maxtext.errors import UserError
from maxtext.jobs.builders.model import validated_model
from maxtext.jobs.builders.trained import trained_paths
from maxtext.jobs.setup import Setup
from maxtext.models import params
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.training.objectives.frozen import REFERENCE, Frozen

CHECKSUM = f"{REFERENCE}_checksum"  # Of its own weights. The runner records it among the keys.
_KEY = "reference_parameters_path"
_PATH, _HAS_ADAPTER = "reference_path", "reference_has_adapter"
# With other values of these, the same weights have another checksum.
_DECIDING_THE_CHECKSUM = (
    *(_KEY, "weight_dtype", "trainable_parameters_mask"),
    *("lora.enable_lora", "lora.train_embeddings"),
)
log = logging.getLogger(__name__)


class Reference:
    """The reference model of a setup.

    Attributes:
      model: what is run.
      own_paths: of the weights that it does not share with the trained model; None for all.
    """

    def __init__(self, setup: Setup, mesh: Mesh) -> None:
        self._setup, self._mesh, c = setup, mesh, setup.config
        self._earlier = _earlier_keys(setup)
        trained = validated_model(c)
        self.model = trained if self._keeps_adapter() else _without_adapters(trained)
        paths = None if c.reference_parameters_path else trained_paths(c, trained, logs=False)
        self.own_paths = paths and paths.intersection(params.flatten(self.model.weights))

    def frozen(self) -> Frozen:
        """Returns it as one of a job's frozen models."""
        return Frozen(
            REFERENCE,
            self.model,
            self._load_own,
            own_paths=self.own_paths,
            recorded=self.recorded(),
        )

    def recorded(self) -> dict[str, Any]:
        """Returns what a run must record, to have the same reference whenever it goes on."""
        return {_PATH: self._path, _HAS_ADAPTER: bool(self.model.config.options.lora_rank)}

    def load(self) -> Tree:
        """Returns all of its weights. Raises UserError if a resumed run would get others."""
        seed = self._setup.config.init_weights_seed
        values = self._read() if self._path else self.model.initial_params(seed, self._mesh)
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

    @functools.cached_property
    def _path(self) -> str:
        """Where its weights are; empty for random ones. A run's folder means one checkpoint of it.

        That is the one that this run began with, even if the folder has newer ones by now.
        """
        c, earlier = self._setup.config, self._earlier
        key = _KEY if c.reference_parameters_path else "load_parameters_path"
        given = getattr(c, key)
        if _PATH in earlier and given in ("", earlier[key]):
            return earlier[_PATH]
        if not given and (began := self._setup.resumed_origin.get("start")):
            return began["path"]  # The run has had no reference so far, as under ORPO.
        path = given or c.load_full_state_path
        with self._explaining(path):
            return path and open_weights(path, c.hf_access_token).name

    def _read(self) -> Tree:
        with self._explaining(self._path):
            source = open_weights(self._path, self._setup.config.hf_access_token)
            source.require_present()
            return self._setup.load_parameters(self.model, self._mesh, source)

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        """Adds to an error about some weights that they are the reference's."""
        try:
            yield
        except UserError as error:
            cause = str(error).removeprefix("load_parameters_path: ")
            if self._setup.config.reference_parameters_path:
                raise UserError(f"{_KEY}: {cause}") from None
            if not self._earlier:
                raise
            raise UserError(
                f"this run's reference model is {path}, which cannot be read. Name a copy of it "
                f"with {_KEY}. The cause: {cause}"
            ) from None

    def _keeps_adapter(self) -> bool:
        """Returns whether the weights that are named have an adapter of their own, as a run's may.

        One that the keys add, new or from lora.lora_restore_path, is no part of the reference.
        """
        c, earlier = self._setup.config, self._earlier
        if earlier and earlier[_KEY] == c.reference_parameters_path:
            return earlier[_HAS_ADAPTER]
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
        keys, earlier = self._setup.config.public(), self._earlier
        is_meant_alike = all(earlier.get(key) == keys[key] for key in _DECIDING_THE_CHECKSUM)
        if is_meant_alike and earlier[CHECKSUM] != checksum(self.own_part(values)):
            raise UserError(
                f"the weights of {self._path or 'this init_weights_seed'} are not those that this "
                f"run has had for its reference model. Name a copy of those with {_KEY}, or choose "
                "another run_name"
            )


def _earlier_keys(setup: Setup) -> Mapping[str, Any]:
    """Returns the keys of the checkpoint that the run goes on from, if that had a reference."""
    c, keys = setup.config, setup.resumed_keys
    if not keys and c.load_full_state_path:
        keys = OrbaxSource(c.load_full_state_path).keys
    if _PATH not in keys:
        return {}
    if keys[_KEY] and not c.reference_parameters_path:
        raise UserError(f"this run has had {_KEY}={keys[_KEY]}; give that again, or another")
    return keys


def _without_adapters(model: Model) -> Model:
    config = model.config
    options = dataclasses.replace(config.options, lora_rank=0, lora_scale=0.0, lora_modules=None)
    return Model(dataclasses.replace(config, options=options, lora_targets=None))
