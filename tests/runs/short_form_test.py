"""`maxtext sft` with only a model and a file."""

import pytest

from maxtext.configs import loader, short_form
from maxtext.errors import UserError
from maxtext.runtime import hardware
from tests import helpers
from tests import huggingface as hf

MODEL = f"load_parameters_path={hf.LLAMA}"


def config(*keys):
    return loader.load([MODEL, *keys], {}, short_form.SFT_FILE, resumes=True).config


def test_the_same_command_has_the_same_name_and_another_has_its_own():
    name = config("train_files=data/my chats.jsonl").run_name
    assert name.startswith("hf_tiny_llama_my_chats_")
    for key in "steps=9", "checkpoint_period=3", "hf_access_token=secret", "log_period=2":
        assert config(key, "train_files=data/my chats.jsonl").run_name == name
    for key in "learning_rate=1e-3", "train_files=other/my chats.jsonl", "eval_fraction=0.1":
        assert config("train_files=data/my chats.jsonl", key).run_name != name
    assert config("train_files=a.jsonl", "run_name=mine").run_name == "mine"


def test_only_sizes_that_are_not_given_are_chosen_and_never_with_a_dataset_type():
    assert config("train_files=a", "max_target_length=2048").automatic_sizes == [
        "per_device_batch_size"
    ]
    assert not config("train_files=a", "dataset_type=files").automatic_sizes
    with pytest.raises(UserError, match="automatic_sizes names it too"):
        config("train_files=a", "max_target_length=64", "automatic_sizes=[max_target_length]")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        {"tokens": list(range(1, 11 + i % 2)), "weights": [0] * 5 + [1] * (5 + i % 2)}
        for i in range(200)
    ]
    return f"train_files={hf.write_rows(tmp_path / 'chats.jsonl', rows)}"


def test_it_says_what_it_understood_before_it_trains_and_then_resumes(data, tmp_path):
    log = helpers.maxtext("sft", MODEL, data, "sharding_tolerance=1").succeeded().log
    (run,) = (tmp_path / "maxtext_output").iterdir()
    first_lines = log.partition("completed step")[0]
    for line in (
        f"Run: {run.name}",
        "Chose max_target_length=128 per_device_batch_size=1",
        "Examples: 200, with 2,100 tokens, of which 1,100 (52%) are trained on",
        "Cut: nothing. The longest example has 11 tokens",
        "Steps: 3 of 8 x 128 tokens",
        *("Layout: ", "Memory: about"),
    ):
        assert line in first_lines
    again = helpers.maxtext("sft", MODEL, data, "sharding_tolerance=1").succeeded().log
    assert "already finished" in again
    assert "Raise num_epoch" in again
    assert "Keys changed" not in again


def test_a_run_that_cannot_fit_is_refused_with_the_keys_that_would_help(
    data, monkeypatch, tmp_path
):
    monkeypatch.setattr(hardware, "host_memory", lambda: 200_000)
    refusal = helpers.maxtext("sft", MODEL, data, "sharding_tolerance=1").refusal()
    for remedy in "lora.enable_lora=True", "lora.lora_weight_qtype=nf4", "weight_dtype=bfloat16":
        assert remedy in refusal
    assert not (tmp_path / "maxtext_output").exists()


def test_a_mistyped_model_is_refused_before_another_is_described(data, tmp_path):
    result = helpers.maxtext("sft", f"load_parameters_path={tmp_path}/typo", data)
    assert "there is no Orbax checkpoint" in result.refusal()
    assert "Memory" not in result.log


@pytest.mark.parametrize("name", ["best", "model"])
def test_another_trainers_folder_is_not_taken_for_a_run(name, data, tmp_path):
    (hf.changed(hf.LLAMA, tmp_path / name) / "checkpoints").mkdir()
    helpers.maxtext("prepare", "sft", f"load_parameters_path={name}", data).succeeded()
