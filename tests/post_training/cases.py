"""TRL's reference cases, and runs of `dpo` and `rl` on their tiny model."""

import dataclasses
import json

import numpy as np

from maxtext.data.datasets.pairs import Pair
from tests import helpers
from tests import huggingface as hf

FOLDER = hf.ROOT.with_name("post_training")
POLICY, REFERENCE = FOLDER / "policy", hf.QWEN3
CASES = json.loads((FOLDER / "cases.json").read_text())
ROWS = [{name: x[name] for name in ("prompt", "chosen", "rejected")} for x in CASES["pairs"]]
PAIRS = [Pair(*map(np.array, row.values())) for row in ROWS]
PROMPTS = [{"prompt": x["prompt"], "number": i} for i, x in enumerate(CASES["groups"])]
LORA = "lora.enable_lora=True", "lora.lora_rank=2"
# One copy of the model on the tests' 8 devices, whose rows are split among 4 of them.
MESH = "ici_fsdp_parallelism=4", "ici_tensor_parallelism=2"
REWARDS = """
import json, os

def low(completion_ids, number, trainer_state, **others):
    with open(os.path.join(os.path.dirname(__file__), "calls.jsonl"), "a") as file:
        print(json.dumps([trainer_state.global_step, number, completion_ids]), file=file)
    return [sum(token < 64 for token in ids) / len(ids) for ids in completion_ids]
"""


def assert_close(actual, expected):
    """The reference's tolerance: relative, or absolute below 1."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert np.all(abs(actual - expected) <= 1e-4 * np.maximum(1, abs(expected))), (actual, expected)


@dataclasses.dataclass
class Dpo(helpers.Run):
    """Three steps on the four pairs."""

    job = "dpo"

    def evaluations(self, name):
        """Without the running records that metrics_file has too."""
        lines = map(json.loads, (self.folder / "metrics.jsonl").open())
        return [line[name] for line in lines if name in line]

    def own(self):
        if not (data := self.root / "pairs.jsonl").exists():
            hf.write_rows(data, ROWS)
        return f"train_files={data}", "per_device_batch_size=0.5", "max_target_length=32"

    def arguments(self, *extra):
        places = f"base_output_directory={self.root}", f"metrics_file={self.folder}.jsonl"
        shared = f"load_parameters_path={POLICY}", "learning_rate=0.001", "num_epoch=3", *MESH
        schedule = "warmup_steps_fraction=0", "learning_rate_schedule_steps=6"
        return [f"run_name={self.name}", *places, *shared, *schedule, *self.own(), *extra]

    def attempt(self, *extra):
        return helpers.maxtext(self.job, *self.arguments(*extra))


@dataclasses.dataclass
class Rl(Dpo):
    """Three batches of the three prompts, with four completions of each."""

    job = "rl"

    def own(self):
        if not (rewards := self.root / f"{self.name}_code/rewards.py").exists():
            rewards.parent.mkdir()
            rewards.write_text(REWARDS)
        return (
            f"train_files={hf.write_rows(self.root / 'prompts.jsonl', PROMPTS)}",
            *(f"reward_functions_path={rewards}", "reward_functions=low", "batch_size=3"),
            *("rl.num_generations=4", "max_prefill_predict_length=12", "max_target_length=20"),
            "decode_sampling_temperature=0.7",
        )

    def calls(self):
        """The step, the rows and the completions of each call of the reward function."""
        return list(map(json.loads, (self.root / f"{self.name}_code/calls.jsonl").open()))
