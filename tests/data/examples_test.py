"""From conversations and traces to weighted forests, and from those to rows."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxtext.data import trees
from maxtext.data.cache.token_cache import TokenCache
from maxtext.data.datasets import packing
from maxtext.data.datasets.layout import RowLayout
from maxtext.data.text import parallel_traces, sandbox
from maxtext.errors import UserError
from tests import helpers
from tests import huggingface as hf
from tests.data.reading import keys
from tests.kernels.forests import path_to

FIXTURES = Path(__file__).parent.parent / "fixtures"
# Like Qwen3's: only the last turn keeps its reasoning.
FORGETFUL = hf.SHORT.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
DOUBLING = (
    "{% set x = namespace(text='a') %}{% for _ in range(40) %}{% set x.text = TWICE %}{% endfor %}"
)


def test_only_the_assistant_has_weight_with_its_end_of_turn(read):
    assert read([{"messages": hf.turns("q", "x", "r")}]) == ["u:q<eos>a:[x<eos>]"]
    two = [{"messages": hf.turns("q", "x", "r", "y")}]
    assert read(two) == ["u:q<eos>a:[x<eos>]u:r<eos>a:[y<eos>]"]
    assert read(two, "sft_train_on_completion_only=False") == ["u[:q<eos>a:x<eos>u:r<eos>a:y<eos>]"]


def test_each_turn_has_the_tokens_that_it_would_have_at_inference(read):
    rows = [{"messages": hf.turns("q", "hm|x", "r", "so|y", "s", "ah|z")}]
    assert read(rows, f"chat_template={FORGETFUL}") == [
        "u:q<eos>a:[hm|x<eos>]",
        "u:q<eos>a:x<eos>u:r<eos>a:[so|y<eos>]",
        "u:q<eos>a:x<eos>u:r<eos>a:y<eos>u:s<eos>a:[ah|z<eos>]",
    ]


@pytest.mark.parametrize("version", [1, 2])
def test_stored_examples_open_and_equal_new_ones(read, tmp_path, version):
    cache = TokenCache(str(shutil.copytree(FIXTURES / f"examples_v{version}", tmp_path / "old")))
    stored = packing.PackedExamples(cache, RowLayout(64), epochs=1)
    row = {"messages": hf.turns("q", "hm|x", "r", "y"), "label": True}
    assert len(read([row], f"chat_template={FORGETFUL}")) == 2
    np.testing.assert_array_equal(stored.row(0), read.forests)
    assert [note.label for note in stored.notes] == (list(read.notes) if version > 1 else [])


def test_what_is_too_long_is_counted(read):
    rows = [
        {"messages": hf.turns(*pair)} for pair in (("q" * 200, "x"), ("q", "x" * 70), ("q", "x"))
    ]
    assert len(read(rows, "max_target_length=64")) == 2
    assert read.counts["with nothing to learn, and skipped"] == 1
    assert (read.counts["too long, and cut"], read.counts["tokens cut"]) == (1, 13)
    assert len(read(rows, "max_target_length=64", "use_truncation=False")) == 1
    assert read.counts["too long, and skipped"] == 2
    with pytest.raises(UserError, match="1 with nothing to learn"):
        read(rows[:1], "max_target_length=64")


def test_threads_branch_and_their_joined_copies_are_context(read):
    rows = [{"messages": hf.turns("<Parallel>?", hf.TRACE)}]
    start = "u:<Parallel>?<eos>a:[<Parallel><Thread>"
    branch = start + "2 cde</Thread>]"
    assert read(rows, "parallel_threads=True") == [
        start + "1 ab</Thread>]<Thread>2 cde</Thread>[</Parallel>f<eos>]",
        branch,
    ]
    joined = read(rows, "parallel_threads=True", "train_on_joined_threads=True")
    assert joined == [f"u:<Parallel>?<eos>a:[{hf.TRACE}<eos>]", branch]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": hf.turns("q", "<Parallel><Thread>a</Thread>")}, "is never closed"),
        ({"messages": hf.turns("q", "<Parallel><Thread>a</Parallel>")}, "inside the <Thread>"),
        ({"messages": hf.turns("q", "<Parallel>a</Parallel>")}, "has no <Thread>"),
        ({"messages": hf.turns("q", "<Parallel><Thread><Parallel>")}, "inside the <Thread>"),
        ({"messages": hf.turns("q", "</Thread>")}, "outside any <Parallel>"),
        ({"messages": [{"role": "user"}]}, 'a "role" and a "content"'),
        ({"messages": hf.turns("q", "\ud800")}, "not valid text"),
        ({"text": "no turns"}, "no assistant's turn opens with 'a:'"),
        ({"question": "q"}, "no column 'messages'"),
        ({"tokens": [1, 2, 3], "parents": [-1, 2, 0]}, "depth-first"),
        ({"tokens": [1, 2], "weights": [1, float("nan")]}, '"weights" must list'),
        ({"tokens": [1, 999]}, "outside vocab_size"),
        ([1], "expected an object"),
    ],
)
def test_a_bad_row_is_named(read, row, message):
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: ") as refusal:
        read([{"messages": hf.turns("q", "x")}, row], "parallel_threads=True")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "steps"),
        ("{% for a in [0] * 999 if a == 0 recursive %}{{ loop([1] * 9999) }}{% endfor %}", "steps"),
        ("{{ 'a' * 10**12 }}", "too large"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "not valid Jinja"),
        (DOUBLING.replace("TWICE", "x.text + x.text"), "too large"),
        (DOUBLING.replace("TWICE", "x.text ~ x.text"), "too large"),
        (DOUBLING.replace("TWICE", "[x.text, x.text] | join"), "too large"),
        (DOUBLING.replace("TWICE", "x.text.replace('a', 'a' * 999)"), "too large"),
        ("{{ 'a' | center(10**11) }}", "too large"),
        ("{{ '%99999999999s' % 'a' }}", "too large"),
        ("{{ '{:99999999999}'.format('a') }}", "too large"),
        ("{{ messages | tojson(indent=10**11) }}", "too large"),
        ("{{ messages[:-1] | join | upper }}{{ messages[-1].content }}", "cannot be told"),
    ],
)
def test_a_bad_template_is_refused(read, template, message, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_STEPS", 50_000)
    with pytest.raises(UserError, match=message):
        read([{"messages": hf.turns("q", "x")}], f"chat_template={template}")


@pytest.mark.parametrize("case", hf.tree_cases(), ids=lambda case: case["name"])
def test_threadweaver_s_layouts_but_for_its_faults(case):
    dropped, marker = case["deviations"]["dropped_text_indices"], case["assistant_marker_ids"]
    ids = np.array(case["text_ids"], np.int32)
    start = next(i for i in range(len(ids)) if ids[i : i + len(marker)].tolist() == marker)
    path = trees.TokenPath(ids, np.float32(np.arange(len(ids)) >= start + len(marker)))

    def layout(path, joined):
        return trees.merge(parallel_traces.branch(path, case["tag_ids"], joined)).cut(
            case["max_length"]
        )

    # What it deletes from between threads, we keep.
    np.testing.assert_array_equal(layout(path, True).tokens[: len(ids)], ids)
    path = trees.TokenPath(*(np.delete(field, dropped) for field in path))
    ours, trained = layout(path, True), np.array(case["labels"]) >= 0
    fields = ours.tokens, ours.parents, ours.depths, ours.mask
    for field, name in zip(
        fields, ("input_ids", "parent", "position_ids", "subtree_end"), strict=True
    ):
        np.testing.assert_array_equal(field, case[name], err_msg=name)
    np.testing.assert_array_equal(ours.weights, trained)
    for first, stop in case["deviations"]["loss_on_joined_copies"]:
        trained[first:stop] = False
    np.testing.assert_array_equal(layout(path, False).weights, trained)


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1)), max_size=7), max_size=7))
def test_merged_paths_hold_each_prefix_once_with_its_greatest_weight(paths):
    expected = {}
    for path in paths:
        for end, (_, weight) in enumerate(path, 1):
            prefix = tuple(token for token, _ in path[:end])
            expected[prefix] = max(expected.get(prefix, 0), weight * (end > 1))
    item = trees.merge(
        trees.TokenPath(*np.array(path, np.int32).reshape(-1, 2).T) for path in paths
    )
    prefixes = [tuple(item.tokens[path_to(item.parents, i)]) for i in range(len(item.tokens))]
    assert len(prefixes) == len(expected)
    assert dict(zip(prefixes, item.weights, strict=True)) == expected


@given(st.lists(st.integers(1, 50), min_size=1, max_size=200))
def test_no_row_overflows_and_at_most_one_is_half_empty(lengths):
    filled = np.bincount(packing.best_fit(lengths, 50), lengths)
    assert filled.max() <= 50
    assert (filled <= 25).sum() <= 1


def test_inspect_draws_the_tree(tmp_path):
    data = hf.write_rows(tmp_path / "a.jsonl", [{"messages": hf.turns("q", hf.TRACE)}])
    out = helpers.maxtext("inspect", "sft", *keys(data, "parallel_threads=True")).succeeded().out
    assert "  0-7  u:q<eos>a:[[<Parallel><Thread>]]\n" in out
    assert "  │    u·:·q·<eos>·a·:[[<Parallel>·<Thread>]]\n  ├─ 8-" in out
    assert "  └─ 8-13  [[2 cde</Thread>]]" in out
