"""The kernels and the whole sharded step, through the real compilers, with no device."""

import re

import jax
import pytest

from maxtext.parallel import hardware
from maxtext.trainers import devices
from maxtext.trainers.pre_train.train import make_job
from maxtext_kernels import attention
from tests import helpers

LENGTH = 1100  # No other dimension is near it, and no tile divides it.


@pytest.fixture(autouse=True)
def report_registers(monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")


def check(lowered, platform, capfd):
    text = lowered.compile().as_text()
    if platform == "gpu":  # XLA may peel a loop's first turn off, with its kernel.
        assert lowered.as_text().count("@mosaic_gpu") == 3
    else:  # JAX leaves remat's unused copy of the forward kernel for XLA to remove.
        assert text.count('"tpu_custom_call"') == 3
    for shape in set(re.findall(r"\[([\d,]+)\]", text)):
        long = [n for n in map(int, filter(None, shape.split(","))) if n >= LENGTH]
        assert len(long) < 2, shape
    if platform == "gpu":
        spills = re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))
        assert len(spills) >= 3
        assert set(spills) == {"0"}


@pytest.mark.parametrize(
    ("topology", "size", "dtype"),
    [
        ("h100-1", 64, "bfloat16"),
        ("h100-1", 128, "bfloat16"),
        ("v6e-8", 256, "float32"),
        ("v5e-8", 80, "bfloat16"),
        ("v5p-8", 128, "bfloat16"),
    ],
)
def test_both_passes(topology, size, dtype, capfd):
    device = hardware.absent_devices(topology, 1)[0]
    like_q, like_k = (jax.ShapeDtypeStruct((2, LENGTH, heads, size), dtype) for heads in (8, 2))

    def both_passes(q, k, v, mask, offset):
        out, backward = jax.vjp(lambda *qkv: attention(*qkv, mask, offset=offset), q, k, v)
        return backward(out)

    masking = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((2, LENGTH), (2,)))
    with jax.set_mesh(jax.sharding.Mesh([device], "one")):
        lowered = jax.jit(both_passes, in_shardings=jax.P()).lower(like_q, like_k, like_k, *masking)
    check(lowered, device.platform, capfd)


@pytest.mark.parametrize("api", helpers.APIS.values(), ids=helpers.APIS)
@pytest.mark.parametrize("topology", ["v6e-8", "h100-8"])
def test_the_whole_step(topology, api, capfd):
    config = helpers.config(
        *(*api, f"compile_topology={topology}", "ici_tensor_parallelism=2", "dtype=bfloat16"),
        *("base_emb_dim=256", "head_dim=128", f"max_target_length={LENGTH}"),
        *("ici_context_parallelism=2", "gradient_accumulation_steps=2"),
    )
    with devices.on_mesh(config, may_be_absent=True) as mesh:
        job = make_job(config, mesh)
        check(job.lower(job.abstract_state()), mesh.devices.flat[0].platform, capfd)
