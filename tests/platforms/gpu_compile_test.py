"""The kernels, the whole sharded step and `maxtext plan`, through the H100's compiler."""

import re

import pytest

from maxtext.jobs.builders import devices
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


@pytest.mark.parametrize(("size", "settings"), compiling.LAYERS.values(), ids=compiling.LAYERS)
def test_caps_windows_and_narrow_values(size, settings, check):
    check(*compiling.passes("h100-1", size, "bfloat16", **settings), 4 if size == 256 else 3)


@pytest.mark.parametrize("api", helpers.APIS.values(), ids=helpers.APIS)
def test_the_whole_step(api, check):
    check(*compiling.step("h100-8", api))


def test_the_decoding_loop_updates_its_cache_in_place():
    keys = "head_dim=128", "dtype=bfloat16", "ici_tensor_parallelism=2", "compile_topology=h100-8"
    with helpers.job(*keys) as job:
        traced, cache_bytes = compiling.traced_decoding(job.model, job.mesh, pages=4096)
        memory = traced.lower().compile().memory_analysis()
    assert memory.alias_size_in_bytes == cache_bytes
    assert memory.temp_size_in_bytes < cache_bytes / 8


@pytest.mark.parametrize("mesh_keys", ["h100-1", "h100-8 ici_tensor_parallelism=2"])
def test_a_prefill_a_fork_and_a_step_update_the_cache_in_place(mesh_keys):
    config = helpers.config(*f"compile_topology={mesh_keys}".split())
    with devices.on_mesh(config, compile_only=True) as mesh:
        traced, cache_bytes = compiling.traced_decoder(mesh)
        sizes = traced.lower().compile().memory_analysis()
    assert sizes.alias_size_in_bytes == cache_bytes
    assert sizes.temp_size_in_bytes < cache_bytes / 32  # One layer's keys are a 16th.


def test_a_plan_divides_the_state_among_the_devices():
    keys = *helpers.TINY, "vocab_size=1048576", "base_emb_dim=512", "compile_topology=h100-8"
    report = helpers.maxtext("plan", *keys).succeeded().out
    # The embedding and the head are 2 GiB each.
    assert compiling.gibibytes(report, "weights") == pytest.approx(4 / 8, abs=0.01)
    assert compiling.gibibytes(report, "optimizer") == pytest.approx(8 / 8, abs=0.01)
    assert "it fits" in report


def test_a_plan_makes_each_host_a_slice_and_advises_sharding_across_them():
    keys = *helpers.TINY, "vocab_size=1048576", "base_emb_dim=32768", "compile_topology=h100-64"
    report = helpers.maxtext("plan", *keys).succeeded().out
    # The embedding and the head are 128 GiB each.
    assert "mesh: data=8, fsdp=8" in report
    assert compiling.gibibytes(report, "weights") == pytest.approx(256 / 8, abs=0.1)
    assert "it does not fit" in report
    assert "dcn_fsdp_parallelism=8" in report
    sharded = helpers.maxtext("plan", *keys, "dcn_fsdp_parallelism=8").succeeded().out
    assert compiling.gibibytes(sharded, "weights") == pytest.approx(256 / 64, abs=0.1)


def planned_program(folder, *keys, flags=""):
    """The step as `plan` compiles it in a new process: XLA reads its flags only once."""
    dump = f"--xla_dump_to={folder} --xla_dump_hlo_module_re=train_step {flags}"
    size = "base_emb_dim=1024", "base_mlp_dim=2048", "base_num_decoder_layers=6", "head_dim=128"
    rows = "max_target_length=1024", "dtype=bfloat16", "compile_topology=h100-8"
    arguments = "plan", *helpers.TINY, *size, *rows, *keys
    log = helpers.finish(helpers.start(*arguments, XLA_FLAGS=dump)).succeeded().log
    assert log.count("Added to XLA_FLAGS") == 1
    (program,) = folder.glob("*train_step*after_optimizations.txt")
    return program.read_text()


def hidden_collectives(program):
    """How many collectives have a matmul or a kernel between their start and their end."""
    running, hidden = {}, []
    for name, op, rest in re.findall(r"%(\S+) = .*? ([\w-]+)\((.*)", program):
        if name.startswith(("all-gather-start", "reduce-scatter-start")):
            running[name] = False
        elif name.startswith(("all-gather-done", "reduce-scatter-done")):
            hidden.append(running.pop(re.search(r"%([\w.-]+)", rest)[1]))
        elif op == "custom-call" or "gemm" in name:
            running = dict.fromkeys(running, True)
    return sum(hidden)


def test_a_plan_has_the_flags_that_overlap_collectives_unless_the_user_turns_them_off(tmp_path):
    off = [f"--xla_gpu_pipeline_{x}=off" for x in ("all_gather", "reduce_scatter", "all_reduce")]
    off += ["--xla_gpu_enable_latency_hiding_scheduler=false"]
    ours = planned_program(tmp_path / "ours")
    theirs = planned_program(tmp_path / "theirs", flags=" ".join(off))
    assert '"is_pipelined":true' in ours
    assert '"is_pipelined":true' not in theirs
    assert hidden_collectives(ours) > hidden_collectives(theirs) == 0
    # The embedding's gradient is summed by atomic adds, in any order.
    assert any("unique_indices" not in line for line in re.findall(r" scatter\(.*", ours))


def test_a_deterministic_plan_has_no_scatter_that_could_collide(tmp_path):
    program = planned_program(tmp_path, "deterministic=True")
    scatters = re.findall(r" scatter\(.*", program)
    assert scatters
    assert all("unique_indices=true" in line for line in scatters)
    assert "__triton_gemm" not in program


def test_a_plan_counts_offloaded_activations_on_the_host_and_not_on_the_device():
    size = "base_num_decoder_layers=64", "base_mlp_dim=2048", "per_device_batch_size=64"
    keys = *helpers.TINY, *size, "compile_topology=h100-1", "attention=xla", "remat_policy=custom"
    report = helpers.maxtext("plan", *keys, "mlpwi_0=offload").succeeded().out
    assert compiling.gibibytes(report, "host") == 1  # 64 layers x 2,048 tokens x 2,048 x 4 bytes.
    assert compiling.gibibytes(report, "total") < 0.75


def test_a_plan_says_that_it_leaves_out_offloading():
    keys = *helpers.TINY, "optimizer_memory_host_offload=True", "compile_topology=h100-1"
    result = helpers.maxtext("plan", *keys).succeeded()
    assert compiling.gibibytes(result.out, "host") == 0
    assert "This plan leaves out optimizer_memory_host_offload" in result.log
