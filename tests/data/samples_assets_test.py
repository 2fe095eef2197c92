"""MaxText's own samples, and a tokenizer from the hub by name."""

import hashlib

import pytest

from maxtext.data.text import bundled
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.jobs.builders import data
from maxtext.jobs.corpus import Documents
from maxtext.jobs.setup import Setup
from tests import helpers

SAMPLES = helpers.assets() / "sample_data"
C4 = SAMPLES / "c4_en_dataset_minimal"
LLAMA2 = ["tokenizer_type=sentencepiece", f"tokenizer_path={SAMPLES}/tokenizer.llama2"]


def stream(*keys):
    config = helpers.config(*LLAMA2, "vocab_size=32000", "max_target_length=512", *keys)
    return Documents(Setup(config), "train").open(600)[0][1]


@pytest.mark.parametrize("name", ["tokenizer.llama2", "tokenizer_llama3.tiktoken"])
def test_the_hubs_file_is_checked_against_maxtexts(name):
    digest = hashlib.sha256((SAMPLES / name).read_bytes()).hexdigest()
    assert bundled.absent_tokenizer(f"/nowhere/assets/{name}").sha256 == digest


def test_c4_in_each_format_fills_its_rows():
    tfds = stream("dataset_type=tfds", f"dataset_path={C4}")
    grain = stream(
        "dataset_type=grain", f"grain_train_files={C4}/c4/en/3.1.0/c4-train.array_record*"
    )
    parquet = stream("dataset_type=hf", "hf_path=parquet", f"hf_train_files={C4}/hf/c4/c4-train-*")
    assert tfds.cache.documents == grain.cache.documents == 1000
    assert tfds.cache.tokens == grain.cache.tokens
    for source in tfds, grain, parquet:
        filled = sum(len(chain) - 1 for index in range(source.count) for chain in source.row(index))
        assert filled == source.cache.tokens - source.cache.documents > 0.98 * 512 * source.count


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        (LLAMA2, [1, 15043, 3186, 2]),
        (
            ["tokenizer_type=tiktoken", f"tokenizer_path={SAMPLES}/tokenizer_llama3.tiktoken"],
            [128000, 9906, 1917, 128001],
        ),
        (
            ["tokenizer_type=huggingface", "tokenizer_path=openai-community/gpt2"],
            [50256, 15496, 995, 50256],
        ),
    ],
)
def test_real_tokenizers_give_their_known_ids(keys, ids):
    tokenizer = Tokenizer(data.tokenizer_config(helpers.config(*keys)))
    assert tokenizer.encode(["Hello world"])[0].tolist() == ids
    assert "Hello world" in tokenizer.show(ids)
