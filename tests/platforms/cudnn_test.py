"""cuDNN on a pretended GPU: lowered for CUDA, and run with JAX's own attention in its place."""

import re
import types

import jax
import pytest

from maxtext.commands.doctor import attention as doctor
from maxtext.commands.doctor import measure
from maxtext.jobs.builders import model
from maxtext_kernels import dispatch, selection
from maxtext_kernels.target import Target
from tests import corpora, helpers


@pytest.fixture
def an_a100(monkeypatch):
    for module in dispatch, model:
        monkeypatch.setattr(module, "current_target", lambda: Target("gpu", "NVIDIA A100"))
    monkeypatch.setattr(Target, "is_present", True)
    monkeypatch.setattr(selection, "trial", lambda *_: "")  # selection_test.py runs it.
    yield
    selection.choose.cache_clear()


@pytest.fixture
def cudnn_calls(an_a100, monkeypatch):
    """The numbers of queries and keys that cuDNN is called with."""
    calls, real = [], jax.nn.dot_product_attention

    def stand_in(q, k, v, *, implementation, **keywords):
        calls.append((q.shape[1], k.shape[1]))
        return real(q, k, v, implementation="xla", **keywords)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


@pytest.fixture
def installed_cudnn(an_a100, monkeypatch):
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000
    )


@pytest.mark.parametrize(
    "keys", ["enable_nnx=True", "enable_nnx=False dcn_data_parallelism=2 global_batch_size=16"]
)
def test_remat_runs_the_forward_pass_once(keys, installed_cudnn):
    with helpers.job(
        *keys.split(), "dtype=bfloat16", "remat_policy=full", "scan_layers=True"
    ) as job:
        text = job.trace(job.abstract_state()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@__cudnn$fmhaSoftmax(") == text.count("@__cudnn$fmhaSoftmaxBackward(") == 1


@pytest.mark.parametrize(
    ("place", "forward_passes", "offloaded"), [("remat", 2, 0), ("device", 1, 0), ("offload", 1, 2)]
)
def test_the_context_key_decides_about_cudnn_s_results(
    place, forward_passes, offloaded, installed_cudnn
):
    replicas = "dcn_data_parallelism=2", "global_batch_size=16"
    with helpers.job("dtype=bfloat16", "remat_policy=custom", f"context={place}", *replicas) as job:
        text = job.trace(job.abstract_state()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@__cudnn$fmhaSoftmax(") == forward_passes
    # The output and the statistics, each as it is written to the host.
    written = re.findall(r'@annotate_device_placement.*"pinned_host".*-> tensor<(\S+)>', text)
    assert len({shape.rpartition("x")[2] for shape in written}) == offloaded


@pytest.mark.slow
def test_it_samples_afterwards_without_cudnn(cudnn_calls, tmp_path):
    keys = "sample_after_training=True", "max_new_tokens=2", "base_num_decoder_layers=1"
    log = helpers.Run(tmp_path).train("dtype=bfloat16", *keys, "enable_checkpointing=False").log
    assert "attention: cudnn" in log and "2 tokens in" in log
    assert set(cudnn_calls) == {(32, 32)}


@pytest.mark.parametrize("packing", [True, False])
def test_only_rows_of_one_document_go_to_cudnn(packing, cudnn_calls, tmp_path):
    data = f"train_files={corpora.write(tmp_path / 'a.jsonl', corpora.texts(9))}"
    with helpers.job("dtype=bfloat16", "dataset_type=files", data, f"packing={packing}") as job:
        job.trace(job.abstract_state())
    assert bool(cudnn_calls) != packing


@pytest.mark.slow
def test_doctor_gives_cudnn_the_mask_of_a_tree(cudnn_calls):
    case = doctor.Case("tree", jax.local_device_count(), 1600, 2, 1, 8)
    arguments = doctor._placed(case.mask()), *doctor._operands(case, "float32")
    ops = doctor._cudnn_given_a_mask, doctor._ours("reference")
    theirs, ours = (doctor._compile(op, case, "float32")(*arguments) for op in ops)
    assert (
        cudnn_calls and max(doctor._errors(*x).max() for x in zip(theirs, ours, strict=True)) < 1e-4
    )


def test_doctor_s_masked_cudnn_lowers(installed_cudnn):
    def gradient(*arguments):
        return jax.grad(lambda *x: doctor._cudnn_given_a_mask(*x).sum(), (0, 1, 2))(*arguments)

    q, k = (jax.ShapeDtypeStruct((8, 512, heads, 128), "bfloat16") for heads in (32, 8))
    program = measure.on_each_device(gradient, measure.local_mesh())
    traced = program.trace(q, k, k, jax.ShapeDtypeStruct((8, 512), "int32"))
    assert "fmhaScaleBiasSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_hosts_that_took_different_backends_stop(an_a100, monkeypatch, tmp_path):
    other = selection.BACKENDS.index("xla")
    monkeypatch.setattr(model, "cluster", types.SimpleNamespace(gather=lambda x: [[x], [other]]))
    message = helpers.Run(tmp_path).attempt("dtype=bfloat16").failure()
    assert "process 1 took the xla backend for attention, and process 0 took cudnn" in message


def test_hosts_that_took_different_backends_for_the_experts_stop(monkeypatch, tmp_path):
    other = selection.BACKENDS.index("xla")
    monkeypatch.setattr(model, "cluster", types.SimpleNamespace(gather=lambda x: [[x], [other]]))
    keys = "decoder_block=mixtral", "num_experts=4", "attention=xla"
    message = helpers.Run(tmp_path).attempt(*keys).failure()
    assert "process 1 took the xla backend for the experts, and process 0 took cpu" in message
