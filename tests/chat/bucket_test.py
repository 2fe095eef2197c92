"""Answers and conversations in a bucket."""

import collections

import pytest

from maxtext.commands.chatting import conversation_file
from maxtext.data.conversations.conversation import Conversation, Message
from tests.chat.prompt_rows import RECORD, generate
from tests.io.conftest import new_bucket  # noqa: F401


@pytest.fixture(params=["gs", "s3"])
def bucket(request, new_bucket):  # noqa: F811
    return new_bucket(request.param)


def test_a_file_of_answers_goes_on(bucket, tmp_path):
    output = f"{bucket.root}/out.jsonl"
    generate(tmp_path, output_file=output).succeeded()
    assert bucket.names() == [RECORD, "out.jsonl"]
    unbroken = bucket.get("out.jsonl")
    bucket.put("out.jsonl", b"".join(unbroken.splitlines(keepends=True)[:4]))
    assert (
        "init_weights_seed" in generate(tmp_path, output_file=output, init_weights_seed=1).refusal()
    )
    assert "Going on after 4 of 15" in generate(tmp_path, output_file=output).succeeded().log
    assert bucket.get("out.jsonl") == unbroken
    assert "is finished: it has all 15" in generate(tmp_path, output_file=output).log


def test_conversations_are_saved_and_loaded(bucket):
    path = f"{bucket.root}/chats.jsonl"
    one, other = (Conversation([Message("user", x), Message("assistant", "b")]) for x in "ac")
    assert [conversation_file.save(own, path) for own in (one, other)] == [1, 2]
    assert [conversation_file.load(path, n, collections.Counter()) for n in (1, 2)] == [one, other]
