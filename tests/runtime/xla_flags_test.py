"""The flags that are added. tests/platforms shows their effect on the program for H100s."""

import os

import jax
import pytest

from maxtext import _compat
from maxtext.errors import UserError
from maxtext.runtime import accelerators, hardware, xla_flags
from tests.runtime import machines

HIDING = "--xla_gpu_enable_latency_hiding_scheduler"
# libtpu's flags are Abseil's, which names each unknown one in this way, and exits.
LIBTPU = """
import os, sys
if "--xla_tpu_scoped_vmem_limit_kib" in os.environ["LIBTPU_INIT_ARGS"]:
    sys.exit("ERROR: Unknown command line flag 'xla_tpu_scoped_vmem_limit_kib'. "
             "Did you mean: xla_enable_async_all_gather ?")
"""


@pytest.fixture(autouse=True)
def gpu_machine(tmp_path, monkeypatch):
    """One where JAX has not started. In place of the plugin, only jaxlib's XLA reads the flags."""
    machines.set_variables(monkeypatch, {"XLA_FLAGS": "", "LIBTPU_INIT_ARGS": ""})
    monkeypatch.setattr(accelerators, "_ROOT", machines.make(tmp_path))
    monkeypatch.setattr(hardware, "has_compiler", lambda family: True)
    monkeypatch.setattr(_compat, "has_started_backend", lambda: False)
    parse = "from jaxlib import xla_client; xla_client.CompileOptions()"
    monkeypatch.setattr(xla_flags, "_TRIAL", ("-c", parse))
    jax.devices()
    named = jax.config.jax_platforms
    jax.config.update("jax_platforms", "")
    yield
    jax.config.update("jax_platforms", named)


def test_a_gpu_gets_each_setting_once():
    added = xla_flags.set_defaults()
    assert os.environ["XLA_FLAGS"].split() == added
    assert f"{HIDING}=true" in added
    assert len(added) == len(xla_flags._GPU_OVERLAP)
    assert xla_flags.set_defaults() == []


@pytest.mark.parametrize("reason", ["asked for", "no GPU is left"])
def test_a_cpu_gets_none(reason, monkeypatch):
    if reason == "asked for":
        jax.config.update("jax_platforms", "cpu")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (xla_flags.set_defaults(deterministic=True), os.environ["XLA_FLAGS"]) == ([], "")


@pytest.mark.parametrize("in_file", [False, True])
def test_the_users_flags_win_in_any_spelling(in_file, tmp_path, monkeypatch):
    own = f"{HIDING}=false --xla_gpu_enable_pipelined_all_gather=false"
    (tmp_path / "flags").write_text(own)
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags") if in_file else own)
    added = " ".join(xla_flags.set_defaults())
    assert os.environ["XLA_FLAGS"] == f"{added} {own}"
    assert not any(
        name in added for name in (HIDING, "pipeline_all_gather", "pipelined_all_gather")
    )


def test_an_unknown_flag_is_left_out_or_spelled_the_older_way(monkeypatch):
    settings = [["--xla_gone=1"], ["--xla_to_come=on", f"{HIDING}=true"]]
    monkeypatch.setattr(xla_flags, "_GPU_OVERLAP", settings)
    assert xla_flags.set_defaults() == [f"{HIDING}=true"]


def test_a_trial_that_fails_otherwise_adds_nothing_and_says_so(monkeypatch):
    warnings = []
    monkeypatch.setattr(xla_flags.log, "warning", lambda *parts: warnings.append(parts[-1]))
    monkeypatch.setattr(xla_flags, "_TRIAL", ("-c", "raise SystemExit('not on this chip')"))
    assert (xla_flags.set_defaults(), warnings) == ([], ["not on this chip"])
    with pytest.raises(UserError, match="which the installed XLA did not take"):
        xla_flags.set_defaults(deterministic=True)


def test_a_flag_against_determinism_is_refused(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops")
    assert "--xla_gpu_autotune_level=0" in xla_flags.set_defaults(deterministic=True)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")
    with pytest.raises(UserError, match="autotune_level=0, but XLA_FLAGS gives it 4"):
        xla_flags.set_defaults(deterministic=True)


def test_a_tpu_gets_those_of_its_kind_that_libtpu_knows(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", own := "--noxla_tpu_overlap_compute_collective_tc")
    monkeypatch.setattr(_compat, "tpu_chips", lambda: (4, "v6e"))
    monkeypatch.setattr(xla_flags, "_TRIAL", ("-c", LIBTPU))
    added = xla_flags.set_defaults()
    assert set(xla_flags._TPU_OVERLAP["v6e"]) - set(added) == {
        "--xla_tpu_scoped_vmem_limit_kib=98304",
        "--xla_tpu_overlap_compute_collective_tc=true",
    }
    assert (os.environ["LIBTPU_INIT_ARGS"].split(), os.environ["XLA_FLAGS"]) == ([*added, own], "")
