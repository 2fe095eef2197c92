"""PEFT loads the adapters that we export, and we load PEFT's, with the same logits."""

import jax
import numpy as np
import pytest

from tests import helpers
from tests import huggingface as hf

torch, transformers, peft = map(pytest.importorskip, ["torch", "transformers", "peft"])
IDS = np.arange(16) * 5
BASES = hf.FAMILIES | {"llama": hf.LLAMA, "qwen3": hf.QWEN3}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "some_layers": ("llama", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
    "patterns_and_rslora": (
        "gemma2",
        {
            "target_modules": r".*\.(0\.self_attn\.[ko]_proj|down_proj)",
            "use_rslora": True,
            "rank_pattern": {"k_proj": 5},
            "alpha_pattern": {"down_proj": 2},
            "modules_to_save": TABLES,  # They are tied in the base, and part.
        },
    ),
    "adapted_tables": ("qwen3", {"target_modules": ["q_proj", *TABLES]}),
    "fan_in_fan_out": ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
    "latents_routers_and_experts": ("deepseek_v3", {"target_modules": "all-linear"}),
    "interleaved_experts": (
        "gpt_oss",
        {"target_modules": ["v_proj"], "target_parameters": EXPERTS},
    ),
    "renamed_experts": ("mixtral", {"target_modules": "all-linear"}),
    "one_parameter": ("granite_moe", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    "delta_nets_beside_a_vision_tower": ("qwen3_5_moe", {"target_modules": "all-linear"}),
    "fused_delta_nets": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "out_proj", "q_proj"]}),
    "head_only": ("gemma", {"target_modules": ["up_proj"], "modules_to_save": ["lm_head"]}),
}


def base_model(path):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, attn_implementation="eager", dtype=torch.float32
    )


def their_logits(model):
    return model.eval()(torch.tensor(IDS[None])).logits.detach().numpy()


def our_logits(*keys):
    with jax.set_mesh(helpers.mesh()):
        _, model, values = hf.on_one_device(*keys)
        batch = hf.trees.pack_forests([hf.chains([IDS])], len(IDS)).replace(sources=None)
        return jax.jit(lambda x: helpers.logits(model.output(x, batch)))(values)


def loaded_by_peft(base, folder, vocab_size=None):
    model = base_model(base)
    model.resize_token_embeddings(vocab_size)
    return their_logits(peft.PeftModel.from_pretrained(model, folder))


@pytest.mark.parametrize(("family", "settings"), CASES.values(), ids=CASES)
def test_there_and_back(family, settings, tmp_path):
    torch.manual_seed(0)
    base, theirs, ours = BASES[family], tmp_path / "theirs", tmp_path / "ours"
    plain = their_logits(model := base_model(base))
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=4, **settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(theirs)
    expected, restore = their_logits(model), f"lora.lora_restore_path={theirs}"
    assert np.abs(expected - plain).max() > 0.01
    np.testing.assert_allclose(our_logits(base, restore), expected, atol=1e-4)
    helpers.maxtext("export", restore, "export_format=peft", f"output_dir={ours}").succeeded()
    np.testing.assert_allclose(loaded_by_peft(base, ours), expected, atol=1e-4)


def test_a_fine_tune_with_tags_of_a_base_in_maxtext_s_conventions(tmp_path):
    """That base has a folded scale, neighbouring rotary pairs and a normalised tied head."""
    keys = "logits_via_embedding=True", "rope_type=llama3.1", "steps=1"
    start = helpers.Run(tmp_path, "start").train(*keys).items(0)
    run, rows = helpers.Run(tmp_path), [{"messages": hf.turns("é?", hf.TRACE)}]
    keys = "parallel_threads=True", "lora.enable_lora=True", "lora.lora_rank=2", "num_epoch=32"
    hf.fine_tune(run, rows, *keys, f"load_parameters_path={start}", "steps=3").succeeded()
    base = hf.export(start, tmp_path / "base", "export_dtype=float32")
    adapter = hf.export(run.items(2), tmp_path / "adapter", "export_format=peft")
    expected = our_logits(run.items(2))
    np.testing.assert_allclose(loaded_by_peft(base, adapter, 320), expected, atol=1e-4)
    for path in base, start:
        ours = our_logits(path, f"lora.lora_restore_path={adapter}")
        np.testing.assert_allclose(ours, expected, atol=1e-4)
