"""Pairs and prompts, from the files that people have to tokens."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

from maxtext.cli import commands
from maxtext.cli.examine import examine
from maxtext.data.prompt_loader import PromptOrder
from maxtext.errors import UserError
from maxtext.jobs.dpo import Pairs
from maxtext.jobs.prompt_corpus import Prompts
from maxtext.jobs.setup import Setup
from tests import helpers
from tests import huggingface as hf

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
QUESTION, GOOD, BAD = hf.turns("q"), hf.turns("q", "yes")[1:], hf.turns("q", "no")[1:]
AS_CHAT = ["<s>u:q</s>a:", "yes</s>", "no</s>"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Of single characters, but that "b" and "c" merge."""
    names = ["<s>", "</s>", "bc", "\n", *map(chr, range(32, 127))]
    model = tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [("b", "c")])
    own, folder = tokenizers.Tokenizer(model), tmp_path_factory.mktemp("tokenizer")
    own.add_special_tokens(names[:2])
    own.decoder = tokenizers.decoders.Fuse()
    own.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return "tokenizer_type=huggingface", f"tokenizer_path={folder}"


@pytest.fixture
def read(tmp_path, tokenizer):
    """Returns the items of some rows, or of a file; the notes on them; and how to show ids."""

    def opened(job, rows, *keys, key="train_files", split="train"):
        file = hf.write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        arguments = [job, *tokenizer, f"{key}={file}", "enable_data_shuffling=False", *keys]
        verdict = examine(commands.with_config()["prepare"], arguments)
        assert not verdict.obstacles
        corpus = {"dpo": Pairs, "rl": Prompts}[job](setup := Setup(verdict.config), split)
        ((_, items),) = corpus.open(60)
        found = [items.row(index)[0] for index in range(items.items)]
        notes = {note.label: note.times for note in items.notes}
        return found, notes, lambda ids: setup.tokenizer.show(ids.tolist())

    return opened


def pair(prompt, chosen, rejected, **others):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **others}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (pair("It is", " hot", " cold"), ["<s>It is", " hot</s>", " cold</s>"]),
        ({"chosen": "It is hot", "rejected": "It is cold"}, ["<s>It is", " hot</s>", " cold</s>"]),
        ({"chosen": "It is", "rejected": "It is cold"}, ["<s>It is", "</s>", " cold</s>"]),
        (pair("<s>It is", "<s> hot</s>", " cold</s></s>"), ["<s>It is", " hot</s>", " cold</s>"]),
        (pair("ab", "cd", "e"), ["<s>a", "bcd</s>", "be</s>"]),  # A token spans the prompt's end.
        (pair(QUESTION, GOOD, BAD), AS_CHAT),
        (pair(QUESTION, "yes", "no</s>"), AS_CHAT),
        (pair("q", GOOD, BAD), AS_CHAT),
        (pair("q", QUESTION + GOOD, QUESTION + BAD), AS_CHAT),  # As UltraFeedback has it.
        (pair(QUESTION, QUESTION + GOOD, QUESTION + BAD), AS_CHAT),
        ({"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, AS_CHAT),
        (pair(None, json.dumps(QUESTION + GOOD), str(QUESTION + BAD)), AS_CHAT),
        (pair(QUESTION, GOOD, BAD, system="s"), ["<s>s:s</s>u:q</s>a:", *AS_CHAT[1:]]),
        (pair([69, 70], [71], [71, 72]), ["ab", "c", "cd"]),
        ({"chosen": [69, 70, 71], "rejected": [69, 70, 71, 72]}, ["ab", "c", "cd"]),
    ],
)
def test_a_layout_of_pairs(read, row, expected):
    (found,), notes, show = read("dpo", [row])
    assert (list(map(show, found[:3])), notes) == (expected, {})


def test_maxtexts_columns_and_any_format_give_the_same_pairs(read, tmp_path):
    rows = [{"input": f"q{i}", "good": " a, b", "bad": ' "c"\n'} for i in range(3)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8-sig") as file:
        (table := csv.DictWriter(file, rows[0])).writeheader()
        table.writerows(rows)
    for data in rows, tmp_path / "rows.parquet", tmp_path / "rows.csv":
        found, _, show = read("dpo", data, "train_data_columns=['input', 'good', 'bad']")
        expected = [[f"<s>q{i}", " a, b</s>", ' "c"\n</s>'] for i in range(3)]
        assert [list(map(show, own[:3])) for own in found] == expected


def test_text_that_spells_a_list_is_text_unless_its_file_can_hold_no_list(read, tmp_path):
    found, notes, show = read("dpo", [pair("[3, 1]", "[1, 3]", "[3]"), pair("q", "[]", "{}")])
    assert [show(own.chosen) for own in found] == ["[1, 3]</s>", "[]</s>"] and not notes
    (table := tmp_path / "ids.csv").write_text('prompt,chosen,rejected\n"[3, 1]",[1 3],[3]\n')
    for job, field, expected in ("dpo", "chosen", [1, 3]), ("rl", "tokens", [3, 1]):
        (item,), notes, _ = read(job, table)
        assert getattr(item, field).tolist() == expected
        assert notes == {"rows whose cells spell lists of numbers, which are read as token ids": 1}


def test_pairs_are_cut_and_those_that_teach_nothing_are_counted(read):
    rows = [
        pair("123456", "uvwxyz", "x"),
        pair("q", "same", "same"),
        pair("q", "", "x"),
        pair("q", "same until x", "same until y"),
        pair("q", "x", "y", margin=2),
    ]
    found, notes, show = read("dpo", rows, "max_target_length=8")
    assert list(map(show, found[0][:3])) == ["<s>456", "uvwx", "x</s>"]
    assert len(found) == 2
    assert notes == {
        "prompts that lose their start at dpo.max_prompt_length=4": 1,
        "answers that lose their end at max_target_length=8": 1,
        "pairs whose answers are identical, which are skipped": 1,
        "pairs that lack an answer, which are skipped": 1,
        "pairs whose answers are identical up to max_target_length=8, which are skipped": 1,
        'rows with a column "margin", which is left out': 1,
    }
    found, notes, _ = read("dpo", rows, "max_target_length=6", "dpo.max_prompt_length=6")
    assert notes["pairs that lose their answers at max_target_length=6, which are skipped"] == 1
    assert len(read("dpo", rows, "max_target_length=8", "use_truncation=False")[0]) == 1


@pytest.mark.parametrize(
    ("job", "row", "cause"),
    [
        ("dpo", {"prompt": "q", "chosen": "a"}, "there is no column 'rejected'"),
        ("dpo", {"chosen": "a", "rejected": QUESTION + BAD}, "must be of one kind"),
        ("dpo", {"chosen": GOOD, "rejected": BAD}, "no common message"),
        ("dpo", pair([1], [2], [10**6]), "outside vocab_size"),
        ("dpo", pair([1], [2], [3, -1]), '"rejected" must list'),
        ("dpo", pair("q", 1.5, "a"), '"chosen" must hold text'),
        ("dpo", ["a", "b"], "expected an object"),
        ("rl", {"text": "a"}, 'a row needs a "prompt"'),
        ("rl", {"prompt": QUESTION + GOOD}, "the last message is the assistant's"),
        ("rl", {"prompt": 1.5}, "must hold text, messages or ids"),
        ("rl", {"prompt": "\ud800"}, "valid text"),
    ],
)
def test_a_bad_row_is_named(read, job, row, cause):
    with pytest.raises(UserError, match=rf"rows.jsonl, line 2: .*{cause}"):
        read(job, [pair("q", "a", "b"), row])


def test_a_held_out_share_of_the_pairs_is_not_trained_on(read):
    rows, sides = [pair(f"q{i}", "a", "b") for i in range(40)], []
    for split in "train", "eval":
        found, _, show = read("dpo", rows, "eval_fraction=0.25", split=split)
        sides.append([show(own.prompt) for own in found])
    assert 0 < len(sides[1]) < len(sides[0])
    assert sorted(sides[0] + sides[1]) == sorted(f"<s>q{i}" for i in range(40))


def test_a_prompt_is_used_as_it_is_and_keeps_its_columns(read):
    rows = [{"prompt": x, "answer": {"n": 1}} for x in ("<s>It is", QUESTION, [69], "", "x" * 20)]
    found, notes, show = read("rl", rows, "max_prefill_predict_length=16")
    assert [show(own.tokens) for own in found] == ["<s>It is", AS_CHAT[0], "a"]
    assert [own.given for own in found] == [row["prompt"] for row in rows[:3]]
    assert found[1].columns == {"answer": {"n": 1}} and found[1].place.endswith("jsonl, line 2")
    assert notes == {
        "empty prompts, which are skipped": 1,
        "prompts over max_prefill_predict_length=16, which are skipped": 1,
    }
    (found,), _, _ = read("rl", [{"prompt": "q"}], "use_chat_template=True", "system_prompt=s")
    assert show(found.tokens) == "<s>s:s</s>u:q</s>a:"


def test_a_question_goes_through_maxtexts_template_or_the_users_processor(read, tmp_path):
    rows = [{"question": "{1}+1?", "answer": "So.\n#### 2"}]
    fields = {"SYSTEM_PROMPT": "{solution_end_token}{{}}", "TEMPLATE": "{system_prompt} {question}"}
    (template := tmp_path / "template.json").write_text(json.dumps(fields))
    (found,), _, show = read("rl", rows, f"data_template_path={template}", key="hf_train_files")
    assert show(found.tokens) == found.given == "<s>u:</answer>{} {1}+1?</s>a:"
    assert found.columns == {"question": "{1}+1?", "answer": '["2"]'}

    (code := tmp_path / "processor.py").write_text(
        "def process_data(name, tokenizer, template, config, row):\n"
        "    turn = [{'role': 'user', 'content': name + row['question']}]\n"
        "    text = tokenizer.apply_chat_template(turn, False, add_generation_prompt=True)\n"
        "    return {'prompts': text, 'answer': config.rl.num_generations}\n"
    )
    keys = f"dataset_processor_path={code}", "dataset_name=mine:"
    (found,), _, _ = read("rl", rows, *keys, key="hf_train_files")
    assert (show(found.tokens), found.columns) == ("<s>u:mine:{1}+1?</s>a:", {"answer": 2})
    with pytest.raises(UserError, match=r"line 1: process_data raised KeyError.*py, line 2"):
        read("rl", [{"problem": "?"}], *keys, key="hf_train_files")


def test_each_epoch_has_the_same_prompts_and_each_batch_comes_for_every_iteration():
    prompts = helpers.Rows([[number] for number in range(9)], None)
    order = PromptOrder(prompts, 0, 5, epochs=3, seed=1, batch_size=2, iterations=2)
    steps = [order.row(row) + order.row(row + 1) for row in range(0, order.count, 2)]
    assert steps[::2] == steps[1::2]
    seen = [number for step in steps[::2] for number in step]
    assert [sorted(seen[at : at + 5]) for at in (0, 5, 10)] == [list(range(5))] * 3
    assert len(seen) == 15 and seen[:5] != seen[5:10]


@pytest.mark.parametrize(
    ("job", "shown"), [("dpo", "└─ 7-9  [[no</s>]]"), ("rl", "0-6  <s>u:q</s>a:")]
)
def test_prepare_and_inspect(job, shown, tokenizer, tmp_path):
    data = f"train_files={hf.write_rows(tmp_path / 'a.jsonl', [pair(QUESTION, GOOD, BAD)])}"
    assert "Ready in" in helpers.maxtext("prepare", job, data, *tokenizer).succeeded().log
    assert shown in helpers.maxtext("inspect", job, data, *tokenizer).succeeded().out
