"""Matches each tensor of a PEFT file to the weight of our model that it adapts.

A tensor that matches nothing is an error, so that no part of an adapter is lost in silence.
"""

import dataclasses
import fnmatch
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maxtext.checkpoints.adapters import peft_layout
from maxtext.checkpoints.adapters.peft_layout import GATE_UP, INNER, A, B, module_of
from maxtext.checkpoints.adapters.peft_settings import PeftSettings
from maxtext.checkpoints.adapters.stored import KEY, PEFT_WEIGHTS
from maxtext.checkpoints.finite import not_finite
from maxtext.checkpoints.huggingface import ranges, tensors
from maxtext.checkpoints.huggingface.folder import Folder
from maxtext.checkpoints.huggingface.ranges import StoredTensor
from maxtext.checkpoints.huggingface.tensors import Tensor
from maxtext.errors import UserError, shorten
from maxtext.models import targets
from maxtext.models.config import Target
from maxtext.models.family import HuggingFaceFormat
from maxtext.models.model import Model
from maxtext.models.params import EMBEDDING, HEAD

_TABLE_HALVES = {EMBEDDING: (".lora_embedding_A", ".lora_embedding_B"), HEAD: (A, B)}
# What a table's module may be followed by. Older releases of PEFT wrote the second.
_SAVED = ".weight", ".modules_to_save.weight", f"{INNER}.weight"
_UNTRAINED_COPY = ".original_module.weight"


@dataclasses.dataclass(frozen=True)
class PeftFile:
    """An adapter_model.safetensors, whose tensors are named without PEFT's prefix."""

    path: str
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]

    @classmethod
    def open(cls, folder: Folder) -> "PeftFile":
        """Reads the file's header. Raises UserError if it is missing or damaged."""
        if not (path := folder.find(PEFT_WEIGHTS)):
            raise UserError(
                f"{KEY}: {folder.name} has no {PEFT_WEIGHTS}. Only safetensors are read, as "
                "loading adapter_model.bin can run code; save it again with PEFT"
            )
        with ranges.reporting_damage(path):
            stored, metadata = ranges.read_header(path), ranges.read_metadata(path)
        for name, x in stored.items():
            if x.dtype not in ranges.FLOATS:
                raise UserError(f"{path}: {shorten(name, 200)} is {shorten(x.dtype)}, not floats")
        renamed = {name.removeprefix(peft_layout.PREFIX): x for name, x in stored.items()}
        return cls(path, renamed, metadata)

    def values(self, name: str) -> np.ndarray:
        """Returns a tensor in float32. Raises UserError if it is not finite."""
        values = self.tensors[name].read(slice(None)).astype(np.float32)
        if not np.isfinite(values).all():
            raise not_finite(self.path, name)
        return values


class Pair(NamedTuple):
    """The names of an adapter's two tensors, and of the module or parameter that it adapts."""

    module: str
    a: str
    b: str


class Table(NamedTuple):
    """The names of an adapter's tensors for the embedding or the head.

    `saved` replaces the table whole, and `adapter` is a low-rank change to it. Either may be None.
    """

    saved: str | None
    adapter: Pair | None


class Contents:
    """The tensors of a PEFT file, grouped by the weight of the model that they adapt or replace.

    Attributes:
      layout: the model's format.
      matrices: for each target, the tensor that holds it in transformers, and its adapters by
        their first expert.
      tables: by path, both the embedding and the head; or neither, if the adapter leaves them.
      vocab_size: the rows of those.
      skipped: the tensors of what is no part of the text model.
    """

    def __init__(
        self,
        file: PeftFile,
        settings: PeftSettings,
        layout: HuggingFaceFormat,
        model: Model,
        misfit: Callable[[str], UserError],
    ) -> None:
        """`misfit` makes the error for an adapter of another model."""
        self._file, self._settings, self._misfit, self.layout = file, settings, misfit, layout
        self._prefixes = tensors.prefixes(layout, file.tensors)
        self.skipped = [
            name for name in file.tensors if any(fnmatch.fnmatch(name, x) for x in layout.skipped)
        ]
        self._unused = file.tensors.keys() - self.skipped
        self.matrices: dict[Target, tuple[Tensor, dict[int, Pair]]] = {}
        for target, matrix in targets.matrices(model).items():
            for stored in tensors.choices(layout, matrix.name, target.layer):
                name = tensors.renamed(stored.name, self._prefixes)
                tensor = Tensor(dataclasses.replace(stored, name=name), matrix.weight)
                if target not in self.matrices and (pairs := self._pairs(tensor)):
                    self.matrices[target] = tensor, pairs
        self.vocab_size = model.config.vocab_size
        self.tables = self._tables(model)
        self._require_all_used()

    @property
    def stays_tied(self) -> bool:
        """Whether the adapter's head and embedding are equal, so that they can stay tied."""
        table, head = self.tables[EMBEDDING], self.tables[HEAD]
        if table.adapter or head.adapter or not (table.saved and head.saved):
            return False
        return ranges.are_equal(self._file.tensors[table.saved], self._file.tensors[head.saved])

    def _pairs(self, tensor: Tensor) -> dict[int, Pair]:
        """Returns the file's adapters for a matrix in this layout, by their first expert."""
        sizes, pairs = peft_layout.sizes(tensor), {}
        for expert, name in enumerate(tensor.names):
            # PEFT's patterns are matched against a parameter's name, where that is the target.
            is_parameter = peft_layout.is_fused(tensor) or self._is_listed(name)
            stem = self._stem(name) if peft_layout.is_fused(tensor) else module_of(name)
            pair = Pair(name if is_parameter else stem, stem + A, stem + B)
            if self._take(pair, sizes):
                pairs[expert] = pair
        return pairs

    def _is_listed(self, parameter: str) -> bool:
        return self._settings.lists("target_parameters", parameter)

    def _stem(self, parameter: str) -> str:
        """Returns the prefix of the names of the adapter's tensors for a parameter of experts."""
        module = module_of(parameter)
        if module + INNER + A in self._file.tensors:
            return module + INNER if parameter.endswith(GATE_UP) else module
        return module if self._is_listed(parameter) else parameter

    def _take(self, pair: Pair, sizes: peft_layout.Sizes) -> bool:
        """Returns whether the file has the pair. Raises UserError if its shapes do not fit."""
        found = [self._file.tensors.get(name) for name in (pair.a, pair.b)]
        if not any(found):
            return False
        if not (found[0] and found[1]):
            lacking = pair.b if found[0] else pair.a
            raise UserError(f"{self._file.path} is damaged: it lacks {lacking}")
        a, b, rank = found[0].shape, found[1].shape, self._settings.rank(pair.module)
        if (a[1:], b[:-1]) != ([sizes.inputs], [sizes.outputs]):
            raise self._misfit(
                f"its {pair.module} has matrices {a} and {b}, and here that has {sizes.inputs} "
                f"inputs and {sizes.outputs} outputs"
            )
        if not a[0] == b[1] == rank * sizes.experts:
            experts = f" for each of {sizes.experts} experts" if sizes.experts > 1 else ""
            raise UserError(
                f"{self._file.path}: {pair.module} has matrices {a} and {b}, which do not have "
                f"the rank that its settings give, r={rank}{experts}"
            )
        self._unused -= {pair.a, pair.b}
        return True

    def _tables(self, model: Model) -> dict[str, Table]:
        modules = {
            path: module_of(tensors.renamed(tensors.usual_name(self.layout, path), self._prefixes))
            for path in (EMBEDDING, HEAD)
        }
        saved = {path: self._saved_table(own, model.config.width) for path, own in modules.items()}
        ties = self._settings.written.get("ensure_weight_tying")
        for path, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)) * model.config.head.tied:
            # modules_to_save trains a copy, which the other table does not share.
            if ties or not self._settings.lists("modules_to_save", modules[path]):
                saved[other] = saved[other] or saved[path]
        rows = {self._file.tensors[x].shape[0] if x else self.vocab_size for x in saved.values()}
        if len(rows) > 1:
            raise self._misfit(
                f"it would give the embedding and the head {min(rows)} and {max(rows)} tokens"
            )
        (self.vocab_size,), tables = rows, {}
        for path, module in modules.items():
            pair = Pair(module, *(module + half for half in _TABLE_HALVES[path]))
            lengths = (self.vocab_size, model.config.width)[:: 1 if path == EMBEDDING else -1]
            is_adapted = self._take(pair, peft_layout.Sizes(lengths[0], lengths[1], 1))
            if is_adapted and ties and model.config.head.tied:
                raise UserError(
                    f"{KEY}: {self._file.path} adapts {module} with ensure_weight_tying, which is "
                    "not supported; merge it with PEFT's merge_and_unload()"
                )
            tables[path] = Table(saved[path], pair if is_adapted else None)
        return tables if any(map(any, tables.values())) else {}

    def _saved_table(self, module: str, width: int) -> str | None:
        names = [module + ending for ending in _SAVED if module + ending in self._file.tensors]
        self._unused -= {*names[:1], module + _UNTRAINED_COPY}
        shape = self._file.tensors[names[0]].shape if names else [1, width]
        if shape[1:] != [width] or not shape[0]:
            raise self._misfit(f"its {module} is {shape}, and the model's width is {width}")
        return names[0] if names else None

    def _require_all_used(self) -> None:
        if strangers := sorted(name for name in self._unused if name.endswith((A, B))):
            module = shorten(strangers[0].rpartition(".lora_")[0], 200)
            raise self._misfit(f"it adapts {module}, which this model does not have")
        if self._unused:
            raise UserError(
                f"{KEY}: {self._file.path} holds {shorten(min(self._unused), 200)}. Beside LoRA's "
                "matrices, only the embedding and the head are read, and no other "
                "modules_to_save; merge the adapter with PEFT's merge_and_unload()"
            )
        if not self.matrices:
            raise UserError(f"{KEY}: {self._file.path} adapts no matrix of the model's blocks")
