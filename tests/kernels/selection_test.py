"""What `auto` takes, and the schedule that the accelerators' kernels follow."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_kernels import attention, masks, schedule, selection, xla
from maxtext_kernels.limits import Problem
from maxtext_kernels.target import Target
from tests.kernels.forests import random_parents, visible

H100 = Target("gpu", "NVIDIA H100 80GB HBM3")


@pytest.fixture(autouse=True)
def forget_choices():
    selection.choose.cache_clear()
    selection.trial.cache_clear()


@pytest.mark.parametrize(
    ("target", "length", "size", "dtype", "backend", "warning"),
    [
        (H100, 4096, 128, "bfloat16", "gpu", ""),
        (H100, 4096, 128, "float32", "xla", "takes bfloat16, not float32"),
        (H100, 4096, 80, "bfloat16", "xla", "64 and 128, not 80"),
        (Target("gpu", "NVIDIA A100"), 4096, 128, "bfloat16", "xla", "needs a Hopper GPU"),
        (Target("tpu", "TPU v6 lite"), 4096, 80, "float32", "tpu", ""),
        (Target("tpu", "TPU v6 lite"), 2**20, 128, "bfloat16", "xla", "up to 131,072 tiles"),
        (Target("tpu", "TPU v3"), 4096, 128, "bfloat16", "xla", "v5e or later"),
        (Target("cpu", "cpu"), 4096, 257, "float32", "xla", "up to 256"),
    ],
)
def test_the_choice_and_its_reason(target, length, size, dtype, backend, warning, caplog):
    assert selection.choose(Problem(1, length, length, size, dtype, False), target) == backend
    assert warning in caplog.text
    assert bool(caplog.text) == bool(warning)


def test_an_old_jax_is_named(monkeypatch, caplog):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert selection.choose(Problem(1, 9, 9, 64, "bfloat16", False), H100) == "xla"
    assert "needs JAX 0.11.2" in caplog.text


def test_a_kernel_that_cannot_run_is_reported_and_passed_over(monkeypatch, caplog):
    """cuDNN really fails here, as there is no GPU."""
    monkeypatch.setattr(Target, "is_present", True)
    problem = Problem(1, 4096, 4096, 32, "bfloat16", True)
    assert selection.choose(problem, H100) == "xla"
    assert "the cudnn backend failed its trial" in caplog.text


def test_the_trial_tells_right_from_wrong_even_while_tracing(monkeypatch):
    verdicts = []
    jax.jit(lambda: verdicts.append(selection.trial("xla", 16, "bfloat16")))()
    assert verdicts == [""]
    right = xla.attention
    monkeypatch.setattr(
        xla, "attention", lambda *qkv, mask, **rest: right(*qkv, mask * 0 + mask.shape[1], **rest)
    )
    assert "is off by" in selection.trial("xla", 8, "bfloat16")


@pytest.mark.parametrize(
    ("backend", "message"), [("gpu", "takes bfloat16"), ("cudnn", "needs an NVIDIA GPU")]
)
def test_a_named_backend_is_never_replaced(backend, message):
    q = np.zeros((1, 8, 1, 64), np.float32)
    with pytest.raises(ValueError, match=f"the {backend} backend {message}"):
        attention(q, q, q, backend=backend)


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), turn=st.sampled_from([0, 0.02, 0.3]), offset=st.integers(0, 32))
def test_each_tile_is_of_the_kind_that_the_dense_mask_shows(seed, turn, offset):
    mask = masks.tree(random_parents(np.random.default_rng(seed), 96, turn))
    kinds = np.asarray(schedule.tile_kinds(mask[None], np.array([offset]), 64, 4, 8))[0]
    tiles = visible(mask)[offset : offset + 64].reshape(16, 4, 12, 8)
    np.testing.assert_array_equal(kinds == schedule.EMPTY, ~tiles.any((1, 3)))
    np.testing.assert_array_equal(kinds == schedule.FULL, tiles.all((1, 3)))
