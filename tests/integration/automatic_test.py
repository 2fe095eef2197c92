"""What `auto` means for dtype and remat_policy, and that a run keeps what it began with."""

import jax
import pytest

from maxtext.configs import loader
from maxtext.jobs.builders import automatic
from maxtext.jobs.builders.model import model_config
from maxtext.jobs.definition import make_loader
from maxtext.runtime import hardware
from maxtext_kernels import cpu
from tests import helpers


def abstract_mesh(kind, devices=1):
    device = jax.sharding.AbstractDevice(kind, None, "cpu" if kind == "cpu" else "gpu")
    mesh = jax.sharding.AbstractMesh((devices,), ("data",), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def test_both_keys_default_to_auto():
    assert (loader.defaults().dtype, loader.defaults().remat_policy) == ("auto", "auto")


@pytest.mark.parametrize(
    "kind, devices, has_bfloat16, training, inference",
    [
        ("cpu", 1, False, "float32", "float32"),
        ("cpu", 1, True, "bfloat16", "float32"),
        ("cpu", 2, True, "float32", "float32"),
        ("NVIDIA H100", 1, False, "bfloat16", "bfloat16"),
    ],
)
def test_the_dtype_follows_the_machine(
    kind, devices, has_bfloat16, training, inference, monkeypatch
):
    monkeypatch.setattr(cpu, "MULTIPLIES_BFLOAT16", has_bfloat16)
    config = helpers.config("dtype=auto")
    with abstract_mesh(kind, devices):
        assert automatic.with_dtype(config, {}).dtype == training
        assert model_config(config).dtype == inference
        assert automatic.with_dtype(helpers.config("dtype=float32"), {}).dtype == "float32"


def test_a_resumed_teacher_keeps_its_own_dtype():
    config = helpers.config().model_copy(update={"teacher_overrides": {"dtype": "auto"}})
    recorded = {"dtype": "float32", "teacher_overrides": {"dtype": "bfloat16"}}
    with abstract_mesh("cpu", 2):
        assert automatic.with_dtype(config, recorded).teacher_overrides == {"dtype": "bfloat16"}
        assert automatic.with_dtype(config, {}).teacher_overrides == {}


@pytest.mark.parametrize(
    "gib, keys, policy",
    [
        (8, [], "minimal"),
        (4, [], "full"),
        (4, ["lora.enable_lora=True", "lora.lora_rank=16"], "minimal"),
        (8, ["per_device_batch_size=8"], "full"),
        (8, ["attention=dot_product"], "full"),
        (0, [], "full"),
        (4, ["remat_policy=none"], "none"),
    ],
)
def test_the_remat_policy_follows_the_memory(gib, keys, policy, monkeypatch):
    """The model has the sizes of SmolLM2-135M."""
    monkeypatch.setattr(hardware, "memory_limit", lambda _: gib * hardware.GIB or None)
    config = helpers.config(
        *("base_emb_dim=576", "base_mlp_dim=1536", "base_num_decoder_layers=30", "head_dim=64"),
        *("base_num_query_heads=9", "base_num_kv_heads=3", "vocab_size=49152"),
        *("logits_via_embedding=True", "max_target_length=512", "per_device_batch_size=2", *keys),
    )
    with jax.set_mesh(mesh := helpers.mesh()):
        loader = make_loader(
            config, helpers.Rows([], None), int(config.per_device_batch_size), mesh
        )
        assert automatic.with_remat_policy(config, loader, [], {}).remat_policy == policy


def test_a_container_has_less_memory_than_its_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CONTAINER_LIMITS", [limit := tmp_path / "memory.max"])
    whole = hardware.host_memory()
    limit.write_text("max\n")
    assert hardware.host_memory() == whole
    limit.write_text("1000000\n")
    assert hardware.host_memory() == 1_000_000


@pytest.mark.slow
def test_a_run_with_the_old_defaults_resumes_exactly(tmp_path):
    old = "dtype=bfloat16", "remat_policy=full", "learning_rate_schedule_steps=4"
    unbroken = helpers.Run(tmp_path, "unbroken").train(*old)
    run = helpers.Run(tmp_path).train(*old, "steps=2")
    run.train("dtype=auto", old[-1])
    assert "Chose dtype=bfloat16, as the run has used it so far" in run.log
    assert "Chose remat_policy=full, as the run has used it so far" in run.log
    assert run.values() == unbroken.values()
    state = f"load_full_state_path={run.items(1)}"
    other = helpers.Run(tmp_path, "other").train("dtype=auto", *old[1:], state)
    assert other.values() == unbroken.values()[2:]


def test_a_new_run_says_and_records_what_it_chose(tmp_path):
    run = helpers.Run(tmp_path).train("dtype=auto", "steps=2")
    assert "Chose dtype=float32, as bfloat16 would be no faster here" in run.log
    assert "Chose remat_policy=minimal, as it computes no matmul twice" in run.log
    run.train("dtype=float32", "remat_policy=minimal")
    assert "dtype was" not in run.log and "remat_policy was" not in run.log
