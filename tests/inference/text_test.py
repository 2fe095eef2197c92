"""Streamed text is the text of all the tokens, up to the first stop string."""

import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from maxtext.inference.text import AnswerText

BYTES = Tokenizer(TokenizerConfig("bytes"))
LETTERS = st.sampled_from("ab é→")


def pieces(prompt, answer, stops):
    text, shown = AnswerText(BYTES, list(prompt.encode()), stops), []
    for token in answer:
        if not text.has_stopped:
            shown.append(text.add(token))
    return [*shown, text.rest()], text


@settings(max_examples=300)
@given(
    st.text(LETTERS),
    st.text(LETTERS, max_size=20),
    st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3),
)
def test_nothing_of_a_stop_string_or_after_it_is_shown(prompt, answer, stops):
    shown, text = pieces(prompt, answer.encode(), stops)
    ends = [n for n in range(len(answer) + 1) if answer[:n].endswith(tuple(stops))]
    read = answer[: min(ends, default=None)]
    before = min((read.find(stop) for stop in stops if stop in read), default=None)
    assert "".join(shown) == read[:before]
    assert (text.has_stopped, text.tokens) == (bool(ends), len(read.encode()))


def test_text_is_held_back_only_while_it_may_start_a_stop_string():
    assert pieces("", b"xabxa", ["abc"])[0] == ["x", "", "", "abx", "", "a"]


def test_a_character_that_is_never_completed_is_shown_as_such():
    assert "".join(pieces("a", "b→".encode()[:-1], [])[0]) == "b\ufffd"


def test_a_run_of_characters_that_fall_back_to_bytes_is_whole(tmp_path):
    """As in Llama 2's tokenizer.json, whose decoder spoils a run of bytes that starts badly."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    library.decoder = tokenizers.decoders.ByteFallback()
    library.save(str(tmp_path / "tokenizer.json"))
    text = AnswerText(Tokenizer(TokenizerConfig("huggingface", str(tmp_path))), [97], [])
    assert "".join(map(text.add, "→←↑↓".encode())) + text.rest() == "→←↑↓"
