"""The tokenizer of a command that names none, or one of MaxText's, from a small hub on loopback."""

import dataclasses
import hashlib
import shutil

import pytest
from huggingface_hub import constants

from maxtext.checkpoints.directory import Saved
from maxtext.configs import loader
from maxtext.data.text import bundled
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from maxtext.jobs.corpus import Documents
from maxtext.jobs.setup import Setup
from tests import corpora, helpers
from tests import huggingface as hf
from tests.hub import in_this_process, write_tokenizers

SIZE = [*helpers.SIZE, "vocab_size=1024", "per_device_batch_size=1", "dtype=float32"]
ASSETS = "src/maxtext/assets"
TEXTS = ["the cat sat", "a </s> b <|end_of_text|>c"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_tokenizers(tmp_path_factory.mktemp("repository"))


@pytest.fixture(autouse=True)
def hub(repository, tmp_path, monkeypatch):
    with in_this_process(repository, tmp_path / "hub_cache", monkeypatch) as server:
        monkeypatch.chdir(tmp_path)
        yield server


def asked_for(hub):
    return {path[1:].partition("/resolve/")[0] for path in hub.requests}


def go_offline(tmp_path, monkeypatch):
    shutil.rmtree(tmp_path / "hub_cache", ignore_errors=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def on(tmp_path, values):
    if not (path := tmp_path / "data.jsonl").exists():
        corpora.write(path, values)
    return [*SIZE, "dataset_type=files", f"train_files={path}", f"data_cache_dir={tmp_path}/cache"]


def tokenizer_of(tmp_path, *keys):
    """The tokenizer that text is read with."""
    setup = Setup(loader.load([*on(tmp_path, TEXTS), *keys]).config)
    Documents(setup, "train").open(60)
    assert setup.config.tokenizer_type == setup.tokenizer.config.kind
    return setup.tokenizer


def ids(tokenizer):
    return [list(tokens) for tokens in tokenizer.encode(TEXTS)]


@pytest.mark.parametrize(
    ("keys", "name", "kind"),
    [
        ("model_name=llama3.1-8b", "meta-llama/Llama-3.1-8B", "huggingface"),
        ("model_name=llama3.1-8b-Instruct", "meta-llama/Llama-3.1-8B-Instruct", "huggingface"),
        ("model_name=qwen3-4b-base", "Qwen/Qwen3-4B-Base", "huggingface"),
        ("model_name=mistral-7b", "mistralai/Mistral-7B-v0.1", "huggingface"),
        ("model_name=llama2-13b", "meta-llama/Llama-2-7b-hf", "sentencepiece"),
        (
            "model_name=llama2-7b tokenizer_type=huggingface",
            "meta-llama/Llama-2-7b-hf",
            "huggingface",
        ),
        ("vocab_size=32000", "meta-llama/Llama-2-7b-hf", "sentencepiece"),
        ("model_name=llama3-8b tokenizer_path=us/model", "us/model", "huggingface"),
    ],
)
def test_text_takes_the_tokenizer_from_the_hub(keys, name, kind, hub, repository, tmp_path):
    tokenizer = tokenizer_of(tmp_path, *keys.split())
    assert asked_for(hub) == {name}
    assert tokenizer.fingerprint == Tokenizer(TokenizerConfig(kind, str(repository))).fingerprint


@pytest.mark.parametrize(
    ("path", "kind", "file"),
    [
        (f"{ASSETS}/tokenizer.llama2", "sentencepiece", "tokenizer.model"),
        (f"/deps/{ASSETS}/tokenizers/tokenizer.mistral-v1", "sentencepiece", "tokenizer.model"),
        ("MaxText/assets/tokenizer_llama3.tiktoken", "tiktoken", "original/tokenizer.model"),
        ("assets/tokenizer_llama3.tiktoken", "tiktoken", "original/tokenizer.model"),
        (f"{ASSETS}/tokenizers/qwen3-tokenizer/", "huggingface", "tokenizer.json"),
    ],
)
def test_a_path_of_maxtexts_gives_the_ids_of_that_file(path, kind, file, repository, tmp_path):
    expected = Tokenizer(TokenizerConfig(kind, str(repository / file)))
    tokenizer = tokenizer_of(tmp_path, f"tokenizer_path={path}")
    assert ids(tokenizer) == ids(expected)
    assert tokenizer.fingerprint == expected.fingerprint
    assert (len(tokenizer.prefix), len(tokenizer.suffix)) == (1, 1)


def test_the_log_says_whether_the_hubs_file_is_maxtexts(repository, tmp_path, monkeypatch):
    command = "prepare", *on(tmp_path, TEXTS), f"tokenizer_path={ASSETS}/tokenizer.llama2"
    assert "differs from MaxText's file" in helpers.maxtext(*command).succeeded().log
    digest = hashlib.sha256((repository / "tokenizer.model").read_bytes()).hexdigest()
    same = dataclasses.replace(bundled.absent_tokenizer(bundled.LLAMA2_PATH), sha256=digest)
    monkeypatch.setitem(bundled._TOKENIZERS, "tokenizer.llama2", same)
    log = helpers.maxtext(*command).succeeded().log
    assert "is not here. Using the same tokenizer from meta-llama/Llama-2-7b-hf" in log
    assert "differs" not in log


@pytest.mark.parametrize("model", ["default", "llama3-8b", "qwen3-0.6b"])
@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("sentencepiece", "tokenizer.model"),
        ("tiktoken", "original/tokenizer.model"),
        ("huggingface", "tokenizer.json"),
    ],
)
def test_a_file_that_exists_is_used_by_its_type(model, kind, file, hub, repository, tmp_path):
    (tmp_path / ASSETS).mkdir(parents=True)
    path = shutil.copy(repository / file, f"{ASSETS}/tokenizer.llama2")
    tokenizer = tokenizer_of(tmp_path, f"model_name={model}", f"tokenizer_path={path}")
    assert tokenizer.config.kind == kind
    assert not hub.requests


def test_a_folder_of_two_types_is_read_as_the_key_says(repository, tmp_path):
    folder = f"tokenizer_path={repository}"
    assert tokenizer_of(tmp_path, folder).config.kind == "sentencepiece"
    assert tokenizer_of(tmp_path, folder, "model_name=qwen3-8b").config.kind == "huggingface"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("tokenizer_type=tiktoken tokenizer_path={}/tokenizer.model", "is not a tiktoken"),
        ("tokenizer_path=mine/tokenizer.model", "there is no file"),
        (f"tokenizer_path={ASSETS}/tokenizer.default", "No tokenizer is bundled"),
        ("model_name=gpt3-52k base_num_kv_heads=4", "there is no tokenizer for it"),
        ("model_name=qwen3-8b tokenize_train_data=False", "there is no tokenizer for it"),
        (
            "chat_template_path=src/maxtext/examples/chat_templates/math_qa.json",
            "MaxText's chat templates are not bundled: copy that file",
        ),
    ],
)
def test_what_is_refused_without_asking_the_hub(keys, message, hub, repository, tmp_path):
    arguments = [*on(tmp_path, TEXTS), *keys.format(repository).split()]
    assert message in helpers.maxtext("prepare", *arguments).refusal()
    assert not hub.requests


@pytest.mark.parametrize(
    "key",
    ["model_name=llama3-8b", "model_name=llama2-7b", f"tokenizer_path={ASSETS}/tokenizer.llama2"],
)
def test_a_gated_or_unreachable_tokenizer_gets_one_message(key, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    message = helpers.maxtext("prepare", *on(tmp_path, TEXTS), key).refusal()
    assert "access to meta-llama/" in message
    assert "accept its terms on the hub, and set hf_access_token or HF_TOKEN" in message
    go_offline(tmp_path, monkeypatch)
    message = helpers.maxtext("prepare", *on(tmp_path, TEXTS), key).refusal()
    assert "the hub is out of reach" in message
    assert "Or set tokenizer_path to" in message


def train(tmp_path, *keys, command="train"):
    run = "run_name=run", f"base_output_directory={tmp_path}", "enable_tensorboard=False"
    return helpers.maxtext(command, *run, *keys).succeeded().log


def checkpoint(tmp_path, step):
    return f"{tmp_path}/run/checkpoints/{step}/items"


def test_what_has_no_text_needs_no_hub(hub, tmp_path):
    model, theirs = "model_name=llama3.1-8b", f"tokenizer_path={ASSETS}/tokenizer_llama3.tiktoken"
    on_ids = [*on(tmp_path, [None, [1, 2, 3]]), model]
    helpers.maxtext("prepare", *on_ids).succeeded()
    rows = hf.write_rows(tmp_path / "rows.jsonl", [{"tokens": [1, 2, 3]}])
    helpers.maxtext("prepare", "sft", *on_ids, f"train_files={rows}").succeeded()
    text = corpora.write(tmp_path / "text.jsonl", TEXTS)
    helpers.maxtext("plan", *on_ids, f"train_files={text}").succeeded()
    log = train(tmp_path, *SIZE, model, theirs, "dataset_type=synthetic", "steps=1")
    assert "this data needs no tokenizer" in log
    weights = f"load_parameters_path={checkpoint(tmp_path, 0)}", *SIZE, model
    files = f"input_file={rows}", f"output_file={tmp_path}/scores"
    helpers.maxtext("score", *weights, *files).succeeded()
    assert not hub.requests
    log = helpers.maxtext("generate", *weights, "max_new_tokens=1").succeeded().log
    assert "the tokenizer of llama3.1-8b is used: meta-llama/Llama-3.1-8B" in log


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ([], "huggingface"),
        helpers.slow([f"tokenizer_path=/deps/{ASSETS}/tokenizer.llama2"], "sentencepiece"),
        helpers.slow([f"tokenizer_path={ASSETS}/tokenizer.llama2"], "sentencepiece"),
    ],
)
def test_a_run_keeps_its_tokenizer_without_the_hub(keys, kind, tmp_path, monkeypatch):
    keys = [*on(tmp_path, corpora.texts(200)), "model_name=llama3.1-8b", *keys]
    train(tmp_path, *keys, "steps=1")
    assert Saved.at(checkpoint(tmp_path, 0)).record.config["tokenizer_type"] == kind
    go_offline(tmp_path, monkeypatch)
    assert "completed step: 1," in train(tmp_path, *keys, "steps=2")
    weights = f"load_parameters_path={checkpoint(tmp_path, 1)}"
    for more in (
        [],
        ["model_name=llama3.1-8b"],
        ["model_name=llama3.1-8b", "tokenizer_type=tiktoken"],
    ):
        setup = Setup(loader.load([weights, *more]).config)
        assert setup.tokenizer_for_text().config.kind == kind


def test_the_tokenizer_of_the_weights_wins_over_the_models(hub, tmp_path):
    run = helpers.Run(tmp_path).train("steps=1")
    config = loader.load([f"load_parameters_path={run.items(0)}", "model_name=qwen3-0.6b"]).config
    assert Setup(config).tokenizer_for_text().config.kind == "bytes"
    assert not hub.requests


@pytest.mark.slow
def test_conversations_take_the_default_with_room_for_its_tags(hub, tmp_path):
    rows = hf.write_rows(tmp_path / "data.jsonl", [{"messages": hf.turns("a", hf.TRACE)}] * 8)
    size = corpora.AS_LLAMA["size"]
    keys = "model_name=qwen3-0.6b", "parallel_threads=True", f"vocab_size={size}", "steps=1"
    log = train(tmp_path, *on(tmp_path, rows), *keys, command="sft")
    assert f"vocab_size grows from {size}" in log
    assert asked_for(hub) == {"Qwen/Qwen3-0.6B"}
    assert Saved.at(checkpoint(tmp_path, 0)).record.config["vocab_size"] > size


@pytest.mark.slow
def test_a_student_takes_its_teachers_default(hub, tmp_path, monkeypatch):
    teacher = helpers.Run(tmp_path, "teacher")
    model = "model_name=llama3.1-8b-Instruct"
    teacher.train(model, "vocab_size=1024", "steps=1", "tokenizer_type=tiktoken")
    weights = f"load_parameters_path={teacher.items(0)}"
    keys = [*on(tmp_path, corpora.texts(200)), "model_name=llama3.1-8b", "steps=1"]
    keys += [f"teacher_overrides.{key}" for key in (model, weights, *SIZE[:7], "vocab_size=1024")]
    train(tmp_path, *keys, command="distill")
    assert asked_for(hub) == {"meta-llama/Llama-3.1-8B-Instruct"}
    stored = f"offline_data_dir={tmp_path}/logits", "top_k=4"
    helpers.maxtext("teacher-logits", *keys, *stored).succeeded()
    go_offline(tmp_path, monkeypatch)
    student = Setup(loader.load(stored[:1], beneath="post_train/distillation.yml").config)
    assert student.tokenizer.config.kind == "huggingface"
