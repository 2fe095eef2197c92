"""Reads a LoRA adapter from one of our own checkpoints."""

import dataclasses
import functools
from collections.abc import Callable

from jax.sharding import Mesh

from maxtext.checkpoints import reading
from maxtext.checkpoints.adapters.stored import KEY, PEFT_SETTINGS, Base, StoredAdapter
from maxtext.checkpoints.huggingface import folder
from maxtext.checkpoints.naming import find_items
from maxtext.checkpoints.record import holds_arrays
from maxtext.checkpoints.source import Keys, OrbaxSource, WeightSource
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.models import params
from maxtext.models.architecture import Architecture
from maxtext.models.model import Model
from maxtext.models.params import Leaves
from maxtext.models.weights import Role

_SIZES = "decoder_block", "head_dim", "num_experts"  # Beside those that start with "base_".
_MAX_RUNS = 64  # The longest chain of runs, each started from the one before, that is followed.


class RunAdapter(StoredAdapter):
    """A checkpoint of a run with LoRA."""

    def __init__(self, path: str) -> None:
        self._source = OrbaxSource(path)
        self.name, self.tokenizer_copy = self._source.name, self._source.tokenizer_copy
        if self._source.keys.get("lora.enable_lora"):
            return
        if self._source.keys:
            raise UserError(
                f"{KEY}: {self.name} was trained without LoRA, so it holds no adapter; name it "
                "with load_parameters_path"
            )
        if holds_arrays(self.name):
            raise UserError(
                f"{KEY}: {self.name} is a checkpoint of MaxText's, and its adapters are not read. "
                "Convert it to PEFT's format with MaxText's to_huggingface, and name that folder"
            )
        raise UserError(
            f"{KEY}: there is no adapter at {self.name}; give a folder with PEFT's "
            f"{PEFT_SETTINGS}, its name on the hub, or a run that trained with LoRA"
        )

    @property
    def keys(self) -> Keys:
        return self._source.keys

    @functools.cached_property
    def base(self) -> Base:
        first = self._runs[-1]
        start = first.origin.get("start", {})
        path = start.get("path", first.keys.get("load_parameters_path", ""))
        # The last bit of a quantised matrix may depend on the hardware that rounded it.
        checksum = None if first.keys.get("lora.lora_weight_qtype") else start.get("checksum")
        return Base(path, checksum, first.keys["weight_dtype"])

    @property
    def has_tables(self) -> bool:
        """Whether its embedding and its head have been trained."""
        keys = "lora.train_embeddings", "parallel_threads"
        return any(run.keys.get(key) for run in self._runs for key in keys)

    @functools.cached_property
    def _runs(self) -> list[OrbaxSource]:
        """Its own checkpoint, and then those of the earlier runs that trained the same adapter."""
        runs = [self._source]
        while len(runs) < _MAX_RUNS:
            path = runs[-1].origin.get("start", {}).get("path", "")
            is_folder = path.startswith("/") or storage.is_remote(path)
            if not (is_folder and holds_arrays(path)):
                break
            if not (earlier := OrbaxSource(path)).keys.get("lora.enable_lora"):
                break
            runs.append(earlier)
        return runs

    def default_weights(self) -> str:
        return self.name  # A checkpoint finds its own base.

    def is_part_of(self, weights_path: str) -> bool:
        return not folder.locate(weights_path, "") and find_items(weights_path) == self.name

    def require_fit(self, weights: WeightSource) -> None:
        sizes = [key for key in Architecture.model_fields if key.startswith("base_")]
        for key in *sizes, *_SIZES, *weights.fixed_keys, *["vocab_size"] * (not self.has_tables):
            ours, theirs = self.keys.get(key), weights.keys.get(key)
            if None not in (ours, theirs) and ours != theirs:
                raise self.for_another_base(
                    f"it has {key}={ours}, and {weights.name} has {key}={theirs}"
                )

    def keys_for(self, model: Model, architecture: Architecture) -> Keys:
        keys = {"lora.lora_module_path": self.keys.get("lora.lora_module_path", "")}
        needs_key = self.has_tables and not self.keys.get("parallel_threads")
        return keys | ({"lora.train_embeddings": True} if needs_key else {})

    def read(
        self,
        model: Model,
        architecture: Architecture,
        mesh: Mesh,
        base_table: Callable[[str], Leaves],
    ) -> Leaves:
        options = dataclasses.replace(
            model.config.options,
            weight_qtype=self.keys["lora.lora_weight_qtype"] if self._source.is_quantized else "",
            weight_tile=self.keys.get("lora.lora_tile_size") or 0,
        )
        stored = Model(dataclasses.replace(model.config, options=options))
        roles = [Role.ADAPTER, *[Role.EMBEDDING, Role.HEAD] * self.has_tables]
        if self.has_tables:
            stored = reading.with_tables_of(self._source, stored)
        paths = params.with_role(stored.weights, *roles)
        return reading.read(self._source, stored, mesh, paths, has_adapters=True)
