"""Rules for the model: its architecture, and the shards that it must divide into."""

from collections.abc import Iterator

from maxtext.configs import loader
from maxtext.configs.rules import mesh
from maxtext.configs.schema import Config
from maxtext.errors import collected, shorten
from maxtext.models import families
from maxtext.models.architecture import FAMILY_KEYS, uneven_value_heads

# The families that refuse only unusual keys. Any other is always asked.
_PLAIN = "gpt3", "llama2", "mistral", "qwen2", "qwen3"


def obstacles_to_a_model(c: Config) -> Iterator[str]:
    """Refuses keys that describe no model."""
    yield from (conflicts := list(c.conflicts()))
    if not conflicts:  # A family would stop at the first of them.
        yield from _refusals_of_the_family(c)
    if c.heads % (shards := mesh.least_size(c, "tensor")):
        yield (
            f"ici_tensor_parallelism and dcn_tensor_parallelism make {shards} shards, which do "
            f"not divide the {c.heads} query heads; lower them, or change base_num_query_heads"
        )


def obstacles_to_a_step(c: Config) -> Iterator[str]:
    """Refuses rows that are longer than the learned positions. Generation and scoring have none.

    A row of examples may be longer, as each of those is checked for its own depth.
    """
    has_examples = c.use_sft and c.dataset_type != "synthetic" and not c.offline_data_dir
    if 0 < c.trainable_position_size < c.max_target_length and not has_examples:
        yield (
            f"max_target_length={c.max_target_length} is more than the model's "
            f"trainable_position_size={c.trainable_position_size}; lower it"
        )


def obstacles_to_a_run(c: Config) -> Iterator[str]:
    """Refuses a vocabulary that the built-in tokenizer overflows."""
    if c.tokenizer_type == "bytes" and c.vocab_size < 256 and c.dataset_type != "synthetic":
        yield (
            f"vocab_size={c.vocab_size} is smaller than the tokenizer's 256 tokens; "
            "set vocab_size=256 or more"
        )


def idle_keys(c: Config) -> dict[str, str]:
    """Returns the size of a head, where other keys take its place."""
    return {"head_dim": "latent attention has its own sizes"} if c.attention_type == "mla" else {}


def _refusals_of_the_family(c: Config) -> list[str]:
    """Asks the family about the keys that only some families take.

    That loads JAX, so it is left to the run unless the family or the keys are unusual.
    """
    changed = [key for key in FAMILY_KEYS if getattr(c, key) != getattr(loader.defaults(), key)]
    is_unusual = c.head_dim % 2 or (c.attention_bias and c.decoder_block != "qwen2")
    has_other_attention = c.attention_type == "mla" or (
        c.attention_type == "global" and c.sliding_window_size
    )
    if c.decoder_block in _PLAIN and not (changed or is_unusual or has_other_attention):
        return []
    family = families.get(c.decoder_block)
    obstacles = [_not_read(c, key) for key in changed if key not in family.keys]
    with collected(obstacles):
        family.decoder(c)
    if "gdn_num_value_heads" in family.keys:
        shards = mesh.least_size(c, "tensor") * mesh.least_size(c, "context")
        obstacles += uneven_value_heads(c.gdn_num_value_heads, shards)
    return obstacles


def _not_read(c: Config, key: str) -> str:
    readers = [name for name in families.names() if key in families.get(name).keys]
    return (
        f"{key}={shorten(getattr(c, key))} would not act in decoder_block={c.decoder_block}; "
        f"remove it, or take {' or '.join(readers)}"
    )
