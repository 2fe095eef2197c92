"""Options that must show in the program that XLA is given."""

import contextlib
import re

import jax
import pytest

from tests import helpers, programs

every_api = pytest.mark.parametrize("api", helpers.APIS.values(), ids=helpers.APIS)


@contextlib.contextmanager
def lowered(*arguments):
    with helpers.job(*arguments) as job:
        yield job.lower(job.abstract_state())


def text(*arguments):
    with lowered(*arguments) as program:
        return program.as_text()


def matmuls(program):
    return re.findall(r"stablehlo\.dot_general.*", program)


@every_api
@pytest.mark.parametrize(("quantization", "operand"), [("int8", "i8"), ("fp8", r"f8E\w+")])
def test_all_three_matmuls_of_each_dense_layer_are_quantised(api, quantization, operand):
    dots = matmuls(text(*api, f"quantization={quantization}", "remat_policy=none"))
    both = rf"\(tensor<[\dx]+{operand}>, tensor<[\dx]+{operand}>\)"
    assert sum(bool(re.search(both, dot)) for dot in dots) == 3 * 7


@every_api
def test_remat_recomputes_matmuls_but_never_attention(api):
    programs = [
        text(*api, f"remat_policy={name}") for name in ("none", "minimal", "save_qkv_proj", "full")
    ]
    plain, minimal, partly, full = (len(matmuls(program)) for program in programs)
    assert plain == minimal < partly < full
    assert programs[0].count("rsqrt") < programs[1].count("rsqrt")
    assert [program.count("@maxtext_attention_forward") for program in programs] == [1] * 4


@every_api
def test_a_scan_holds_one_copy_of_the_block(api):
    scanned, unscanned = (
        text(*api, f"scan_layers={x}", "base_num_decoder_layers=3") for x in (True, False)
    )
    assert scanned.count("@maxtext_attention_backward") == 1
    assert unscanned.count("@maxtext_attention_backward") == 3


def test_matmul_precision():
    assert {"HIGHEST" in dot for dot in matmuls(text("matmul_precision=highest"))} == {True}
    assert {"HIGHEST" in dot for dot in matmuls(text())} == {False}


def test_shardy_can_be_switched_off():
    assert "sdy." not in text("shardy=False")
    assert "sdy." in text("shardy=True")


def test_the_state_has_the_dtypes_and_the_memory_that_were_asked_for():
    with lowered("optimizer_memory_host_offload=True", "mu_dtype=bfloat16") as program:
        state, _ = program.compile().output_shardings
        shapes, _ = program.out_info
    adam = state["opt_state"][0]
    assert {x.memory_kind for x in jax.tree.leaves([adam.mu, adam.nu])} == {"pinned_host"}
    assert {x.memory_kind for x in jax.tree.leaves(state["params"])} == {"device"}
    assert {x.dtype.name for x in jax.tree.leaves(shapes["opt_state"][0].mu)} == {"bfloat16"}
    assert {x.dtype.name for x in jax.tree.leaves(shapes["opt_state"][0].nu)} == {"float32"}


def test_the_kernel_runs_on_each_shard_with_no_gather_of_its_operands():
    with lowered("ici_tensor_parallelism=2", "max_target_length=48") as program:
        compiled = program.compile().as_text()
    calls = [
        line
        for line in compiled.splitlines()
        if "maxtext_attention_" in line and "custom-call(" in line
    ]
    assert len(calls) == 2
    assert all("f32[2,48,2,8]" in call and "f32[2,48,1,8]" in call for call in calls)
    assert not re.search(r"f32\[\d+,48,\d+,8\]\S* all-gather", compiled)


@pytest.mark.parametrize(
    "change", ["ici_tensor_parallelism=2", helpers.slow("enable_nnx=False scan_layers=False")]
)
def test_accumulated_gradients_cross_nodes_once_a_step(change):
    keys = "dcn_data_parallelism=2", "gradient_accumulation_steps=4", *change.split()
    with helpers.job(*keys) as job:
        found = programs.collectives(job.lower(job.abstract_state()).compile().as_text())
        share = job.model.parameter_count / 4
    assert any(x.is_in_a_loop for x in found)  # Those within a node.
    across = [x for x in found if x.crosses(devices_in_a_node=4)]
    assert not any(x.is_in_a_loop for x in across)
    assert sum(x.elements for x in across) == pytest.approx(share, rel=0.01)


@pytest.mark.slow
def test_a_divided_update_sends_no_more_than_its_result_across_nodes():
    def across(*keys):
        with helpers.job("dcn_data_parallelism=2", *keys) as job:
            found = programs.collectives(job.lower(job.abstract_state()).compile().as_text())
        return sum(x.elements for x in found if x.crosses(devices_in_a_node=4))

    plain = across()
    with jax.set_mesh(helpers.mesh()):
        share = helpers.model().parameter_count / 4
    for change in "shard_optimizer_over_data=True", "opt_type=muon":
        assert 0.5 * share < across(change) - plain < 1.02 * share


@pytest.mark.slow
def test_offloading_repeats_none_of_muons_work():
    keys = "opt_type=muon", "trainable_parameters_mask=[mlp]"
    plain, offloaded = (text(*keys, f"optimizer_memory_host_offload={x}") for x in (False, True))
    assert plain.count("stablehlo.all_to_all") == offloaded.count("stablehlo.all_to_all") > 0
