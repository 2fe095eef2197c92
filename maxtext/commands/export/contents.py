"""The `Contents` that each export format returns, and helpers that the formats share."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from maxtext.checkpoints.huggingface import tokenizer_files as converted
from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.inference.text import stop_tokens
from maxtext.jobs.builders.model import model_config
from maxtext.jobs.setup import Setup
from maxtext.models.model import Model

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Contents:
    """An export that has been checked, and of which nothing is written yet.

    Attributes:
      summary: completes "Wrote ..." and "This is ...", as "a LlamaForCausalLM in float16" does.
      library: the one that loads it, as the hub spells it: the card's library_name.
      usage: Markdown for the card, on how to load it. It must hold no text of a user's.
      weight_files: the names of all files that `write_weights` may write.
      write_weights: writes those into a folder. Every process calls it, and process 0 writes.
      files: the content of the other files, by name. They are written last, in this order, so the
        one without which nothing loads should come last.
      is_adapter: it needs its base model.
      is_quantized: its weights are in fewer than 16 bits.
    """

    summary: str
    library: str
    usage: str
    weight_files: Sequence[str]
    write_weights: Callable[[str], None]
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    is_adapter: bool = False
    is_quantized: bool = False


def make_exporter(setup: Setup) -> Exporter:
    """Returns the exporter of the config's model. It is never run, so no kernel is tried for it."""
    return Exporter(Model(model_config(setup.config)), setup.config)


def tokenizer_files(setup: Setup, exporter: Exporter) -> dict[str, bytes]:
    """Returns the files that `AutoTokenizer` loads; none, with a warning, if none is named."""
    if not (tokenizer := setup.tokenizer):
        log.warning("No tokenizer is exported, as none is named: see tokenizer_path")
        return {}
    if exporter.layout.tokenizer_warning and tokenizer.config.kind != "huggingface":
        log.warning(exporter.layout.tokenizer_warning)
    return converted.tokenizer_files(tokenizer)


def generation_config(setup: Setup) -> dict[str, Any]:
    """Returns generation_config.json: the original model's, with our tokenizer's special tokens."""
    origin = setup.weights.origin
    generation = dict(origin.get("generation_config", {}))
    if tokenizer := setup.tokenizer:
        stops = stop_tokens(origin, tokenizer)
        generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
        generation.setdefault("bos_token_id", tokenizer.vocabulary.bos)
    return generation
