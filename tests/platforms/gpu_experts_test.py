"""A mixture's kernels and collectives, as compiled for GPUs that are not here."""

import re

import jax
import pytest

from maxtext.jobs.builders import devices
from maxtext.parallel import exchange
from maxtext_kernels import grouped
from tests import helpers, programs
from tests.platforms import compiling, gpus

EXPERTS, CHOSEN, WIDTH, HIDDEN, LENGTH = 32, 2, 256, 384, 512
MIXTURE = [
    *("decoder_block=mixtral", f"num_experts={EXPERTS}", f"num_experts_per_tok={CHOSEN}"),
    *(f"base_emb_dim={WIDTH}", f"base_mlp_dim={HIDDEN}", f"max_target_length={LENGTH}"),
    *("dtype=bfloat16", "attention=xla", "base_num_decoder_layers=1"),
]


@pytest.mark.parametrize(
    ("architecture", "dtype", "instruction"),
    [
        ("sm_80", "bfloat16", "mma.sync"),
        ("sm_89", "float32", "mma.sync"),
        ("sm_90", "bfloat16", "wgmma.mma_async"),
        ("sm_100", "bfloat16", "tcgen05.mma"),
    ],
)
def test_the_kernels_fit_and_feed_tensor_cores_ahead(architecture, dtype, instruction, tmp_path):
    def both_passes(rows, matrices, sizes):
        y, backward = jax.vjp(lambda *operands: grouped.matmul(*operands, sizes), rows, matrices)
        return backward(y)

    shapes = ((8192, 2880), dtype), ((32, 2880, 1408), dtype), ((32,), "int32")
    with jax.set_mesh(mesh := gpus.mesh(architecture)):
        program = jax.jit(both_passes, in_shardings=jax.NamedSharding(mesh, jax.P()))
        lowered = program.lower(*(jax.ShapeDtypeStruct(*x) for x in shapes))
        compiled = lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"})
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 8192 * 1408 * 4
    kernels = [x for path in tmp_path.glob("*.ptx") if ".entry grouped" in (x := path.read_text())]
    assert len(kernels) == 3
    for ptx in kernels:
        assert instruction in ptx and "cp.async" in ptx
    launches = next(tmp_path.glob("*thunk_sequence.txt")).read_text()
    sizes = re.findall(r"grouped.* shared_memory: (\d+)", launches)
    assert 0 < max(map(int, sizes)) <= gpus.GPUS[architecture].shared_kib * 1024


def test_tokens_go_by_all_to_all_in_a_node_and_no_expert_is_gathered(capfd):
    keys = "compile_topology=h100-16", "ici_expert_parallelism=8", "gradient_accumulation_steps=2"
    with helpers.job(*MIXTURE, *keys) as job:
        text = job.lower(job.abstract_state()).compile().as_text()
    assert "grouped_product" in text and "grouped_outer" in text and " all-to-all" in text
    in_a_microbatch = [x for x in programs.collectives(text) if x.is_in_a_loop]
    assert not any(x.crosses(devices_in_a_node=8) for x in in_a_microbatch)
    # An asynchronous collective lists its operand beside its result, and so counts twice.
    most = 2 * exchange.SLACK * CHOSEN * LENGTH * WIDTH
    assert max(x.elements for x in in_a_microbatch) <= most < EXPERTS * WIDTH * HIDDEN
    assert "full rematerialization" not in capfd.readouterr().err


def test_decoding_on_a_mesh_moves_no_expert(capfd):
    keys = [*MIXTURE, "compile_topology=h100-8", "ici_expert_parallelism=2"]
    with devices.on_mesh(helpers.config(*keys), compile_only=True) as mesh:
        text = compiling.traced_decoding(helpers.model(*keys), mesh)[0].lower().compile().as_text()
    assert "grouped_product" in text
    assert max(x.elements for x in programs.collectives(text)) < WIDTH * HIDDEN
    assert "full rematerialization" not in capfd.readouterr().err
