"""The weights that load_parameters_path names, fitted to this job's model."""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from maxtext.checkpoints import record
from maxtext.checkpoints.huggingface import folder, settings
from maxtext.configs.schema import Config
from maxtext.data.text.chat import Chat
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError
from maxtext.models import weights
from maxtext.models.model import Model
from maxtext.models.weights import Tree
from maxtext.trainers.inputs import Inputs

_VOCABULARY_AXES = {"token_embedder/embedding": 0, "decoder/logits_dense/kernel": 1}
log = logging.getLogger(__name__)


def require(config: Config, command: str, *keys: str) -> None:
    for key in "load_parameters_path", *keys:
        if not getattr(config, key):
            raise UserError(f"`maxtext {command}` needs {key}")


def origin(config: Config) -> dict[str, Any]:
    """Of the Hugging Face model that the weights first came from; empty if none."""
    if not (path := config.load_parameters_path):
        return {}
    if model := folder.locate(path, config.hf_access_token):
        return settings.origin(model)
    saved = record.read_record(record.items_folder(path))
    return saved.origin if saved else {}


def load_parameters(config: Config, model: Model, mesh: Mesh) -> Tree:
    """Adapters and tags that the source lacks are added."""
    path = config.load_parameters_path
    if found := folder.locate(path, config.hf_access_token):
        from maxtext.checkpoints.huggingface.read import read_weights

        keys, path = settings.architecture(found), found.name
    else:
        from maxtext.checkpoints.restore import Checkpoint

        checkpoint = Checkpoint(path := record.items_folder(path), "load_parameters_path")
        saved = record.read_record(path)
        keys = (saved.config if saved else {}) | {
            "vocab_size": checkpoint.vocab_size(config.vocab_size)
        }
    needs_tags = config.parallel_threads and not keys.get("parallel_threads")
    tokenizer = Inputs(config).tokenizer if needs_tags else None
    rows = min(keys["vocab_size"], config.vocab_size) if tokenizer else config.vocab_size
    stored = flatten_dict(
        Model(dataclasses.replace(model.config, vocab_size=rows)).abstract_params(mesh), sep="/"
    )
    fresh = {
        name: weight
        for name, weight in flatten_dict(model.weights, sep="/").items()
        if "/lora_" in name and not keys.get("lora.enable_lora")
    }
    abstract = unflatten_dict({k: v for k, v in stored.items() if k not in fresh}, sep="/")
    if found:
        params = read_weights(found, abstract)
    else:
        total = saved.weights_checksum if saved else None
        params = checkpoint.restore({"params": {"params": abstract}}, total)["params"]["params"]
    log.info("Loaded the weights of %s", path)

    made = weights.initialize(fresh, config.init_weights_seed, config.weight_dtype, mesh)
    leaves = flatten_dict(params, sep="/") | flatten_dict(made, sep="/")
    wanted = flatten_dict(model.abstract_params(mesh), sep="/")
    for name in leaves.keys() & _VOCABULARY_AXES if tokenizer else ():
        assert tokenizer
        leaves[name] = _with_tags(leaves[name], _VOCABULARY_AXES[name], wanted[name], tokenizer)
    return unflatten_dict(leaves, sep="/")


def _with_tags(table: jax.Array, axis: int, like: Any, tokenizer: Tokenizer) -> jax.Array:
    """A tag's row is the mean of those that spell it without its brackets. Any other new row is
    the mean of all, which gives it a middling logit."""
    spellings = tokenizer.encode_marked([tag.strip("<>") for tag in tokenizer.new])

    def grown(table: jax.Array) -> jax.Array:
        old = jnp.moveaxis(table, axis, 0).astype(jnp.float32)
        extra = jnp.broadcast_to(old.mean(0), (like.shape[axis] - len(old), old.shape[1]))
        new = jnp.concatenate([old, extra])
        for row, spelling in zip(tokenizer.new.values(), spellings, strict=True):
            new = new.at[row].set(old[np.array(spelling)].mean(0))
        return jnp.moveaxis(new, 0, axis).astype(like.dtype)

    return jax.jit(grown, out_shardings=like.sharding)(table)


def trained_length(config: Config) -> int:
    """The max_target_length of the run that saved the weights, or else this one's."""
    is_ours = not folder.locate(config.load_parameters_path, config.hf_access_token)
    saved = is_ours and record.read_record(record.items_folder(config.load_parameters_path))
    return saved.config["max_target_length"] if saved else config.max_target_length * is_ours


def stop_tokens(source: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    """The source's, the tokenizer's end token, and what the chat template ends a turn with."""
    listed = source.get("generation_config", {}).get("eos_token_id")
    found = [
        *np.ravel(listed).tolist(),
        tokenizer.vocabulary.eos,
        Chat(tokenizer, True).end_of_turn,
    ]
    return list(dict.fromkeys(token for token in found if isinstance(token, int)))
