"""The Triton kernels through each GPU's compiler, which refuses too much shared memory."""

import re
import subprocess
from importlib import resources

import jax
import pytest

from maxtext_kernels import attention
from tests.platforms import compiling, gpus

KERNELS = "attention_out", "attention_d_queries", "attention_d_keys"
TENSOR_CORES = {"sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma"}  # Elsewhere, mma.sync.
MAX_SPILL = 128  # Bytes of a thread's 1,020 in registers.


def compile_kernels(traced, folder):
    """Returns the PTX of each kernel, by its name."""
    options = {"xla_dump_to": str(folder), "xla_dump_emitter_re": "ptx"}
    compiling.compiled(traced.lower(), options)
    files = {path: path.read_text() for path in folder.glob("*.ptx")}
    return {
        name: next(path for path, text in files.items() if f".entry {name}" in text)
        for name in KERNELS
    }


def assembler_report(ptx):
    target = re.search(r"\.target (\w+)", ptx.read_text())[1]
    ptxas = resources.files("nvidia.cu13") / "bin" / "ptxas"
    command = [ptxas, "-v", f"-arch={target}", ptx, "-o", ptx.with_suffix(".cubin")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def shared_bytes(folder, name):
    launches = next(folder.glob("*thunk_sequence.txt")).read_text()
    return int(re.search(rf"{name}.* shared_memory: (\d+)", launches)[1])


@pytest.mark.parametrize(
    ("architecture", "size"),
    [
        *(
            (name, size)
            for name in ("sm_80", "sm_89", "sm_90", "sm_100")
            for size in (64, 128, 256)
        ),
        *[("sm_80", 192), ("sm_86", 96), ("sm_89", 192), ("sm_90", 80), ("sm_120", 128)],
    ],
)
def test_bfloat16_fits_and_takes_the_fast_instructions(architecture, size, tmp_path):
    with jax.set_mesh(mesh := gpus.mesh(architecture)):
        traced = compiling.traced_passes(mesh, size, "bfloat16", "triton")
        kernels = compile_kernels(traced, tmp_path)
    for name, path in kernels.items():
        ptx, report = path.read_text(), assembler_report(path)
        assert 0 < shared_bytes(tmp_path, name) <= gpus.GPUS[architecture].shared_kib * 1024
        assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= MAX_SPILL, name
        assert "serialized" not in report, name
        assert TENSOR_CORES.get(architecture, "mma.sync") in ptx, name
        assert not re.search(r"\b(atom|red)\.", ptx), name
        # Tiles come 16 bytes at a time, and on mma.sync one is on its way during every matmul.
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx), name
        if architecture not in TENSOR_CORES:
            assert len(re.findall(r"cp\.async\.wait_group\s+[1-9]", ptx)) == 2, name


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89"])
@pytest.mark.parametrize(("size", "settings"), compiling.LAYERS.values(), ids=compiling.LAYERS)
def test_caps_windows_and_narrow_values_fit(architecture, size, settings, tmp_path):
    with jax.set_mesh(mesh := gpus.mesh(architecture)):
        traced = compiling.traced_passes(mesh, size, "bfloat16", "triton", **settings)
        kernels = compile_kernels(traced, tmp_path)
    spills = {}
    for name, path in kernels.items():
        assert 0 < shared_bytes(tmp_path, name) <= gpus.GPUS[architecture].shared_kib * 1024
        assert ("tanh.approx" in path.read_text()) == ("soft_cap" in settings), name
        spills[name] = int(re.search(r"(\d+) bytes spill stores", assembler_report(path))[1])
    assert max(spills.values()) <= MAX_SPILL, spills


@pytest.mark.parametrize(
    ("size", "precision"), [(64, "default"), (128, "default"), (256, "default"), (64, "highest")]
)
def test_float32_fits_the_least_gpu_and_follows_the_precision(size, precision, tmp_path):
    with jax.set_mesh(mesh := gpus.mesh("sm_89")), jax.default_matmul_precision(precision):
        kernels = compile_kernels(compiling.traced_passes(mesh, size, "float32"), tmp_path)
    for path in kernels.values():
        assert (".tf32" in path.read_text()) == (precision == "default")


def test_an_array_of_2_to_the_32_elements_and_more_rows_than_a_grid_s_side(tmp_path):
    q = jax.ShapeDtypeStruct((2**16, 256, 4, 64), "bfloat16")
    mask = jax.ShapeDtypeStruct(q.shape[:2], "int32")
    with jax.set_mesh(mesh := gpus.mesh("sm_80")):
        lowered = jax.jit(attention, in_shardings=jax.NamedSharding(mesh, jax.P())).lower(
            q, q, q, mask
        )
        lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "triton"})
    launches = next(tmp_path.glob("*thunk_sequence.txt")).read_text()
    assert f"attention_out grid: [{2**16 * 2 * 4}, 1, 1]" in launches
    program = next(tmp_path.glob("*attention_out.triton-to-llvm.txt")).read_text()
    offsets = re.findall(r"addptr.*x!tt\.ptr<bf16>>, tensor<[\dx]+x(i\d+)>", program)
    assert set(offsets) == {"i64"}


def test_the_whole_step_runs_each_kernel_as_often_as_the_others():
    # Counted after compiling: JAX leaves remat's unused copy of the forward kernel to XLA.
    _, compiled = compiling.step("h100-8", ["attention=triton"])
    calls = [line for line in compiled.splitlines() if '"__gpu$xla.gpu.triton"' in line]
    counts = {sum(name in call for call in calls) for name in KERNELS}
    assert len(counts) == 1 and min(counts) > 0
