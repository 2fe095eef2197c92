"""eval_fraction: each item is on one side, by its content and the seed alone."""

import collections
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from maxtext.data.cache import index, prepare, token_cache
from maxtext.data.datasets import examples, token_stream
from maxtext.data.datasets.split import Side, split_of
from maxtext.data.text.tokenizers import Tokenizer
from maxtext.errors import UserError
from maxtext.jobs.corpus import Documents, Examples
from maxtext.jobs.distill import KnowledgeDistillation
from maxtext.jobs.setup import Setup
from maxtext.jobs.sft import SupervisedFineTuning
from tests import corpora, helpers
from tests import huggingface as hf

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = corpora.texts(200, longest=6)
PAIRS = [(f"q{i}", "a" * (1 + i % 30)) for i in range(100)]
SFT = "use_sft=True", "sft_train_on_completion_only=True", f"chat_template={hf.SHORT}"
LAYOUTS = {
    "messages": lambda q, a: {"messages": hf.turns(q, a)},
    "ShareGPT": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "prompt and completion": lambda q, a: {"prompt": q, "completion": a, "id": 7},
    "Alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
}


@pytest.fixture
def keys(tmp_path):
    def make(files, *extra):
        places = f"train_files={files}", f"data_cache_dir={tmp_path}/cache"
        return "dataset_type=files", *places, "eval_fraction=0.2", "max_target_length=64", *extra

    return make


@pytest.fixture
def corpus(keys):
    def make(split, files, *extra):
        config = helpers.config(*keys(files, *extra))
        return (Examples if config.use_sft else Documents)(Setup(config), split)

    return make


@pytest.fixture
def tokenised(monkeypatch):
    """The texts that have been tokenised."""
    seen = []
    for name in "encode", "marked_ids":
        method = getattr(Tokenizer, name)
        monkeypatch.setattr(Tokenizer, name, lambda t, x, m=method: seen.extend(x) or m(t, x))
    return seen


def rows_of(data):
    rows = (data.row(i) for i in range(data.count))
    return [[getattr(item, "tokens", item).tolist() for item in row] for row in rows]


def texts_of(data):
    """Of short documents with packing=False, or of examples."""
    items = itertools.chain(*rows_of(data))
    return sorted(bytes(token for token in ids if token < 254).decode() for ids in items)


def held_out(texts, fraction=0.2, seed=0):
    hashes = np.array(list(map(index.content_hash, texts)))
    return list(itertools.compress(texts, Side(fraction, seed, True).holds(hashes)))


def chats(path, layout="messages", pairs=PAIRS):
    return hf.write_rows(path, list(itertools.starmap(LAYOUTS[layout], pairs)))


def test_the_rule_is_fixed_is_fair_and_grows_with_the_fraction():
    texts = [f"document {i}" for i in range(20_000)]
    tenth, fifth, other = (set(held_out(texts, *x)) for x in ((0.1, 0), (0.2, 0), (0.1, 1)))
    assert [int(text.split()[1]) for text in held_out(texts[:40])] == [12, 24, 25, 31]
    assert len(tenth) == pytest.approx(2000, abs=130) and tenth < fifth
    assert len(tenth & other) == pytest.approx(200, abs=45)


@pytest.mark.parametrize("blocks", [1000, 7], ids=["documents", "blocks"])
def test_the_sides_survive_order_format_duplicates_and_more_rows(
    blocks, corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr(token_stream, "MAX_BLOCKS", blocks)
    monkeypatch.setattr(token_stream, "_GAP_TOKENS", 40)
    monkeypatch.setattr(prepare, "PART_SIZE", 3000)
    more = [*TEXTS[::-1], "", *TEXTS[:50], *corpora.texts(30, 6, seed=1)]
    (tmp_path / "c.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(TEXTS).encode())
    for path, texts in (
        (corpora.write(tmp_path / "a.jsonl", TEXTS), TEXTS),
        (corpora.write(tmp_path / "b.parquet", more, "parquet"), list(filter(None, more))),
        (tmp_path / "c.txt", TEXTS),
    ):
        extra = "packing=False", "text_documents=line"
        train, held = (texts_of(corpus(split, path, *extra)) for split in ("train", "eval"))
        assert held == sorted(held_out(texts)) and sorted(train + held) == sorted(texts)


@pytest.mark.parametrize("extra", [(), ("use_truncation=True", "max_target_length=8"), SFT])
def test_a_side_has_the_rows_of_a_file_with_only_its_items(extra, corpus, tmp_path):
    whole = chats(tmp_path / "a") if extra is SFT else corpora.write(tmp_path / "a", TEXTS)
    listed = texts_of(corpus("eval", whole, *extra, "packing=False")) if extra is SFT else []
    is_held = (
        [f"u:{q}a:{a}" in listed for q, a in PAIRS]
        if extra is SFT
        else [text in held_out(TEXTS) for text in TEXTS]
    )
    lines = whole.read_text().splitlines(keepends=True)
    (tmp_path / "e").write_text("".join(itertools.compress(lines, is_held)))
    (tmp_path / "t").write_text("".join(itertools.compress(lines, np.logical_not(is_held))))
    apart = *extra, "eval_fraction=0", f"eval_files={tmp_path}/e", "num_epoch=2"
    for split in "train", "eval":
        ours, theirs = (
            corpus(split, whole, *extra, "num_epoch=2"),
            corpus(split, tmp_path / "t", *apart),
        )
        assert rows_of(ours) == rows_of(theirs) != []
        assert extra is not SFT or ours.summary() == theirs.summary()


def test_a_conversation_keeps_its_side_in_any_layout_and_at_any_length(corpus, tmp_path):
    def questions(layout, *extra):
        data = corpus("eval", chats(tmp_path / layout, layout), *SFT, *extra)
        assert list(data.summary().layouts) == [layout]
        return [text.partition("a:")[0] for text in texts_of(data)]

    expected = questions("messages")
    assert 10 < len(expected) < 30
    assert all(questions(layout) == expected for layout in LAYOUTS)
    assert questions("messages", "max_target_length=16", "use_truncation=True") == expected


def test_a_mixture_holds_out_of_each_source_and_evaluates_on_all_of_that(corpus, tmp_path):
    kept = [text for text in TEXTS if text not in held_out(TEXTS)]
    sources = {"a,1": TEXTS[:150], "b,50": TEXTS[150:], "c,1": kept[:3]}
    for name, texts in sources.items():
        corpora.write(tmp_path / name[0], texts)
    files = ";".join(f"{tmp_path}/{name}" for name in sources)
    assert texts_of(corpus("eval", files, "packing=False")) == sorted(held_out(TEXTS))
    assert set(texts_of(corpus("train", files, "packing=False"))) < set(kept)


def test_less_than_a_batch_is_evaluated_whole(keys, tmp_path):
    config = helpers.config(*keys(chats(tmp_path / "a", pairs=PAIRS[:12]), *SFT))
    loader = SupervisedFineTuning().loader(Setup(config), "eval", helpers.mesh(fsdp=8))
    (batch,) = loader.batches(0, loader.batches_left(0))
    assert loader.rows.count < 8 and batch.weights.sum() == loader.rows.summary().trained_tokens > 0


@pytest.mark.parametrize("shuffles", [True, False])
def test_the_data_is_tokenised_once_and_its_identity_follows_the_split(
    shuffles, corpus, tmp_path, tokenised
):
    path = corpora.write(tmp_path / "a", TEXTS)
    changes = "eval_fraction=0", "eval_fraction=0.1", "eval_fraction=0.2", "data_shuffle_seed=1"
    found = [
        corpus("train", path, f"enable_data_shuffling={shuffles}", x).identity() for x in changes
    ]
    assert all(a != b for a, b in itertools.combinations(found, 2))
    released = (
        "tokenizer documents tokens max_target_length packing use_truncation data_shuffle_seed"
    )
    assert list(found[0]) == released.split()
    assert tokenised == TEXTS
    assert list(map(split_of, found)) == [None, (0.1, 0), (0.2, 0), (0.2, 1)]


@pytest.mark.parametrize("extra", [(), SFT], ids=["documents", "examples"])
def test_a_lost_or_damaged_index_is_made_again(extra, corpus, tmp_path, tokenised):
    path = chats(tmp_path / "a") if extra else corpora.write(tmp_path / "a", TEXTS)
    expected = rows_of(corpus("eval", path, *extra))
    (folder,) = tmp_path.glob(f"cache/*/{index.FOLDER}")
    whole = helpers.content(tmp_path / "cache")
    shutil.rmtree(folder)  # As the release left its caches.
    tokenised.clear()
    assert corpus("train", path, *extra, "eval_fraction=0").count and not tokenised
    assert rows_of(corpus("eval", path, *extra)) == expected and bool(tokenised) == bool(extra)
    for name in "00000-00000.tokens", "manifest.json":
        (folder / name).write_bytes(bytes((folder / name).stat().st_size))
        assert rows_of(corpus("eval", path, *extra)) == expected
    assert helpers.content(tmp_path / "cache") == whole


def test_a_stored_index_opens_and_equals_a_new_one(corpus, tmp_path):
    pairs = [("q", "a"), ("r", "b" * 99), ("s", "")]
    path = chats(tmp_path / "a", "ShareGPT", pairs)
    ((_, rows),) = corpus("train", path, *SFT, "eval_fraction=0").open(60)
    stored = token_cache.TokenCache(str(shutil.copytree(FIXTURES / "index_v1", tmp_path / "old")))
    assert stored.read_tokens(0, 18).tolist() == rows.index.read_tokens(0, 18).tolist()


def test_a_large_cache_reads_its_hashes_once_for_each_side(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "PART_SIZE", 3000)
    monkeypatch.setattr(token_cache, "MANY_PARTS", 2)
    monkeypatch.setattr(token_stream, "MAX_BLOCKS", 16)
    path = corpora.write(tmp_path / "a", TEXTS)
    cases = [("train",), ("eval",), ("eval", "eval_fraction=0.3"), ("eval", "data_shuffle_seed=1")]
    first = [rows_of(corpus(split, path, *extra)) for split, *extra in cases]
    monkeypatch.delattr(token_cache.TokenCache, "tokens_by_part")
    assert [rows_of(corpus(split, path, *extra)) for split, *extra in cases] == first
    assert all(a != b for a, b in itertools.combinations(first, 2))


@pytest.mark.parametrize("truncate", [True, False])
def test_the_summary_tells_what_was_cut_or_skipped(truncate, corpus, tmp_path):
    pairs = [("q", "a"), ("r", "b" * 70), ("s" * 80, "c"), ("t", "")]  # Of 8, 77 and 87 tokens.
    extra = *SFT, "eval_fraction=0", f"use_truncation={truncate}"
    data = corpus("train", chats(tmp_path / "a", "Alpaca", pairs), *extra)
    ((_, rows),), found = data.open(60), data.summary()
    assert (found.layouts, found.longest, found.rows) == ({"Alpaca": 4}, 87, 1 + truncate)
    facts = found.examples, found.tokens, found.trained_tokens, found.lost_tokens
    assert facts == ((2, 72, 2 + 58, 13 + 87) if truncate else (1, 8, 2, 77 + 87))
    stored = collections.Counter(rows.cache.counts)
    labels = *examples.LOSSES, examples.CUT_TOKENS, examples.TRAINED_TOKENS
    assert found.counts() == {label: stored[label] for label in labels if stored[label]}
    assert data.lengths(up_to=64).tolist() == [8, 77, 87]


def test_choosing_a_length_from_the_lengths_tokenises_once(corpus, tmp_path, tokenised):
    path = chats(tmp_path / "a")
    longest = corpus("train", path, *SFT).lengths(up_to=1024).max()
    tokenised.clear()
    reused = corpus("train", path, *SFT, f"max_target_length={longest}")
    assert reused.count and not tokenised
    alone = corpus(
        "train", path, *SFT, f"max_target_length={longest}", f"data_cache_dir={tmp_path}"
    )
    assert (rows_of(reused), reused.identity()) == (rows_of(alone), alone.identity())
    assert (
        corpus("train", path, *SFT, f"max_target_length={longest - 1}", "eval_fraction=0")
        .summary()
        .too_long
    )


@pytest.mark.parametrize("split", ["train", "eval"])
@pytest.mark.parametrize(
    ("fraction", "cause"),
    [(1e-9, "none of the 3 examples .* nothing to evaluate"), (0.99999, "all .* nothing to train")],
)
def test_an_empty_side_is_refused(split, fraction, cause, corpus, tmp_path):
    with pytest.raises(UserError, match=cause):
        corpus(
            split, chats(tmp_path / "a", pairs=PAIRS[:3]), *SFT, f"eval_fraction={fraction}"
        ).identity()


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("eval_files=b", "eval_fraction=0.2 and eval_files both"),
        ("dataset_type=synthetic", "dataset_type=synthetic has none"),
        ("text_documents=file", "set text_documents=paragraph or line"),
    ],
)
def test_one_message_names_the_cause(extra, cause, keys, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    extra = extra.replace("text_documents=file", "packing=True")
    result = helpers.maxtext("prepare", "tokenizer_type=bytes", *keys(tmp_path / "a.txt", extra))
    assert cause in result.refusal()


def test_stored_logits_of_all_the_data_cannot_be_split(keys):
    stored = json.loads((FIXTURES / "teacher_logits_v2/teacher_logits.json").read_text())
    sizes = [f"{key}={stored[key]}" for key in ("max_target_length", "vocab_size")]
    extra = f"offline_data_dir={FIXTURES}/teacher_logits_v2", "tokenizer_type=huggingface", *sizes
    with pytest.raises(UserError, match=r"rows that are trained on, as .* made with no split"):
        KnowledgeDistillation().dataset(Setup(helpers.config(*keys("a", *extra))), "train", 1)


def test_prepare_and_inspect_show_both_sides(keys, tmp_path):
    arguments = "tokenizer_type=bytes", *keys(corpora.write(tmp_path / "a", TEXTS))
    held = len(held_out(TEXTS))
    log = helpers.maxtext("prepare", *arguments).succeeded().log
    assert f"train data: {200 - held} documents" in log and f"eval data: {held} documents" in log
    out = helpers.maxtext("inspect", *arguments).succeeded().out
    assert f"documents       {held}\n" in out.partition("eval: ")[2]
