"""export_format=huggingface: a whole model, as a folder that transformers loads."""

from jax.sharding import Mesh

from maxtext.checkpoints.huggingface.folder import INDEX
from maxtext.checkpoints.huggingface.settings import UNDONE_BY_BFLOAT16
from maxtext.checkpoints.huggingface.write import json_bytes
from maxtext.commands.export import contents
from maxtext.commands.export.dtype import load, usual_dtype, without_rounding
from maxtext.jobs.setup import Setup

_USAGE = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(FOLDER, dtype="auto")
tokenizer = AutoTokenizer.from_pretrained(FOLDER)
```"""


def prepare(setup: Setup, mesh: Mesh) -> contents.Contents:
    """Returns the weights, with any adapter merged in, the tokenizer and the settings."""
    usual = usual_dtype(setup)
    setup.config = config = without_rounding(setup)
    exporter, limit = contents.make_exporter(setup), config.export_shard_bytes
    settings = exporter.settings(setup.weights.longest_position(config.max_target_length))
    files = contents.tokenizer_files(setup, exporter)
    generation = contents.generation_config(setup)
    values, dtype = load(setup, exporter, mesh, usual)
    settings |= {key: generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    if usual == "bfloat16" and dtype != usual and not config.export_dtype:
        settings[UNDONE_BY_BFLOAT16] = True
    files["generation_config.json"] = json_bytes(generation)
    files["config.json"] = json_bytes(settings | {"torch_dtype": dtype})
    return contents.Contents(
        summary=f"a {settings['architectures'][0]} in {dtype}",
        library="transformers",
        usage=_USAGE,
        weight_files=[*exporter.weight_files(dtype, limit), INDEX],
        write_weights=lambda folder: exporter.write_weights(folder, values, dtype, limit),
        files=files,
    )
