"""Lists the tensors in a model's safetensors files, by reading only their headers."""

import dataclasses
import fnmatch
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor

from maxtext.checkpoints.huggingface import quantized, ranges
from maxtext.checkpoints.huggingface.folder import INDEX, Folder
from maxtext.checkpoints.huggingface.ranges import Readable, StoredTensor
from maxtext.checkpoints.huggingface.settings import Description
from maxtext.errors import UserError, shorten
from maxtext.io import storage

REQUESTS = 16  # Open at once to a bucket.
WIDENED = quantized.FP8, quantized.MXFP4
_ROTARY_TABLES = "*.inv_freq"  # Older versions of transformers saved them.
# The ends of the names of weights that are float32 in memory, whatever the others are.
_FLOAT32 = ".e_score_correction_bias", ".A_log", ".dt_bias", ".linear_attn.norm.weight"
_NAMES_IN_LOG = 3
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Contents:
    """The tensors of a model by name, and the names of those that are no part of what we run."""

    tensors: dict[str, Readable]
    skipped: list[str]

    @property
    def quantization(self) -> str:
        """The method by which any of the tensors are quantised; else empty."""
        return next((x.dtype for x in self.tensors.values() if x.dtype in WIDENED), "")

    @property
    def is_all_bfloat16(self) -> bool:
        """Whether the model is in bfloat16, to which transformers too widens what is quantised."""
        dtypes = {x.dtype for name, x in self.tensors.items() if not name.endswith(_FLOAT32)}
        return dtypes - set(WIDENED) == {"BF16"}

    def log_changes(self, model: str) -> None:
        """Says what reading leaves out, and what it widens."""
        if self.skipped:
            kinds = sorted({re.sub(r"\b\d+\b", "*", name) for name in self.skipped})
            if len(kinds) > _NAMES_IN_LOG:  # Whole modules, such as a vision tower.
                kinds = sorted({".".join(name.split(".")[:3]) for name in self.skipped})
            more = " and more" if len(kinds) > 2 * _NAMES_IN_LOG else ""
            log.info(
                f"Left out {len(self.skipped):,} tensors of {model} that are not weights of its "
                f"text model: {', '.join(kinds[: 2 * _NAMES_IN_LOG])}{more}"
            )
        if method := self.quantization:
            log.info(
                f"The {method} weights of {model} are widened as they are read. Nothing runs in "
                f"{method}, and no checkpoint or export is quantised"
            )


def list_contents(folder: Folder, model: Description) -> Contents:
    """Returns the tensors of a folder. Raises UserError if a file is missing or damaged."""
    stored = _headers(folder)
    patterns = [_ROTARY_TABLES, *model.layout.skipped]
    is_skipped = re.compile("|".join(map(fnmatch.translate, patterns))).match
    layers = model.keys["base_num_decoder_layers"] if model.layout.skips_later_layers else None
    skipped = [name for name in stored if is_skipped(name) or _is_past(name, layers)]
    for name in skipped:
        del stored[name]
    try:
        return Contents(quantized.joined(stored, model.quantization), skipped)
    except ValueError as error:
        raise UserError(
            f"{folder.name} does not fit the quantization_config of its config.json: {error}"
        ) from None


def _is_past(name: str, layers: int | None) -> bool:
    found = layers and re.search(r"\blayers\.(\d{1,9})\.", name)
    return bool(layers and found and int(found[1]) >= layers)


def weight_files(folder: Folder) -> list[str]:
    """Returns the names of the safetensors files that the folder should have, sorted."""
    listed = folder.read_json(INDEX).get("weight_map")
    names = set(map(str, listed.values())) if isinstance(listed, dict) else {"model.safetensors"}
    return sorted(names)


def _headers(folder: Folder) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    with ThreadPoolExecutor(REQUESTS if storage.is_remote(folder.name) else 1, "headers") as pool:
        for tensors in pool.map(lambda file: _header(folder, file), weight_files(folder)):
            stored |= tensors
    return stored


def _header(folder: Folder, file: str) -> dict[str, StoredTensor]:
    if os.path.basename(file) != file or not (path := folder.find(file)):
        raise UserError(
            f"load_parameters_path: {folder.name} has no {shorten(file)}. Only safetensors are "
            "read, as loading pytorch_model.bin can run code"
        )
    with ranges.reporting_damage(path):
        return ranges.read_header(path)
