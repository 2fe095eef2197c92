"""The base class of llama.cpp's architectures: their sizes, tensor names and limits.

llama.cpp has one fixed graph for each architecture, and reads only the settings that the graph
uses. A setting that it would ignore is therefore folded into the weights, or refused here.
"""

import functools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from maxtext.checkpoints.gguf import rope
from maxtext.errors import UserError, shorten
from maxtext.models.architecture import Architecture
from maxtext.models.config import DecoderConfig

Tensors = Iterable[tuple[str, np.ndarray]]  # Names and float32 values.
Metadata = dict[str, Any]  # An int is stored as uint32, and a float as float32.

_MOST = 512  # Of layers, and of experts.
_CONTEXT_MULTIPLE = 256  # llama.cpp rounds its context up to this.
# From transformers' names to llama.cpp's, without a block's prefix, ".weight" or ".bias".
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
log = logging.getLogger(__name__)


class GgufArchitecture:
    """A model as one of llama.cpp's architectures. It starts from transformers' tensors.

    Attributes:
      name: llama.cpp's.
      names: as `NAMES`.
      activation: the only one that its MLP has.
      takes_frequencies: it reads a tensor with a divisor for each rotary frequency.
      keys: the model's.
      positions: the longest sequence that the model is meant for.
      mixers: the config of each block's attention.
    """

    name: str
    names: Mapping[str, str] = NAMES
    activation = "silu"
    takes_frequencies = False

    def __init__(self, keys: Architecture, decoder: DecoderConfig, positions: int) -> None:
        self.keys, self.positions = keys, positions
        self.blocks = [block for group in decoder.groups for block in group.cycle * group.repeats]
        self.mixers: list[Any] = [block.mixer for block in self.blocks]

    def metadata(self) -> Metadata:
        """Returns the settings, without the architecture's name before each.

        Raises:
          UserError: if llama.cpp would compute another model.
        """
        a = self.keys
        self.refuse(
            f"has at most {_MOST}",
            base_num_decoder_layers=a.layers > _MOST,
            num_experts=a.num_experts > _MOST,
        )
        self.refuse(
            f"has only {self.activation}", mlp_activations=a.mlp_activations[0] != self.activation
        )
        sizes = {
            "vocab_size": a.vocab_size,
            "context_length": self.positions,
            "embedding_length": a.width,
            "feed_forward_length": a.mlp_width,
            "block_count": a.layers,
            "attention.head_count": a.heads,
            "attention.head_count_kv": a.kv_heads,
        }
        return sizes | self.attention_metadata() | self.window_metadata() | self.expert_metadata()

    def attention_metadata(self) -> Metadata:
        """Returns the settings of the heads, their rotation and the norms."""
        return self.rotary.metadata | {
            "attention.key_length": self.keys.head_dim,
            "attention.value_length": self.keys.head_dim,
            "attention.layer_norm_rms_epsilon": float(self.keys.normalization_layer_epsilon),
        }

    @functools.cached_property
    def rotary(self) -> rope.Rotary:
        """The rotary embedding, which is the same in every layer."""
        return rope.convert(self.mixers[0].rope, self.keys.head_dim, self.takes_frequencies)

    def window_metadata(self) -> Metadata:
        """Returns the settings of a sliding window. By default llama.cpp has none.

        A window hides nothing from a sequence that fits in it, so the context then ends there.
        """
        window = self.keys.sliding_window_size
        if not 0 < window < self.positions:
            return {}
        context = window - window % _CONTEXT_MULTIPLE
        self.refuse(
            f"has no window, and no context below {_CONTEXT_MULTIPLE} tokens",
            sliding_window_size=not context,
        )
        log.warning(
            f"llama.cpp's {self.name} has no sliding window, so the file gives a context of "
            f"{context} tokens, not {self.positions}. Beyond sliding_window_size={window} it would "
            "compute another model"
        )
        return {"context_length": context}

    def periodic_window(self) -> Metadata:
        """Returns the settings of a window on all layers but the last of every so many."""
        a, periods = self.keys, periods_of([bool(mixer.window) for mixer in self.mixers])
        self.refuse(
            "needs layers with a window, and then one without, in a repeating pattern",
            layer_types=a.layer_types and not periods,
            base_num_decoder_layers=not periods,
        )
        return {
            "attention.sliding_window": a.sliding_window_size,
            "attention.sliding_window_pattern": periods[0],
        }

    def expert_metadata(self) -> Metadata:
        """Returns the settings of the mixtures, if there are any."""
        a = self.keys
        if not any(block.feed_forward.routed_experts for block in self.blocks):
            return {}
        return {
            "expert_count": a.num_experts,
            "expert_used_count": a.num_experts_per_tok,
            "expert_feed_forward_length": self.expert_width,
        }

    @property
    def expert_width(self) -> int:
        """The width of one expert."""
        return self.keys.expert_width if self.keys.base_moe_mlp_dim > 0 else self.keys.mlp_width

    def tensors(self, theirs: Tensors) -> Iterator[tuple[str, np.ndarray]]:
        """Yields llama.cpp's tensors for those of transformers, holding one at a time."""
        if (divisors := self.rotary.divisors) is not None:
            yield "rope_freqs.weight", divisors
        for name, x in _with_experts_stacked(theirs, self.keys.num_experts):
            block = re.fullmatch(r"(?:model\.layers|transformer\.h)\.(\d+)\.(.+)", name)
            prefix, inside = (f"blk.{block[1]}.", block[2]) if block else ("", name)
            module, _, kind = inside.rpartition(".")
            if inside not in self.names:
                inside = f"{self.names[module]}.{kind}"
            for own, values in self.convert(self.names.get(inside, inside), x):
                yield prefix + own, values

    def convert(self, name: str, x: np.ndarray) -> Tensors:
        """Returns what llama.cpp wants in place of a tensor, which `names` has renamed."""
        return [(name, x)]

    def refuse(self, because: str, **is_unsupported: Any) -> None:
        """Raises UserError for the first key that is marked. `because` says what llama.cpp does."""
        for key, is_marked in is_unsupported.items():
            if is_marked:
                raise UserError(
                    f"{key}={shorten(getattr(self.keys, key))} cannot be exported as GGUF: "
                    f"llama.cpp's {self.name} {because}. export_format=huggingface keeps it"
                )


def periods_of(marks: list[bool]) -> list[int]:
    """Returns each n above 1 for which all layers are marked but the last of every n."""
    layers = range(1, len(marks) + 1)
    return [period for period in layers[1:] if marks == [layer % period > 0 for layer in layers]]


def _with_experts_stacked(tensors: Tensors, experts: int) -> Tensors:
    """Joins the tensors of single experts, which come in a row, into one [experts, ...]."""
    for name, x in tensors:
        if not (match := re.fullmatch(r"(.+\.experts)\.(\d+)(\..+)", name)):
            yield name, x
            continue
        if (expert := int(match[2])) == 0:
            stack = np.empty((experts, *x.shape), x.dtype)
        stack[expert] = x
        if expert == experts - 1:
            yield match[1] + match[3], stack
