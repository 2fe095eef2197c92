"""A gated tokenizer and gated data sets, by name, from a small hub on loopback."""

import pytest
import tokenizers

from tests import corpora, helpers
from tests import huggingface as hf
from tests.hub import TOKEN, serving, variables


@pytest.fixture
def prepare(tmp_path):
    with serving(tmp_path / "hub") as server:
        own = variables(server, tmp_path / "home")
        yield lambda *keys, **more: helpers.finish(
            helpers.start("prepare", *keys, f"data_cache_dir={tmp_path}/cache", **own, **more)
        )


def assert_token_is_nowhere(result, folder):
    assert TOKEN not in result.log
    assert not [p for p in folder.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]


def test_a_gated_tokenizer(prepare, tmp_path):
    data = corpora.write(tmp_path / "hub/a.jsonl", ["a"] * 3)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "</s>": 1}, "a"))
    tokenizer.save(str(tmp_path / "hub/tokenizer.json"))
    (tmp_path / "hub/config.json").write_text('{"eos_token_id": [1]}')
    keys = (
        "dataset_type=files",
        f"train_files={data}",
        "tokenizer_type=huggingface",
        "tokenizer_path=us/model",
    )
    assert "set hf_access_token or HF_TOKEN" in prepare(*keys).refusal()
    result = prepare(*keys, HF_TOKEN=TOKEN).succeeded()
    assert "3 documents, 6 tokens" in result.log
    assert_token_is_nowhere(result, tmp_path)


def test_a_gated_data_set(prepare, tmp_path):
    for name, count in (
        ("train-00000-of-00002", 20),
        ("train-00001-of-00002", 10),
        ("test-00000-of-00001", 4),
    ):
        corpora.write(tmp_path / f"hub/data/{name}.parquet", corpora.texts(count), "parquet")
    keys = "dataset_type=hf", "hf_path=us/corpus", "tokenizer_type=bytes", "hf_eval_split=test"
    assert "set hf_access_token or HF_TOKEN" in prepare(*keys).refusal()
    result = prepare(*keys, f"hf_access_token={TOKEN}").succeeded()
    assert "train data: 30 documents" in result.log
    assert "eval data: 4 documents" in result.log
    assert_token_is_nowhere(result, tmp_path)


@pytest.mark.slow
def test_a_gated_data_set_is_streamed(tmp_path):
    corpora.write(tmp_path / "hub/data/train-00000-of-00001.parquet", corpora.texts(20), "parquet")
    keys = "dataset_type=hf", "hf_path=us/corpus", "stream_data=True", f"hf_access_token={TOKEN}"
    with serving(tmp_path / "hub") as server:
        arguments = helpers.Run(tmp_path).arguments(*keys, "steps=1")
        result = helpers.finish(helpers.start("train", *arguments, **variables(server, tmp_path)))
    assert "this start read 20 documents" in result.succeeded().log
    assert_token_is_nowhere(result, tmp_path)


@pytest.mark.slow
def test_fine_tuning_takes_ultrachat_if_no_data_is_named(prepare, tmp_path):
    (tmp_path / "hub/data").mkdir(parents=True)
    for split, count in ("train_sft", 5), ("test_sft", 3), ("train_gen", 2):
        rows = [{"messages": hf.turns("a", "b")}] * count
        hf.write_rows(tmp_path / f"hub/data/{split}-00000-of-00001.jsonl", rows)
    keys = "tokenizer_type=bytes", f"chat_template={hf.SHORT}", "eval_interval=5"
    assert "add train_files" in prepare("sft", *keys).refusal()
    log = prepare("sft", *keys, HF_TOKEN=TOKEN).succeeded().log
    assert "The data is HuggingFaceH4/ultrachat_200k, which fine-tuning takes unless" in log
    assert "train data: 5 examples" in log
    assert "eval data: 3 examples" in log
