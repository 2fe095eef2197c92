"""export_format=peft: a LoRA adapter without its base, as a folder that PEFT loads."""

import dataclasses
import logging

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from maxtext.checkpoints import reading
from maxtext.checkpoints.adapters import peft_layout
from maxtext.checkpoints.adapters.ours import RunAdapter
from maxtext.checkpoints.adapters.peft_write import PeftExporter
from maxtext.checkpoints.adapters.stored import PEFT_SETTINGS, PEFT_WEIGHTS, Base, StoredAdapter
from maxtext.checkpoints.huggingface import folder, settings
from maxtext.checkpoints.huggingface.write import cast, json_bytes, write_file
from maxtext.commands.export import contents
from maxtext.configs.schema import Config
from maxtext.errors import UserError
from maxtext.io import storage
from maxtext.jobs.setup import Setup
from maxtext.models import params
from maxtext.models.architecture import Architecture
from maxtext.models.model import Model
from maxtext.models.weights import Role, Tree

_USAGE = """```python
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained(
    PeftConfig.from_pretrained(FOLDER).base_model_name_or_path, dtype="float32"
)
{resize}model = PeftModel.from_pretrained(base, FOLDER)
```"""
_MERGE = "use export_format=huggingface, which writes the whole model"
log = logging.getLogger(__name__)


def prepare(setup: Setup, mesh: Mesh) -> contents.Contents:
    """Returns the adapter's matrices, any tables that were trained, and the tokenizer."""
    adapter = _adapter(setup)
    base = adapter.base
    if setup.adapter:  # Those weights are named now, wherever the adapter found them before.
        base = dataclasses.replace(base, path=setup.weights.name)
    stored_dtype = adapter.keys.get("weight_dtype", "float32")
    setup.config = c = setup.config.model_copy(update={"weight_dtype": stored_dtype})
    exporter = contents.make_exporter(setup)
    exporter.settings(c.max_target_length)  # It refuses a model that transformers does not have.
    has_tables = c.parallel_threads or getattr(c, "lora.train_embeddings")
    has_tables |= isinstance(adapter, RunAdapter) and adapter.has_tables
    found = folder.locate(base.path, c.hf_access_token)
    vocab_size, prefixes = _compare_with_base(c, base, found, has_tables)
    peft = PeftExporter(exporter, has_tables, prefixes)
    written = peft.settings(base.path if found else None)
    files = contents.tokenizer_files(setup, exporter) | {PEFT_SETTINGS: json_bytes(written)}
    dtype = c.export_dtype or "float32"
    values = _trained_part(setup, exporter.model, mesh, has_tables)
    tensors = {
        name: cast(name, np.ascontiguousarray(x), jnp.dtype(dtype))
        for name, x in peft.tensors(values).items()
    }
    notes = {"format": "pt"} | _notes(written, base if found else Base())
    resize = f"base.resize_token_embeddings({c.vocab_size})\n" * (vocab_size != c.vocab_size)
    if resize:
        log.warning(f"Tokens were added, so before PEFT loads the adapter, call {resize.strip()}")
    if qtype := getattr(c, "lora.lora_weight_qtype"):
        log.warning(
            f"The adapter ran on a base in {qtype}, and PEFT will put it on the base in floats, "
            "where its results differ a little. export_format=huggingface keeps them"
        )
    return contents.Contents(
        summary=f"a LoRA adapter of rank {written['r']} in {dtype}",
        library="peft",
        usage=_USAGE.format(resize=resize),
        weight_files=[PEFT_WEIGHTS],
        write_weights=lambda to: write_file(
            to, PEFT_WEIGHTS, safetensors.numpy.save(tensors, notes)
        ),
        files=files,
        is_adapter=True,
    )


def _adapter(setup: Setup) -> StoredAdapter:
    """Returns the adapter to export. Raises UserError if there is none, or it has no base."""
    if setup.adapter:
        return setup.adapter
    if not setup.weights.keys.get("lora.enable_lora"):
        raise UserError(
            f"export_format=peft writes an adapter, and {setup.weights.name} has none, as it was "
            f"not trained with lora.enable_lora=True; {_MERGE}"
        )
    adapter = RunAdapter(setup.weights.name)
    if not adapter.base.path:
        raise UserError(
            f"export_format=peft needs a base for the adapter, and {adapter.name} names none, as "
            f"its run began without load_parameters_path; {_MERGE}"
        )
    return adapter


def _trained_part(setup: Setup, model: Model, mesh: Mesh, has_tables: bool) -> Tree:
    """Returns the adapters and any tables. Of a run's checkpoint, nothing else is read."""
    if setup.adapter or (has_tables and not RunAdapter(setup.weights.name).has_tables):
        return setup.load_parameters(model, mesh)
    roles = [Role.ADAPTER, *[Role.EMBEDDING, Role.HEAD] * has_tables]
    paths = params.with_role(model.weights, *roles)
    return params.unflatten(reading.read(setup.weights, model, mesh, paths, has_adapters=True))


def _compare_with_base(
    c: Config, base: Base, found: folder.Folder | None, has_tables: bool
) -> tuple[int, dict[str, str]]:
    """Returns the base's vocab_size, and the prefixes of its modules.

    Raises:
      UserError: if the run has changed a key of the base, which an adapter cannot do.
    """
    if not found:
        cause = (
            "is no Hugging Face model. Export that too, with export_dtype=float32, and give the "
            "result to PEFT"
            if storage.exists(f"{base.path}/_METADATA")
            else "is gone. If it has moved, name it with load_parameters_path, and the run with "
            "lora.lora_restore_path"
        )
        log.warning(f"The adapter names no base, as {base.path} {cause}")
        return c.vocab_size, {}
    described = settings.describe(found)
    keys = described.keys
    free = {"vocab_size", "logits_via_embedding"} if has_tables else {"logits_via_embedding"}
    if keys["decoder_block"] == "gpt2":
        free.add("fused_qkv")
    for key in sorted((keys.keys() & Architecture.model_fields.keys()) - free):
        if getattr(c, key) != keys[key]:
            raise UserError(
                f"export_format=peft cannot hold {key}={getattr(c, key)}, as PEFT takes that from "
                f"{base.path}, which has {keys[key]}; {_MERGE}"
            )
    has_images = found.read_json("config.json").get("text_config")
    return keys["vocab_size"], dict(described.layout.prefixes_with_images) if has_images else {}


def _notes(written: dict, base: Base) -> dict[str, str]:
    """Returns what we add to the file's metadata, for when we read it again."""
    has_gate_up = peft_layout.GATE_UP in written.get("rank_pattern", {})
    notes = {peft_layout.OWN_RANKS: "true"} if has_gate_up else {}
    if base.checksum is not None:
        notes |= {peft_layout.CHECKSUM: str(base.checksum), peft_layout.CHECKSUM_DTYPE: base.dtype}
    return notes
