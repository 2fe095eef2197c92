"""Which backends this run tests. MAXTEXT_TEST_PLATFORM is cpu, where Pallas is interpreted, or
gpu or tpu, for real devices."""

import os

import jax
import pytest

PLATFORM = os.environ["MAXTEXT_TEST_PLATFORM"]
BACKENDS = {"cpu": ["gpu", "tpu", "xla"], "gpu": ["gpu", "xla"], "tpu": ["tpu", "xla"]}[PLATFORM]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
assert jax.default_backend() == PLATFORM, f"JAX finds no {PLATFORM}"
