"""Added tokens, spaces at joins, and texts that are tokenised in pieces."""

import json

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.checkpoints.huggingface.tokenizer_files import tokenizer_files
from maxtext.data.text import splicing
from maxtext.data.text.tokenizers import Tokenizer, TokenizerConfig
from maxtext.errors import UserError
from tests import corpora, helpers
from tests import huggingface as hf
from tests.data.reading import keys, template

START, END = "<|im_start|>", "<|im_end|>"
SIZE = corpora.AS_LLAMA["size"]
DECODER = {str(SIZE): {"content": END}, str(SIZE + 1): {"content": START}}
LISTS = {
    "added_tokens_decoder": ("tokenizer_config.json", {"added_tokens_decoder": DECODER}),
    "added_tokens.json": ("added_tokens.json", {START: SIZE + 1, END: SIZE}),
    "config": ("tokenizer_config.json", {"additional_special_tokens": [END, START]}),
    "map": ("special_tokens_map.json", {"pad_token": END, "additional_special_tokens": [START]}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The model file of each kind. The Hugging Face one is SentencePiece's, converted."""
    folder = tmp_path_factory.mktemp("models")
    pieces = corpora.write_sentencepiece(folder / "pieces", **corpora.AS_LLAMA)
    converted = tokenizer_files(Tokenizer(TokenizerConfig("sentencepiece", str(pieces))))
    (folder / "converted").write_bytes(converted["tokenizer.json"])
    merges = ["at", " c", " cat", "  ", "    ", "th", "he", "the", "aa", "aaaa"]
    ranks = corpora.write_tiktoken(folder / "ranks", merges)
    return {"sentencepiece": pieces, "huggingface": folder / "converted", "tiktoken": ranks}


@pytest.fixture(params=["sentencepiece", "huggingface"])
def folder_keys(request, models, tmp_path):
    """A function that writes a tokenizer's folder with these JSON files, and returns its keys."""
    kind, folder = request.param, tmp_path / "tokenizer"
    folder.mkdir()
    name = "tokenizer.json" if kind == "huggingface" else "tokenizer.model"
    (folder / name).write_bytes(models[kind].read_bytes())

    def write(files):
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        return f"tokenizer_type={kind}", f"tokenizer_path={folder}", f"vocab_size={SIZE + 8}"

    return write


@pytest.mark.parametrize(("name", "content"), LISTS.values(), ids=LISTS)
def test_added_tokens_count_wherever_the_folder_lists_them(read, folder_keys, name, content):
    files = {"chat_template.json": {"chat_template": hf.CHAT_ML}, name: content}
    read([{"messages": hf.turns("the", "cat")}], *folder_keys(files), "chat_template=")
    ids = read.forests[0].tokens
    assert ids[ids >= SIZE].tolist() == [SIZE + 1, SIZE] * 2
    (document,) = read.tokenizer.encode([f"a{START}b"])
    assert SIZE + 1 in document


def test_a_template_may_write_a_token_by_its_own_name(read, folder_keys):
    files = {"tokenizer_config.json": {"extra_special_tokens": {"turn_token": END}}}
    source = template(hf.SHORT.replace("eos_token", "turn_token"))
    read([{"messages": hf.turns("the", "cat")}], *folder_keys(files), source)
    assert read.forests[0].tokens[-1] == SIZE


def test_added_tokens_without_room_in_the_model_draw_a_warning(read, folder_keys, caplog):
    arguments = *folder_keys(dict([LISTS["config"]])), f"vocab_size={SIZE}", template(hf.CHAT_ML)
    read([{"messages": hf.turns("the", "cat")}], *arguments)
    assert f"They need vocab_size={SIZE + 2}" in caplog.text


@pytest.mark.parametrize("content", [[], {"added_tokens_decoder": {"x": {}}}, {"eos_token": 7}])
def test_a_wrong_list_of_tokens_is_refused(read, folder_keys, content):
    with pytest.raises(UserError, match=r"tokenizer_path=.*JSON"):
        read([{"prompt": "q", "completion": "x"}], *folder_keys({"tokenizer_config.json": content}))


def test_no_space_is_invented_between_a_prompt_and_its_completion(read, folder_keys, models):
    pairs = [('the f("', 'cat")'), ("the: ", "cat"), ("the c", "at sat"), ("the", " cat")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    read(rows, *folder_keys({}), "chat_template=")
    decode = sentencepiece.SentencePieceProcessor(str(models["sentencepiece"])).decode
    found = [
        (decode(item.tokens[item.weights == 0].tolist()), decode(item.tokens.tolist()))
        for item in read.forests
    ]
    assert sorted(found) == sorted((prompt, prompt + completion) for prompt, completion in pairs)


@pytest.mark.parametrize(("legacy", "after"), [(False, ""), (True, "▁")])
def test_a_space_follows_a_special_token_only_under_legacy(
    read, folder_keys, models, legacy, after
):
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "eos_token": "</s>"}
    bare = template(hf.SHORT.replace("{{ m.role[0] }}:", "").replace("%}a:", "%}"))
    read(
        [{"messages": hf.turns("the", "cat")}],
        *folder_keys({"tokenizer_config.json": config}),
        bare,
    )
    piece = sentencepiece.SentencePieceProcessor(str(models["sentencepiece"])).id_to_piece
    assert "".join(piece(read.forests[0].tokens.tolist())) == f"▁the</s>{after}cat</s>"


def test_a_document_with_its_own_ends_gets_them_once(models):
    for kind, path, first, last in (
        ("bytes", "", "<bos>", "<eos>"),
        ("sentencepiece", models["sentencepiece"], "<s>", "</s>"),
        ("tiktoken", models["tiktoken"], "<|begin_of_text|>", "<|end_of_text|>"),
    ):
        bare, marked = Tokenizer(TokenizerConfig(kind, str(path))).encode(["a", f"{first}a{last}"])
        assert marked.tolist() == bare.tolist()


def test_inspect_shows_where_tokens_meet(folder_keys, tmp_path):
    data = hf.write_rows(tmp_path / "a.jsonl", [{"messages": hf.turns("the", "cat")}])

    def shown(files):
        arguments = keys(data, *folder_keys(files), template(hf.CHAT_ML))
        return helpers.maxtext("inspect", "sft", *arguments).succeeded().out

    assert "·<·|·i·m·_·e·n·d·|·>·" in shown({})
    assert f"·{END}·" in shown(dict([LISTS["config"]]))


PARTS = [*corpora.WORDS, " ", " ", "      ", "\n", "1234", "a" * 50, "猫" * 50, "</s>", "<Thread>"]
LONG_TEXTS = st.lists(st.sampled_from(PARTS), min_size=100, max_size=400).map("".join)


@pytest.fixture(params=["sentencepiece", "huggingface", "tiktoken"])
def tokenizer(request, models):
    return Tokenizer(
        TokenizerConfig(request.param, str(models[request.param]), added=("<Thread>",))
    )


def test_a_long_text_has_the_same_ids_in_pieces(tokenizer):
    @given(LONG_TEXTS)
    @settings(max_examples=15)
    def check(text):
        whole = tokenizer.encode([text])[0], tokenizer.marked_ids([text])[0]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(splicing, "LONG", 0)
            patch.setattr(splicing, "_PIECE", 200)
            np.testing.assert_array_equal(tokenizer.encode([text])[0], whole[0])
            np.testing.assert_array_equal(tokenizer.marked_ids([text])[0], whole[1])

    check()


def test_the_library_never_holds_much_of_a_long_text():
    held = []

    def encode(texts):
        held.append(max(map(len, texts), default=0))
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    text = "the ferry stayed late. " * 100_000
    (pieces,) = splicing.encode_any_length(encode, [text])
    assert np.concatenate(pieces).tobytes() == text.encode()
    assert max(held) < len(text) / 10


def test_texts_that_share_a_start_have_their_own_ids(tokenizer):
    @given(st.lists(st.tuples(st.integers(0, 300), LONG_TEXTS), min_size=2, max_size=5))
    @settings(max_examples=10)
    def check(edits):
        encoder, text = splicing.PrefixEncoder(tokenizer.marked_ids), ""
        for removed, added in edits:
            text = text[: max(0, len(text) - removed)] + added
            np.testing.assert_array_equal(encoder.encode(text), tokenizer.marked_ids([text])[0])

    check()
