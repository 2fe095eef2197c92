"""compile_xla_flags."""

import pytest

from maxtext.configs import rules
from maxtext.runtime import compiler_options
from tests import helpers


def test_options_are_read_as_scripts_write_them():
    text = """ --xla_a=1 \\\n  --xla_b=true\t--xla_c='' --xla_d="x,y" --xla_e=k=v --xla_a=1 """
    expected = {"xla_a": "1", "xla_b": "true", "xla_c": "", "xla_d": "x,y", "xla_e": "k=v"}
    assert compiler_options.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xla_a=1", "'xla_a=1' is not --name=value"),
        ("--xla_a 1", "'--xla_a' is not --name=value"),
        ("--xla_a=1 --xla_a=2", "gives --xla_a two values"),
        ("--xla_gpu_autotune_level=4", "deterministic=True needs --xla_gpu_autotune_level=0"),
    ],
)
def test_a_rule_refuses_what_is_malformed(text, message):
    config = helpers.config("run_name=a", "deterministic=True", f"compile_xla_flags={text}")
    (obstacle,) = rules.obstacles(config)
    assert message in obstacle


@pytest.mark.parametrize("command", ["train", "plan"])
def test_all_that_the_compiler_refuses_is_in_one_message(command, tmp_path):
    text = "--xla_tpu_scoped_vmem_limit_kib=65536 --xla_cpu_enable_fast_min_max=true"
    text += " --xla_backend_optimization_level=high --optimization_level=x --fdo_profile=x"
    arguments = helpers.Run(tmp_path).arguments(f"compile_xla_flags={text}")
    message = helpers.maxtext(command, *arguments).refusal()
    assert "does not take --xla_tpu_scoped_vmem_limit_kib=65536 (" in message
    assert "level=high (" in message and "--optimization_level=x (" in message
    assert "fast_min_max" not in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "programs"),
    [("train", {"jit_train_step", "jit_eval_step"}), helpers.slow("plan", {"jit_train_step"})],
)
def test_options_reach_the_compiler_of_the_steps_alone(command, programs, tmp_path):
    """A length of its own keeps the steps out of the cache, whose key ignores these options."""
    text = f"--xla_dump_to={tmp_path}/dump --xla_dump_hlo_as_text=true"
    keys = f"compile_xla_flags={text}", f"max_target_length={len(command) * 4}", "steps=1"
    keys += "eval_interval=1", "eval_steps=1", "enable_checkpointing=False"
    helpers.maxtext(command, *helpers.Run(tmp_path).arguments(*keys)).succeeded()
    dumped = {path.name.split(".")[1] for path in tmp_path.glob("dump/*after_optimizations.txt")}
    assert dumped - {"jit__lambda"} == programs  # That one is the trial of the options.
