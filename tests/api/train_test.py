"""`maxtext.train` and `LanguageModel` do what the commands do, and leave the process as it was."""

import gc
import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import jax
import numpy as np
import pyarrow as pa
import pytest

import maxtext
from maxtext import api, api_types
from release import api_page
from tests import helpers
from tests import huggingface as hf

RECORDS = [{"text": f"{n} times {n} is {n * n}. " * 3} for n in range(40)]
KEYS = dict(pair.split("=") for pair in helpers.TINY) | {"dataset_type": "files", "steps": 4}


def train(root, name="run", **keys):
    return maxtext.train(**KEYS | {"base_output_directory": root, "run_name": name} | keys)


def losses(run):
    return [step["learning/loss"] for step in run.history if "learning/loss" in step]


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    """The same run, from the command line."""
    run = helpers.Run(tmp_path_factory.mktemp("typed"))
    file = hf.write_rows(run.root / "records.jsonl", RECORDS)
    return run.train("dataset_type=files", f"train_files={file}")


def as_dataset(records):
    """`datasets` cannot pickle a table for its fingerprint where Bazel has put PyArrow."""
    return datasets.Dataset(pa.Table.from_pylist(records), fingerprint="given")


def shuffled_and_restored():
    order = np.random.default_rng(0).permutation(len(RECORDS))
    return as_dataset([RECORDS[i] for i in order]).select(np.argsort(order))


def transformed():
    upper = as_dataset([{"text": x["text"].upper()} for x in RECORDS])
    return upper.with_transform(lambda rows: {"text": [x.lower() for x in rows["text"]]})


@pytest.mark.parametrize(
    "make",
    [lambda: RECORDS, lambda: pa.Table.from_pylist(RECORDS), shuffled_and_restored, transformed],
)
def test_records_in_memory_give_the_run_of_their_file(typed, make, tmp_path):
    run = train(tmp_path, data=make(), enable_checkpointing=False)
    assert losses(run) == typed.values()
    assert run.folder == str(tmp_path / "run")
    assert (run.metrics["step"], run.metrics["learning/loss"]) == (3, typed.values()[-1])


def stopping_with(number):
    class Signalled(maxtext.JobDefinition):
        def hooks(self, setup):
            return [
                maxtext.Hook(lambda done: signal.raise_signal(number) if done.step == 1 else None)
            ]

    return Signalled


def test_ctrl_c_saves_and_the_same_call_resumes_with_the_whole_history(typed, tmp_path):
    with pytest.raises(KeyboardInterrupt, match="step 2 is saved"):
        train(tmp_path, data=RECORDS, custom_job=stopping_with(signal.SIGINT))
    resumed, finished = train(tmp_path, data=RECORDS), train(tmp_path, data=RECORDS)
    assert losses(resumed) == losses(finished) == typed.values()
    with pytest.raises(maxtext.UserError, match="the data has changed"):
        train(tmp_path, data=RECORDS[1:], steps=5)


def test_a_step_that_is_made_again_is_in_the_history_once(typed, tmp_path):
    train(tmp_path, data=RECORDS, enable_checkpointing=False, learning_rate=0)
    run = train(tmp_path, data=RECORDS, eval_data=RECORDS[:8], eval_at_ends=True)
    assert [step["step"] for step in run.history] == [-1, 0, 1, 2, 3]
    assert losses(run) == typed.values()
    assert run.history[0]["eval/avg_loss"] > run.history[-1]["eval/avg_loss"]


def state_of_the_process():
    loggers = map(logging.getLogger, ["", "maxtext", "maxtext_kernels", "absl"])
    return (
        *(dict(os.environ), dict(jax.config.values), gc.get_threshold(), os.getcwd()),
        [(own.level, own.propagate, list(own.handlers)) for own in loggers],
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        jax.sharding.get_abstract_mesh(),
    )


def test_runs_in_two_threads_disturb_neither_each_other_nor_the_process(typed, tmp_path):
    before, other = state_of_the_process(), {"jax_cache_dir": "", "shardy": True, "steps": 2}
    keys = {"data": RECORDS, "enable_checkpointing": False}
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(train, tmp_path, "first", **keys)
        second = threads.submit(train, tmp_path, "second", **keys | other)
    assert losses(first.result()) == typed.values()
    assert len(losses(second.result())) == 2
    assert state_of_the_process() == before


def test_the_users_own_log_level_holds(typed, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("maxtext"), "level", logging.WARNING)
    maxtext.LanguageModel(typed.folder)
    assert capsys.readouterr().err == ""


IMPORT = """
import gc, logging, os, signal, sys, warnings
import maxtext
assert "jax" not in sys.modules
import fsspec, jax, optax, pyarrow, qwix, tokenizers
from flax import linen
from maxtext.models.flax_nnx import nnx

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    loggers = [(x.level, list(x.handlers)) for x in map(logging.getLogger, ["", "maxtext", "absl"])]
    hooks = sys.excepthook, sys.unraisablehook, sys.stdout, sys.stderr, list(sys.path)
    return dict(os.environ), dict(jax.config.values), gc.get_threshold(), handlers, loggers, hooks

before = state()
from maxtext import *
import maxtext.api_types
assert state() == before
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once it has started.
before = state()
LanguageModel(sys.argv[1])
assert state() == before
"""


def test_importing_starts_no_device_and_neither_it_nor_a_first_call_changes_a_setting(typed):
    subprocess.run(
        [sys.executable, "-c", IMPORT, typed.folder], env=helpers.environment(), check=True
    )


def test_every_name_is_exported_and_in_the_reference():
    documented = [name for names in api_page.SECTIONS.values() for name in names]
    assert sorted(documented) == api.__all__ == maxtext.__all__
    page = (Path(__file__).parents[2] / "docs" / api_page.PAGE).read_text()
    assert page == api_page.page(), "run: python -m release.api_page docs"
    assert sorted(api_page.TYPES) == api_types.__all__
    assert all(getattr(maxtext, name) is getattr(api, name) for name in documented)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"data": RECORDS, "learning_rat": 1}, "learning_rate"),
        ({"data": RECORDS, "steps": 0.5}, "steps"),
        ({"data": RECORDS, "steps": object()}, "steps must be text, a path"),
        ({"data": RECORDS, "lora": {"rank": 2}}, r"lora\.rank"),
        ({"data": RECORDS, "train_files": "a.txt"}, "give only one"),
        ({"data": RECORDS, "config": {"steps": 1}}, "path of a YAML file"),
        ({"data": RECORDS, "command": "export"}, "must be one of train, sft"),
        ({"data": RECORDS, "lorra": {}}, "lorra"),
        ({"data": pa.chunked_array([["a text"]])}, "no table of named columns"),
        ({"data": []}, "no records"),
        ({"data": iter(RECORDS)}, "make a list"),
        ({"data": {"train": RECORDS}}, "pass one split"),
        ({"data": ["text"]}, r"data\[0\] must be a dict"),
        (
            {"data": [*RECORDS, {"text": {1}}]},
            r"data\[40\] cannot be stored as JSON: it holds a set",
        ),
        ({"data": [*RECORDS, {"text": 3}]}, "line 41: expected text"),
        ({"data": RECORDS, "custom_job": print}, "subclass of maxtext.JobDefinition"),
    ],
)
def test_a_mistake_raises_user_error(keys, cause, tmp_path):
    with pytest.raises(maxtext.UserError, match=cause):
        train(tmp_path, **keys)


@pytest.fixture(scope="module")
def model(typed):
    return maxtext.LanguageModel(typed.folder, max_new_tokens=5)


def from_the_command(command, typed, rows, *keys):
    source, output = hf.write_rows(typed.root / "in.jsonl", rows), typed.root / f"{command}.jsonl"
    files = f"load_parameters_path={typed.folder}", f"input_file={source}", f"output_file={output}"
    helpers.maxtext(command, *files, *keys).succeeded()
    return list(map(json.loads, output.read_text().splitlines()))


def test_a_model_scores_and_generates_as_the_commands_do(typed, model):
    tree = {"tokens": [5, 6, 7], "parents": [-1, 0, 0]}
    expected = from_the_command("score", typed, [{"text": "'2' é"}, {"tokens": [1, 2]}, tree])
    assert model.score(["'2' é", np.array([1, 2]), tree]) == expected

    rows = [{"prompt": "2 times"}, {"tokens": [7]}, {"prompt": "3", "id": 1}]
    keys = {"decode_sampling_strategy": "weighted", "num_return_sequences": 2, "max_new_tokens": 7}
    expected = from_the_command("generate", typed, rows, *(f"{k}={x}" for k, x in keys.items()))
    assert model.generate(["2 times", [7], rows[2]], **keys) == expected
    (greedy,) = model.generate(["2 times"])  # That call's keys are forgotten.
    assert len(greedy["completion_tokens"]) == 5
    frame = pa.table({"prompt": ["2 times"]})
    assert model.generate(frame.to_pandas()) == model.generate(frame["prompt"]) == [greedy]
    assert model.generate([]) == model.score([]) == []


def test_an_export_loads_with_the_same_scores(model, tmp_path):
    exported = maxtext.LanguageModel(model.export(tmp_path / "out", export_dtype="float32"))
    (ours,), (theirs,) = (own.score([[3, 1, 4, 1, 5]]) for own in (model, exported))
    np.testing.assert_allclose(theirs["logprobs"][1:], ours["logprobs"][1:], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.generate("one text"), "must be a list"),
        (lambda model: model.generate(["a", ""]), r"row 2\): the prompt is empty"),
        (lambda model: model.generate(["a"], dtype="bfloat16"), "give that to LanguageModel"),
        (lambda model: model.generate(["a"], max_new_token=2), "max_new_tokens"),
        (lambda model: model.score([[999]]), "outside vocab_size"),
        (lambda model: maxtext.LanguageModel("/no/such/model"), "/no/such/model"),
        (lambda model: maxtext.LanguageModel(), "needs the path"),
    ],
)
def test_a_mistake_with_a_model_raises_user_error(model, call, cause):
    with pytest.raises(maxtext.UserError, match=cause):
        call(model)


TWICE = """
import json, sys, maxtext
keys = json.loads(sys.argv[1])
runs = [maxtext.train(run_name=name, **keys) for name in "ab"]
scores = maxtext.LanguageModel(runs[0].folder).score([[1, 2]])
print(json.dumps([[step["learning/loss"] for step in run.history] for run in runs] + scores))
"""


@pytest.mark.slow
def test_two_processes_make_several_calls(typed, tmp_path, monkeypatch):
    (tmp_path / "twice.py").write_text(TWICE)
    monkeypatch.syspath_prepend(tmp_path)
    keys = KEYS | {"data": RECORDS, "per_device_batch_size": 4, "base_output_directory": "out"}
    ranks = helpers.start_ranks([0, 1], 2, json.dumps(keys), module="twice", cwd=tmp_path)
    first, second = (json.loads(x.succeeded().out) for x in helpers.finish_all(ranks))
    assert first == second and first[0] == first[1]
    np.testing.assert_allclose(first[0], typed.values(), rtol=1e-5)
