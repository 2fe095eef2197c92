"""`maxtext check`, beside the commands whose verdict it gives."""

import subprocess
import sys

import pytest

from maxtext.configs import screening
from tests import helpers

READY = "run_name=a", "dataset_type=files", "train_files=/no/data.jsonl"
TEACHER = "teacher_overrides.load_parameters_path=/no/items"


def obstacles(*arguments):
    first, *listed = helpers.maxtext("check", *arguments).refusal().splitlines()
    assert f"for {len(listed)} obstacle" in first
    return [line.removeprefix("- ") for line in listed]


def test_every_obstacle_is_listed_at_once(tmp_path):
    (tmp_path / "a.yml").write_text("stpes: 1\nuse_multimodal: true\nlearning_rate: fast\n")
    expected = {
        "stray": "is not key=value",
        f"{tmp_path}/a.yml, line 1": "did you mean steps?",
        f"{tmp_path}/a.yml, line 2": "train a text model",
        f"{tmp_path}/a.yml, line 3": "learning_rate='fast'",
        "remat_policy": "minimal_with_context",
        "distill_alpha": "`maxtext distill`",
        "no data is set": "dataset_path",
        "run_name": "Add run_name=",
        "ici_data_parallelism": "only one of them can be -1",
        "base_num_kv_heads=5": "must divide",
    }
    wrong = "remat_policy=most distill_alpha=0 ici_data_parallelism=-1 base_num_kv_heads=5 stray"
    found = obstacles(tmp_path / "a.yml", *wrong.split())
    for obstacle, (cause, advice) in zip(found, expected.items(), strict=True):
        assert cause in obstacle and advice in obstacle


@pytest.mark.parametrize(
    "command",
    [
        "train steps=0",
        "train model_name=llama9",
        "train dataset_type=grain",
        "train eval_interval=2",
        "train dataset_type=synthetic steps=-1",
        "train tokenizer_type=bytes vocab_size=100",
        "train profiler=xplane profiler_steps=0",
        "plan compile_topology=v9-3",
        "sft dataset_type=synthetic",
        f"distill {TEACHER} teacher_overrides.vocab_size=512 vocab_size=256",
        f"distill {TEACHER} teacher_overrides.global_parameter_scale=3",
        "train run_name=../a",
        "train use_sft=True",
        "train per_device_batch_size=0.25 ici_tensor_parallelism=2",
        "train ici_context_parallelism=3",
        "train ici_tensor_parallelism=32",
        "train num_slices=2 dcn_fsdp_parallelism=4",
        "train global_batch_size=8 gradient_accumulation_steps=3",
        "train global_parameter_scale=3",
        "train head_dim=7",
        "train attention_bias=True",
        "train decoder_block=gpt2",
        "train decoder_block=gemma use_qk_norm=True",
        "train model_name=gemma3-4b rope_type=yarn local_rope_max_timescale=1",
        "train model_name=deepseek3-tiny sliding_window_size=4",
        "train model_name=deepseek3-tiny routed_bias_update_rate=1 lora.enable_lora=True "
        "lora.lora_rank=2",
        "train model_name=gpt3-52k max_target_length=4096",
        "train sample_after_training=True decode_sampling_strategy=topk",
        "sft lora.enable_lora=True",
        "sft use_sft=False",
        "distill steps=1",
        "distill teacher_overrides.head_dim=4",
        f"distill {TEACHER} teacher_overrides.steps=3",
        f"distill {TEACHER} distill_alpha_schedule=linear",
        f"distill {TEACHER} teacher_overrides.model_name=llama2-7b distill_beta=1 "
        "distill_layer_indices=[0]",
    ],
)
def test_a_run_is_refused_for_the_same_reason(command):
    job, *keys = command.split()
    (obstacle,) = obstacles(job, *READY, *keys)
    assert helpers.maxtext(job, *READY, *keys).refusal() == obstacle + "\n"


def test_a_run_names_its_first_obstacle_and_counts_the_others():
    first, *others = obstacles("sft", "a=1", "b=2")
    refusal = helpers.maxtext("sft", "a=1", "b=2").refusal()
    assert refusal == f"{first}. `maxtext check` lists {len(others)} more\n"


def test_a_refused_key_makes_no_obstacle_of_its_default():
    assert len(obstacles("run_name=a", "dataset_type=olmo_grain")) == 1
    assert len(obstacles(*READY, "model_name=gemma4-31b", "ici_tensor_parallelism=32")) == 1
    assert len(obstacles("gone.yml", "steps=x")) == 2


def test_one_obstacle_hides_no_other():
    assert "no data is set" in obstacles("run_name=a", "data=my.txt")[1]
    long = "model=x", "model_name=gpt3-52k", "max_target_length=9999"
    assert "trainable_position_size" in obstacles(*READY, *long)[1]
    split = "model_name=llama3-8b", "fused_qkv=True", "ici_tensor_parallelism=3"
    assert "query heads" in obstacles(*READY, *split)[1]


def test_what_unread_weights_may_decide_is_no_obstacle():
    keys = *READY, "load_parameters_path=us/model", "ici_tensor_parallelism=3"
    assert "Unless the weights" in helpers.maxtext("check", *keys).succeeded().out
    assert "query heads" in obstacles(*keys, "model_name=llama2-7b")[0]
    teacher = "teacher_overrides.load_parameters_path=us/model"
    helpers.maxtext("check", "distill", *READY, teacher, "model_name=qwen3-0.6b").succeeded()


def test_unused_keys_are_named_once_as_a_run_names_them(tmp_path):
    keys = "megablox=False", "num_vocab_tiling=8", "sparse_matmul=True", "max_new_tokens=3"
    keys += "enable_checkpointing=False", "checkpoint_period=5"
    run = helpers.Run(tmp_path).train("steps=1", *keys)
    *lines, _ = helpers.maxtext("check", *READY, *keys).succeeded().out.splitlines()
    assert len(lines) == 4 and all(run.log.count(line) == 1 for line in lines)


@pytest.mark.parametrize(
    "slip",
    [
        ["hf_access_token=", "hf_secret"],
        ["hf_access_token", "=", "hf_secret"],
        ["hf_access_tokenhf_secret=1"],
        ["hf_access_token:hf_secret"],
        ["hf_access_token hf_secret"],
        ["steps=3 hf_access_token=hf_secret"],
        ["run_name=a hf_access_token=hf_secret"],
    ],
    ids=" ".join,
)
def test_the_secret_is_never_shown(slip):
    for arguments in [*slip, *READY], [*READY, *slip]:
        assert "hf_secret" not in helpers.maxtext("check", *arguments).refusal()


def test_a_file_of_other_things_is_refused_without_reading_on(tmp_path):
    (tmp_path / "a.yml").write_text("".join(f"k{index}: 1\n" for index in range(20_000)))
    assert len(obstacles(tmp_path / "a.yml")) == screening.MAX_OBSTACLES + 1


WATCHED = """
import sys
from maxtext.cli.main import main

def watch(event, arguments):
    if event == "socket.connect" or (event == "open" and "/nowhere" in str(arguments[0])):
        print("touched", arguments)

sys.addaudithook(watch)
status = main(sys.argv[1:])
print(status, {"jax", "gcsfs", "huggingface_hub"} & sys.modules.keys())
"""


@pytest.mark.parametrize(
    "command",
    [
        "sft load_parameters_path=us/model hardware=tpu ici_fsdp_parallelism=256",
        "distill offline_data_dir=/nowhere/logits load_parameters_path=gs://nowhere/0/items",
        "distill teacher_overrides.load_parameters_path=/nowhere model_name=qwen2.5-7b",
    ],
)
def test_no_data_weights_network_or_device_is_touched(command):
    files = "base_output_directory=gs://nowhere", "hf_path=us/data", "chat_template_path=/nowhere"
    program = [sys.executable, "-c", WATCHED, "check", *command.split(), "run_name=a", *files]
    environment = helpers.environment(HF_ENDPOINT="http://127.0.0.1:1")
    result = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines()[1:] == ["0 set()"], result.stderr
