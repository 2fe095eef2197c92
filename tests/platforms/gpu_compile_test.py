"""The kernels, the whole sharded step and `maxtext plan`, through the H100's compiler."""

import re

import pytest

from tests import helpers
from tests.platforms import compiling


@pytest.fixture
def check(monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def has_kernels_and_no_spill(lowered, compiled, kernels=3):
        # Counted before compiling: XLA may peel a loop's first turn off, with its kernel.
        assert lowered.count("@mosaic_gpu") == kernels
        spills = re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))
        assert len(spills) >= kernels
        assert set(spills) == {"0"}

    return has_kernels_and_no_spill


@pytest.mark.parametrize(("size", "kernels"), [(64, 3), (128, 3), (256, 4)])
def test_both_passes(size, kernels, check):
    check(*compiling.passes("h100-1", size, "bfloat16"), kernels)


@pytest.mark.parametrize("api", helpers.APIS.values(), ids=helpers.APIS)
def test_the_whole_step(api, check):
    check(*compiling.step("h100-8", api))


def test_a_plan_divides_the_state_among_the_devices():
    keys = *helpers.TINY, "vocab_size=1048576", "base_emb_dim=512", "compile_topology=h100-8"
    report = helpers.maxtext("plan", *keys).succeeded().out
    # The embedding and the head are 2 GiB each.
    assert compiling.gibibytes(report, "weights") == pytest.approx(4 / 8, abs=0.01)
    assert compiling.gibibytes(report, "optimizer") == pytest.approx(8 / 8, abs=0.01)
    assert "it fits" in report


def test_a_plan_says_that_it_leaves_out_offloading():
    keys = *helpers.TINY, "optimizer_memory_host_offload=True", "compile_topology=h100-1"
    result = helpers.maxtext("plan", *keys).succeeded()
    assert compiling.gibibytes(result.out, "host") == 0
    assert "This plan leaves out optimizer_memory_host_offload" in result.log
