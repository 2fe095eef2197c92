"""What must show in programs that are compiled for H100s, beyond the attention kernels."""

import jax
import pytest

from maxtext.checkpoints import checksum
from maxtext.commands.doctor import attention, measure
from maxtext.commands.doctor.attention_cases import Case
from maxtext.runtime import hardware
from tests import helpers, programs

MODEL = "base_emb_dim=256", "head_dim=128", "max_target_length=256", "dtype=bfloat16"


def compiled_step(*keys):
    with helpers.job(*MODEL, *keys) as job:
        return job.lower(job.abstract_state()).compile().as_text()


def h100s(count):
    return jax.sharding.Mesh(hardware.compile_only_devices(f"h100-{count}", 1), "device")


@pytest.mark.parametrize("backend", ["gpu", "triton"])
def test_accumulated_gradients_cross_nodes_only_after_the_last_microbatch(backend):
    keys = "compile_topology=h100-16", "gradient_accumulation_steps=4", f"attention={backend}"
    found = programs.collectives(compiled_step(*keys))
    across = [x for x in found if x.crosses(devices_in_a_node=8)]
    assert across and not any(x.is_in_a_loop for x in across)
    assert any(x.is_in_a_loop for x in found)


def test_a_pipeline_sends_only_activations_between_nodes_in_its_loop():
    keys = "compile_topology=h100-16", "dcn_pipeline_parallelism=2", "base_num_decoder_layers=4"
    found = programs.collectives(compiled_step(*keys, "per_device_batch_size=1"))
    across = [x for x in found if x.crosses(devices_in_a_node=8) and x.is_in_a_loop]
    # A row each. The result of an asynchronous one lists both what it sends and what it gets.
    assert {(x.kind, x.elements) for x in across} == {("collective-permute", 2 * 256 * 256)}


def test_dilocos_inner_step_stays_within_the_nodes():
    keys = "compile_topology=h100-16", "dcn_diloco_parallelism=2", "enable_diloco=True"
    found = programs.collectives(compiled_step(*keys))
    assert found and not any(x.crosses(devices_in_a_node=8) for x in found)


def memory_with_tensors_on(place, *keys):
    size = "base_num_decoder_layers=4", "base_mlp_dim=1024", "per_device_batch_size=128"
    tensors = "decoder_layer_input", "context", "mlpwi_0", "mlpwi_1"
    custom = "remat_policy=custom", *(f"{tensor}={place}" for tensor in tensors)
    with helpers.job(*MODEL, *size, *custom, *keys) as job:
        return job.lower(job.abstract_state()).compile().memory_analysis()


def bytes_of_those_tensors(tensor_shards):
    """Each shard of `tensor` has the whole of a block's input. The log-sum-exp is float32."""
    return 4 * 128 * 256 * (2 * (tensor_shards * 256 + 4 * 128 + 2 * 1024) + 4 * 4)


def test_offloaded_tensors_leave_the_device_for_the_host(capfd):
    mesh = "compile_topology=h100-8", "ici_fsdp_transpose_parallelism=2", "ici_tensor_parallelism=2"
    kept, offloaded = (memory_with_tensors_on(place, *mesh) for place in ("device", "offload"))
    moved = bytes_of_those_tensors(tensor_shards=2)
    assert kept.host_temp_size_in_bytes == 0
    assert offloaded.host_temp_size_in_bytes == pytest.approx(moved, rel=0.05)
    assert offloaded.temp_size_in_bytes < kept.temp_size_in_bytes - moved / 3
    assert "full rematerialization" not in capfd.readouterr().err


def test_unscanned_blocks_have_all_of_their_offloaded_tensors_on_the_host_at_once():
    keys = "compile_topology=h100-1", "scan_layers=False", "enable_nnx=False", "attention=xla"
    on_host = memory_with_tensors_on("offload", *keys).host_temp_size_in_bytes
    assert on_host == pytest.approx(bytes_of_those_tensors(tensor_shards=1), rel=0.05)


def test_a_tile_of_logits_has_2048_tokens():
    program = compiled_step(
        "compile_topology=h100-1", "vocab_size=151936", "per_device_batch_size=32"
    )
    assert "f32[2048,151936]" in program
    assert "[8192,151936]" not in program


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checksum_needs_no_copy_of_its_array(dtype):
    sharding = jax.NamedSharding(h100s(8), jax.P("device"))
    weight = jax.ShapeDtypeStruct((4096, 32, 14336), dtype, sharding=sharding)
    program = checksum.device_sums.lower(weight).compile()
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 100
    assert sum(x.elements for x in programs.collectives(program.as_text())) == 2


@pytest.mark.parametrize("backend", ["gpu", "triton", "xla"])
def test_doctor_s_attention_compiles(backend, monkeypatch):
    monkeypatch.setattr(measure, "local_mesh", lambda: h100s(8))
    case = Case("tree", 8, 8192, 32, 8, 128)
    program = attention._compile(attention._ours(backend), case, "bfloat16")
    assert program.memory_analysis().temp_size_in_bytes < 2 * hardware.GIB
    assert not programs.collectives(program.as_text())
