"""Which backends this run tests. MAXTEXT_TEST_PLATFORM is cpu, where Pallas is interpreted, or
gpu or tpu, for real devices."""

import os

import jax
import pytest

PLATFORM = os.environ["MAXTEXT_TEST_PLATFORM"]
BACKENDS = {"cpu": ["gpu", "tpu", "xla"], "gpu": ["gpu", "xla"], "tpu": ["tpu", "xla"]}[PLATFORM]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
# Every backend too, but those whose kernels are interpreted here run only with the slow tests.
slow_if_interpreted = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(name, marks=[pytest.mark.slow] if name not in ("xla", PLATFORM) else [])
        for name in BACKENDS
    ],
)
assert jax.default_backend() == PLATFORM, f"JAX finds no {PLATFORM}"
