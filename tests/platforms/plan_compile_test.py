"""`maxtext plan` for hardware that is not here."""

import re

from tests import helpers

# Deep and narrow: the compiler's time grows with the width.
DEEP = [
    *("base_emb_dim=512", "base_mlp_dim=1024", "base_num_decoder_layers=512", "vocab_size=256"),
    *("base_num_query_heads=4", "base_num_kv_heads=4", "compile_topology=v6e-4"),
    *("max_target_length=128", "per_device_batch_size=1"),
]


def gibibytes(report, name):
    number, unit = re.search(rf"{name} +([\d.,]+) ([MG])iB", report).groups()
    return float(number.replace(",", "")) / (1024 if unit == "M" else 1)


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
