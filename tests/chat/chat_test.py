"""`maxtext chat` through a pipe. terminal_test.py has it on a terminal."""

import collections
import io
import json
import re
import signal
import sys
from pathlib import Path

import jax
import pytest

from maxtext.commands.chatting import conversation_file
from maxtext.data.conversations.conversation import Conversation, Message
from maxtext.inference import programs
from maxtext.inference.continuing import ContinuingEngine
from maxtext.jobs.builders import cache_room
from maxtext.jobs.setup import Setup
from tests import helpers
from tests import huggingface as hf
from tests.chat import speller

SYSTEM = {"role": "system", "content": "be brief"}
# As those of reasoning models do, it shortens all but the last answer.
REWRITING = hf.SHORT.replace(
    "{{ m.content }}",
    "{{ m.content[:2] if m.role[0] == 'a' and loop.revindex > 2 else m.content }}",
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    keys = speller.make(tmp_path_factory.mktemp("speller") / "model")
    return *keys, *speller.DRAWS, "max_new_tokens=7"


@pytest.fixture
def chat(model, monkeypatch, tmp_path):
    def run(typed, *keys):
        typed = typed if isinstance(typed, bytes) else "\n".join(typed).encode()
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8", newline="\n")
        )
        return helpers.maxtext("chat", *_latest([*model, *keys]))

    monkeypatch.chdir(tmp_path)
    return run


def _latest(keys):
    return list({key.partition("=")[0]: key for key in keys}.values())


def costs(result):
    """The tokens that were read, and those of the prompt, for each answer."""
    return [tuple(map(int, own)) for own in re.findall(r"read (\d+) of (\d+)", result.log)]


def saved(name="c.jsonl"):
    with open(name) as file:
        return [json.loads(line)["messages"] for line in file]


@pytest.mark.parametrize("template", [hf.SHORT, REWRITING], ids=["plain", "rewriting"])
def test_answers_are_generate_s_and_only_new_tokens_are_read(chat, model, template, tmp_path):
    questions, keys = ["hi", "x" * 150, "and then"], [f"chat_template={template}"]
    result = chat(questions, *keys, "system_prompt=be brief").succeeded()
    answers = result.out.splitlines()
    whole = hf.turns(*(text for turn in zip(questions, answers, strict=True) for text in turn))
    keys = _latest([*model, *keys, "system_prompt=be brief"])
    for turn, answer in enumerate(answers):  # Each as row 0, on which its draws depend.
        assert speller.generated(tmp_path, [whole[: 2 * turn + 1]], *keys) == [answer]
    # The last token of an answer, its end, "u:", the question, its end and "a:".
    new = [len(question) + 7 for question in questions]
    (first, total), (second, _), (third, last_total) = costs(result)
    assert (first, second) == (total, new[1])
    kept = total + 2  # The rewritten prompt differs after two letters of the first answer.
    assert third == (new[2] if template == hf.SHORT else last_total - kept)
    assert result.log.count("The answer was cut at max_new_tokens=7") == 3


def test_the_key_prompt_takes_the_system_prompt_as_a_chat_does(chat, model):
    answer = chat(["hi"], "system_prompt=be brief").succeeded().out
    asked = "generate", *model, "prompt=hi", "system_prompt=be brief"
    assert helpers.maxtext(*asked, "use_chat_template=True").out == answer != chat(["hi"]).out
    assert "needs use_chat_template=True" in helpers.maxtext(*asked).refusal()


@pytest.mark.slow
def test_a_mesh_gives_the_answers_of_one_device(chat, all_devices, monkeypatch):
    typed = ["hi", "x" * 150, "/undo", "x" * 70, "and then"]
    alone = chat(typed).succeeded()
    monkeypatch.setattr(jax, "devices", lambda *_: all_devices)
    sharded = chat(typed, "ici_tensor_parallelism=2").succeeded()
    assert "devices: 8" in sharded.log
    assert (sharded.out, costs(sharded)) == (alone.out, costs(alone))


def test_no_turn_compiles_anything(chat, monkeypatch):
    sizes, warm_up = [], ContinuingEngine.warm_up

    def programs_so_far():
        return programs.prefill._cache_size() + programs.decode._cache_size()

    def noting(engine):
        warm_up(engine)
        sizes.append(programs_so_far())

    monkeypatch.setattr(ContinuingEngine, "warm_up", noting)
    assert len(costs(chat(["a", "b" * 300, "c" * 40, "/retry", "/clear", "d" * 70]))) == 5
    assert sizes == [programs_so_far()]


def test_undo_retry_clear_and_system_leave_no_trace_in_the_cache(chat, model, tmp_path):
    typed = [
        "one",
        "y" * 90,
        "/undo",
        "two",
        "/retry",
        "/system be brief",
        "three",
        "/clear",
        "one",
    ]
    result = chat([*typed, '/system ""', "/clear", "one", "/bye", "unread"]).succeeded()
    one, _, two, again, three, with_system, last = result.out.splitlines()
    asked = hf.turns("one", one, "two")
    assert speller.generated(tmp_path, [asked], *model, "num_return_sequences=2") == [two, again]
    assert two != again
    assert costs(result)[3][0] == 1
    asked = [SYSTEM, *hf.turns("one", one, "two", again, "three")]
    assert speller.generated(tmp_path, [asked], *model) == [three]
    assert speller.generated(tmp_path, [[SYSTEM, *hf.turns("one")]], *model) == [with_system]
    assert last == one


def test_a_stop_string_ends_an_answer_and_what_was_drawn_after_it_is_forgotten(chat):
    answer = chat(["hi"]).out
    stopped = chat(["hi", "go on"], f'stop_strings=["{answer[3:5]}"]').succeeded()
    first, second = stopped.out.splitlines()
    assert first == answer[: answer.index(answer[3:5])]
    hf.write_rows(Path("c.jsonl"), [{"messages": hf.turns("hi", first)}])
    assert chat(["/load c.jsonl", "go on"], f'stop_strings=["{answer[3:5]}"]').out == second + "\n"


def test_a_file_as_people_save_it_and_messages_of_several_lines(chat):
    typed = b'\xef\xbb\xbfhi\r\n\r\n"""\r\na\r\n\r\n/b\r\n"""\r\n/etc/hosts is\r\n"""/exit"""\n'
    result = chat(typed + b'caf\xe9\n/system """be\nbrief"""\n/save c.jsonl\n"""open').succeeded()
    system, *turns = saved()[0]
    assert system["content"] == "be\nbrief"
    assert [own["content"] for own in turns[::2]] == ["hi", "a\n\n/b", "/etc/hosts is", "/exit"]
    assert "not valid text" in result.log
    assert 'ended before the closing """' in result.log


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("z" * 600, "would have 620 tokens, and the context is 512 tokens"),
        ("z" * 200_000, "a message has 200,000 characters, and the context is 512"),
        ("/nothing", "there is no command '/nothing'"),
        ("/undo 2", "takes nothing after it"),
        ("/save", "name a file"),
        ("/save .", "is a folder"),
        ("/save notes.txt", "holds something other than"),
        ("/save notes.txt/c.jsonl", "notes.txt"),
        ("/load absent", "matches 0 files"),
        ("/load notes.txt", "line 1: this is not valid JSON"),
        ("/load rows.jsonl", 'line 2: a row needs "messages"'),
        ("/load rows.jsonl 1", "line 1: this is not a conversation"),
        ("/load rows.jsonl 3", "has only 2 rows"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_entry_gets_one_message_and_changes_nothing(chat, entry, message, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    hf.write_rows(tmp_path / "rows.jsonl", [{"tokens": [1]}, {"a": 1}])
    result = chat(["hi", entry, "more"]).succeeded()
    assert result.log.count("maxtext: error: ") == 1
    assert message in result.log
    assert [total for _, total in costs(result)] == [7, 24]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_end_of_the_context_cuts_an_answer_and_clear_goes_on(chat):
    result = chat(["z" * 504, "more", "/clear", "hi"]).succeeded()
    assert list(map(len, result.out.splitlines())) == [4, 7]
    assert "cut at the end of the context of 512 tokens" in result.log
    assert "Make room with /undo or /clear" in result.log


def test_a_cache_that_does_not_fit_is_refused(chat, monkeypatch):
    monkeypatch.setattr(cache_room, "free_bytes", lambda *_: 0)
    assert "leave no memory" in chat(["hi"]).refusal()


def test_ctrl_c_in_a_long_prefill_drops_the_turn_and_keeps_what_was_read(chat, monkeypatch):
    expected, advance = chat(["z" * 300]).out, ContinuingEngine.advance

    def interrupted(engine, *arguments):
        grown = advance(engine, *arguments)
        if not grown and engine.counts.prefilled_tokens < 200:
            signal.raise_signal(signal.SIGINT)
        return grown

    monkeypatch.setattr(ContinuingEngine, "advance", interrupted)
    result = chat(["z" * 300, "z" * 300]).succeeded()
    assert result.out == "\n" + expected
    assert costs(result) == [(305 - 128, 305)]


def test_saving_adds_a_row_or_extends_its_own_and_loading_goes_on(chat):
    whole = chat(["hi", "/save c.jsonl", "more", "/save c.jsonl", "last"]).succeeded()
    one, two, three = whole.out.splitlines()
    chat(["other", "/save 'c.jsonl'"]).succeeded()
    first, second = saved()
    assert [own["content"] for own in first] == ["hi", one, "more", two]
    assert [own.get("weight") for own in second] == [None, 0]  # It was cut.
    assert chat(["/load c.jsonl 1", "last"]).out == three + "\n"


def test_sft_reads_a_saved_conversation(chat, model, tmp_path):
    answer = chat(["hi"]).out
    chat(["hi", "/save c.jsonl"], f'stop_strings=["{answer[3:5]}"]').succeeded()
    data = "dataset_type=files", "train_files=c.jsonl", "max_target_length=32"
    shown = helpers.maxtext("inspect", "sft", *model[:4], *data).succeeded().out
    assert saved()[0][1] == {"role": "assistant", "content": answer[: answer.index(answer[3:5])]}
    assert saved()[0][1]["content"] in shown


def test_tools_calls_and_reasoning_survive_loading_and_saving(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    row = {
        "messages": [
            {"role": "user", "content": "é"},
            {"role": "assistant", "content": "", "reasoning_content": "so", "tool_calls": [call]},
            {"role": "tool", "content": "2", "tool_call_id": "1"},
            {"role": "assistant", "content": "2", "weight": 0.5},
        ],
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "chat_template_kwargs": {"enable_thinking": True},
    }
    source = hf.write_rows(tmp_path / "a.jsonl", [row])
    loaded = conversation_file.load(str(source), None, collections.Counter())
    conversation_file.save(loaded, f"{tmp_path}/b.jsonl")
    assert speller.read(tmp_path / "b.jsonl") == [row]
    before = source.read_bytes()
    with helpers.full_disk(len(before)), pytest.raises(OSError, match=r"a\.jsonl"):
        conversation_file.save(Conversation([Message("user", "b")]), str(source))
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("prompt=hi", "prompt is for `maxtext generate`"),
        ("num_return_sequences=2", "/retry draws another answer"),
        ("input_file=a", "input_file is for `maxtext"),
        ("chat_template=", "has no default chat template"),
        ("chat_template={{ raise_exception('no') }}", "no; set chat_template_path"),
        ("decode_sampling_strategy=greedy", "needs decode_sampling_strategy=topk"),
        ("max_target_length=2000000", "max_target_length"),
    ],
)
def test_refusals_come_before_the_weights_are_loaded(chat, key, message, monkeypatch):
    monkeypatch.delattr(Setup, "load_parameters")
    assert message in chat(["hi"], key).refusal()


def test_several_processes_are_refused_and_an_idle_key_is_listed(chat, monkeypatch):
    assert "one answer at a time: max_num_seqs" in chat([], "max_num_seqs=3").succeeded().log
    place = {"JAX_PROCESS_ID": "0", "JAX_NUM_PROCESSES": "2"}
    for name, value in (place | {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1"}).items():
        monkeypatch.setenv(name, value)
    assert "a chat runs in one process" in chat([]).refusal()
