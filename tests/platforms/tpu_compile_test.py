"""The kernels, the whole sharded step and `maxtext plan`, through the TPU's compiler."""

import pytest

from tests import helpers
from tests.platforms import compiling
from tests.platforms.compiling import gibibytes

# Deep and narrow: the compiler's time grows with the width.
DEEP = [
    *("base_emb_dim=512", "base_mlp_dim=1024", "base_num_decoder_layers=512", "vocab_size=256"),
    *("base_num_query_heads=4", "base_num_kv_heads=4", "compile_topology=v6e-4"),
    *("max_target_length=128", "per_device_batch_size=1"),
]


@pytest.mark.parametrize(
    ("topology", "size", "dtype"),
    [("v6e-8", 256, "float32"), ("v5e-8", 80, "bfloat16"), ("v5p-8", 128, "bfloat16")],
)
def test_both_passes(topology, size, dtype):
    assert compiling.passes(topology, size, dtype)[1].count('"tpu_custom_call"') == 3


def test_the_largest_tiles_fit_in_the_vmem_that_they_ask_for():
    assert compiling.passes("v6e-8", 256, "float32", 4096)[1].count('"tpu_custom_call"') == 3


@pytest.mark.parametrize("api", helpers.APIS.values(), ids=helpers.APIS)
def test_the_whole_step(api):
    # Counted after compiling: JAX leaves remat's unused copy of the forward kernel to XLA.
    assert compiling.step("v6e-8", api)[1].count('"tpu_custom_call"') == 3


def test_host_offload_frees_device_memory():
    plain, offloaded = (
        helpers.maxtext("plan", *DEEP, f"optimizer_memory_host_offload={x}").succeeded().out
        for x in (False, True)
    )
    moments = gibibytes(plain, "optimizer")
    assert moments == gibibytes(offloaded, "host") > 2
    assert gibibytes(offloaded, "total") < gibibytes(plain, "total") - moments / 2
    assert "it fits" in plain
    assert "all-gather" in plain


def test_a_step_that_the_compiler_refuses_gets_advice():
    too_much = "per_device_batch_size=64", "remat_policy=minimal"
    report = helpers.maxtext("plan", *DEEP, *too_much).succeeded().out
    assert "of 31.25 GiB: it does not fit" in report
    assert gibibytes(report, "total") > 31.25
    assert "remat_policy=full\n  per_device_batch_size=32 gradient_accumulation_steps=2" in report
