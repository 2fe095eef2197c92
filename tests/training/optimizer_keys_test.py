"""What the optimizer's keys choose, refuse and leave idle, before anything is compiled."""

import jax
import pytest

from maxtext.configs import rules
from maxtext.jobs.builders import training
from tests import helpers

LORA = "lora.enable_lora=True", "lora.lora_rank=2"


def trained(mask, *keys):
    with helpers.job(f"trainable_parameters_mask={mask}", *keys) as job:
        return job.step.trained


def test_patterns_match_paths_with_and_without_linens_prefix():
    found = trained("['^params/token_emb', '^decoder/layers_1/.*/wo']", "scan_layers=False")
    assert found == {"token_embedder/embedding", "decoder/layers_1/mlp/wo/kernel"}


def test_with_lora_the_mask_chooses_among_the_adapters():
    adapters = {f"decoder/layers/self_attention/query/lora_{x}" for x in "ab"}
    assert trained("[query]", *LORA) == adapters
    both = trained("[query, logits]", *LORA, "lora.train_embeddings=True")
    assert both == {*adapters, "decoder/logits_dense/kernel"}


@pytest.mark.parametrize(
    ("mask", "keys", "message"),
    [
        ("[mlp, indexer]", (), "'indexer' matches no weight"),
        ("[layers_1]", (), "set scan_layers=False"),
        ("[mlp, norm]", LORA, "'norm' matches only weights that LoRA freezes"),
    ],
)
def test_a_pattern_that_trains_nothing_is_refused(mask, keys, message, tmp_path):
    run = helpers.Run(tmp_path)
    assert message in run.attempt(f"trainable_parameters_mask={mask}", *keys).refusal()
    assert not list(tmp_path.iterdir())


def test_frozen_weights_cost_no_gradient():
    def program(mask):
        with helpers.job(f"trainable_parameters_mask={mask}", "remat_policy=none") as job:
            return job.lower(job.abstract_state()).as_text()

    whole, no_mlp_or_head, head = map(program, ["[]", "[attention, norm, emb]", "[logits]"])
    assert whole.count("dot_general") - no_mlp_or_head.count("dot_general") == 3 + 1
    assert "attention_backward" in whole
    assert "attention_backward" not in head


@pytest.mark.parametrize(
    ("keys", "key", "is_idle"),
    [
        ("opt_type=adamw", "muon_beta", True),
        ("opt_type=muon", "muon_beta", False),
        ("opt_type=muon", "adam_b2", False),
        ("opt_type=muon", "adamw_mask", True),
        ("opt_type=sgd", "adam_weight_decay", True),
        ("lr_schedule_type=cosine", "wsd_decay_style", True),
        ("lr_schedule_type=wsd", "wsd_decay_style", False),
        ("skip_step_on_spikes=False", "skip_step_interval", True),
        ("skip_step_on_spikes=True", "skip_step_interval", False),
        ("weight_dtype=bfloat16", "grad_dtype", True),
    ],
)
def test_idle_keys(keys, key, is_idle):
    assert (key in rules.idle_keys(helpers.config(keys))) == is_idle


@pytest.mark.parametrize(
    ("copies", "message"),
    [
        (1, "Unused, as the mesh has one copy of the model: shard_optimizer_over_data"),
        (3, "keeps 100.0% of the moments whole, as data=3 divides no dimension"),
    ],
)
def test_moments_that_cannot_be_split_are_named(copies, message, caplog, monkeypatch):
    monkeypatch.setattr(training.log, "handlers", [caplog.handler])
    caplog.set_level("INFO", training.log.name)
    with jax.set_mesh(mesh := helpers.mesh(data=copies)):
        config = helpers.config("shard_optimizer_over_data=True")
        training.step_config(config, helpers.model(), mesh, config.steps)
    assert message in caplog.text
