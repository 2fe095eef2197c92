"""The TRL side of post_training.py. It takes a case as JSON, and prints its steps' seconds."""

import json
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


class Clock(transformers.TrainerCallback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def length_reward(completions: list[str], **_: Any) -> list[int]:
    return [len(text) for text in completions]


def main(
    job: str, model: str, file: str, batch: int, answers: int, tokens: int, rank: int, beta: float
) -> None:
    clock, rows = Clock(), datasets.Dataset.from_list(list(map(json.loads, open(file))))  # noqa: SIM115
    shared = {
        "model": model,
        "train_dataset": rows,
        "callbacks": [clock],
        "peft_config": peft.LoraConfig(r=rank, target_modules="all-linear") if rank else None,
    }
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "model_init_kwargs": {"dtype": torch.float32},
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,  # Its default would be slower.
            "optim": "adamw_torch_fused",
            "num_train_epochs": 1,
            "save_strategy": "no",
            "report_to": [],
            "beta": beta,
        }
        if job == "dpo":
            config = trl.DPOConfig(per_device_train_batch_size=batch, **settings)
            trl.DPOTrainer(args=config, **shared).train()
        else:
            config = trl.GRPOConfig(
                per_device_train_batch_size=batch * answers,
                num_generations=answers,
                max_completion_length=tokens,
                generation_kwargs={"min_new_tokens": tokens},
                **settings,
            )
            trl.GRPOTrainer(args=config, reward_funcs=length_reward, **shared).train()
    print(json.dumps({"version": trl.__version__, "ends": clock.ends}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
