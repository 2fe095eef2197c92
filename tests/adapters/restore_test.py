"""lora.lora_restore_path, lora.lora_module_path and export_format=peft, without PEFT itself."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from maxtext.checkpoints.huggingface.write import Exporter
from maxtext.configs import loader, teacher
from maxtext.errors import UserError
from maxtext.jobs.builders.model import validated_model
from maxtext.jobs.setup import Setup
from maxtext.models import params, targets
from maxtext.models.config import Target
from tests import helpers, hub
from tests import huggingface as hf

BASE = safetensors.numpy.load_file(hf.LLAMA / "model.safetensors")
MODULES = "model.layers.1.self_attn.q_proj", "model.layers.0.mlp.down_proj"
LORA = "lora.enable_lora=True", "lora.lora_rank=2"


def random_adapter():
    rng, tensors = np.random.default_rng(0), {}
    for module in MODULES:
        outputs, inputs = BASE[f"{module}.weight"].shape
        for half, shape in ("A", (2, inputs)), ("B", (outputs, 2)):
            name = f"base_model.model.{module}.lora_{half}.weight"
            tensors[name] = 0.1 * rng.standard_normal(shape, np.float32)
    return tensors


def write_adapter(folder, tensors=None, **settings):
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": str(hf.LLAMA)}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
    tensors = random_adapter() | (tensors or {})
    tensors = {name: x for name, x in tensors.items() if x is not None}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def merged(*keys):
    """The model that these keys load, as transformers' tensors."""
    with jax.set_mesh(helpers.mesh()):
        setup = Setup(loader.load(keys).config)
        model = validated_model(setup.config)
        values = setup.load_parameters(model, helpers.mesh())
        return dict(Exporter(model, setup.config).tensors(values))


def assert_is_adapted(tensors, scale=3):
    expected, adapter = dict(BASE), random_adapter()
    for module in MODULES:
        a, b = (adapter[f"base_model.model.{module}.lora_{half}.weight"] for half in "AB")
        expected[f"{module}.weight"] = BASE[f"{module}.weight"] + scale * b @ a
    for name, x in expected.items():
        np.testing.assert_allclose(tensors[name], x, atol=1e-6, err_msg=name)


def refusal(*keys):
    with pytest.raises(UserError) as caught:
        merged(*keys)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "keys", "scale"),
    [({}, [], 3), ({"use_rslora": True, "new_variant": None}, ["scan_layers=False"], 6 / 2**0.5)],
)
def test_an_adapter_brings_its_keys_and_its_base(settings, keys, scale, tmp_path):
    folder = write_adapter(tmp_path / "adapter", **settings)
    assert_is_adapted(merged(f"lora.lora_restore_path={folder}", *keys), scale)


def test_an_adapter_on_the_hub(tmp_path, monkeypatch):
    with hub.in_this_process(write_adapter(tmp_path / "adapter"), tmp_path / "cache", monkeypatch):
        assert_is_adapted(merged("lora.lora_restore_path=someone/adapter"))


def test_a_teacher_and_a_student_have_their_own_adapters(tmp_path):
    theirs, ours = write_adapter(tmp_path / "a"), write_adapter(tmp_path / "b", lora_alpha=2)
    keys = f"teacher_overrides.lora.lora_restore_path={theirs}", f"lora.lora_restore_path={ours}"
    student = Setup(loader.load(keys, beneath=teacher.BASE_FILE).config)
    setups = student, Setup(teacher.teacher_config(student.config))
    assert [own.adapter.name for own in setups] == [str(ours), str(theirs)]
    assert [getattr(own.config, "lora.lora_alpha") for own in setups] == [2, 6]


Q = f"base_model.model.{MODULES[0]}"
ONES = np.ones((2, 7), np.float32)


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"bias": "all"}, {}, "bias='all'"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa"),
        ({"task_type": "SEQ_CLS"}, {}, "task_type"),
        ({"new_variant": {"on": 1}}, {}, "new_variant"),
        ({"r": "2"}, {}, "r='2' must be a whole number"),
        ({"r": 4}, {}, "r=4"),
        ({"rank_pattern": {"(": 2}}, {}, "not a regular expression"),
        ({"base_model_name_or_path": None}, {}, "records no base"),
        ({"base_model_name_or_path": "/gone"}, {}, "'/gone', where there is no model"),
        ({}, {f"{Q}.lora_A.weight": ONES}, "another base: its model.layers.1.self_attn.q_proj"),
        ({}, {f"{Q.replace('.1.', '.9.')}.lora_A.weight": ONES}, "another base: it adapts"),
        ({}, {f"{Q}.lora_B.weight": None}, "lacks model.layers.1.self_attn.q_proj.lora_B"),
        ({}, {"base_model.model.model.norm.weight": ONES}, "holds 'model.norm.weight'"),
        ({}, {name: np.nan * x for name, x in random_adapter().items()}, "NaN"),
    ],
)
def test_an_adapter_that_is_refused(settings, tensors, cause, tmp_path):
    folder = write_adapter(tmp_path / "adapter", tensors, **settings)
    assert cause in refusal(f"lora.lora_restore_path={folder}")


def test_what_is_no_adapter_or_does_not_fit_one(tmp_path):
    restore = f"lora.lora_restore_path={write_adapter(tmp_path / 'adapter')}"
    assert "lora.lora_rank=2" in refusal(restore, "lora.lora_rank=4")
    assert "does not fit the adapter" in refusal(restore, "lora.lora_module_path=.*/key")
    assert "is an adapter" in refusal(f"load_parameters_path={tmp_path}/adapter")
    assert "whole model" in refusal(f"lora.lora_restore_path={hf.LLAMA}")
    assert "there is no adapter" in refusal(f"lora.lora_restore_path={tmp_path}/nothing")
    theirs = hf.ROOT.with_name("distilled") / "model_params"
    assert "checkpoint of MaxText's" in refusal(f"lora.lora_restore_path={theirs}")
    (tmp_path / "adapter/adapter_model.safetensors").rename(tmp_path / "adapter/adapter_model.bin")
    assert "adapter_model.bin can run code" in refusal(restore)


def other_base(folder):
    def change(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1.1

    return f"load_parameters_path={hf.with_tensors(hf.LLAMA, folder, change)}"


def test_a_base_with_another_name(tmp_path, caplog):
    local = f"lora.lora_restore_path={write_adapter(tmp_path / 'a')}"
    copy = f"load_parameters_path={hf.changed(hf.LLAMA, tmp_path / 'copy')}"
    assert "other weights" in refusal(local, other_base(tmp_path / "other"))
    assert_is_adapted(merged(local, copy))
    assert "was trained on" not in caplog.text
    named = write_adapter(tmp_path / "b", base_model_name_or_path="someone/model")
    assert_is_adapted(merged(f"lora.lora_restore_path={named}", copy))
    assert "was trained on 'someone/model'" in caplog.text


@pytest.mark.parametrize("scanned", [True, False])
def test_the_spellings_of_a_module_path(scanned):
    def chosen(pattern):
        with jax.set_mesh(helpers.mesh()):
            keys = f"lora.lora_module_path={pattern}", f"scan_layers={scanned}"
            model = helpers.model(*LORA, *keys)
            values = model.initial_params(0, helpers.mesh())
        blocks = [params.flatten(model.stacking.block_params(values, i)) for i in range(2)]
        started = {
            Target(layer, name.removesuffix("/lora_a"))
            for layer, block in enumerate(blocks)
            for name, x in block.items()
            if name.endswith("lora_a") and np.any(np.asarray(x))
        }
        assert started == targets.matching(model, targets.pattern_of(model, started))
        return started

    assert chosen("decoder/layers/mlp/wo") == {(0, "mlp/wo"), (1, "mlp/wo")}
    assert chosen("decoder/layers/1/mlp/wo|decoder/layers_0/.*/key") == {
        (1, "mlp/wo"),
        (0, "self_attention/key"),
    }
    with pytest.raises(UserError, match="matches no matrix"):
        chosen("query")


@pytest.mark.slow
def test_training_goes_on_with_only_the_targets_and_travels_back(tmp_path):
    """It is QLoRA too, and is resumed when its first adapter has gone."""
    rows = hf.write_rows(
        tmp_path / "rows.jsonl", [{"tokens": list(range(i, i + 16))} for i in range(32)]
    )
    first = write_adapter(tmp_path / "first")
    keys = [
        *(f"lora.lora_restore_path={first}", f"train_files={rows}", "lora.lora_weight_qtype=nf4"),
        *(f"base_output_directory={tmp_path}", "max_target_length=16", "per_device_batch_size=1"),
        *("learning_rate=0.01", "learning_rate_schedule_steps=4", "sharding_tolerance=1"),
    ]
    for name, steps in ("whole", 4), ("broken", 2):
        helpers.maxtext("sft", *keys, f"run_name={name}", f"steps={steps}").succeeded()
    shutil.rmtree(first)
    helpers.maxtext("sft", *keys, "run_name=broken", "steps=4").succeeded()
    whole, broken = (merged(f"lora.lora_restore_path={tmp_path}/{x}") for x in ("whole", "broken"))
    np.testing.assert_equal(whole, broken)

    run, out = f"lora.lora_restore_path={tmp_path}/whole", tmp_path / "out"
    helpers.maxtext("export", run, "export_format=peft", f"output_dir={out}").succeeded()
    nf4 = merged(f"lora.lora_restore_path={out}", "lora.lora_weight_qtype=nf4")
    np.testing.assert_equal(nf4, whole)
    in_floats = merged(run, f"load_parameters_path={hf.LLAMA}", "lora.lora_weight_qtype=null")
    changed = [name for name, x in BASE.items() if not np.array_equal(x, in_floats[name])]
    assert sorted(changed) == sorted(f"{module}.weight" for module in MODULES)
    trained = safetensors.numpy.load_file(out / "adapter_model.safetensors")
    assert all(not np.allclose(trained[name], x) for name, x in random_adapter().items())
    assert "other weights" in refusal(run, other_base(tmp_path / "other"))
    assert "another base: it has" in refusal(run, f"load_parameters_path={hf.QWEN3}")


def test_only_an_adapter_is_exported_for_peft(tmp_path):
    def export(*keys):
        return helpers.maxtext("export", "export_format=peft", f"output_dir={tmp_path}/out", *keys)

    assert "has none" in export(f"load_parameters_path={hf.LLAMA}").refusal()
    restore = f"lora.lora_restore_path={write_adapter(tmp_path / 'adapter')}"
    assert "cannot hold rope_max_timescale=77" in export(restore, "rope_max_timescale=77").refusal()
    export(restore).succeeded()
    written = safetensors.numpy.load_file(tmp_path / "out/adapter_model.safetensors")
    np.testing.assert_equal(written, random_adapter())
