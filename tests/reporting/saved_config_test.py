"""save_config_to_gcs: the run's config.yml means what its command meant."""

import pytest
import yaml

from maxtext.configs import loader, saved_config, teacher
from tests import helpers

SECRET = "hf_notForAnyFile"


def test_the_file_has_no_secret_and_repeats_the_run(tmp_path):
    run = helpers.Run(tmp_path).train("save_config_to_gcs=True", f"hf_access_token={SECRET}")
    path = run.folder / "config.yml"
    assert SECRET not in path.read_text()
    assert yaml.safe_load(path.read_text())["adam_b2"] == 0.95
    again = helpers.Run(tmp_path, "again")
    helpers.maxtext("train", path, "run_name=again", f"metrics_file={again.folder}.jsonl")
    assert again.values() == run.values()


@pytest.mark.parametrize(
    ("beneath", "arguments"),
    [
        # The first two go back to base.yml's value, from that of the model's or the job's file.
        ("", ["model_name=qwen3-0.6b", "logits_via_embedding=False", "remat_policy=none"]),
        ("post_train/sft.yml", ["steps=150001", "lora.enable_lora=True", "run_name=010"]),
        ("", ["adamw_mask=[bias, norm]", "prompt=a: 'b'\n# é", "learning_rate=1e-5"]),
        (teacher.BASE_FILE, ["teacher_overrides.base_emb_dim=64", "base_mlp_dim=32"]),
    ],
)
def test_every_key_comes_back(beneath, arguments, tmp_path):
    config = loader.load(arguments, beneath=beneath).config
    (path := tmp_path / "config.yml").write_text(saved_config.as_yaml(config.public()))
    assert loader.load([str(path)], beneath=beneath).config == config


def test_a_later_version_is_refused(tmp_path):
    (path := tmp_path / "config.yml").write_text("saved_config_version: 2\nsteps: 3\n")
    assert "use the release that wrote it" in helpers.maxtext("train", path).refusal()
