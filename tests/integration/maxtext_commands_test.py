"""Sixty commands from MaxText's docs, tests and recipes: which are taken, and that those run."""

import json
import math
import re
from pathlib import Path

import pytest

from tests import corpora, helpers, hub
from tests import huggingface as hf
from tests.reference_cases import REFERENCE

COMMANDS = json.loads((REFERENCE / "commands.json").read_text())
JOBS = {"pre_train": "train", "sft": "sft", "dpo": "dpo", "rl": "rl"}
LACKING_MODELS = ("gemma4",)
LACKING_KEYS = (
    *("enable_emergency_checkpoint", "enable_multi_tier_checkpointing", "lora.lora_restore_path"),
    *("enable_single_controller", "mtp_num_layers", "use_qk_clip"),
    "chat_template_path",  # One command of RL's gives a template of questions as that.
)
# The sizes are the only keys of the model that change: its family and its other keys still act.
SIZES = {
    **{"base_emb_dim": 32, "base_mlp_dim": 64, "base_num_decoder_layers": 2, "head_dim": 8},
    **{"base_num_query_heads": 4, "base_num_kv_heads": 4, "vocab_size": 1024},
}
# Beside those, by the start of a model's name.
MORE_SIZES = {
    "mixtral|gpt-oss": {"base_moe_mlp_dim": 64, "num_experts": 8},
    "qwen3-30b": {"base_moe_mlp_dim": 16, "num_experts": 16},
    "deepseek": {
        **{"base_moe_mlp_dim": 16, "num_experts": 16, "first_num_dense_layers": 1},
        **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8},
        "v_head_dim": 8,
    },
    "qwen3(-next|.5)": {
        **{"base_moe_mlp_dim": 16, "num_experts": 16, "inhomogeneous_layer_cycle_interval": 2},
        **{"gdn_num_key_heads": 2, "gdn_num_value_heads": 4, "gdn_key_head_dim": 8},
        "gdn_value_head_dim": 8,
    },
    "gemma2": {"base_num_decoder_layers": 1},
}
# The most that a key which the command gives may be, for 8 devices and a few seconds.
LIMITS = {
    **{"global_parameter_scale": 2, "per_device_batch_size": 1, "eval_steps": 1},
    **{"dcn_fsdp_parallelism": 2, "ici_tensor_parallelism": 4, "profiler_steps": 1},
    **{"skip_first_n_steps_for_profiler": 1, "ici_expert_parallelism": 4},
    **{"ici_fsdp_transpose_parallelism": 2, "batch_size": 4, "train_micro_batch_size": 4},
}
POST_TRAINING_FILES = """---
configs:
- {config_name: default, data_files: [{split: train, path: pairs.jsonl}]}
- config_name: main
  data_files: [{split: train, path: questions.jsonl}, {split: test, path: questions.jsonl}]
---
"""


def job(command):
    return JOBS[command["module"].split(".")[-2]]


def keys(command):
    return dict(argument.split("=", 1) for argument in command["args"])


def check(command):
    config = [command["config"]] if command["config"] else []
    return helpers.maxtext("check", job(command), *config, *command["args"])


def should_pass(command):
    given = keys(command)
    is_lacking = any(given.get(key, "").lower() not in ("", "false", "0") for key in LACKING_KEYS)
    is_ours = not given.get("model_name", "").startswith(LACKING_MODELS)
    return is_ours and not is_lacking


def sizes(own):
    name = own.get("model_name", "")
    return SIZES | next((x for start, x in MORE_SIZES.items() if re.match(start, name)), {})


PASSING = [command for command in COMMANDS if should_pass(command)]


def test_the_commands_of_our_families_and_jobs_are_taken_and_the_manual_has_their_count():
    for command in COMMANDS:
        assert check(command).status == (0 if should_pass(command) else 2), command
    manual = (Path(__file__).parents[2] / "docs/from_maxtext.md").read_text()
    assert f"**{len(PASSING)} of {len(COMMANDS)}**" in manual


def shrunken(command, root):
    """The command's keys, for a tiny model on 8 CPUs, with its buckets and mounts under `root`."""
    own = {key: re.sub("^(gs:/|/mnt|/deps)", str(root), x) for key, x in keys(command).items()}
    own |= {key: min(float(own[key]), most) for key, most in LIMITS.items() if key in own}
    own |= sizes(own) | {"steps": 3, "max_target_length": 32, "data_cache_dir": root / "cache"}
    if job(command) == "rl":  # The question's template is long, in a tokenizer this small.
        own |= {"max_prefill_predict_length": 252, "max_target_length": 256, "num_batches": 3}
        del own["steps"]
    else:
        own.setdefault("per_device_batch_size", 1)
    own.setdefault("base_output_directory", root / "output")
    if own.keys() & {"dcn_fsdp_parallelism", "ici_fsdp_parallelism"}:
        own["ici_fsdp_parallelism"] = 1 if own.get("ici_expert_parallelism") == -1 else -1
    if own.get("profiler") == "nsys":  # That needs a GPU.
        del own["profiler"]
    if "hardware" in own:
        own["hardware"] = "cpu"
    if "hf_access_token" in own:
        own["hf_access_token"] = hub.TOKEN
    if "model_name" not in own and own.get("dataset_type") != "synthetic":
        own["vocab_size"] = 32_000  # Any less, and the default tokenizer is not Llama 2's.
    return own


def spelled(own):
    return [f"{key}={x:g}" if isinstance(x, float) else f"{key}={x}" for key, x in own.items()]


def provide_files(own, root):
    """Puts data and weights where the keys say that they are."""
    if "dataset_path" in own:
        corpora.write_tfds(Path(own["dataset_path"]))
    for key in own.keys() & {"grain_train_files", "grain_eval_files"}:
        corpora.write(Path(own[key].replace("*", "-0")), corpora.texts(200), "array_record")
    if "load_parameters_path" in own:
        model = {key: own[key] for key in ("model_name", "max_target_length", *sizes(own))}
        start = "dataset_type=synthetic", "steps=1", "per_device_batch_size=1", "run_name=start"
        helpers.maxtext("train", *spelled(model), *start).succeeded()
        (items := Path(own["load_parameters_path"])).parent.mkdir(parents=True)
        (root / "maxtext_output/start/checkpoints/0/items").rename(items)  # Bare, as MaxText's are.


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Stands for every tokenizer, for every data set of conversations, and for C4, on the hub."""
    folder = hub.write_tokenizers(tmp_path_factory.mktemp("repository"))
    (folder / "data").mkdir()
    rows = [{"messages": hf.turns(text, "the cat")} for text in corpora.texts(200, longest=3)]
    hf.write_rows(folder / "data/train_sft-00000-of-00001.jsonl", rows)
    (folder / "en").mkdir()
    hf.write_rows(folder / "en/c4-train.jsonl", [{"text": text} for text in corpora.texts(200)])
    return folder


@pytest.fixture(scope="module")
def post_training_repository(tmp_path_factory):
    """Stands for every tokenizer, for a data set of pairs, and for GSM8K."""
    folder = hub.write_tokenizers(tmp_path_factory.mktemp("post_training"))
    (folder / "README.md").write_text(POST_TRAINING_FILES)
    texts = corpora.texts(40, longest=3)
    pairs = [{"input": text, "chosen": "the cat", "rejected": "a dog"} for text in texts]
    hf.write_rows(folder / "pairs.jsonl", pairs)
    hf.write_rows(folder / "questions.jsonl", [{"question": x, "answer": "#### 1"} for x in texts])
    return folder


def case(command):
    is_quick = command["source"].endswith(("v5e/llama2_70b.sh", "2_test_llama3_8b.sh"))
    name = f"{COMMANDS.index(command)}-{Path(command['source']).name}"
    return pytest.param(command, id=name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("command", [case(command) for command in PASSING])
def test_a_shrunken_form_trains(command, request, tmp_path, monkeypatch):
    name = "post_training_repository" if job(command) in ("dpo", "rl") else "repository"
    repository = request.getfixturevalue(name)
    monkeypatch.chdir(tmp_path)
    own, config = shrunken(command, tmp_path), [command["config"]] if command["config"] else []
    with hub.in_this_process(repository, tmp_path / "hub_cache", monkeypatch) as server:
        provide_files(own, tmp_path)
        if job(command) == "train" and "hf_path" not in own:
            helpers.maxtext("train", *config, *spelled(own)).succeeded()
        else:  # `datasets` reads the hub's address once, as it is imported.
            variables = hub.variables(server, tmp_path / "home")
            process = helpers.start(*config, *spelled(own), module=command["module"], **variables)
            helpers.finish(process).succeeded()

    folder = Path(own["base_output_directory"], own["run_name"])
    records = [json.loads(line) for line in (folder / "metrics.jsonl").open()]
    steps = [record for record in records if "learning/loss" in record]
    assert [record["step"] for record in steps] == [0, 1, 2]
    if job(command) == "rl":  # Random weights earn no reward, and so have no gradient.
        assert all(record["learning/total_weights"] > 0 for record in steps)
        assert all(record["sampling/logprob_difference"] < 1e-4 for record in steps)
    else:
        assert all(0 < record["learning/loss"] < math.inf for record in steps)
        assert all(record["learning/raw_grad_norm"] > 0 for record in steps)
    wanted = {
        "checkpoints/2/items": own.get("enable_checkpointing", "true").lower() == "true",
        "metrics": own.get("gcs_metrics", "").lower() == "true",
        "tensorboard/plugins/profile": own.get("profiler") == "xplane",
    }
    assert {path: (folder / path).exists() for path in wanted} == wanted
