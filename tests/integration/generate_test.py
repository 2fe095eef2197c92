"""`maxtext generate`, on one prompt and on files. tests/inference has the engine's own tests."""

import json
import os
import re

import numpy as np
import pytest

from maxtext.jobs.builders import cache_room
from maxtext.jobs.setup import Setup
from tests import helpers
from tests import huggingface as hf

ANSWER = "été → ok"
HOT = "decode_sampling_strategy=weighted", "decode_sampling_temperature=9"


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    run = helpers.Run(tmp_path_factory.mktemp("run"))
    rows = [{"messages": hf.turns("hi", ANSWER)}] * 8
    hf.fine_tune(run, rows, "steps=60", "num_epoch=60", "learning_rate=0.02").succeeded()
    return lambda *keys: helpers.maxtext("generate", f"load_parameters_path={run.items(59)}", *keys)


def test_a_chat_turn_is_answered_with_the_template_that_was_trained(generate):
    assert generate("prompt=hi", "use_chat_template=True").succeeded().out == ANSWER + "\n"
    assert generate("prompt=hi", "use_chat_template=True", "max_new_tokens=3").out == "ét\n"


def test_a_draw_follows_its_seed(generate):
    hot = *HOT, "max_new_tokens=9"
    first, again, other = (generate(*hot, f"init_weights_seed={n}").out for n in (1, 1, 2))
    assert first == again != other
    both = generate(*hot, "init_weights_seed=1", "num_return_sequences=2").out.split("---\n")
    assert first == both[0] != both[1]


def test_a_stop_string_or_token_ends_the_stream_and_is_not_shown(generate):
    chat = "prompt=hi", "use_chat_template=True"
    result = generate(*chat, 'stop_strings=["té!", "→ o"]').succeeded()
    assert result.out == "été \n"
    assert "ended at a stop string" in result.log
    assert result.log.endswith(" tokens a second\n")
    assert generate(*chat, f"stop_tokens={ord('t')}").out == "é\n"
    assert generate(*chat, "stop_tokens=[]").out.startswith(ANSWER + "<")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("decode_sampling_temperature=0.5", "needs decode_sampling_strategy=weighted"),
        ("decode_sampling_strategy=nucleus", "needs decode_sampling_nucleus_p"),
        ("decode_sampling_top_k=5", "needs decode_sampling_strategy=topk"),
        ("max_new_tokens=2000000", "the limit of 1,048,576"),
        ("num_return_sequences=2", "would give equal answers"),
        ("stop_tokens=[256]", "token 256 is outside vocab_size=256"),
        ('stop_strings=[""]', "stop_strings="),
        ("input_file=a", "output_file"),
        ("input_file=a output_file=b prompt=c", "prompt and input_file"),
    ],
)
def test_refusals(generate, key, message):
    assert message in generate(*key.split()).refusal()


@pytest.mark.slow
def test_a_run_s_sample_from_live_adapters_is_its_checkpoint_s(tmp_path):
    run, asking = helpers.Run(tmp_path), ("prompt=ab", "max_new_tokens=12")
    lora = "lora.enable_lora=True", "lora.lora_rank=8", "learning_rate=0.1"
    live = run.attempt(*lora, *asking, "sample_after_training=True", "checkpoint_period=1")

    def stored(step):
        weights = f"load_parameters_path={run.items(step)}", "dtype=float32"
        return helpers.maxtext("generate", *weights, *asking).succeeded().out

    assert live.succeeded().out == stored(3) != stored(0)


def files(folder, rows):
    source = hf.write_rows(folder / "in.jsonl", rows)
    return f"input_file={source}", f"output_file={folder}/out.jsonl", "overwrite_output=True"


def written(folder):
    return list(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))


def llama(command, folder, rows, *keys):
    """The tiny Llama, which has no tokenizer."""
    weights = f"load_parameters_path={hf.LLAMA}", "dtype=float32"
    return helpers.maxtext(command, *weights, *files(folder, rows), *keys)


def test_each_kind_of_row_is_answered_in_order_beside_its_columns(generate, tmp_path):
    rows = [
        {"prompt": "hi", "id": 7, "completion": "mine"},
        {"messages": hf.turns("hi"), "prompt": None, "max_new_tokens": 3},
        {"tokens": [*b"u:hi", 255, *b"a:"]},
        {"prompt": hf.turns("hi")},
    ]
    generate(*files(tmp_path, rows), "use_chat_template=True").succeeded()
    first, *others = answers = written(tmp_path)
    assert [row["completion"] for row in answers] == [ANSWER, "ét", ANSWER, ANSWER]
    assert [row["finish_reason"] for row in answers[:2]] == ["stop_token", "length"]
    assert first["completion_tokens"] == [*ANSWER.encode(), 255]
    assert (first["prompt"], first["id"], first["input_completion"]) == ("hi", 7, "mine")
    assert all(row.items() <= answer.items() for row, answer in zip(rows[1:], others, strict=True))

    generate(*files(tmp_path, rows[:3]), "use_chat_template=True", "stop_strings=é →").succeeded()
    first = written(tmp_path)[0]
    assert (first["completion"], first["finish_reason"]) == ("ét", "stop_string")
    assert bytes(first["completion_tokens"]).decode() == "été →"
    assert len(first["logprobs"]) == len(first["completion_tokens"])


def test_system_prompt_opens_the_conversations_that_have_none(generate, tmp_path):
    def opened(text):
        return {"messages": [{"role": "system", "content": text}, *hf.turns("hi")]}

    rows = [{"messages": hf.turns("hi")}, opened("so"), opened("no"), {"prompt": "hi"}]
    log = generate(*files(tmp_path, rows), "system_prompt=so").succeeded().log
    given, same, own, _ = (row["logprobs"][0] for row in written(tmp_path))
    assert given == pytest.approx(same, rel=1e-3) != own
    assert "in place of system_prompt: 2" in log
    assert "which get no system_prompt: 1" in log
    refusal = generate(*files(tmp_path, rows[3:]), "system_prompt=so").refusal()
    assert "system_prompt needs conversations" in refusal


ROWS = [{"tokens": list(range(3, 3 + length))} for length in (150, 1, 140, 9)]
DRAWS = *HOT, "max_new_tokens=6", "num_return_sequences=2"


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    llama("generate", folder := tmp_path_factory.mktemp("drawn"), ROWS, *DRAWS).succeeded()
    return written(folder)


def tokens_of(answers):
    return [row["completion_tokens"] for row in answers]


def test_ids_need_no_tokenizer_and_get_the_logprobs_of_score(drawn, tmp_path):
    assert [(row["tokens"], row["answer_index"]) for row in drawn] == [
        (row["tokens"], index) for row in ROWS for index in (0, 1)
    ]
    assert "completion" not in drawn[0]
    whole = [{"tokens": row["tokens"] + row["completion_tokens"]} for row in drawn]
    llama("score", tmp_path, whole).succeeded()
    for row, scored in zip(drawn, written(tmp_path), strict=True):
        expected = scored["logprobs"][len(row["tokens"]) :]
        np.testing.assert_allclose(row["logprobs"], expected, atol=1e-4)


def test_a_batch_that_does_not_fit_is_made_smaller_and_a_row_is_refused(
    drawn, tmp_path, monkeypatch
):
    page = 2 * 2 * 64 * 2 * 16 * 4  # Bytes: keys and values, layers, tokens, heads, their size.
    monkeypatch.setattr(cache_room, "free_bytes", lambda *_: 4 * page)
    refusal = llama("generate", tmp_path, ROWS, *DRAWS).refusal()
    assert "(row 1): a cache of 156 tokens, for it and its answer, would take 0.2 MiB" in refusal
    monkeypatch.setattr(cache_room, "free_bytes", lambda *_: 5.5 * page)
    log = llama("generate", tmp_path, ROWS, *DRAWS).succeeded().log
    assert "The batch is made smaller" in log
    assert int(re.search(r"(\d+) pages of", log)[1]) == 4
    assert tokens_of(written(tmp_path)) == tokens_of(drawn)


@pytest.mark.slow
def test_two_processes_write_what_one_does(drawn, tmp_path):
    keys = f"load_parameters_path={hf.LLAMA}", "dtype=float32", *files(tmp_path, ROWS), *DRAWS
    mesh = "ici_tensor_parallelism=2", "max_num_seqs=3"
    for result in helpers.finish_all(helpers.start_ranks([0, 1], 2, "generate", *keys, *mesh)):
        result.succeeded()
    assert tokens_of(written(tmp_path)) == tokens_of(drawn)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": []}, "the prompt is empty"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": None}, "the prompt is empty"),
        ({"messages": hf.turns(" ")}, "the prompt is empty"),
        ({"tokens": [1] * 513}, "has 513 tokens, and the model's context is 512"),
        ({"tokens": [1, 160]}, "token 160 is outside vocab_size=160"),
        ({"tokens": [1, -1]}, "token -1 is outside vocab_size=160"),
        ({"tokens": [1, 2.5]}, "must be a list of ids"),
        ({"tokens": "1 2"}, "must be a list of ids"),
        ({"tokens": [1], "max_new_tokens": 0}, "a count from 1 up"),
        ({"tokens": [1], "prompt": "a"}, "just one of"),
        ({"text": "a"}, "this has ['text']"),
        ({"prompt": 5}, "must be text or a list of messages"),
        ({"prompt": "a"}, "text needs a tokenizer"),
        ({"messages": "a"}, "not a list of messages"),
        ({"messages": hf.turns("a", "b")}, "the last message is the assistant's"),
        ("a", "expected an object"),
    ],
)
def test_a_bad_row_is_named_before_weights_are_loaded(row, message, tmp_path, monkeypatch):
    monkeypatch.delattr(Setup, "load_parameters")
    refusal = llama("generate", tmp_path, [{"tokens": [1]}, row]).refusal()
    assert "in.jsonl, line 2 (row 2): " in refusal
    assert message in refusal
    assert not (tmp_path / "out.jsonl").exists()


def test_a_column_that_looks_like_a_setting_is_not_ignored_silently(tmp_path):
    rows = [{"tokens": [1], "temperature": 0.7}, {"tokens": [1], "temperature": None}]
    log = llama("generate", tmp_path, rows, "max_new_tokens=1").succeeded().log
    assert '"temperature" has no effect (use the key decode_sampling_temperature): 1' in log


def test_output_file_replaces_neither_the_input_nor_a_pipe(tmp_path):
    def refusal(name):
        source = files(tmp_path, [{"tokens": [1]}])[0]
        keys = f"load_parameters_path={hf.LLAMA}", source, f"output_file={tmp_path / name}"
        return helpers.maxtext("generate", *keys).refusal()

    (tmp_path / "link").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "or the input" in refusal("in.jsonl")
    assert "or the input" in refusal("link/in.jsonl")
    assert "is a pipe or a device" in refusal("pipe")


def test_max_target_length_lifts_the_context_with_a_warning(tmp_path):
    keys = "max_target_length=2048", "max_new_tokens=1"  # Its default, but given.
    log = llama("generate", tmp_path, [{"tokens": [1] * 513}], *keys).succeeded().log
    assert "1 of 1 answers went past the 512 positions" in log


def test_the_key_prompt_is_answered_beyond_the_context_with_a_warning(tmp_path):
    model = hf.export(helpers.Run(tmp_path).train("steps=1").items(0), tmp_path / "model")
    keys = f"load_parameters_path={model}", "tokenizer_type=bytes", "max_new_tokens=1"
    log = helpers.maxtext("generate", *keys, "prompt=" + "a" * 40).succeeded().log
    assert "tokens, and the model's context is 32." in log and "went past" not in log


@pytest.mark.slow
def test_learned_positions_end_an_answer_and_refuse_a_longer_prompt(tmp_path):
    keys = (
        "decoder_block=gpt3",
        "trainable_position_size=32",
        "base_num_kv_heads=4",
        "sharding_tolerance=1",
    )
    weights = f"load_parameters_path={helpers.Run(tmp_path).train(*keys).items(3)}"

    def generate(length):
        rows = files(tmp_path, [{"tokens": [1] * length}])
        return helpers.maxtext("generate", weights, "stop_tokens=[]", *rows)

    assert "the model's context is trainable_position_size=32" in generate(33).refusal()
    generate(30).succeeded()
    assert len(written(tmp_path)[0]["completion_tokens"]) == 3
