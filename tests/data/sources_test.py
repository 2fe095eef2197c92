"""Every `dataset_type` and tokenizer, through `maxtext inspect` and the rows that a job gets."""

import json

import pytest
import sentencepiece
import tokenizers

from maxtext.data.text.tokenizers import Tokenizer
from maxtext.jobs.builders import data
from maxtext.jobs.corpus import Documents
from maxtext.jobs.setup import Setup
from tests import corpora, helpers

TEXTS = corpora.texts(50)


def rows(*keys, split="train"):
    source = Documents(Setup(helpers.config(*keys)), split).dataset(1)
    return [[chain.tolist() for chain in source.row(index)] for index in range(source.count)]


def inspect(*keys):
    return helpers.maxtext("inspect", *helpers.TINY, "dataset_type=files", *keys)


def encode(text, *keys):
    return Tokenizer(data.tokenizer_config(helpers.config(*keys))).encode([text])[0].tolist()


def test_every_way_to_name_the_same_documents_gives_the_same_rows(tmp_path):
    folder = tmp_path / "set [2]"
    corpora.write(folder / "a.parquet", TEXTS[:7], "parquet")
    corpora.write(folder / "b/c.array_record", TEXTS[7:], "array_record")
    for name in ".DS_Store", "_SUCCESS", "dataset_info.json":
        (folder / name).write_text("not data")
    expected = rows("dataset_type=files", f"train_files={corpora.write(tmp_path / 'all', TEXTS)}")
    for keys in [
        ["dataset_type=files", f"train_files={folder}"],
        ["dataset_type=files", f"train_files={folder}/a*;{folder}/b/*"],
        ["dataset_type=grain", f"grain_train_files={folder}/**/*.*r*"],
        ["dataset_type=hf", "hf_path=parquet", f"hf_data_dir={folder}"],
        ["dataset_type=hf", "hf_path=json", f"hf_train_files={tmp_path}/al?"],
    ]:
        assert rows(*keys) == expected


def test_a_weighted_mixture(tmp_path):
    a, b = (corpora.write(tmp_path / x, [x * 31] * 40) for x in "ab")
    letters = [
        chr(row[0][1]) for row in rows("dataset_type=grain", f"grain_train_files={a},0.25;{b},0.75")
    ]
    assert (letters[:40].count("a"), letters.count("b")) == (10, 40)


def test_tfds_finds_its_splits_and_misses_no_shard(tmp_path):
    keys = "dataset_type=tfds", f"dataset_path={corpora.write_tfds(tmp_path)}"
    assert "600 documents" in inspect(*keys, "dataset_name=c4/en").succeeded().log
    assert "eval data: 200 documents" in inspect(*keys, "eval_interval=1").succeeded().log
    assert (
        "no split 'test', only ['train', 'validation']"
        in inspect(*keys, "train_split=test").refusal()
    )
    next(tmp_path.rglob("*train*00001*")).unlink()
    assert "lists 3 files" in inspect(*keys).refusal()


def test_inspect_shows_the_data(tmp_path):
    path = corpora.write(tmp_path / "a.jsonl", ["[bold]\x1b[31m", "", "x" * 99])
    out = inspect(f"train_files={path}", "enable_data_shuffling=False").succeeded().out
    shown = " ".join(out.split())
    assert "documents 2 tokens 114 rows 4 of 32 tokens, 87.5% full steps an epoch 1 at 8" in shown
    assert "skipped 1 empty documents" in shown
    assert "8 - 15 1 #" in shown
    assert "12 <bos>[[[bold]\\x1b[31m<eos>]] <bos>[[[·b·o·l·d·]·" in shown
    assert "·m·<eos>]] 20 <bos>[[xxx" in shown


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        (["", None], [], "no document to train on: 2 are empty"),
        ([[1, 256]], [], "holds token id 256, and vocab_size=256"),
        (["a"], ["tokenize_train_data=False"], "line 1: this is text"),
        (["a"], ["tokenizer_type=sentencepiece"], "there is no tokenizer for it"),
        (
            ["a"],
            ["tokenizer_type=tiktoken", "tokenizer_path=/no/such"],
            "there is no file /no/such",
        ),
        (
            ["a"],
            ["tokenizer_type=sentencepiece", f"tokenizer_path={__file__}"],
            "not a sentencepiece",
        ),
        (["a"], ["tokenizer_type=tiktoken", f"tokenizer_path={__file__}"], "not a tiktoken"),
        (["a"], ["tokenizer_type=huggingface", f"tokenizer_path={__file__}"], "not a huggingface"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(values, keys, message, tmp_path):
    path = corpora.write(tmp_path / "a.jsonl", values)
    assert message in inspect(f"train_files={path}", *keys).refusal()


def test_sentencepiece(tmp_path):
    path = corpora.write_sentencepiece(tmp_path / "model")
    ids = sentencepiece.SentencePieceProcessor(str(path)).encode(TEXTS[0])
    keys = "tokenizer_type=sentencepiece", f"tokenizer_path={path}"
    assert encode(TEXTS[0], *keys) == [1, *ids, 2]
    assert encode(TEXTS[0], *keys, "add_bos=False", "add_eos=False") == ids


def test_tiktoken(tmp_path):
    path = corpora.write_tiktoken(tmp_path / "model", ["at", " c", " cat"])
    keys = "tokenizer_type=tiktoken", f"tokenizer_path={path}"
    assert encode("a cat", *keys) == [259, 97, 258, 260]


def test_a_hugging_face_folder_whose_file_asks_for_truncation(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "</s>": 2}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"bos_token": None, "eos_token": {"content": "</s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert encode("a b b", "tokenizer_type=huggingface", f"tokenizer_path={tmp_path}") == [
        0,
        1,
        1,
        2,
    ]


def test_a_hugging_face_folder_of_data_is_read_by_split_and_by_line(tmp_path):
    for name, text in ("README.md", "about"), ("train.txt", "a\nb\nc"), ("validation.txt", "d"):
        (tmp_path / name).write_text(text)
    keys = "dataset_type=hf", "hf_path=text", f"hf_data_dir={tmp_path}", "hf_eval_files=val*"
    log = inspect(*keys).succeeded().log
    assert "train data: 3 documents" in log
    assert "eval data: 1 documents" in log
    log = inspect(f"train_files={tmp_path}", f"eval_files={tmp_path}/val*").succeeded().log
    assert "validation.txt is both training and evaluation data" in log


def test_evaluation_takes_all_of_a_mixture(tmp_path):
    a, b = (corpora.write(tmp_path / x, [x * 31] * n) for x, n in (("a", 2), ("b", 40)))
    assert len(rows("dataset_type=files", f"eval_files={a},0.5;{b},0.5", split="eval")) == 42


def test_data_that_would_be_passed_over_is_named(tmp_path):
    assert (
        "set dataset_type=tfds"
        in helpers.maxtext("inspect", "demo.yml", "dataset_path=d").refusal()
    )
    corpora.write(tmp_path / "0.jsonl", TEXTS)
    (tmp_path / "1.jsonl").symlink_to("gone")
    assert "1.jsonl is a link that leads nowhere" in inspect(f"train_files={tmp_path}").refusal()
