"""The real llama.cpp gives our tokens and our greedy text from the GGUF files that we export.

LLAMA_SERVER is the path that `third_party/tools.sh llama.cpp` prints. Without it these tests fail.
"""

import contextlib
import json
import os
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

import jax
import numpy as np
import pytest
from tokenizers import pre_tokenizers

from maxtext.checkpoints.gguf import architectures, byte_level
from maxtext.checkpoints.huggingface.write import Exporter, json_bytes
from maxtext.data import trees
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from tests import corpora, helpers
from tests import huggingface as hf
from tests.exporting import cases

PROMPT = "The cat sat on the mat, and then it ran home to eat."  # Longer than the windows.
EXACT = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
NO_WINDOW = "attention_type=global sliding_window_size=0"
MAXTEXT_CASE = hf.ROOT.with_name("llama3_1_tiny")
# Keys take away what llama.cpp lacks, and add what the tiny models do.
MODELS = {
    "llama2": (hf.LLAMA, "rope_scaling=llama3 rope_original_length=16"),
    "mistral": (hf.LLAMA, "rope_scaling=linear rope_scaling_factor=2"),
    "mixtral": (hf.FAMILIES["mixtral"], NO_WINDOW),
    "qwen2": (hf.LLAMA, ""),
    "qwen3": (hf.FAMILIES["qwen3_yarn"], "rope_attention_factor=1.3"),
    "qwen3_moe": (hf.FAMILIES["qwen3_moe"], ""),
    "qwen3_next": (None, "decoder_block=qwen3_next"),
    "qwen3_5": (hf.FAMILIES["qwen3_5_moe"], "normalization_layer_epsilon=1e-6"),
    "qwen3_5_dense": (None, "decoder_block=qwen3_5_dense"),
    "granite": (hf.FAMILIES["granite"], ""),
    "granite_moe": (hf.FAMILIES["granite_moe"], ""),
    "gemma": (hf.FAMILIES["gemma"], ""),
    "gemma2": (hf.FAMILIES["gemma2"], ""),
    "gemma3": (hf.FAMILIES["gemma3_text"], ""),
    "gpt2": (hf.FAMILIES["gpt2"], ""),
    "gpt_oss": (hf.FAMILIES["gpt_oss"], "rope_truncate=True"),
    "deepseek": (hf.FAMILIES["deepseek_v3"], "beta_fast=32 beta_slow=1"),
}


def program(name):
    server = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    assert server, "set LLAMA_SERVER=$(third_party/tools.sh llama.cpp)"
    return Path(server).with_name(name)


@contextlib.contextmanager
def serving(path, *options):
    """Yields a function that asks llama.cpp's server."""
    port, log = helpers.free_port(), path.with_suffix(".log")
    command = program("llama-server"), "-m", path, "--host", "127.0.0.1", "--port", port
    options = "-t", 1, "-c", 256, "-np", 1, "--no-warmup", "--offline", "-fit", "off", *options
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **request):
        body = json.dumps(request).encode() if request else None
        with direct.open(f"http://127.0.0.1:{port}/{route}", body, timeout=120) as answer:
            return json.load(answer)

    with log.open("w") as out:
        server = subprocess.Popen(map(str, [*command, *options]), stdout=out, stderr=out)
    try:
        while True:
            assert server.poll() is None, log.read_text(errors="replace")[-2000:]
            with contextlib.suppress(OSError):
                ask("health")
                break
            time.sleep(0.02)
        yield ask
    finally:
        server.kill()
        server.wait()


def export(source, folder, *keys):
    return hf.export(source, folder, "export_format=gguf", *keys) / "model.gguf"


def our_logprobs(source, tokens, *keys):
    """[tokens, vocabulary], of each token's successors."""
    batch = trees.pack_forests([hf.chains([tokens])], 64).replace(sources=None)
    with jax.set_mesh(helpers.mesh()):
        _, model, values = hf.on_one_device(source, *keys)
        logits = jax.jit(lambda x: helpers.logits(model.output(x, batch)))(values)
    return np.asarray(jax.nn.log_softmax(logits))[0, : len(tokens)]


def check_greedy(source, folder, keys, dtype="float32", tolerance=0.01):
    """Each token that llama.cpp chooses is the one that we would, and is as likely."""
    tokenizer = cases.ascii_only(folder / "tokenizer")
    keys = *keys, "tokenizer_type=huggingface", f"tokenizer_path={folder}/tokenizer", "add_bos=True"
    path = export(source, folder / "out", *keys, f"export_dtype={dtype}")
    with serving(path, *EXACT) as ask:
        prompt = ask("tokenize", content=PROMPT, add_special=True)["tokens"]
        answer = ask("completion", prompt=PROMPT, n_predict=8, temperature=0, n_probs=5)
    assert prompt == tokenizer.encode([PROMPT])[0][:-1].tolist()
    steps = answer["completion_probabilities"]
    tokens = [step["id"] for step in steps]
    ours = our_logprobs(source, prompt + tokens, *keys)[len(prompt) - 1 : -1]
    assert tokens == ours.argmax(-1).tolist()
    assert answer["content"] == tokenizer.show([x for x in tokens if not tokenizer.name(x)])
    for step, expected in zip(steps, ours, strict=True):
        ids, theirs = zip(*((x["id"], x["logprob"]) for x in step["top_logprobs"]), strict=True)
        np.testing.assert_allclose(theirs, expected[list(ids)], atol=tolerance, rtol=0)


def add_biases(tensors):
    rng = np.random.default_rng(0)
    for name in [
        name
        for name in tensors
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]:
        tensors[name.replace("weight", "bias")] = rng.normal(size=len(tensors[name])).astype("f4")


def hybrid(folder, family):
    """A random one whose keys and values have one size, as llama.cpp needs."""
    experts = [] if "dense" in family else ["num_experts=4", "base_moe_mlp_dim=16"]
    keys = family, *experts, f"num_experts_per_tok={len(experts) or 1}", "vocab_size=128"
    keys += "gdn_num_key_heads=2", "gdn_num_value_heads=6", "partial_rotary_factor=0.5"
    keys += "gdn_key_head_dim=8", "gdn_value_head_dim=8", "inhomogeneous_layer_cycle_interval=2"
    with jax.set_mesh(mesh := helpers.mesh()):
        model = helpers.model(*keys, "normalization_layer_epsilon=1e-6")
        exporter = Exporter(model, helpers.config(*keys, "normalization_layer_epsilon=1e-6"))
        folder.mkdir()
        (folder / "config.json").write_bytes(json_bytes(exporter.settings(256)))
        exporter.write_weights(str(folder), helpers.random_params(model, mesh), "float32", 2**30)
    return folder


@pytest.mark.parametrize("family", architectures.BY_FAMILY)
def test_each_family(family, tmp_path):
    source, keys = MODELS[family]
    if family == "mistral":
        names = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
        source = hf.changed(source, tmp_path / "in", **names, sliding_window=256)
    if family == "qwen2":
        names = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
        source = hf.with_tensors(source, tmp_path / "in", add_biases, **names)
    check_greedy(source or hybrid(tmp_path / "in", keys), tmp_path, keys.split())


def test_a_checkpoint_of_maxtexts(tmp_path):
    case = json.loads((MAXTEXT_CASE / "case.json").read_text())
    check_greedy(MAXTEXT_CASE / case["checkpoint"], tmp_path, case["model_overrides"])


def their_ids(path, text):
    command = program("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape"
    return json.loads(subprocess.check_output([*command, "--log-disable"], input=text.encode()))


@pytest.mark.parametrize("name", byte_level.PATTERNS)
def test_each_pre_tokenizer(name, tmp_path):
    splitter, ignores_merges = byte_level.pre_tokenizer(name), name in byte_level.IGNORES_MERGES
    tokenizer = cases.byte_level(tmp_path, splitter, ignores_merges)
    path = cases.vocabulary_file(tokenizer, tmp_path / "vocabulary.gguf")
    text = "<|im_end|>".join(cases.TEXTS) + "<think> a"
    assert [their_ids(path, text)] == tokenizer.encode_marked([text])


TOKENIZERS = {
    "bytes": lambda folder: Tokenizer(TokenizerConfig("bytes")),
    "tiktoken": lambda folder: Tokenizer(
        TokenizerConfig(
            "tiktoken", str(corpora.write_tiktoken(folder / "x", ["at", " c", " cat", "123"]))
        )
    ),
    "gpt2": lambda folder: cases.byte_level(
        folder, pre_tokenizers.ByteLevel(False), bos_token="<|im_start|>"
    ),
    "pieces": lambda folder: cases.sentencepiece(folder, **corpora.AS_LLAMA),
    "pieces_as_gemma": lambda folder: cases.sentencepiece(
        folder, **corpora.AS_LLAMA, add_dummy_prefix=False, user_defined_symbols=["▁▁", "\n\n"]
    ),
    "pieces_as_json": lambda folder: cases.as_json(TOKENIZERS["pieces"](folder), folder / "json"),
    "unigram": lambda folder: cases.sentencepiece(folder, size=40, model_type="unigram"),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_each_kind_of_tokenizer(kind, tmp_path):
    tokenizer, text = TOKENIZERS[kind](tmp_path), " ".join(cases.TEXTS)
    path = cases.vocabulary_file(tokenizer, tmp_path / "vocabulary.gguf")
    assert their_ids(path, text) == tokenizer.encode([text])[0][:-1].tolist()


def test_smollm2_answers_as_it_does_here(tmp_path):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    keys = f"load_parameters_path={name}", f"prompt={question}", "use_chat_template=True"
    as_a_user = {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": 1}  # The tests' settings are slow here.
    ours = helpers.finish(helpers.start("generate", *keys, **as_a_user)).succeeded().out
    tokenizer, messages = Tokenizer(TokenizerConfig("huggingface", name)), hf.turns(question)
    with serving(export(name, tmp_path)) as ask:
        answer = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=64)
        prompt = ask("apply-template", messages=messages)["prompt"]
        texts = [prompt, *cases.TEXTS]
        ids = [ask("tokenize", content=text, add_special=True)["tokens"] for text in texts]
    assert prompt == tokenizer.template.render(messages, True)
    assert ids == tokenizer.encode_marked(texts)
    assert answer["choices"][0]["message"]["content"] == ours.strip()
    assert answer["choices"][0]["finish_reason"] == "stop"
