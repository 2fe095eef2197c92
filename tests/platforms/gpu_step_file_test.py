"""train_compile as MaxText's users call it, through the H100's compiler."""

from tests import helpers


def test_a_plan_for_absent_gpus_stores_no_program_and_says_so(tmp_path):
    file = f"compiled_trainstep_file={tmp_path}/step.pickle"
    keys = "compile_topology=a3", "compile_topology_num_slices=2", file
    keys += ("compile_xla_flags=--xla_gpu_enable_triton_gemm=false",)
    process = helpers.start(*helpers.SIZE, *keys, module="maxtext.trainers.pre_train.train_compile")
    plan = helpers.finish(process).succeeded()
    assert plan.out.startswith("16 x NVIDIA H100")
    assert "so it holds no program" in plan.log
    assert "planned for absent GPUs" in helpers.Run(tmp_path).train(file).log
