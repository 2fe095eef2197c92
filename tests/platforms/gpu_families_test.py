"""The step of each family, through the H100's compiler."""

import re

import pytest

from tests import helpers
from tests.platforms import compiling

# XLA's own matmul kernels are slow to compile. gpu_compile_test.py has them.
CUBLAS = "compile_xla_flags=--xla_gpu_enable_triton_gemm=false"


@pytest.mark.parametrize("family", compiling.FAMILIES)
def test_it_compiles_with_our_kernels_and_fits(family):
    keys = *compiling.family_keys(family), "compile_topology=h100-8", CUBLAS
    result = helpers.maxtext("plan", *keys).succeeded()
    assert "it fits" in result.out
    assert re.search("attention: (gpu|triton) ", result.log)
