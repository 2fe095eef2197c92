"""Each family through the commands, on 8 devices: reference_test.py has its maths on one."""

import json

import numpy as np
import pytest

from tests import helpers
from tests import huggingface as hf

# The others differ from one of these only in how their files are stored, or in a few settings.
FOLDERS = {
    name: folder
    for name, folder in hf.FAMILIES.items()
    if not name.endswith(("_fp8", "_mxfp4", "_yarn", "3_5_text"))
}
COMMON = "dtype=float32", "max_target_length=256", "sharding_tolerance=1"
pytestmark = pytest.mark.slow


def answers(command, weights, rows, folder, *keys):
    source, target = hf.write_rows(folder / "in.jsonl", rows), folder / f"{command}.jsonl"
    files = f"load_parameters_path={weights}", f"input_file={source}", f"output_file={target}"
    helpers.maxtext(command, *files, *COMMON, *keys).succeeded()
    return list(map(json.loads, target.read_text().splitlines()))


@pytest.fixture(scope="module", params=FOLDERS.values(), ids=FOLDERS)
def distilled(request, tmp_path_factory):
    """A model teaches itself with adapters, on packed chains and a tree, unscanned under Linen."""
    run, folder = helpers.Run(tmp_path_factory.mktemp("run")), request.param
    rows = json.loads((folder / "expected.json").read_text())["rows"]
    own = [{key: row[key] for key in ("tokens", "parents") if key in row} for row in rows]
    helpers.maxtext(
        "distill",
        *(f"load_parameters_path={folder}", f"teacher_overrides.load_parameters_path={folder}"),
        *("use_sft=True", f"train_files={hf.write_rows(run.root / 'rows.jsonl', own * 2)}"),
        *("dataset_type=files", "packing=True", "per_device_batch_size=0.5", "num_epoch=20"),
        *("lora.enable_lora=True", "lora.lora_rank=2", "enable_nnx=False", "scan_layers=False"),
        *("steps=2", "learning_rate=0.01", "warmup_steps_fraction=0", "ici_tensor_parallelism=2"),
        *(f"base_output_directory={run.root}", "run_name=run", f"metrics_file={run.folder}.jsonl"),
        *COMMON,
    ).succeeded()
    return run, rows


def test_as_its_own_student_it_starts_at_its_teacher_and_learns(distilled):
    run, _ = distilled
    losses, teachers = run.values("distill/hard_loss"), run.values("distill/teacher_loss")
    assert run.values("distill/kl_div_T1")[0] == pytest.approx(0, abs=1e-5)
    assert losses[0] == pytest.approx(teachers[0], abs=1e-4)
    assert losses[1] < teachers[1] - 0.01


def test_its_checkpoint_generates_what_its_export_scores(distilled, tmp_path):
    """The checkpoint has adapters, which the export merges. The prompts are past every window."""
    run, rows = distilled
    prompts = [{"tokens": rows[0]["tokens"][:20]}, {"tokens": rows[1]["tokens"][:3]}]
    drawn = answers("generate", run.items(1), prompts, tmp_path, "max_new_tokens=6")
    whole = [
        {"tokens": x["tokens"] + y["completion_tokens"]}
        for x, y in zip(prompts, drawn, strict=True)
    ]
    export = hf.export(run.items(1), tmp_path / "out", *COMMON)
    for own, scored in zip(drawn, answers("score", export, whole, tmp_path), strict=True):
        count = len(own["completion_tokens"])
        np.testing.assert_allclose(own["logprobs"], scored["logprobs"][-count:], atol=1e-4)


def test_learned_positions_limit_the_depth_of_an_example_and_not_the_length_of_a_row(tmp_path):
    rows = hf.write_rows(tmp_path / "rows.jsonl", [{"tokens": [3] * n} for n in (96, 97)])
    keys = f"load_parameters_path={hf.FAMILIES['gpt2']}", "dataset_type=files", *COMMON
    keys = *keys, f"train_files={rows}", "run_name=a", f"base_output_directory={tmp_path}"
    assert "line 2: it is 97 deep, over the model's" in helpers.maxtext("sft", *keys).refusal()
    assert "trainable_position_size=96; lower it" in helpers.maxtext("train", *keys).refusal()
    teacher = f"teacher_overrides.{keys[0]}", f"offline_data_dir={tmp_path / 'logits'}"
    refusal = helpers.maxtext("teacher-logits", *teacher, *keys[1:]).refusal()
    assert "trainable_position_size=96; lower it" in refusal
