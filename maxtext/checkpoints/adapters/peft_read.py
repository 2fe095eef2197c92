"""Reads an adapter of PEFT's.

Our adapters all have one rank and one scale. A narrower one of PEFT's is padded with zeros, which
stay zero in training, and another scale is multiplied into its second matrix.
"""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from maxtext.checkpoints.adapters import peft_layout
from maxtext.checkpoints.adapters.peft_contents import Contents, Pair, PeftFile
from maxtext.checkpoints.adapters.peft_settings import read_settings
from maxtext.checkpoints.adapters.stored import KEY, Base, StoredAdapter
from maxtext.checkpoints.huggingface import folder, settings
from maxtext.checkpoints.huggingface.tensors import Tensor
from maxtext.checkpoints.huggingface.write import Exporter, on_host
from maxtext.checkpoints.source import Keys
from maxtext.errors import UserError, shorten
from maxtext.models import params, targets
from maxtext.models.architecture import Architecture
from maxtext.models.config import Target
from maxtext.models.model import Model
from maxtext.models.params import EMBEDDING, HEAD, Leaves
from maxtext.models.weights import LAYER_AXIS, Role

log = logging.getLogger(__name__)


class PeftAdapter(StoredAdapter):
    """A folder with adapter_config.json and adapter_model.safetensors."""

    def __init__(self, found: folder.Folder) -> None:
        self.name, self._folder, self._settings = found.name, found, read_settings(found)
        self._file = PeftFile.open(found)
        self._has_own_ranks = peft_layout.OWN_RANKS in self._file.metadata

    @functools.cached_property
    def keys(self) -> Keys:
        rank = self._settings.rank() if self._has_own_ranks else self._settings.largest_rank
        alpha = float(f"{self._settings.scale() * rank:.15g}")
        own = {"lora.enable_lora": True, "lora.lora_rank": rank, "lora.lora_alpha": alpha}
        return own | settings.tokenizer(self._folder)

    @property
    def base(self) -> Base:
        path = self._settings.written.get("base_model_name_or_path", "")
        checksum = self._file.metadata.get(peft_layout.CHECKSUM, "")
        dtype = self._file.metadata.get(peft_layout.CHECKSUM_DTYPE, "")
        is_known = path and re.fullmatch("[0-9]{1,10}", checksum)
        return Base(path, int(checksum) if is_known else None, dtype)

    def default_weights(self) -> str:
        path = self.base.path
        if not path or not path.isprintable() or not folder.locate(path, ""):
            recorded = f"its base as {shorten(path, 200)}, where there is no model"
            raise UserError(
                f"{KEY}: {self.name} records {recorded if path else 'no base'}; name the base "
                "with load_parameters_path"
            )
        if (revision := self._settings.written.get("revision")) and not os.path.exists(path):
            log.warning(
                f"{self.name} was trained on revision {shorten(revision)} of {path}, and the "
                "latest is taken. For that revision, download it, and set load_parameters_path"
            )
        return path

    def keys_for(self, model: Model, architecture: Architecture) -> Keys:
        contents = self._contents(model, architecture)
        keys: Keys = {"lora.lora_module_path": targets.pattern_of(model, contents.matrices)}
        if not contents.tables:
            return keys
        keys |= {"lora.train_embeddings": True, "vocab_size": contents.vocab_size}
        if model.config.head.tied and not contents.stays_tied:
            if model.config.head.normalize:
                raise UserError(
                    f"{KEY}: {self.name} parts the head from the embedding, which a base with "
                    "normalize_embedding_logits=True cannot do; export that base, and load the "
                    "adapter on the result"
                )
            keys["logits_via_embedding"] = False
        return keys

    def read(
        self,
        model: Model,
        architecture: Architecture,
        mesh: Mesh,
        base_table: Callable[[str], Leaves],
    ) -> Leaves:
        contents, every = self._contents(model, architecture), targets.matrices(model)
        imported = functools.partial(peft_layout.imported, contents.layout, architecture)
        weights, abstract = map(params.flatten, (model.weights, model.abstract_params(mesh)))
        leaves = {}
        for path in sorted(params.with_role(model.weights, Role.ADAPTER)):
            if path.endswith("lora_b"):
                continue
            at, paths = model.stacking.locate(path), (path, path.removesuffix("a") + "b")
            assert at
            halves = [np.zeros((len(at.layers), *weights[own].shape), np.float32) for own in paths]
            for layer, a, b in zip(at.layers, *halves, strict=True):
                target = Target(layer, at.name[: -len("/lora_a")])
                if target in contents.matrices:
                    self._fill(a, b, *contents.matrices[target], model.config.options.lora_scale)
                    b[...] = imported(every[target].name, b)
            for own, half in zip(paths, halves, strict=True):
                values = np.moveaxis(half, 0, LAYER_AXIS) if weights[own].layers else half[0]
                leaves[own] = _placed(values, abstract[own])
        for path in sorted(contents.tables.keys() & weights.keys()):
            table = contents.tables[path]
            if table.saved:
                values = imported(path, self._file.values(table.saved))
            else:
                ((name, array),) = base_table(path).items()
                values = on_host(array).T if name == HEAD else on_host(array)
            if pair := table.adapter:
                change = self._file.values(pair.b) @ self._file.values(pair.a)
                change *= self._settings.scale(pair.module)
                values = values + imported(path, change.T if path == EMBEDDING else change)
            values = values.T if path == HEAD else values
            weight = dataclasses.replace(weights[path], shape=values.shape)
            leaves[path] = _placed(values, weight.abstract(model.config.weight_dtype, mesh))
        self._log_remarks(contents)
        return leaves

    def _contents(self, model: Model, architecture: Architecture) -> Contents:
        try:
            layout = Exporter(model, architecture).layout
        except UserError:
            cause = f"decoder_block={architecture.decoder_block} has no class in transformers"
            raise self.for_another_base(cause) from None
        return Contents(self._file, self._settings, layout, model, self.for_another_base)

    def _fill(
        self, a: np.ndarray, b: np.ndarray, tensor: Tensor, pairs: dict[int, Pair], scale: float
    ) -> None:
        """Copies PEFT's matrices into one layer's, which are zero."""
        sizes, rank = peft_layout.sizes(tensor), a.shape[-1]
        a = a.reshape(-1, sizes.inputs, rank)  # With an axis of experts, even if there are none.
        b = b.reshape(len(a), rank, -1)
        for expert, pair in pairs.items():
            down, up = map(self._file.values, (pair.a, pair.b))
            down, up = peft_layout.from_peft(down, up, sizes.experts)
            up = up[..., peft_layout.own_outputs(tensor)]
            if self._has_own_ranks and tensor.stored.parts * rank == down.shape[2]:
                own = slice(tensor.stored.part * rank, (tensor.stored.part + 1) * rank)
                down, up = down[..., own], up[:, own]
            if (used := down.shape[2]) > rank:
                raise UserError(f"{KEY}: {pair.module} of {self.name} has rank {used}, not {rank}")
            experts = slice(expert, expert + sizes.experts)
            a[experts, :, :used] = down
            b[experts, :used] = up * (self._settings.scale(pair.module) / scale)

    def _log_remarks(self, contents: Contents) -> None:
        if contents.skipped:
            log.info(
                f"Left out {len(contents.skipped):,} tensors of {self.name} that do not adapt its "
                f"text model, such as {shorten(contents.skipped[0], 200)}"
            )
        if any(table.adapter for table in contents.tables.values()):
            log.info(
                f"{self.name} adapts the embedding or the head. That is merged into them, so "
                "further training changes them whole"
            )
        if rate := self._settings.written.get("lora_dropout"):
            log.info(f"{self.name}: lora_dropout={shorten(rate)} is not applied in training here")


def _placed(values: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: values[index].astype(like.dtype)
    )
