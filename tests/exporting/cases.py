"""Tiny tokenizers of each kind, for GGUF files."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from maxtext.checkpoints.gguf import file, vocabulary
from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from tests import corpora
from tests import huggingface as hf

TEXTS = [
    "She'd paid $1234567.89 for THE cat's iPhone, didn't she?!",
    "def f(x):\n\tif x<=10:\n        return  a/b\n\n\n# done  \r\nok",
    "naïve café: 猫が好きです。 中文2024 Привет, Мир! 😀",
    *corpora.texts(3, longest=12, seed=5),
]
CHAT_TOKENS = ["<|im_start|>", "<|im_end|>"]


def byte_level(folder, splitter, ignore_merges=False, normalizer=None, **settings):
    """A tokenizer whose merges cross the ends of words, so that each split shows in the ids."""
    model = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>", *CHAT_TOKENS]
    trainer = trainers.BpeTrainer(
        vocab_size=420, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    model.train_from_iterator(TEXTS, trainer)
    model.add_tokens(["<think>"])
    model.pre_tokenizer, model.normalizer = splitter, normalizer
    model.decoder = decoders.ByteLevel()
    return saved(folder, model, eos_token="<|endoftext|>", chat_template=hf.CHAT_ML, **settings)


def ascii_only(folder):
    """A tokenizer of 128 tokens, as the tiny models have. Each token is whole characters."""
    letters = [chr(code) for code in range(33, 127)] + ["Ġ", "Ċ"]
    merges = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"] + [("t", "h"), ("a", "t")]
    merges.append(("e", "n"))
    texts = ["<pad>", "<s>", "</s>", *letters, *map("".join, merges)]
    model = tokenizers.Tokenizer(models.BPE({x: i for i, x in enumerate(texts)}, merges))
    model.add_special_tokens(texts[:3])
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    return saved(folder, model, bos_token="<s>", eos_token="</s>")


def saved(folder, model, **settings):
    folder.mkdir(exist_ok=True)
    model.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(TokenizerConfig("huggingface", str(folder), add_bos="bos_token" in settings))


def sentencepiece(folder, chat_template="", **settings):
    path = corpora.write_sentencepiece(folder / "tokenizer.model", **settings)
    return Tokenizer(TokenizerConfig("sentencepiece", str(path), chat_template=chat_template))


def as_json(tokenizer, folder):
    """The same tokenizer, read from a tokenizer.json."""
    folder.mkdir()
    for name, content in tokenizer_files(tokenizer).items():
        if name != "tokenizer.model":
            (folder / name).write_bytes(content)
    return Tokenizer(TokenizerConfig("huggingface", str(folder)))


def vocabulary_file(tokenizer, path):
    """A GGUF file with no tensors, and with a few more rows than the tokenizer has tokens."""
    metadata = vocabulary.metadata(tokenizer, tokenizer.size + 3, [])
    file.write(str(path), "llama", metadata, {}, [], "f16")
    return path
