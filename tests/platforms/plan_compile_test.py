"""`maxtext plan` for hardware that is not here."""

import re

from tests import helpers

WIDE = [
    *("base_emb_dim=4096", "base_mlp_dim=16384", "base_num_decoder_layers=16", "head_dim=128"),
    *("max_target_length=2048", "per_device_batch_size=4", "compile_topology=v6e-8"),
]


def gibibytes(report, name):
    number, unit = re.search(rf"{name} +([\d.,]+) ([MG])iB", report).groups()
    return float(number.replace(",", "")) / (1024 if unit == "M" else 1)


def test_host_offload_frees_device_memory():
    plain, offloaded = (
        helpers.maxtext("plan", *WIDE, f"optimizer_memory_host_offload={x}").succeeded().out
        for x in (False, True)
    )
    moments = gibibytes(plain, "optimizer")
    assert moments == gibibytes(offloaded, "host") > 3
    assert gibibytes(offloaded, "total") < gibibytes(plain, "total") - moments / 2
    assert "it fits" in plain
    assert "all-gather" in plain


def test_a_step_that_the_compiler_refuses_gets_advice():
    too_much = "per_device_batch_size=64", "remat_policy=minimal"
    report = helpers.maxtext("plan", *WIDE, *too_much).succeeded().out
    assert "of 31.25 GiB: it does not fit" in report
    assert gibibytes(report, "total") > 31.25
    assert "remat_policy=full\n  per_device_batch_size=32 gradient_accumulation_steps=2" in report
