"""Writes a model as a Hugging Face folder."""

import logging

from maxtext.checkpoints.huggingface import settings, write
from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.runtime import cluster
from maxtext.trainers import devices, pretrained
from maxtext.trainers.inputs import Inputs, with_room_for_tags

log = logging.getLogger(__name__)


def export(config: Config) -> None:
    pretrained.require(config, "export", "output_dir")
    config, folder = with_room_for_tags(config), storage.absolute(config.output_dir)
    origin, tokenizer = pretrained.origin(config), Inputs(config).tokenizer
    dtype = config.export_dtype or origin.get("dtype") or config.weight_dtype
    if dtype not in ("float32", "bfloat16", "float16"):
        raise UserError(f"the source's dtype is {dtype!r}; choose an export_dtype")
    with devices.on_mesh(config) as mesh:
        if storage.find(folder):
            raise UserError(f"output_dir={folder} holds files already; name a new folder")
        storage.require_writable(folder, "output_dir")
        model = devices.build_model(config, mesh)
        block, attention = model.config.block, model.config.block.attention
        sizes = {  # global_parameter_scale is in these.
            "base_emb_dim": block.width,
            "base_mlp_dim": block.mlp_width,
            "base_num_decoder_layers": model.config.layers,
            "base_num_query_heads": attention.heads,
            "base_num_kv_heads": attention.kv_heads,
        }
        positions = max(
            origin.get("max_position_embeddings") or 0, pretrained.trained_length(config)
        )
        theirs = settings.to_config(config.public() | sizes, dtype, positions)
        params = pretrained.load_parameters(config, model, mesh)
        cluster.barrier()  # Every host has seen the folder empty.
        write.write_weights(folder, model.config, params, dtype, config.export_shard_bytes)
    generation = origin.get("generation_config", {})
    if tokenizer:
        for name, content in tokenizer_files(tokenizer).items():
            write.write_file(folder, name, content)
        if theirs["model_type"] == "qwen2" and tokenizer.config.kind != "huggingface":
            log.warning(
                "Load this tokenizer with PreTrainedTokenizerFast: beside a Qwen2 model, "
                "AutoTokenizer applies Qwen2's own rules, and makes other ids"
            )
        stops = pretrained.stop_tokens(origin, tokenizer)
        generation |= {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}
        generation.setdefault("bos_token_id", tokenizer.vocabulary.bos)
    else:
        log.warning("No tokenizer is exported, as none is named: see tokenizer_path")
    write.write_json(folder, "generation_config.json", generation)
    tokens = {f"{name}_token_id": generation.get(f"{name}_token_id") for name in ("bos", "eos")}
    write.write_json(folder, "config.json", theirs | tokens)  # Last: without it, nothing loads.
    log.info("Wrote a %s in %s to %s", theirs["architectures"][0], dtype, folder)
