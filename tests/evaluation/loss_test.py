"""`maxtext eval` on files gives what a run's own evaluation gives, and what `score` does."""

import importlib.util
import json
import math
import types

import numpy as np
import pytest

from maxtext.commands.evaluate import held_out
from maxtext.configs import loader
from maxtext.jobs.setup import Setup
from tests import corpora, helpers
from tests import huggingface as hf

LLAMA = f"load_parameters_path={hf.LLAMA}"
CHATS = [{"messages": hf.turns(f"q{i}", "answer " * (i % 7 + 1))} for i in range(24)]


def evaluate(folder, *arguments):
    output = folder / "loss.json"
    result = helpers.maxtext("eval", f"output_file={output}", *arguments).succeeded()
    found = json.loads(output.read_text())
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert f"loss        {found['loss']:.4f}" in result.out
    return found, result.log


def assert_is_the_last_evaluation(found, run):
    assert found["loss"] == pytest.approx(run.values("eval/avg_loss")[-1], rel=1e-5)
    assert found["accuracy"] == pytest.approx(run.values("eval/accuracy")[-1])
    assert found["tokens"] == run.values("eval/total_weights")[-1]


def test_conversations_get_the_loss_of_their_run_with_no_other_key(tmp_path):
    run, file = helpers.Run(tmp_path), hf.write_rows(tmp_path / "held.jsonl", CHATS[12:])
    keys = f"eval_files={file}", "steps=1", "eval_interval=1"
    hf.fine_tune(run, CHATS[:12], *keys).succeeded()
    found, log = evaluate(tmp_path, f"load_parameters_path={run.folder}", f"eval_files={file}")
    assert_is_the_last_evaluation(found, run)
    assert "conversations" in log and "max_target_length=32" in log and "too long, and cut" in log
    assert evaluate(tmp_path, f"load_parameters_path={run.folder}")[0] == found


def test_other_conversations_are_not_cut_to_the_rows_of_a_run(tmp_path):
    file = hf.write_rows(tmp_path / "held.jsonl", CHATS)
    keys = LLAMA, "tokenizer_type=bytes", "vocab_size=256", f"chat_template={hf.SHORT}"
    for own, length in (file, 32), ("other.jsonl", 512):
        setup = Setup(loader.load([*keys, f"eval_files={file}"]).config)
        run = setup.config.public() | {"use_sft": True, "max_target_length": 32}
        setup.weights = types.SimpleNamespace(
            keys=run | {"eval_files": str(own)}, longest_position=lambda default: 4096
        )
        held_out.settle_keys(setup, {"eval_files"})
        assert setup.config.max_target_length == length


def settled(file, *arguments, **stored):
    """The config for the tiny Llama, whose context is 512. `stored` replaces its sources."""
    keys = LLAMA, "tokenizer_type=bytes", "vocab_size=256", f"chat_template={hf.SHORT}"
    keys += f"eval_files={file}", *arguments
    setup = Setup(loader.load(keys).config)
    vars(setup).update(stored)
    held_out.settle_keys(setup, {key.partition("=")[0] for key in keys})
    return setup.config


def test_rows_of_documents_end_at_the_model_s_context(tmp_path):
    file = hf.write_rows(tmp_path / "ids.jsonl", [{"tokens": [1, 2]}])
    assert settled(file).max_target_length == 512
    assert settled(file, "max_target_length=2048").max_target_length == 2048


def test_rows_of_documents_cannot_outrun_learned_positions(tmp_path):
    file = hf.write_rows(tmp_path / "ids.jsonl", [{"tokens": [1, 2]}])
    keys = f"load_parameters_path={hf.FAMILIES['gpt2']}", f"eval_files={file}"
    result = helpers.maxtext("eval", *keys, "max_target_length=97")
    assert "trainable_position_size=96" in result.refusal()


def test_an_adapter_s_run_shapes_only_data_like_its_own(tmp_path):
    run = helpers.config().public() | {"use_sft": True, "sft_train_on_completion_only": False}
    adapter = types.SimpleNamespace(keys=run | {"max_target_length": 32})
    chats = hf.write_rows(tmp_path / "chats.jsonl", CHATS)
    assert settled(chats).sft_train_on_completion_only
    assert not settled(chats, adapter=adapter).sft_train_on_completion_only
    texts = hf.write_rows(tmp_path / "texts.jsonl", [{"text": "a b"}])
    assert settled(texts, "use_sft=False", adapter=adapter).max_target_length == 512


def test_a_prompt_beyond_the_context_is_named(tmp_path):
    file = hf.write_rows(tmp_path / "long.jsonl", [{"messages": hf.turns("a" * 600, "b")}])
    keys = "tokenizer_type=bytes", "vocab_size=256", f"chat_template={hf.SHORT}"
    result = helpers.maxtext("eval", LLAMA, f"eval_files={file}", "eval_steps=1", *keys)
    assert "Unused" not in result.log  # eval_steps acts here with no eval_interval.
    assert "max_target_length=512" in result.refusal()
    assert "1 of 1 examples are longer than the model's context of 512" in result.log


@pytest.mark.slow
def test_the_held_out_share_of_a_run_s_documents(tmp_path):
    file = corpora.write(tmp_path / "all.jsonl", corpora.texts(60))
    data = f"train_files={file}", "eval_fraction=0.3"
    run = helpers.Run(tmp_path).train("dataset_type=files", *data, "data_shuffle_seed=3", "steps=1")
    for keys in data, data[:1]:
        found, _ = evaluate(tmp_path, f"load_parameters_path={run.folder}", *keys)
        assert_is_the_last_evaluation(found, run)


@pytest.mark.slow
def test_token_ids_get_the_mean_of_their_scores(tmp_path):
    rows = [{"tokens": (np.arange(count) * 7 % 61).tolist()} for count in (9, 2, 30)]
    file, scores = hf.write_rows(tmp_path / "ids.jsonl", rows), tmp_path / "scores.jsonl"
    found, log = evaluate(tmp_path, LLAMA, f"eval_files={file}")
    helpers.maxtext("score", LLAMA, f"input_file={file}", f"output_file={scores}").succeeded()
    each = [x for line in scores.read_text().splitlines() for x in json.loads(line)["logprobs"][1:]]
    assert (found["loss"], found["tokens"]) == (pytest.approx(-np.mean(each), rel=1e-5), len(each))
    assert 'documents (token ids in "tokens")' in log


@pytest.mark.parametrize(
    ("row", "keys", "use_sft", "column"),
    [
        ({"text": "a b", "id": 3}, [], False, "text"),
        ({"text": "<|im_start|>assistant\nhi<|im_end|>\n"}, [], True, "messages"),
        ({"body": "a b"}, ["eval_data_columns=body"], False, "body"),
        ({"chat": hf.turns("a", "b")}, ["eval_data_columns=chat"], True, "chat"),
        ({"input_ids": [1, 2]}, [], False, "input_ids"),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, [], True, "messages"),
        ({"tokens": [1, 2], "parents": [-1, 0]}, [], True, "messages"),
        ({"tokens": [1, 2]}, ["use_sft=True"], True, "messages"),
        ({"prompt": "a", "completion": "b"}, [], True, "messages"),
        ({"instruction": "a", "output": "b", "text": "a b"}, [], True, "messages"),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            [],
            True,
            "messages",
        ),
    ],
)
def test_the_first_row_says_how_a_file_is_read(row, keys, use_sft, column, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(f"\ufeff\r\n{json.dumps(row)}\r\n", newline="")
    keys = [
        LLAMA,
        "tokenizer_type=bytes",
        "vocab_size=256",
        f"chat_template={hf.CHAT_ML}",
        f"eval_files={file}",
        *keys,
    ]
    setup = Setup(loader.load(keys).config)
    held_out.settle_keys(setup, {key.partition("=")[0] for key in keys})
    c = setup.config
    assert (c.use_sft, c.use_truncation, c.eval_data_columns) == (use_sft, use_sft, [column])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "nothing to measure on"),
        ("train_files=ids.jsonl", "nothing to measure on"),
        ("eval_files=odd.jsonl", "odd.jsonl, line 1: the columns body are of no usual layout"),
        ("eval_files=ids.jsonl num_fewshot=5", "num_fewshot needs tasks"),
        ("eval_files=empty.jsonl", "empty.jsonl is empty"),
        ("input_file=ids.jsonl", "set eval_files"),
        ("eval_files=ids.jsonl output_file=odd.jsonl", "overwrite_output=True"),
        ("eval_files=ids.jsonl output_file=ids.jsonl overwrite_output=True", "among the files"),
        ("tasks=a,b", "the `eval` extra"),
    ],
)
def test_refusals(keys, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: x != "lm_eval" and find(x))
    hf.write_rows(tmp_path / "ids.jsonl", [{"tokens": [1, 2]}])
    hf.write_rows(tmp_path / "odd.jsonl", [{"body": "a"}])
    hf.write_rows(tmp_path / "empty.jsonl", [])
    before = helpers.content(tmp_path)
    assert message in helpers.maxtext("eval", LLAMA, *keys.split()).refusal()
    assert helpers.content(tmp_path) == before


def test_score_keeps_a_file_that_is_not_its_own(tmp_path):
    source = hf.write_rows(tmp_path / "ids.jsonl", [{"tokens": [1, 2]}])
    output = hf.write_rows(tmp_path / "mine.jsonl", [{"tokens": [3]}])
    keys = f"input_file={source}", f"output_file={output}", "decode_weight_dtype=int8"
    result = helpers.maxtext("score", LLAMA, *keys)
    assert "Unused, as `maxtext score` does not generate: decode_weight_dtype" in result.log
    assert "overwrite_output=True" in result.refusal()
    assert output.read_text() == '{"tokens": [3]}\n'
