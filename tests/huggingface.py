"""The tiny Hugging Face models, and what tests of fine-tuning share."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from maxtext.configs import loader
from maxtext.data import trees
from maxtext.jobs.builders import devices
from maxtext.jobs.builders.model import validated_model
from maxtext.jobs.setup import Setup
from tests import helpers

ROOT = Path(__file__).parent / "reference" / "huggingface"
LLAMA, QWEN3 = ROOT / "hf_tiny_llama", ROOT / "hf_tiny_qwen3"
FAMILIES = {path.name: path for path in sorted(ROOT.with_name("families").iterdir())}
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHORT = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TRACE = "<Parallel><Thread>1 ab</Thread><Thread>2 cde</Thread></Parallel>f"
# Settings that our checkpoints may have, and that export must put into the weights or the config.
STYLES = {
    "llama2": "logits_via_embedding=True",
    "llama3.1": "rope_type=llama3.1 rope_original_length=16 scan_layers=False",
    "mistral": "decoder_block=mistral attention_type=local_sliding sliding_window_size=5",
    "qwen2": "decoder_block=qwen2 attention_bias=True rope_scaling=linear base_mlp_dim=128",
    "qwen3": "decoder_block=qwen3 use_qk_norm=True rope_type=llama3.1",
    "gemma": "model_name=gemma-2b normalize_embedding_logits=False",
    "gemma2": "model_name=gemma2-2b sliding_window_size=5 final_logits_soft_cap=1",
    "gemma3": "model_name=gemma3-27b sliding_window_size=5 base_num_decoder_layers=7",
    "yarn": "rope_type=yarn rope_factor=4 original_max_position_embeddings=16",
}
_EXPERTS = "num_experts=4 num_experts_per_tok=2"
_MULTIPLIERS = "embedding_multiplier=3 residual_multiplier=0.5 logits_scaling=2"
STYLES_OF_OTHERS = {
    "gpt2": "decoder_block=gpt2 trainable_position_size=64 base_num_kv_heads=4 "
    "mlp_activations=[gelu] logits_via_embedding=True",
    "mixtral": f"decoder_block=mixtral {_EXPERTS} rope_type=llama3.1 logits_via_embedding=True",
    "mixtral_as_qwen3_moe": f"decoder_block=mixtral {_EXPERTS} use_qk_norm=True "
    "renormalize_routing=False attention_type=local_sliding sliding_window_size=5",
    "qwen3_moe_as_mixtral": f"decoder_block=qwen3_moe {_EXPERTS} base_moe_mlp_dim=16",
    "granite_moe": f"decoder_block=granite_moe {_EXPERTS} {_MULTIPLIERS} fold_query_scale=True",
    "qwen3_5_as_qwen3_next": " ".join(helpers.HYBRID)
    + " decoder_block=qwen3_5 use_qk_norm=True logits_via_embedding=True rope_type=yarn",
}


def tree_cases():
    return list(map(json.loads, (ROOT / "tree_cases.jsonl").read_text().splitlines()))


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def changed(source, folder, **settings):
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def with_tensors(source, folder, change, **settings):
    """A copy of a model, whose tensors by name `change` has altered in place."""
    file = changed(source, folder, **settings) / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    change(tensors)
    file.unlink()
    safetensors.numpy.save_file(tensors, file)
    return folder


def on_weights(path, function, *arguments):
    """`function(model, params)`, on all devices."""
    keys = [f"load_parameters_path={path}", "dtype=float32", *arguments]
    setup = Setup(loader.load(keys).config)
    with devices.on_mesh(setup.config) as mesh:
        model = validated_model(setup.config)
        return function(model, setup.load_parameters(model, mesh))


def logits(path, forests, *arguments):
    """[rows, tokens, vocabulary], of each token's successors."""
    rows = [[item] for item in forests] + [[]] * (8 - len(forests))
    length = len(forests[0].tokens)
    batch = trees.pack_forests(rows, length + -length % 8).replace(sources=None)

    def compute(model, params):
        def run(params):
            return helpers.logits(model.output(params, batch))

        return np.asarray(jax.jit(run)(params))[: len(forests), :length]

    return on_weights(path, compute, *arguments)


def chains(ids):
    return [trees.forest(np.asarray(row, np.int32)) for row in ids]


def fine_tune(run, rows, *arguments):
    data = write_rows(run.root / f"{run.name}_rows.jsonl", rows)
    keys = "dataset_type=files", f"train_files={data}", f"chat_template={SHORT}"
    return helpers.maxtext("sft", *run.arguments(*keys, *arguments))


def export(items, folder, *arguments):
    keys = f"load_parameters_path={items}", f"output_dir={folder}"
    helpers.maxtext("export", *keys, *arguments).succeeded()
    return folder


def scored_rows(expected):
    """The batch of a family's expected.json, with a row for each chain and for the tree."""
    forests = [
        trees.forest(*(np.array(row[x], np.int32) for x in ("tokens", "parents") if x in row))
        for row in expected["rows"]
    ]
    longest = max(len(item.tokens) for item in forests)
    return trees.pack_forests([[item] for item in forests], longest + -longest % 64)


def on_one_device(path, *arguments):
    """The setup, the model and its weights, under `jax.set_mesh(helpers.mesh())`."""
    keys = f"load_parameters_path={path}", "dtype=float32", "max_target_length=64", *arguments
    setup = Setup(loader.load(keys).config)
    model = validated_model(setup.config)
    return setup, model, setup.load_parameters(model, helpers.mesh())
