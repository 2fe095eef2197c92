"""Conversations as other tools write them all become the same tokens and weights."""

import csv
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from maxtext.data.readers.tf_example import example_class, frame
from maxtext.errors import UserError
from tests import helpers
from tests import huggingface as hf
from tests.data.reading import WITH_TOOLS, keys, template

FORMATS = "jsonl", "json", "csv", "python.csv", "parquet", "arrow", "tfrecord", "array_record"
TOOLS = template(WITH_TOOLS)
PART = {"type": "text", "text": "x"}
BLANK = "blank answers, which are not trained on"


def write(path, rows):
    """Writes rows in the format of the path's ending. Lists are text where it has none."""
    kind = path.name.partition(".")[2]
    spell = repr if kind == "python.csv" else json.dumps  # pandas writes Python's spelling.
    flat = [{k: v if isinstance(v, str) else spell(v) for k, v in row.items()} for row in rows]
    if kind == "jsonl":
        hf.write_rows(path, rows)
    elif kind == "json":
        path.write_text(json.dumps(rows, indent=1))
    elif kind.endswith("csv"):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in flat)])
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif kind == "arrow":
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(path, table.schema) as out:
            out.write_table(table)
    elif kind == "tfrecord":
        path.write_bytes(b"".join(frame(tf_example(row)) for row in flat))
    else:
        writer = ArrayRecordWriter(str(path), "group_size:4")
        for row in flat:
            writer.write(tf_example(row))
        writer.close()
    return path


def tf_example(row):
    features = [
        {"key": k, "value": {"bytes_list": {"value": [v.encode()]}}} for k, v in row.items()
    ]
    return example_class()(features={"feature": features}).SerializeToString()


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def by_hand(system, turns):
    """The ids and weights of a conversation under WITH_TOOLS, and its text."""
    stretches = [(f"s:{system}", 0)] if system else []
    stretches += [(("u:", "a:")[i % 2] + turn, i % 2) for i, turn in enumerate(turns)]
    ids, weights = [], []
    for text, weight in stretches:
        ids += [*text.encode(), 255]
        weights += [0, 0] + [weight] * (len(text.encode()) - 1)
    return ids, weights, "".join(f"{text}<eos>" for text, _ in stretches)


def in_every_layout(system, turns):
    """One conversation as the row of each layout that can hold it, by the layout's name."""
    ids, weights, text = by_hand(system, turns)
    opening = [message("system", system)] if system else []
    messages = [*opening, *hf.turns(*turns)]
    parts = [
        message(
            m["role"].replace("system", "developer"),
            [{"type": "text", "text": part} for part in (m["content"][:2], m["content"][2:])],
        )
        for m in messages
    ]
    share = [{"from": ("human", "gpt")[i % 2], "value": turn} for i, turn in enumerate(turns)]
    instruction, _, rest = turns[-2].partition("\n")
    if not (instruction.strip() and rest.strip()):
        instruction, rest = turns[-2], ""
    history = [turns[i : i + 2] for i in range(0, len(turns) - 2, 2)]
    labels = [token if weight else -100 for token, weight in zip(ids, weights, strict=True)]
    rows = {
        "messages": {"messages": messages},
        "messages as text": {"messages": json.dumps(messages, indent=1)},
        "OpenAI's parts": {"messages": parts},
        "ShareGPT": {"conversations": share, "system": system},
        "Alpaca": {"instruction": instruction, "input": rest, "output": turns[-1]}
        | {"system": system, "history": history},
        "rendered": {"text": text},
        "ours": {"tokens": ids, "weights": weights},
        "labels": {"input_ids": [0, *ids, 0], "labels": [-100, *labels, -100]}
        | {"attention_mask": [0, *[1] * len(ids), 0]},
        "TRL's mask": {"input_ids": ids, "completion_mask": weights},
    }
    if len(turns) == 2:
        rows["pair of lists"] = {"prompt": messages[:-1], "completion": messages[-1:]}
        rows["pair of texts"] = {"system": system, "prompt": turns[0], "completion": turns[1]}
    return rows


WORDS = ["tide", " ", "\n", '"', "'", ",", ";", "\t", "\\", "é猫😀", "[", "{", "}", "7", "null"]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map("".join).filter(str.strip)
TURNS = st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3).map(lambda xs: [*sum(xs, ())])


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.just("") | TEXTS, TURNS)
def test_a_conversation_is_the_same_in_every_layout_and_format(
    read, tmp_path_factory, system, turns
):
    folder, rows = tmp_path_factory.mktemp("rows"), in_every_layout(system, turns)
    for number, row in enumerate(rows.values()):
        for kind in FORMATS:
            write(folder / f"{number}.{kind}", [row])
    read(folder, TOOLS, "max_target_length=512")
    ids, weights, _ = by_hand(system, turns)
    assert len(read.forests) == len(rows) * len(FORMATS)
    assert not read.notes
    for item in read.forests:
        assert item.tokens.tolist() == ids
        assert item.weights.tolist() == weights
        assert item.parents.tolist() == list(range(-1, len(ids) - 1))


def test_tool_use_is_the_same_in_every_layout_and_format(read, tmp_path):
    tool, arguments = {"name": "f"}, {"at": 1}
    results = message("tool", "3"), message("assistant", "x")

    def openai(turn, **columns):
        return {"messages": [message("user", "q"), turn, *results]} | columns

    share = [("human", "q"), ("function_call", json.dumps(tool | {"arguments": arguments}))]
    share += [("observation", "3"), ("gpt", "x")]
    as_text = json.dumps(arguments)
    rows = [
        openai(message("assistant", "", tool_calls=[call("f", arguments)]), tools=[tool]),
        openai(
            message("assistant", None, tool_calls=[call("f", as_text)]), tools=[json.dumps(tool)]
        ),
        openai(
            {"role": "assistant", "function_call": tool | {"arguments": as_text}},
            tools=json.dumps([tool], indent=1),
        ),
        {"conversations": [{"from": a, "value": b} for a, b in share], "tools": json.dumps([tool])},
    ]
    (folder := tmp_path / "rows").mkdir()
    for number, row in enumerate(rows):
        for kind in FORMATS:
            write(folder / f"{number}.{kind}", [row])
    expected = '{"name": "f"}u:q<eos>a:[f{"at": 1}<eos>]t:3<eos>a:[x<eos>]'
    assert read(folder, TOOLS) == [expected] * len(rows) * len(FORMATS)
    assert not read.notes


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl", "python.csv"])
def test_a_struct_s_missing_keys_do_not_become_nulls(read, tmp_path, kind):
    rows = [
        {
            "messages": [
                message("user", "q"),
                message("assistant", "", tool_calls=[call("f", own)]),
            ],
            "tools": [{"name": "f", "properties": own}],
        }
        for own in ({"port": "Oban"}, {"hour": 6})
    ]
    filled = pa.Table.from_pylist(rows).to_pylist()
    paths = read(write(tmp_path / f"filled.{kind}", filled), TOOLS)
    assert paths == read(rows, TOOLS)
    assert "null" not in "".join(paths)


def test_a_null_argument_that_arrow_did_not_add_stays(read):
    turn = message("assistant", "", tool_calls=[call("f", {"at": None})])
    assert read([{"messages": [message("user", "q"), turn]}], TOOLS) == [
        'u:q<eos>a:[f{"at": null}<eos>]'
    ]


def test_lists_as_numpy_spells_them_in_a_table(read):
    def array(items):
        return np.array(items, object)

    question, calls = message("user", "it's \"q\" '"), [call("f", {"at": [1]})]
    turn = message("assistant", "] [", tool_calls=calls)
    expected = read([{"messages": [question, turn]}], TOOLS)
    for items in [question, turn | {"tool_calls": array(calls)}], map(json.dumps, [question, turn]):
        assert read([{"messages": str(array(list(items)))}], TOOLS) == expected
    ids, mask = str(np.arange(97, 100)), np.array([False, False, True])
    assert read([{"input_ids": ids, "assistant_tokens_mask": str(mask)}]) == ["ab[c]"]
    assert read([{"tokens": ids, "weights": str(mask / 2)}]) == ["ab[c]"]
    parts = message("assistant", [json.dumps(PART)] * 2)
    assert read([{"messages": [message("user", "q"), parts]}]) == ["u:q<eos>a:[xx<eos>]"]


def test_a_tool_s_parameters_may_be_json_text(read):
    row = {"messages": hf.turns("q", "x"), "tools": [{"function": {"parameters": '{"a":1}'}}]}
    assert read([row], TOOLS) == ['{"function": {"parameters": {"a": 1}}}u:q<eos>a:[x<eos>]']


def test_a_json_column_is_decoded(read, tmp_path):
    texts = pa.array(map(json.dumps, hf.turns("q", "x")), pa.json_())
    pq.write_table(pa.table({"messages": pa.ListArray.from_arrays([0, 2], texts)}), tmp_path / "a")
    assert read(tmp_path / "a") == ["u:q<eos>a:[x<eos>]"]


@pytest.mark.parametrize("role", ["Assistant", "model", "chatgpt", " GPT "])
def test_the_assistant_s_other_names(read, role):
    assert read([{"messages": [message("Human", "q"), message(role, "x")]}]) == [
        "u:q<eos>a:[x<eos>]"
    ]


def test_a_message_s_weight_scales_or_removes_its_loss(read):
    messages = hf.turns("q", "x", "r", "y", "s", "z")
    messages[1]["weight"], messages[3]["weight"] = 0, 0.5
    assert read([{"messages": messages}]) == [
        "u:q<eos>a:x<eos>u:r<eos>a:[y<eos>]u:s<eos>a:[z<eos>]"
    ]
    weights = read.forests[0].weights
    assert weights[weights > 0].tolist() == [0.5, 0.5, 1, 1]


@pytest.mark.parametrize(
    "fields", [{"masked": True}, {"trainable": False}, {"content": [PART | {"train": False}]}]
)
def test_other_trainers_ways_to_mask_a_turn(read, fields):
    messages = hf.turns("q", "x", "r", "y")
    messages[1] |= fields
    assert read([{"messages": messages}]) == ["u:q<eos>a:x<eos>u:r<eos>a:[y<eos>]"]
    assert not read.notes


def test_calls_in_messages_of_their_own_are_one_turn(read):
    calls = json.dumps({"name": "f", "args": {"at": 1}}), json.dumps({"name": "g", "input": {}})
    tagged = "x" + "".join(f"\n<tool_call>{own}</tool_call>" for own in calls)
    for turns in (
        [message("assistant", "x"), *(message("tool_call", own) for own in calls)],
        [message("function_call", tagged)],
    ):
        paths = read([{"messages": [message("user", "q"), *turns]}], TOOLS)
        assert paths == ['u:q<eos>a:[xf{"at": 1}g{}<eos>]']


def test_columns_beside_alpaca_s_do_not_stand_in_for_them(read):
    row = {"instruction": "q", "output": "x", "tokens": 57}
    assert read([row | {"text": "### q ### x"}]) == ["u:q<eos>a:[x<eos>]"]
    assert not read.notes
    paths = read([row | {"text": "a poem"}], "sft_train_on_completion_only=False")
    assert paths == ["u[:q<eos>a:x<eos>]"]
    assert read.notes == {'rows with a column "text", which is left out': 1}


def test_answers_in_a_prompt_are_context(read):
    messages = hf.turns("q", "x", "r", "y")
    rows = [{"prompt": messages[:3], "completion": messages[3:]}]
    assert read(rows) == ["u:q<eos>a:x<eos>u:r<eos>a:[y<eos>]"]


def test_named_columns(read):
    rows = [{"instruction": "q", "input": "r", "output": "x", "system_text": "s"}]

    def named(columns):
        return read(rows, f"train_data_columns=[{columns}]")

    assert named("instruction, input, output") == ["u:q\nr<eos>a:[x<eos>]"]
    assert not read.notes
    assert named("instruction, output") == ["u:q<eos>a:[x<eos>]"]
    assert read.notes == {'rows with a column "input", which is left out': 1}
    assert named("system_text, input, output") == ["s:s<eos>u:r<eos>a:[x<eos>]"]


def test_blank_answers_are_skipped_and_counted(read, tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\nq,x\nr,\ns," "\n')
    assert read(tmp_path / "a.csv") == ["u:q<eos>a:[x<eos>]"]
    assert read.notes == {BLANK: 2}
    assert read.counts["with nothing to learn, and skipped"] == 2
    assert read(tmp_path / "a.csv", "chat_template=") == ["<bos>q[x<eos>]"]
    assert read.notes == {BLANK: 2}
    for blank in "", "<think> </think>":
        text = f"u:q<eos>a:{blank}<eos>u:r<eos>a:[y<eos>]"
        for row in (
            {"messages": hf.turns("q", blank, "r", "y")},
            {"text": re.sub(r"[][]", "", text)},
        ):
            assert read([row]) == [text]
            assert read.notes == {BLANK: 1}


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"label": False}, 'a column "label", which is left out'),
        ({"target_mask": [1]}, 'a column "target_mask", which is left out'),
        ({"text": "a document"}, 'a column "text", which is left out'),
        (
            {"messages": [message("user", "q"), message("assistant", "x", train_detail=[1])]},
            'a field "train_detail", which is not read',
        ),
        ({"images": ["a.png"]}, 'a column "images", which is left out'),
        ({"context": "more"}, 'a column "context", which is left out'),
        ({"tools": [{"name": "tide"}]}, '"tools" the chat template leaves out'),
        ({"chat_template_kwargs": {"mood": 1}}, '"mood", which the chat template does not read'),
        ({"messages": hf.turns("q", "x", "r")}, "no answer after them"),
        ({"messages": [message("critic", "no"), *hf.turns("q", "x")]}, 'unknown role "critic"'),
        (
            {"messages": [message("user", "q"), message("assistant", "x", reasoning="why")]},
            "reasoning the chat template leaves out",
        ),
        (
            {
                "messages": [
                    message("user", "q"),
                    message("assistant", "x", tool_calls=[call("f", {})]),
                ]
            },
            "tool calls the chat template leaves out",
        ),
    ],
)
def test_what_does_not_reach_the_model_is_counted(read, caplog, change, note):
    row = {"messages": hf.turns("q", "x")}
    read([row, row | change, row | change])
    ((label, times),) = read.notes.items()
    assert note in label
    assert times == 2
    (warning,) = (record for record in caplog.records if note in record.getMessage())
    assert warning.levelname == "WARNING"
    assert warning.getMessage().endswith("a.jsonl, line 2")


def test_text_that_the_template_drops_is_counted(read):
    rows = [{"messages": [message("system", "be brief"), *hf.turns("q", "x")]}]
    source = hf.SHORT.replace("in messages", "in messages if m.role != 'system'")
    assert read(rows, template(source)) == ["u:q<eos>a:[x<eos>]"]
    assert read.notes == {"system messages whose text the chat template leaves out": 1}


def test_examples_packed_into_a_tokenised_row_do_not_see_each_other(read):
    for columns in (
        {"position_ids": [0, 1, 0, 1, 2]},
        {"seq_lengths": [2, 3]},
        {"attention_mask": [1, 1, 2, 2, 2]},
    ):
        assert read([{"input_ids": list(b"abcde")} | columns]) == ["a[b]", "c[de]"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not be shifted"),
        ({"messages": [message("assistant", [PART, PART | {"train": False}])]}, "differ in weight"),
        ({"instruction": "q", "input": 2.5, "output": "x"}, '"input" must hold text'),
        ({"input_ids": str(np.arange(2000))}, "NumPy shortened"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2]}, "for each of 3 tokens"),
        ({"messages": [message("user", [{"type": "image_url"}])]}, "only text can be trained on"),
        ({"messages": [message("assistant", "x", weight=-1)]}, '"weight" must be'),
        ({"messages": [message("assistant", "", tool_calls=[{}])]}, 'needs a "name"'),
        ({"messages": hf.turns("q", "x"), "tools": "[{"}, '"tools" must be a list'),
        ({"messages": '[{"role": "user", "content'}, '"messages" must be a list'),
        ({"messages": hf.turns(*"x" * 5001)}, "up to 5,000 messages"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused(read, row, cause):
    with pytest.raises(UserError, match=r"a\.jsonl, line 1: ") as refusal:
        read([row])
    assert cause in str(refusal.value)


def save_to_disk(folder, *answers):
    """A folder laid out as `datasets` saves one, with a stray file of `map`'s."""
    folder.mkdir(parents=True)
    names = [f"data-{i:05}-of-{len(answers):05}.arrow" for i in range(len(answers))]
    for name, answer in zip([*names, "cache-1f.arrow"], [*answers, "stale"], strict=True):
        write(folder / name, [{"prompt": "q", "completion": answer}])
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": n} for n in names]})
    )
    (folder / "dataset_info.json").write_text("{}")
    return folder


def test_a_saved_data_set_is_read_by_its_index(read, tmp_path):
    train = save_to_disk(tmp_path / "saved/train", "x", "y")
    test = save_to_disk(tmp_path / "saved/test", "z")
    (train.parent / "dataset_dict.json").write_text(json.dumps({"splits": ["train", "test"]}))
    assert read(train) == read(train.parent) == ["u:q<eos>a:[x<eos>]", "u:q<eos>a:[y<eos>]"]
    assert read(test) == read(train.parent, "train_split=test") == ["u:q<eos>a:[z<eos>]"]
    both = keys(train.parent, f"eval_files={train.parent}", "eval_interval=1")
    assert "eval data: 1 examples" in helpers.maxtext("inspect", "sft", *both).succeeded().log
    with pytest.raises(UserError, match="none named 'other'"):
        read(train.parent, "train_split=other")
    (train / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"lists data-00001-of-00002\.arrow, which is not there"):
        read(train)


def test_held_out_files_among_the_training_files_draw_a_warning(read, tmp_path, caplog):
    (folder := tmp_path / "rows").mkdir()
    for name in ("train", "test"):
        hf.write_rows(folder / f"{name}.jsonl", [{"prompt": "q", "completion": name}])
    read(folder)
    assert f"held-out data, such as {folder}/test.jsonl" in caplog.text
