"""`maxtext export`: writes a model as a Hugging Face folder."""

import logging
from typing import Any

import numpy as np
from jax.sharding import Mesh

from maxtext.checkpoints.huggingface import output, write
from maxtext.checkpoints.huggingface.folder import INDEX
from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.checkpoints.source import HuggingFaceSource
from maxtext.commands import export_dtype
from maxtext.commands.export_dtype import HALVES, Start
from maxtext.configs.schema import Config
from maxtext.inference.text import stop_tokens
from maxtext.io import storage
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.model import build_model
from maxtext.jobs.definition import Invocation
from maxtext.jobs.setup import Setup
from maxtext.jobs.start import StartUnknown, recover_start
from maxtext.models import params
from maxtext.models.weights import Role, Tree

log = logging.getLogger(__name__)


def export(invocation: Invocation) -> None:
    """Writes the weights, the tokenizer and the settings into output_dir."""
    invocation.config.require("export", "load_parameters_path", "output_dir")
    setup = Setup.for_weights(invocation.config)
    usual, setup.config = _usual_dtype(setup), _without_rounding(setup)
    config, folder = setup.config, storage.absolute(setup.config.output_dir)
    with devices.on_mesh(config) as mesh, output.reserved(folder):
        exporter = write.Exporter(build_model(config, mesh), config)
        settings = exporter.settings(setup.weights.longest_position(config.max_target_length))
        files, generation = _tokenizer_files(setup, exporter), _generation_config(setup)
        values, dtype = _load(setup, exporter, mesh, usual)
        settings |= {key: generation.get(key) for key in ("bos_token_id", "eos_token_id")}
        files["generation_config.json"] = write.json_bytes(generation)
        # It comes last: without it, nothing loads.
        files["config.json"] = write.json_bytes(settings | {"torch_dtype": dtype})
        shards = exporter.weight_files(dtype, config.export_shard_bytes)
        with output.writing(folder, [*shards, INDEX, *files]):
            exporter.write_weights(folder, values, dtype, config.export_shard_bytes)
            for name, content in files.items():
                write.write_file(folder, name, content)
    log.info("Wrote a %s in %s to %s", settings["architectures"][0], dtype, folder)


def _usual_dtype(setup: Setup) -> str:
    """Returns the dtype of the Hugging Face model that the weights came from, else weight_dtype."""
    dtype = setup.weights.origin.get("dtype") or setup.config.weight_dtype
    return dtype if dtype in HALVES else "float32"


def _without_rounding(setup: Setup) -> Config:
    """Returns the config that loads the weights as they are stored, whatever weight_dtype says."""
    source, dtype = setup.weights, "float32"
    if source.origin.get("dtype") == "bfloat16":
        dtype = setup.config.weight_dtype
    stored = source.keys.get("weight_dtype", dtype)
    return setup.config.model_copy(update={"dtype": "float32", "weight_dtype": stored})


def _load(setup: Setup, exporter: write.Exporter, mesh: Mesh, usual: str) -> tuple[Tree, str]:
    """Returns the parameters, and the dtype in which to write them."""
    config, model = setup.config, exporter.model
    first_choice = config.export_dtype or usual
    # Weights that were trained in bfloat16, and have no adapter to merge, need no measuring.
    is_narrow = config.weight_dtype == "bfloat16" and not model.config.options.lora_rank
    is_measured = first_choice in HALVES and not (
        is_narrow and first_choice == "bfloat16" and setup.weights.origin.get("dtype")
    )
    start = _start(setup, exporter, mesh) if is_measured else Start()
    values = setup.load_parameters(model, mesh)
    if is_measured and not start.samples and setup.weights.keys.get("lora.enable_lora"):
        start = Start(
            _samples(exporter, _without_adapters(exporter, values)), start.unknown_because
        )
    if config.export_dtype:
        if config.export_dtype in HALVES:
            export_dtype.warn_of_loss(exporter.tensors(values), start, config.export_dtype)
        return values, config.export_dtype
    if usual in HALVES or is_narrow:
        first = usual if usual in HALVES else "bfloat16"
        return values, export_dtype.choose(lambda: exporter.tensors(values), start, first)
    return values, usual


def _start(setup: Setup, exporter: write.Exporter, mesh: Mesh) -> Start:
    """Returns samples of the weights before training. The whole of them is freed again."""
    if isinstance(setup.weights, HuggingFaceSource):
        return Start(unknown_because="a Hugging Face folder does not say what it was trained from")
    try:
        return Start(_samples(exporter, recover_start(setup, exporter.model, mesh)))
    except StartUnknown as cause:
        return Start(unknown_because=str(cause))


def _without_adapters(exporter: write.Exporter, values: Tree) -> Tree:
    adapters = params.with_role(exporter.model.weights, Role.ADAPTER)
    return params.select(values, params.flatten(values).keys() - adapters)


def _samples(exporter: write.Exporter, values: Tree) -> dict[str, np.ndarray]:
    return {name: export_dtype.sample(x) for name, x in exporter.tensors(values)}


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
