"""What a GPU job's hosts must agree on to compile. Real processes on CPUs stand in for them."""

import subprocess
import sys

import jax
from jax._src import compiler

from maxtext.runtime import compile_cache
from tests import helpers

HOST = """
import sys, jax
from maxtext.runtime import cluster, compile_cache
with cluster.supervised():
    cluster.connect(100, 0, {}, alone=False)
    for folder in sys.argv[1:]:
        compile_cache.use(folder, "gpu")
        print("uses", jax.config.jax_compilation_cache_dir, file=sys.stderr)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.jit(abs)(1)
"""
FLAGS = """
import jax
from maxtext.errors import exit_status
from maxtext.runtime import cluster, xla_flags
def main():
    with cluster.supervised():
        cluster.connect(100, 0, {}, alone=False)
        xla_flags.require_same_everywhere(["--same"])
        xla_flags.require_same_everywhere([f"--own={jax.process_index()}"])
exit_status(main)
"""


def two_hosts(program, arguments=((), ())):
    job = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{helpers.free_port()}", "JAX_NUM_PROCESSES": 2}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", program, *arguments[rank]],
            env=helpers.environment(**job, JAX_PROCESS_ID=rank, JAX_NUM_CPU_DEVICES=1),
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    return helpers.finish_all(hosts)


def test_processes_that_added_different_flags_are_refused():
    for result in two_hosts(FLAGS):
        assert "process 1 added other compiler flags than process 0" in result.refusal()


def test_the_cache_is_used_only_if_every_process_sees_the_same_folder(tmp_path):
    shared, link = tmp_path / "shared", tmp_path / "mounted_elsewhere"
    shared.mkdir()
    link.symlink_to(shared)
    folders = [[tmp_path / "home_0", shared, shared], [tmp_path / "home_1", "", link]]
    logs = [result.succeeded().log for result in two_hosts(HOST, folders)]
    for log, last in zip(logs, [shared, link], strict=True):
        used = [line[5:] for line in log.splitlines() if line.startswith("uses ")]
        assert used == ["None", "None", str(last)]
    assert logs[0].count("The compilation cache is off") == 2
    assert {path.name.partition("-")[0] for path in shared.iterdir()} == {"jit_abs"}
    assert not list((tmp_path / "home_0").iterdir())


def test_the_cache_is_off_if_the_processes_would_look_up_different_keys(tmp_path):
    own_flag = "import os; os.environ['XLA_FLAGS'] += ' ' * int(os.environ['JAX_PROCESS_ID'])\n"
    first, _ = two_hosts(own_flag + HOST, [[tmp_path], [tmp_path]])
    assert "differ in XLA_FLAGS" in first.succeeded().log and "uses None" in first.log


def test_xla_is_not_handed_a_path_in_a_bucket(tmp_path):
    def xlas_folder(folder):
        compile_cache.use(folder, "gpu")
        options = compiler.get_compile_options(1, 1)
        return options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir

    names = "jax_compilation_cache_dir", "jax_persistent_cache_enable_xla_caches"
    before = {name: getattr(jax.config, name) for name in names}
    try:
        assert xlas_folder(str(tmp_path)).startswith(str(tmp_path))
        assert xlas_folder("gs://bucket/compiled") == ""
        assert jax.config.jax_compilation_cache_dir == "gs://bucket/compiled"
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
