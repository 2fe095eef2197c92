"""What `auto` takes, and the schedule that the accelerators' kernels follow."""

import dataclasses
import functools
import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext_kernels import attention, dispatch, masks, reference, schedule, selection, xla
from maxtext_kernels.limits import Problem
from maxtext_kernels.operands import Masking, Options
from maxtext_kernels.target import Target
from tests.kernels.forests import random_parents, visible

H100 = Target("gpu", "NVIDIA H100 80GB HBM3")
OTHER_GPUS = "NVIDIA A100-SXM4-40GB", "NVIDIA L4", "NVIDIA GeForce RTX 4090", "NVIDIA B200"
UNFIT_GPUS = "Tesla T4", "Tesla V100-SXM2-16GB", "AMD Instinct MI300X"


@pytest.fixture(autouse=True)
def forget_choices():
    selection.choose.cache_clear()
    selection.trial.cache_clear()
    yield  # Other files must not inherit the verdicts on a pretended machine.
    selection.choose.cache_clear()
    selection.trial.cache_clear()


@pytest.mark.parametrize(
    ("target", "length", "size", "dtype", "backend", "warning"),
    [
        (H100, 4096, 128, "bfloat16", "gpu", ""),
        (H100, 4096, 128, "float32", "triton", "takes bfloat16, not float32"),
        (H100, 4096, 80, "bfloat16", "triton", "not 80"),
        *((Target("gpu", name), 4096, 256, "bfloat16", "triton", "") for name in OTHER_GPUS),
        (Target("gpu", "NVIDIA A100"), 4096, 257, "bfloat16", "xla", "up to 256"),
        *(
            (Target("gpu", name), 4096, 128, "bfloat16", "xla", "8.0 or more")
            for name in UNFIT_GPUS
        ),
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


@pytest.mark.parametrize(
    ("size", "settings", "backend"),
    [
        (128, {}, "cudnn"),
        (128, {"has_cap": True}, "gpu"),
        (128, {"has_depths": True}, "gpu"),
        (128, {"value_size": 64}, "gpu"),
        (192, {"value_size": 128}, "gpu"),
        (192, {}, "triton"),
    ],
)
def test_the_choice_for_caps_windows_and_narrow_values(size, settings, backend, monkeypatch):
    monkeypatch.setattr(Target, "is_present", True)
    monkeypatch.setattr(selection, "_greatest_error", lambda *_: 0.0)
    problem = Problem(1, 4096, 4096, size, "bfloat16", True, **settings)
    assert selection.choose(problem, H100) == backend


def test_an_old_jax_is_named(monkeypatch, caplog):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert selection.choose(Problem(1, 9, 9, 64, "bfloat16", False), H100) == "triton"
    assert "needs JAX 0.11.2" in caplog.text


def test_a_jax_without_triton_is_named(monkeypatch, caplog):
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 2))
    assert selection.choose(Problem(1, 9, 9, 64, "bfloat16", False), Target("gpu", "L4")) == "xla"
    assert "pip install 'jax<0.12.2'" in caplog.text


@pytest.mark.parametrize(
    ("name", "reported", "backend"),
    [
        ("NVIDIA Graphics Device", "9.0", "gpu"),
        ("NVIDIA RTX A6000", "8.6", "triton"),
        ("NVIDIA GB10", "12.1", "triton"),
        ("NVIDIA T400", "7.5", "xla"),
        ("AMD Instinct MI300X", "gfx942", "xla"),
    ],
)
def test_a_gpu_that_is_present_is_asked_for_its_capability(name, reported, backend, monkeypatch):
    device = types.SimpleNamespace(device_kind=name, compute_capability=reported)
    monkeypatch.setattr(jax, "devices", lambda: [device])
    monkeypatch.setattr(selection, "_greatest_error", lambda *_: 0.0)
    assert selection.choose(Problem(1, 9, 9, 64, "bfloat16", False), Target("gpu", name)) == backend


def test_triton_follows_a_hopper_kernel_that_fails_its_trial(monkeypatch, caplog):
    """Triton's trial is real, and interpreted."""
    monkeypatch.setattr(Target, "is_present", True)
    monkeypatch.setattr("maxtext_kernels.gpu.attention", ignoring_the_mask)
    assert selection.choose(Problem(1, 9, 9, 64, "bfloat16", False), H100) == "triton"
    assert "the gpu backend is off by" in caplog.text


HANGING_TRIAL = """
import threading
from maxtext_kernels import selection, trials
trials._SECONDS = 0.1
selection.load = lambda name: threading.Event().wait()
selection.trial("gpu", 64, "bfloat16")
"""


def test_a_trial_that_hangs_ends_the_process_with_advice():
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", HANGING_TRIAL]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert re.search(
        "the gpu attention backend .* attention=triton .*maxtext doctor", result.stderr
    )


def test_a_kernel_that_cannot_run_is_reported_and_passed_over(monkeypatch, caplog):
    """cuDNN really fails here, as there is no GPU."""
    monkeypatch.setattr(Target, "is_present", True)
    problem = Problem(1, 4096, 4096, 32, "bfloat16", True)
    assert selection.choose(problem, H100) == "triton"
    assert "the cudnn backend failed its trial" in caplog.text


def test_the_trial_passes_a_right_backend_even_while_tracing():
    verdicts = []
    jax.jit(lambda: verdicts.append(selection.trial("xla", 16, "bfloat16")))()
    assert verdicts == [""]


def ignoring_the_mask(q, k, v, masking, options):
    masking = dataclasses.replace(masking, ends=masks.causal(*masking.ends.shape))
    return reference.attention(q, k, v, masking, options)


def in_base_2(q, k, v, masking, options):
    out, logsumexp = reference.attention(q, k, v, masking, options)
    return out, logsumexp / np.log(2)


@pytest.mark.parametrize("wrong", [ignoring_the_mask, in_base_2])
def test_the_trial_fails_a_wrong_backend(wrong, monkeypatch):
    monkeypatch.setattr(xla, "attention", wrong)
    assert "is off by" in selection.trial("xla", 8, "bfloat16")


def ignoring_the_cap(q, k, v, masking, options):
    return reference.attention(q, k, v, masking, dataclasses.replace(options, soft_cap=0))


def ignoring_the_depths(q, k, v, masking, options):
    return reference.attention(q, k, v, dataclasses.replace(masking, depths=None), options)


@pytest.mark.parametrize("backend", [reference.attention, ignoring_the_cap, ignoring_the_depths])
def test_the_trial_has_the_problem_s_cap_and_window(backend, monkeypatch):
    monkeypatch.setattr(xla, "attention", backend)
    verdict = selection.trial("xla", 8, "bfloat16", value_size=4, has_cap=True, has_depths=True)
    assert verdict == "" if backend is reference.attention else "is off by" in verdict


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Pretends to be an A100, whose next backend is triton. JAX's attention stands in for cuDNN.

    Returns the lengths that cuDNN is called with.
    """
    calls, real = [], jax.nn.dot_product_attention

    def stand_in(q, k, v, *, implementation, **keywords):
        assert implementation == "cudnn"
        calls.append(q.shape[1])
        return real(q, k, v, implementation="xla", **keywords)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(dispatch, "current_target", lambda: Target("gpu", "NVIDIA A100"))
    monkeypatch.setattr(Target, "is_present", True)
    return calls


LENGTH = 24
CAUSAL = masks.causal(1, LENGTH)
PACKED = np.int32([[10] * 10 + [LENGTH] * 14])
NOT_FOR_CUDNN = {
    "packed": (LENGTH, Masking(PACKED)),
    "fewer queries": (2, Masking(CAUSAL, is_causal=True)),
}


def check(backend, queries, masking, return_logsumexp=False):
    """Compares the results and the gradients in bfloat16 with the reference's in float32."""
    rng = np.random.default_rng(0)
    shapes = (1, queries, 4, 16), (1, LENGTH, 2, 16), (1, LENGTH, 2, 16)
    arrays = [rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]

    def results(backend, dtype):
        def loss(*qkv):
            outputs = dispatch.attend(*qkv, masking, Options(0.2), backend, return_logsumexp)
            return sum(x.astype(jnp.float32).sum() for x in jax.tree.leaves(outputs)), outputs

        program = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))
        return jax.tree.leaves(program(*(x.astype(dtype) for x in arrays)))

    ours, expected = results(backend, jnp.bfloat16), results("reference", np.float32)
    assert [x.dtype for x in ours] == [jnp.bfloat16] * 4 + [np.float32] * return_logsumexp
    for x, y in zip(ours, expected, strict=True):
        tolerance = 2e-5 if x.dtype == np.float32 else 2**-6
        np.testing.assert_allclose(np.float32(x), y, atol=tolerance * np.abs(y).max(), rtol=0)


def test_a_causal_batch_takes_cudnn_after_its_trial(cudnn_calls):
    check("auto", LENGTH, Masking(CAUSAL, is_causal=True))
    assert cudnn_calls == [1100, LENGTH]


def trace(**keywords):
    q = jax.ShapeDtypeStruct((1, LENGTH, 1, 16), jnp.bfloat16)
    jax.eval_shape(functools.partial(attention, **keywords), q, q, q)


def test_cudnn_may_be_named_only_with_no_mask_and_no_offset(cudnn_calls):
    trace(backend="cudnn")
    for keywords in ({"mask": PACKED}, {"offset": 0}):
        with pytest.raises(ValueError, match="takes only plain causal rows"):
            trace(backend="cudnn", **keywords)
        trace(backend="auto", **keywords)
    assert cudnn_calls == [LENGTH]


@pytest.mark.parametrize(("queries", "masking"), NOT_FOR_CUDNN.values(), ids=NOT_FOR_CUDNN)
def test_any_other_batch_takes_the_next_backend(queries, masking, cudnn_calls):
    check("auto", queries, masking)
    with pytest.raises(ValueError, match="the cudnn backend takes only plain causal rows"):
        check("cudnn", queries, masking)
    assert not cudnn_calls


def test_the_next_backend_gives_the_logsumexp_that_cudnn_lacks(cudnn_calls):
    check("cudnn", LENGTH, Masking(CAUSAL, is_causal=True), return_logsumexp=True)
    trace(return_logsumexp=True)
    assert not cudnn_calls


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
    kinds = np.asarray(schedule.tile_kinds(Masking(mask[None], np.array([offset])), 64, 4, 8))[0]
    tiles = visible(mask)[offset : offset + 64].reshape(16, 4, 12, 8)
    np.testing.assert_array_equal(kinds == schedule.EMPTY, ~tiles.any((1, 3)))
    np.testing.assert_array_equal(kinds == schedule.FULL, tiles.all((1, 3)))


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), turn=st.sampled_from([0, 0.02, 0.3]), offset=st.integers(0, 32))
def test_with_a_window_no_tile_is_misjudged_and_a_chain_s_are_exact(seed, turn, offset):
    mask = masks.tree(random_parents(np.random.default_rng(seed), 96, turn))
    masking = Masking(mask[None], np.array([offset]), depths=masks.depths(mask[None]), window=20)
    kinds = np.asarray(schedule.tile_kinds(masking, 64, 4, 8))[0]
    tiles = visible(mask, 20)[offset : offset + 64].reshape(16, 4, 12, 8)
    for kind, truth in (schedule.EMPTY, ~tiles.any((1, 3))), (schedule.FULL, tiles.all((1, 3))):
        assert truth[kinds == kind].all()
        assert turn or (kinds[truth] == kind).all()


def test_a_window_s_tiles_on_a_tree_are_about_as_many_as_on_a_chain():
    def needed(parents):
        mask = masks.tree(parents[None])
        depths = masks.depths(mask)
        masking = Masking(masks.window(mask, 64, depths), np.int32([0]), depths=depths, window=64)
        return int((schedule.tile_kinds(masking, 8192, 64, 64) != schedule.EMPTY).sum())

    chain, tree = np.arange(-1, 8191), np.arange(-1, 8191)
    tree[3000::1000] = 1999
    assert needed(chain) == 2 * 128 - 1
    assert needed(tree) <= needed(chain) + 4 * 6  # Two tiles of a branch see two of the trunk.
