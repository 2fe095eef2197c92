"""Tests have 8 simulated CPU devices and seeded examples, and leave no files at home."""

import os
import re
import tempfile
from pathlib import Path

import hypothesis
import pytest

_home = tempfile.TemporaryDirectory()
os.environ["HOME"] = _home.name
os.environ.pop("XDG_CACHE_HOME", None)
# Naming a platform makes JAX fail where it is missing, and not fall back to the CPU.
_platform = os.environ.setdefault("MAXTEXT_TEST_PLATFORM", "cpu")
os.environ["JAX_PLATFORMS"] = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}[_platform]
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
if _platform == "cpu":
    # Tiny programs spend their time in code generation, and these make it several times as quick.
    # XLA's own passes all still run. The manual's commands, the accelerators' compilers and the
    # installed packages are tried without these flags.
    _quick = (
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
    )
    os.environ.setdefault("XLA_FLAGS", " ".join(_quick))

hypothesis.configuration.set_hypothesis_home_dir(_home.name)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Skips the tests in exhaustive.txt, unless they are asked for or a real device is tested."""
    if os.environ.get("MAXTEXT_TEST_EXHAUSTIVE") or _platform != "cpu":
        return
    lines = Path(__file__).with_name("exhaustive.txt").read_text().splitlines()
    patterns = [re.compile(line) for line in lines if line and not line.startswith("#")]
    for item in items:
        if any(pattern.search(item.nodeid) for pattern in patterns):
            item.add_marker(pytest.mark.skip(reason="it runs with --config=exhaustive"))
