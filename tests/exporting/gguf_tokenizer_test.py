"""The tokenizer in a GGUF file. tests/peers has llama.cpp make ids with it."""

import gguf
import pytest
from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, normalizers
from tokenizers import pre_tokenizers as splitters

from maxtext.checkpoints.gguf import vocabulary
from maxtext.errors import UserError
from tests import corpora
from tests import huggingface as hf
from tests.exporting import cases

GPT2 = splitters.ByteLevel(add_prefix_space=False)
# As the published tokenizer.json files spell them.
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def split_by(pattern):
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    return splitters.Sequence([splitters.Split(Regex(pattern), "isolated"), as_bytes])


def settings(tokenizer, stops=()):
    found = vocabulary.metadata(tokenizer, tokenizer.size, stops)
    return {key.removeprefix("tokenizer.ggml."): value for key, value in found.items()}


@pytest.mark.parametrize(
    ("splitter", "options", "name"),
    [
        (GPT2, {}, "gpt-2"),
        (splitters.Sequence([splitters.Digits(individual_digits=True), GPT2]), {}, "smollm"),
        (split_by(QWEN), {"normalizer": normalizers.NFC()}, "qwen2"),
        (split_by(LLAMA3), {"ignore_merges": True}, "llama-bpe"),
        (split_by(LLAMA3), {}, "dbrx"),
    ],
)
def test_the_pre_tokenizer_is_named_by_what_it_does(splitter, options, name, tmp_path):
    assert settings(cases.byte_level(tmp_path, splitter, **options))["pre"] == name


@pytest.mark.parametrize(
    ("splitter", "options", "named"),
    [
        (split_by(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,2}|")), {}, "pre_tokenizer"),
        (splitters.ByteLevel(add_prefix_space=True), {}, "pre_tokenizer"),
        (GPT2, {"normalizer": normalizers.Lowercase()}, "Lowercase"),
        (GPT2, {"normalizer": normalizers.NFKC()}, "NFKC"),
        (splitters.Whitespace(), {}, "byte_fallback"),
    ],
)
def test_byte_level_bpe_that_llama_cpp_lacks_is_refused(splitter, options, named, tmp_path):
    with pytest.raises(UserError, match=named):
        settings(cases.byte_level(tmp_path, splitter, **options))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "without byte_fallback"),
        (corpora.AS_LLAMA | {"normalization_rule_name": "nfkc"}, "normalization_rule_name=nfkc"),
        (corpora.AS_LLAMA | {"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
    ],
)
def test_sentencepiece_that_llama_cpp_lacks_is_refused(options, named, tmp_path):
    with pytest.raises(UserError, match=named):
        settings(cases.sentencepiece(tmp_path, **options))


def test_another_model_is_refused(tmp_path):
    model = Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?"))
    with pytest.raises(UserError, match="WordLevel"):
        settings(cases.saved(tmp_path, model))


def test_the_file_has_the_template_and_a_token_for_each_row(tmp_path):
    tokenizer = cases.byte_level(tmp_path, GPT2)
    fields = gguf.GGUFReader(cases.vocabulary_file(tokenizer, tmp_path / "x.gguf")).fields
    tokens, kinds = (fields[f"tokenizer.ggml.{x}"].contents() for x in ("tokens", "token_type"))
    assert len(set(tokens)) == len(kinds) == tokenizer.size + 3
    assert kinds[tokens.index("<|im_end|>")] == TokenType.CONTROL
    assert kinds[tokens.index("<think>")] == TokenType.USER_DEFINED
    assert kinds[-3:] == [TokenType.UNUSED] * 3
    assert fields["tokenizer.chat_template"].contents() == hf.CHAT_ML


def test_the_end_of_a_turn_ends_an_answer_too(tmp_path):
    tokenizer = cases.byte_level(tmp_path, GPT2)
    ends = [tokenizer.special[text] for text in ("<|endoftext|>", "<|im_end|>")]
    found = settings(tokenizer, ends)
    assert [found["eos_token_id"], found["eot_token_id"]] == ends


@pytest.mark.parametrize(
    ("template", "adds_bos", "adds_space"),
    [("", True, True), (hf.SHORT, False, True), ("{{ bos_token }}" + hf.SHORT, True, False)],
)
def test_a_conversation_decides_what_comes_before_a_text(template, adds_bos, adds_space, tmp_path):
    found = settings(cases.sentencepiece(tmp_path, template, **corpora.AS_LLAMA))
    assert (found["add_bos_token"], found["add_space_prefix"]) == (adds_bos, adds_space)
