"""A tokenizer.json may end with tokens that the model has no rows for, as Gemma 3's does."""

import json

import pytest
import tokenizers

from maxtext.data.text.tokenizers import TokenizerConfig, load_tokenizer
from maxtext.errors import UserError


def folder(path, **settings):
    model = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate("<>ai")}, []))
    model.add_special_tokens(["<e>", "<i>"])
    model.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<e>"} | settings))
    return TokenizerConfig("huggingface", str(path))


def test_such_a_token_is_spelled_out_with_a_warning(tmp_path, caplog):
    whole, cut = (load_tokenizer(folder(tmp_path), vocab_size) for vocab_size in (6, 5))
    assert whole.encode(["a<i>"])[0].tolist() == [2, 5, 4]
    assert cut.encode(["a<i>"])[0].tolist() == [2, 0, 3, 1, 4]
    assert "no room for the added tokens ['<i>']" in caplog.text
    assert cut.cache_key != whole.cache_key


@pytest.mark.parametrize(("vocab_size", "template"), [(3, "a"), (4, "a"), (5, "<i>")])
def test_a_token_that_text_needs_must_have_a_row(vocab_size, template, tmp_path):
    with pytest.raises(UserError, match="smaller than the tokenizer's 6 tokens"):
        load_tokenizer(folder(tmp_path, chat_template=template), vocab_size)
