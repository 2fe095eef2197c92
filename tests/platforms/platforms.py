"""Which backends this run tests. MAXTEXT_TEST_PLATFORM is cpu, where Pallas is interpreted, or
gpu or tpu, for real devices."""

import os

import jax
import pytest

from maxtext_kernels import limits
from maxtext_kernels.target import current_target

PLATFORM = os.environ["MAXTEXT_TEST_PLATFORM"]
_CANDIDATES = {
    "cpu": ["gpu", "triton", "tpu", "xla"],
    "gpu": ["gpu", "triton", "xla"],
    "tpu": ["tpu", "xla"],
}
# Those that this device and this JAX can run: an A100 has no `gpu`, for one.
PROBLEM = limits.Problem(1, 4096, 4096, 128, "bfloat16", is_causal=False)
BACKENDS = [x for x in _CANDIDATES[PLATFORM] if not limits.obstacle(x, PROBLEM, current_target())]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
# Every backend too, but those whose kernels are interpreted here run only with the slow tests.
slow_if_interpreted = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name != "xla" and PLATFORM == "cpu" else [])
        for name in BACKENDS
    ],
)
assert jax.default_backend() == PLATFORM, f"JAX finds no {PLATFORM}"
