"""An exported tokenizer makes the ids that the model was trained on."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from tests import corpora

PARTS = [*corpora.WORDS, " ", "     ", "\n", "\t", "12", "ﬁ", "😀", "<Thread>", "<sep>"]
SENTENCEPIECE = {
    "bpe": {},
    "unigram": {"model_type": "unigram", "hard_vocab_limit": False},
    "as Llama's": corpora.AS_LLAMA,
    "own symbols": {"user_defined_symbols": ["<sep>", "at"], "add_dummy_prefix": False},
}


@pytest.mark.parametrize("name", [*SENTENCEPIECE, "tiktoken", "bytes"])
def test_the_same_ids(name, tmp_path, caplog):
    kind, path = "sentencepiece" if name in SENTENCEPIECE else name, tmp_path / "model"
    if kind == "sentencepiece":
        corpora.write_sentencepiece(path, **SENTENCEPIECE[name])
    else:
        corpora.write_tiktoken(path, ["at", " c", " cat", "  ", "    ", "   ", "th", "he", "the"])
    ours = Tokenizer(TokenizerConfig(kind, str(path), add_eos=False, added=("<Thread>",)))
    theirs = tokenizers.Tokenizer.from_buffer(tokenizer_files(ours)["tokenizer.json"])
    assert not caplog.text
    assert theirs.decode(ours.encode(["the naïve cat"])[0]) == "the naïve cat"

    @given(st.lists(st.sampled_from(PARTS), max_size=20).map("".join))
    def check(text):
        assert theirs.encode(text).ids == ours.encode([text])[0].tolist()

    check()


def test_a_setting_that_has_no_equal_is_reported(tmp_path, caplog):
    path = corpora.write_sentencepiece(tmp_path / "model", treat_whitespace_as_suffix=True)
    tokenizer_files(Tokenizer(TokenizerConfig("sentencepiece", str(path))))
    assert "cannot express this tokenizer" in caplog.text
