"""`maxtext export`: writes a model as a Hugging Face folder."""

import logging
from typing import Any

from maxtext.checkpoints.huggingface import output, write
from maxtext.checkpoints.huggingface.folder import INDEX
from maxtext.checkpoints.huggingface.settings import UNDONE_BY_BFLOAT16
from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.commands import export_dtype
from maxtext.inference.text import stop_tokens
from maxtext.io import storage
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.model import build_model
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup

log = logging.getLogger(__name__)


def export(invocation: Invocation) -> None:
    """Writes the weights, the tokenizer and the settings into output_dir."""
    invocation.config.require("export", "load_parameters_path", "output_dir")
    setup = Setup.for_weights(invocation.config)
    usual = export_dtype.usual_dtype(setup)
    setup.config = export_dtype.without_rounding(setup)
    config, folder = setup.config, storage.absolute(setup.config.output_dir)
    with devices.on_mesh(config, cpu_is_enough=True) as mesh, output.reserved(folder):
        exporter = write.Exporter(build_model(config, mesh), config)
        settings = exporter.settings(setup.weights.longest_position(config.max_target_length))
        files = _tokenizer_files(setup, exporter)
        generation = _generation_config(setup)
        values, dtype = export_dtype.load(setup, exporter, mesh, usual)
        settings |= {key: generation.get(key) for key in ("bos_token_id", "eos_token_id")}
        if usual == "bfloat16" and dtype != usual and not config.export_dtype:
            settings[UNDONE_BY_BFLOAT16] = True
        files["generation_config.json"] = write.json_bytes(generation)
        # It comes last: without it, nothing loads.
        files["config.json"] = write.json_bytes(settings | {"torch_dtype": dtype})
        shards = exporter.weight_files(dtype, config.export_shard_bytes)
        with output.writing(folder, [*shards, INDEX, *files]):
            exporter.write_weights(folder, values, dtype, config.export_shard_bytes)
            for name, content in files.items():
                write.write_file(folder, name, content)
    log.info("Wrote a %s in %s to %s", settings["architectures"][0], dtype, folder)


def _tokenizer_files(setup: Setup, exporter: write.Exporter) -> dict[str, bytes]:
    if not (tokenizer := setup.tokenizer):
        log.warning("No tokenizer is exported, as none is named: see tokenizer_path")
        return {}
    if exporter.layout.tokenizer_warning and tokenizer.config.kind != "huggingface":
        log.warning(exporter.layout.tokenizer_warning)
    return dict(tokenizer_files(tokenizer))


def _generation_config(setup: Setup) -> dict[str, Any]:
    """Returns generation_config.json: the original model's, with our tokenizer's special tokens."""
    origin = setup.weights.origin
    generation = dict(origin.get("generation_config", {}))
    if tokenizer := setup.tokenizer:
        stops = stop_tokens(origin, tokenizer)
        generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
        generation.setdefault("bos_token_id", tokenizer.vocabulary.bos)
    return generation
