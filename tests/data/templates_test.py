"""Chat templates with the traits of real ones train on the text that inference would see."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.data.conversations import prefixes
from maxtext.data.text.templates import Template
from maxtext.errors import UserError
from tests import huggingface as hf
from tests.data.reading import WITH_TOOLS, template

# Like Mistral's: the system text goes with the last message, if that is a question.
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{{ m.role[0] }}:"
    "{% if loop.last and m.role == 'user' %}{{ messages[0].content }}|{% endif %}"
    "{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
# Like DeepSeek-R1's: no turn keeps its reasoning, and a prompt may open the next one's.
STRIPS = hf.SHORT.replace("m.content", "m.content.split('</think>')[-1]")
OPENS = STRIPS.replace("%}a:", "%}a:<think>\n")
REASONING_FIELD = hf.SHORT.replace(
    "{{ m.content",
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content",
)
THOUGHT = "<think>\nhm\n</think>\n\n"


def test_system_text_that_moves_to_the_last_question(read):
    messages = [{"role": "system", "content": "s"}, *hf.turns("q", "x", "r", "y")]
    assert sorted(read([{"messages": messages}], template(SYSTEM_LAST))) == [
        "u:q<eos>a:x<eos>u:s|r<eos>a:[y<eos>]",
        "u:s|q<eos>a:[x<eos>]",
    ]
    assert not read.notes


@pytest.mark.parametrize(
    "turn",
    [
        {"content": THOUGHT + "x"},
        {"content": THOUGHT.removeprefix("<think>") + "x"},
        {"content": "x", "reasoning_content": "hm"},
        {"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "x"}]},
    ],
)
def test_reasoning_is_trained_on_where_the_template_removes_it(read, turn):
    rows = [{"messages": [*hf.turns("q"), {"role": "assistant", **turn}]}]
    assert read(rows, template(OPENS)) == ["u:q<eos>a:<think>\n[hm\n</think>\n\nx<eos>]"]
    assert not read.notes
    assert read(rows, template(STRIPS)) == [f"u:q<eos>a:[{THOUGHT}x<eos>]"]
    assert read.notes == {"turns whose reasoning the chat template removed; it is put back": 1}


@pytest.mark.parametrize(
    ("source", "first", "lost"),
    [
        (STRIPS, [], "turns whose reasoning"),
        (OPENS, [], "turns whose reasoning"),
        (SYSTEM_LAST, [{"role": "system", "content": "rules"}], "system messages whose text"),
    ],
)
def test_what_a_template_drops_from_a_whole_conversation_is_warned_of(read, source, first, lost):
    rows = [{"messages": [*first, *hf.turns("q", THOUGHT + "x")]}]
    read(rows, template(source), "sft_train_on_completion_only=False")
    assert read.notes == {f"{lost} the chat template leaves out": 1}


def test_earlier_turns_are_seen_without_their_reasoning(read):
    rows = [{"messages": hf.turns("q", "<think>\nhm</think>x", "r", "<think>\nso</think>y")}]
    assert read(rows, template(OPENS)) == [
        "u:q<eos>a:<think>\n[hm</think>x<eos>]",
        "u:q<eos>a:x<eos>u:r<eos>a:<think>\n[so</think>y<eos>]",
    ]


def test_reasoning_that_the_prompt_opens_is_closed_where_a_row_has_none(read):
    paths = read([{"messages": hf.turns("q", "x")}], template(OPENS))
    assert paths == ["u:q<eos>a:<think>\n[\n</think>\n\nx<eos>]"]
    assert ["it is closed" in label for label in read.notes] == [True]


def test_reasoning_in_the_content_goes_to_the_field_that_the_template_reads(read):
    paths = read([{"messages": hf.turns("q", THOUGHT + "x")}], template(REASONING_FIELD))
    assert paths == ["u:q<eos>a:[<think>hm</think>x<eos>]"]


def test_named_templates_are_chosen_as_transformers_chooses(read, tmp_path):
    def named(**sources):
        listed = [{"name": name, "template": source} for name, source in sources.items()]
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
        return "chat_template=", f"chat_template_path={tmp_path}/tokenizer_config.json"

    rows = [{"messages": hf.turns("q", "x")}, {"messages": hf.turns("r", "y"), "tools": [{"a": 1}]}]
    assert sorted(read(rows, *named(rag="?", tool_use="T" + WITH_TOOLS, default=hf.SHORT))) == [
        'T{"a": 1}u:r<eos>a:[y<eos>]',
        "u:q<eos>a:[x<eos>]",
    ]
    with pytest.raises(UserError, match='is named "default"'):
        read(rows, *named(rag="?", tool_use=WITH_TOOLS))


def test_a_template_that_takes_arguments_as_text_gets_text(read):
    turn = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"at": True}}]}
    rows = [{"messages": [*hf.turns("q"), turn]}]
    for written in ("call.function.arguments", "'' + call.function.arguments"):
        source = WITH_TOOLS.replace("call.function.arguments | tojson", written)
        assert read(rows, template(source)) == ['u:q<eos>a:[f{"at": true}<eos>]']


def test_the_developer_role_stays_where_the_template_knows_it(read):
    rows = [{"messages": [{"role": "developer", "content": "s"}, *hf.turns("q", "x")]}]
    assert read(rows) == ["s:s<eos>u:q<eos>a:[x<eos>]"]
    knows = hf.SHORT.replace("in messages", "in messages if m.role in ['developer', m.role]")
    assert read(rows, template(knows)) == ["d:s<eos>u:q<eos>a:[x<eos>]"]


def test_no_beginning_or_end_is_doubled(read):
    pair = [{"prompt": "<bos>q", "completion": "x<eos>\n"}]
    assert read(pair, "chat_template=") == ["<bos>q[x<eos>]"]
    assert read(pair, template("{{ bos_token }}" + hf.SHORT)) == ["<bos>u:q<eos>a:[x<eos>]"]
    rendered = [{"prompt": "u:q<eos>a:", "completion": "x"}]
    assert read(rendered) == ["u:q<eos>a:[x<eos>]"]
    whole = "chat_template=", "sft_train_on_completion_only=False"
    assert read([{"text": "<bos>qx<eos>"}], *whole) == ["<bos>[qx<eos>]"]


TAGGED = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
# Templates that frame the last turn unlike the others, each with a text that it writes.
RENDERED = {
    "an end after the last turn": (
        TAGGED.replace("{% endif %}", "{% else %}<fin>{% endif %}"),
        "<u>q<end><a>[x<end>]<u>r<end><a>[y<end><fin>]",
    ),
    "another end for the last turn": (
        TAGGED.replace("<end>", "{{ '<fin>' if loop.last and m.role != 'user' else '<end>' }}"),
        "<u>q<end><a>[x<end>]<u>r<end><a>[y<fin>]",
    ),
    "always a prompt": (
        TAGGED.replace("add_generation_prompt", "true"),
        "<u>q<end><a>[x<end>]<u>r<end><a>[y<end>]<a>",
    ),
    "reasoning in the last turn": (
        TAGGED.replace("%}<a>", "%}<a><think>").replace(
            "{{ m.content", "{{ '<think></think>' if loop.last and m.role != 'user' }}{{ m.content"
        ),
        "<u>q<end><a>[x<end>]<u>r<end><a><think>[hm</think>y<end>]",
    ),
    "results inside the turn": (
        "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}</result>{% else %}"
        "{{ '<' ~ m.role[0] ~ '>' if loop.first or loop.previtem.role != 'tool' }}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}<result>{% else %}<end>{% endfor %}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<a>{% endif %}",
        "<u>q<end><a>[f<result>]3</result>[x<end>]",
    ),
}


@pytest.mark.parametrize(("source", "marked"), RENDERED.values(), ids=RENDERED)
def test_rendered_text_trains_on_every_answer_and_nothing_else(read, source, marked):
    text = marked.replace("[", "").replace("]", "")
    assert read([{"text": text}], template(source)) == [marked]
    assert not read.notes


def test_the_ends_of_rendered_text(read):
    assert read([{"text": "<bos><bos>u:q<eos>a:x"}]) == ["<bos>u:q<eos>a:[x]"]
    assert read.notes == {"last turns that lack their end-of-turn token": 1}


@pytest.mark.parametrize("cut", [9, 10, 12, 19, 27])
def test_a_rendered_prompt_is_not_wrapped_again_wherever_it_ends(read, cut):
    text = "<u>q<end><a><think></think>x<eos>"
    rows = [{"prompt": text[:cut], "completion": text[cut:]}]
    source = TAGGED.replace("<end>", "{{ '<end>' if m.role == 'user' else eos_token }}")
    assert read(rows, template(source)) == [f"{text[:cut]}[{text[cut:]}]"]


def test_a_prompt_that_only_quotes_the_markers_is_a_question(read):
    assert read([{"prompt": "is <a> a tag?", "completion": "x"}], template(TAGGED)) == [
        "<u>is <a> a tag?<end><a>[x<end>]"
    ]
    assert ["go through it again" in label for label in read.notes] == [True]


WINDOWED = {
    "plain": hf.SHORT,
    "system last": SYSTEM_LAST,
    "opens": OPENS,
    "numbered": hf.SHORT.replace("m.role[0]", "loop.index"),
    "counted": "{{ messages | length }}" + hf.SHORT,
    "forgets": hf.SHORT.replace("in messages", "in messages[-20:]"),
}


@pytest.mark.parametrize("source", WINDOWED.values(), ids=WINDOWED)
def test_a_long_conversation_s_prefixes_are_those_of_whole_renderings(source):
    render = Template(source, {"eos_token": "."}).render
    turn = st.tuples(st.sampled_from(["user", "assistant", "tool"]), st.text("ab", max_size=2))

    @given(st.lists(turn, min_size=25, max_size=60))
    @settings(max_examples=10)
    def check(turns):
        turns = [("system", "s"), *turns, ("assistant", "z")]
        messages = [{"role": role, "content": content} for role, content in turns]
        answers = [index for index, (role, _) in enumerate(turns) if role == "assistant"]
        wanted = [prefixes.Prefix(i + after, not after) for i in answers for after in (0, 1)]
        whole = [render(messages[:count], then) for count, then in wanted]
        assert list(prefixes.render_all(render, messages, wanted)) == whole

    check()


def test_the_messages_rendered_grow_linearly_with_the_turns(read, monkeypatch):
    rendered, render = [], Template.render

    def counting(self, messages, *arguments, **options):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Template, "render", counting)
    (path,) = read([{"messages": hf.turns(*"qx" * 400)}], "max_target_length=4096")
    assert path == "u:q<eos>a:[x<eos>]" * 400
    assert sum(rendered) < 25 * 800  # Whole renderings would take 400 for each message.
