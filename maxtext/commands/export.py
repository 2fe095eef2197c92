"""`maxtext export`: writes a model as a Hugging Face folder."""

import logging
from typing import Any

from maxtext.checkpoints.huggingface import write
from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.errors import UserError
from maxtext.inference.text import stop_tokens
from maxtext.io import storage
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.model import build_model
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.runtime import cluster

log = logging.getLogger(__name__)


def export(invocation: Invocation) -> None:
    """Writes the weights, the tokenizer and the settings into output_dir."""
    invocation.config.require("export", "load_parameters_path", "output_dir")
    setup = Setup(invocation.config)
    config, folder = setup.config, storage.absolute(setup.config.output_dir)
    source, tokenizer = setup.weights, setup.tokenizer
    dtype = config.export_dtype or source.origin.get("dtype") or config.weight_dtype
    if dtype not in ("float32", "bfloat16", "float16"):
        raise UserError(f"the source's dtype is {dtype!r}; choose an export_dtype")
    with devices.on_mesh(config) as mesh:
        if storage.find(folder):
            raise UserError(f"output_dir={folder} holds files already; name a new folder")
        storage.require_writable(folder, "output_dir")
        model = build_model(config, mesh)
        exporter = write.Exporter(model, config)
        settings = exporter.settings(dtype, source.longest_position(config.max_target_length))
        params = setup.load_parameters(model, mesh)
        cluster.barrier()  # Every host has seen the folder empty.
        exporter.write_weights(folder, params, dtype, config.export_shard_bytes)
    if tokenizer:
        for name, content in tokenizer_files(tokenizer).items():
            write.write_file(folder, name, content)
        if exporter.layout.tokenizer_warning and tokenizer.config.kind != "huggingface":
            log.warning(exporter.layout.tokenizer_warning)
    else:
        log.warning("No tokenizer is exported, as none is named: see tokenizer_path")
    generation = _generation_config(setup)
    write.write_json(folder, "generation_config.json", generation)
    tokens = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    write.write_json(folder, "config.json", settings | tokens)  # Last: without it, nothing loads.
    log.info("Wrote a %s in %s to %s", settings["architectures"][0], dtype, folder)


def _generation_config(setup: Setup) -> dict[str, Any]:
    """Returns generation_config.json: the original model's, with our tokenizer's special tokens."""
    origin = setup.weights.origin
    generation = dict(origin.get("generation_config", {}))
    if tokenizer := setup.tokenizer:
        stops = stop_tokens(origin, tokenizer)
        generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
        generation.setdefault("bos_token_id", tokenizer.vocabulary.bos)
    return generation
