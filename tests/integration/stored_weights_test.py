"""What stored weights decide for themselves, and what is found in them when they are loaded."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from maxtext.checkpoints.finite import require_finite
from maxtext.configs import loader
from maxtext.errors import UserError
from maxtext.jobs.setup import Setup
from tests import helpers
from tests import huggingface as hf

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LORA = "lora.enable_lora=True", "lora.lora_rank=8", "lora.lora_alpha=32"


def tied(folder, difference):
    """A model whose config.json ties a head that differs from the embedding in its last element."""

    def change(tensors):
        tensors[HEAD] = tensors[EMBEDDING].copy()
        tensors[HEAD][-1, -1] += difference

    return hf.with_tensors(hf.LLAMA, folder, change, tie_word_embeddings=True)


@pytest.mark.parametrize("difference", [0, 1e-6])
def test_a_stored_head_is_kept_if_it_differs_anywhere(difference, tmp_path):
    source = tied(tmp_path / "in", difference)
    out = hf.export(source, tmp_path / "out")
    stored, written = (safetensors.numpy.load_file(x / "model.safetensors") for x in (source, out))
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (not difference)
    np.testing.assert_array_equal(written[HEAD if difference else EMBEDDING], stored[HEAD])
    np.testing.assert_array_equal(written[EMBEDDING], stored[EMBEDDING])


def test_a_head_in_another_shard_is_found(tmp_path):
    shards = hf.export(hf.LLAMA, tmp_path / "shards", "export_shard_bytes=50000")
    source = hf.changed(shards, tmp_path / "in", tie_word_embeddings=True)
    expected = np.load(hf.LLAMA / "expected.npz")
    ours = hf.logits(source, hf.chains(expected["input_ids"]))
    np.testing.assert_allclose(ours, expected["logits"], atol=1e-4, rtol=0)


def test_a_student_s_own_head_does_not_untie_its_teacher(tmp_path):
    student, teacher = tied(tmp_path / "student", 1), tied(tmp_path / "teacher", 0)
    keys = f"load_parameters_path={student}", f"teacher_overrides.load_parameters_path={teacher}"
    config = Setup(loader.load(keys, beneath="post_train/distillation.yml").config).config
    assert not config.logits_via_embedding
    assert config.teacher_overrides["logits_via_embedding"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model of bytes whose last 8 tokens, the end token among them, share one row."""
    folder = tmp_path_factory.mktemp("base")
    exported = hf.export(helpers.Run(folder).train("steps=1").items(0), folder / "exported")
    end = json.loads((exported / "config.json").read_text())["eos_token_id"]

    def change(tensors):
        for name in HEAD, EMBEDDING:
            tensors[name][[end, *range(240, 247)]] = tensors[name][end]

    return hf.with_tensors(exported, folder / "base", change), exported


def fine_tune(run, *keys):
    return hf.fine_tune(run, [{"messages": hf.turns("Tide?", "High.")}] * 16, "num_epoch=60", *keys)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    run = helpers.Run(tmp_path_factory.mktemp("adapter"))
    keys = *LORA, f"load_parameters_path={base[0]}", "checkpoint_period=1"
    run.log = fine_tune(run, *keys).succeeded().log
    return run


def test_lora_warns_of_an_untrained_end_token(adapter):
    (warning,) = [line for line in adapter.log.splitlines() if "untrained" in line]
    assert "lora.train_embeddings=True" in warning


@pytest.mark.slow
def test_lora_does_not_warn_of_trained_tokens(base, tmp_path):
    result = fine_tune(helpers.Run(tmp_path), *LORA, f"load_parameters_path={base[1]}")
    assert "untrained" not in result.succeeded().log


@pytest.mark.slow
def test_with_its_embeddings_trained_the_model_ends_its_turn(base, tmp_path):
    keys = *LORA, f"load_parameters_path={base[0]}", "lora.train_embeddings=True", "steps=60"
    unbroken, resumed = helpers.Run(tmp_path, "unbroken"), helpers.Run(tmp_path)
    assert "untrained" not in fine_tune(unbroken, *keys, "checkpoint_period=30").succeeded().log
    shutil.copytree(unbroken.items(30).parent, resumed.items(30).parent)
    fine_tune(resumed, *keys).succeeded()
    assert resumed.values() == unbroken.values()[31:]
    assert resumed.values()[-1] < np.log(8) / 6 / 2  # Frozen rows leave 1 of 6 tokens a guess of 8.
    for path in resumed.items(59), hf.export(resumed.items(59), tmp_path / "out"):
        prompt = "use_chat_template=True", "prompt=Tide?", "max_new_tokens=12", "dtype=float32"
        result = helpers.maxtext("generate", f"load_parameters_path={path}", *prompt).succeeded()
        assert result.out.strip() == "High."


@pytest.mark.slow
def test_a_loaded_adapter_keeps_its_alpha(adapter, tmp_path):
    run = helpers.Run(tmp_path)
    keys = f"load_parameters_path={adapter.items(2)}", "lora.lora_alpha=8"
    assert "lora.lora_alpha=8 is not used" in fine_tune(run, *keys).succeeded().log
    np.testing.assert_allclose(run.values()[0], adapter.values()[3], rtol=1e-6)
    assert "already finished" in fine_tune(run, *keys).succeeded().log


def test_an_adapter_is_merged_with_its_own_alpha(adapter, tmp_path):
    own = hf.export(adapter.items(2), tmp_path / "own")
    other = hf.export(adapter.items(2), tmp_path / "other", "lora.lora_alpha=8")
    assert helpers.content(other) == helpers.content(own)


@pytest.mark.parametrize("key", ["lora.lora_rank=4", "lora.enable_lora=False"])
def test_an_adapter_of_another_shape_is_refused(key, adapter, tmp_path):
    result = fine_tune(helpers.Run(tmp_path), f"load_parameters_path={adapter.items(2)}", key)
    assert f"{key} does not fit the adapter" in result.refusal()


def test_a_run_cannot_change_its_alpha(base, adapter):
    result = fine_tune(adapter, *LORA, f"load_parameters_path={base[0]}", "lora.lora_alpha=8")
    assert "lora.lora_alpha was 32.0 and is 8.0" in result.refusal()


@pytest.mark.parametrize(
    ("command", "value"),
    [
        ("export load_parameters_path={0} output_dir={1}/out", np.nan),
        ("export load_parameters_path={0} output_dir={1}/out", -np.inf),
        ("generate load_parameters_path={0} prompt=a", np.nan),
        ("score load_parameters_path={0} input_file={2} output_file={1}/out", np.nan),
        ("sft load_parameters_path={0} dataset_type=files train_files={2}", np.inf),
        ("train load_parameters_path={0}", np.nan),
        ("distill teacher_overrides.load_parameters_path={0}", np.nan),
        (
            "teacher-logits teacher_overrides.load_parameters_path={0} offline_data_dir={1}/out",
            np.nan,
        ),
    ],
)
def test_weights_that_are_not_finite_are_refused(command, value, base, tmp_path):
    source = hf.with_tensors(base[0], tmp_path / "in", lambda x: np.put(x[HEAD], -1, value))
    rows = hf.write_rows(tmp_path / "rows.jsonl", [{"tokens": [1, 2, 3]}])
    name, *keys = command.format(source, tmp_path, rows).split()
    if name not in ("export", "generate", "score"):
        keys = helpers.Run(tmp_path).arguments(*keys)
    assert f"{HEAD} holds NaN or infinite values" in helpers.maxtext(name, *keys).refusal()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_that_are_not_finite_are_refused(dtype, value, tmp_path):
    def change(tensors):
        tensors[HEAD] = tensors[HEAD].astype(dtype)
        tensors[HEAD][-1, -1] = value

    with pytest.raises(UserError, match=f"{HEAD} holds NaN or infinite"):
        hf.on_weights(hf.with_tensors(hf.LLAMA, tmp_path / "in", change), lambda *_: None)


def test_any_shard_of_a_checkpoint_s_array_may_be_the_one_that_is_not_finite():
    sharding = jax.NamedSharding(helpers.mesh(fsdp=8), jax.P("fsdp"))
    fine, broken = (jax.device_put(np.float32([0] * 7 + [x]), sharding) for x in (1, np.inf))
    with pytest.raises(UserError, match="items: b/c holds NaN or infinite"):
        require_finite({"a": fine, "b": {"c": broken}}, "items")
