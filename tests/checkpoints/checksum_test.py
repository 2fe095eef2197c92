import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.checkpoints import checksum
from tests import helpers

VALUES = np.random.default_rng(0).normal(size=(8, 4, 6)).astype(np.float32)


def of(values, spec=()):
    sharding = jax.NamedSharding(helpers.mesh(fsdp=4, tensor=2), jax.P(*spec))
    return checksum.checksums({"x": jax.device_put(values, sharding)})["x"].ordered


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_an_ordered_checksum_is_the_same_on_any_mesh(dtype):
    specs = [(), ("fsdp",), (None, "fsdp", "tensor"), (("fsdp", "tensor"),)]
    assert len({of(VALUES.astype(dtype), spec) for spec in specs}) == 1


def test_an_ordered_checksum_changes_with_any_swap_or_flipped_bit():
    changed = [np.roll(VALUES, 2, axis) for axis in range(3)]
    for bit in range(32):
        changed.append(VALUES.copy())
        changed[-1].view(np.uint32)[bit % 8, 1, 2] ^= np.uint32(1 << bit)
    assert of(VALUES) not in set(map(of, changed))


def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(checksum, "is_on_cpus", lambda array: False)


def test_devices_take_the_same_checksums_and_send_no_array_to_the_host(monkeypatch):
    def placed(values, *spec, memory="device"):
        mesh = helpers.mesh(data=2, fsdp=2, tensor=2)
        return jax.device_put(values, jax.NamedSharding(mesh, jax.P(*spec), memory_kind=memory))

    every_pattern = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).reshape(256, 256)
    arrays = {
        "sharded": placed(VALUES, None, "fsdp", "tensor"),
        "offloaded": placed(VALUES, "fsdp", memory="pinned_host"),
        "NaNs and denormals": placed(every_pattern, "fsdp"),
        "step": placed(np.int32(-7)),
        "flags": placed(VALUES > 0),
    }
    expected = checksum.checksums(arrays)
    as_on_an_accelerator(monkeypatch)
    monkeypatch.delattr(checksum, "_with_numpy")
    assert checksum.checksums(arrays) == expected
    with jax.enable_x64():
        assert checksum.checksums(arrays) == expected
    program = checksum.device_sums.lower(arrays["sharded"]).compile().as_text()
    assert "all-gather" not in program


def test_a_run_saved_with_the_devices_checksums_resumes_with_numpy_s(tmp_path, monkeypatch):
    run = helpers.Run(tmp_path)
    with monkeypatch.context() as patched:
        as_on_an_accelerator(patched)
        run.train("steps=2", "learning_rate_schedule_steps=4")
    run.train()
    assert [record["step"] for record in run.records()] == [0, 1, 2, 3]
