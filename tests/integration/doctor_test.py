"""`maxtext doctor` on a sound machine, and on ones with a fault that it must find."""

import json
import signal
import textwrap
import time
from pathlib import Path

import pytest

from maxtext.commands.doctor import report
from maxtext.commands.doctor.findings import Finding
from tests import helpers

# Python runs it in every process. The fault goes into the children.
SITE = """
import os, sys
is_child = "maxtext.commands.doctor.probe" in sys.orig_argv or "train" in sys.orig_argv
if is_child:
{}
"""
LEAKING_MASK = """
from maxtext_kernels import cpu, operands
real = cpu.attention
def causal(q, k, v, masking, options):
    return real(q, k, v, operands.Masking(masking.ends * 0 + k.shape[1], masking.offset), options)
if os.environ["JAX_PROCESS_ID"] == "1":
    cpu.attention = causal
"""
HANGING = """
import time
from maxtext_kernels import cpu
cpu.attention = lambda *arguments: time.sleep(1000)
"""
WITHOUT_XLA = """
from maxtext.commands.doctor import attention
attention.usable_backends = lambda: {"cpu": "", "xla": "is left out, to save time"}
"""


class Doctor:
    def __init__(self, folder):
        self.folder, self.variables = folder, {"JAX_NUM_CPU_DEVICES": 1, "XLA_FLAGS": ""}

    def with_fault(self, code):
        (site := self.folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(SITE.format(textwrap.indent(code, "    ")))
        self.variables["PYTHONPATH"] = f"{site}:{helpers.environment()['PYTHONPATH']}"
        return self

    def start(self, *arguments, processes=1, **variables):
        launcher = ["launch", "--processes", processes] if processes > 1 else []
        own = self.variables | variables
        return helpers.start(*launcher, "doctor", *arguments, cwd=self.folder, **own)

    def run(self, *arguments, **options):
        return helpers.finish(self.start(*arguments, **options))

    def written(self):
        return json.loads((self.folder / "doctor.json").read_text())

    def findings(self):
        return {finding["name"]: finding for finding in self.written()["findings"]}


@pytest.fixture
def doctor(tmp_path):
    return Doctor(tmp_path)


@pytest.mark.slow
def test_this_machine_passes_with_two_processes(doctor):
    """`.ci/run` tries one process, from the wheel."""
    secrets = {"HF_TOKEN": "hf_private", "NCCL_SECRET_THING": "private", "M_STEPS": "nonsense"}
    result = doctor.run(processes=2, NCCL_DEBUG="WARN", **secrets).succeeded()
    found = doctor.findings()
    assert doctor.written()["passed"] and result.out.count("Passed in") == 1
    assert all(name in result.out for name in found)
    assert {finding["status"] for finding in found.values()} == {"ok"}
    assert found["devices"]["figures"]["processes"] == 2
    assert len(found["attention cpu"]["figures"]["errors"]) == 12
    assert len(found["attention cpu, other layers"]["figures"]["errors"]) == 3
    assert found["attention cpu, tree"]["figures"]["times_xla"] > 0
    assert found["resuming"]["figures"]["error"] == 0
    assert found["MFU"]["figures"]["mfu"] > 0
    assert found["machine"]["figures"]["variables"]["NCCL_DEBUG"] == "WARN"
    assert "private" not in json.dumps(found) + result.out + result.log
    assert [path.name for path in doctor.folder.iterdir()] == ["doctor.json"]


@pytest.mark.slow
def test_two_nodes_check_their_collectives_together(doctor):
    job = {"NNODES": 2, "JAX_COORDINATOR_IP": "127.0.0.1", "JAX_NUM_CPU_DEVICES": 2}
    job["JAX_COORDINATOR_PORT"] = helpers.free_port()
    nodes = [doctor.start("checks=collectives", NODE_RANK=rank, **job) for rank in (0, 1)]
    first, second = (result.succeeded() for result in helpers.finish_all(nodes))
    assert "all-gather" in first.out and not second.out
    for name in "all-reduce", "all-gather", "reduce-scatter":
        finding = doctor.findings()[name]
        assert (finding["status"], finding["figures"]["devices"]) == ("ok", 4)


@pytest.mark.slow
def test_wrong_arithmetic_and_wrong_collectives_fail_it(doctor):
    fault = """
import jax
from maxtext_kernels import cpu_matmul
real = cpu_matmul.contract
cpu_matmul.contract = lambda *x: real(*x).at[5, 7].add(jax.lax.axis_index("device"))
jax.lax.psum = lambda x, axis: 2 * x
"""
    options = "checks=matmul,collectives", "skip_jax_distributed_system=True"
    result = doctor.with_fault(fault).run(*options, JAX_NUM_CPU_DEVICES=2, NODE_RANK=1)
    assert "did not pass: matmul; all-reduce." in result.failure()
    assert doctor.findings()["matmul"]["detail"] == "a wrong product on local device [1]"
    assert not doctor.written()["passed"]


@pytest.mark.slow
def test_a_grouped_matmul_that_loses_a_row_on_one_device_fails_it(doctor):
    fault = """
import jax
from maxtext_kernels import grouped
real = grouped.matmul
def losing_a_row(x, w, sizes, backend):
    return real(x, w, sizes.at[-1].add(-jax.lax.axis_index("device")), backend=backend)
grouped.matmul = losing_a_row
"""
    result = doctor.with_fault(fault).run("checks=experts", JAX_NUM_CPU_DEVICES=2)
    assert "did not pass: experts." in result.failure()
    assert doctor.findings()["experts"]["detail"] == "cpu: a wrong result on local device [1]"


@pytest.mark.slow
def test_a_kernel_that_is_wrong_in_one_process_is_named(doctor):
    result = doctor.with_fault(LEAKING_MASK + WITHOUT_XLA).run("checks=attention", processes=2)
    assert result.status == 1
    finding = doctor.findings()["attention cpu"]
    assert finding["status"] == "wrong" and finding["detail"].startswith("process 1: ")
    assert "for packed in bfloat16 with head size 64; 8 of 12 cases" in finding["detail"]


@pytest.mark.slow
def test_a_hang_is_a_finding_and_the_next_check_is_made(doctor):
    result = doctor.with_fault(HANGING + WITHOUT_XLA).run("checks=attention", "timeout_seconds=25")
    assert "did not pass: attention cpu, its process" in result.failure()
    finding = doctor.findings()["attention cpu, its process"]
    assert finding["status"] == "hung"
    assert finding["detail"] == "compiling: it was ended after timeout_seconds=25"
    assert "sitecustomize.py" in finding["log"]  # The stack.
    assert doctor.findings()["attention xla"]["status"] == "skipped"


@pytest.mark.slow
def test_a_resume_that_loses_the_optimizer_is_wrong(doctor):
    fault = """
import jax
from maxtext.run import runner
real = runner._first_state
def forgetful(*arguments):
    state = real(*arguments)
    return state | {"opt_state": jax.tree.map(lambda x: x * 0, state["opt_state"])}
runner._first_state = forgetful
"""
    assert "did not pass: resuming." in doctor.with_fault(fault).run("checks=training").failure()


def test_a_crash_is_reported_without_its_secrets(doctor):
    fault = (
        "sys.stderr.write(f\"maxtext: error: bad key {os.environ['MY_API_KEY']}\\n\"); os._exit(3)"
    )
    result = doctor.with_fault(fault).run(MY_API_KEY="open sesame")
    assert "starting: it ended with status 3: bad key <MY_API_KEY>" in result.out
    assert result.status == 1 and "sesame" not in json.dumps(doctor.written())
    assert doctor.findings()["all else"]["status"] == "skipped"


def test_a_signal_ends_it_and_its_child_and_leaves_the_results_so_far(doctor):
    noted = doctor.folder / "child"
    fault = f"import time\nopen({str(noted)!r}, 'w').write(str(os.getpid()))\ntime.sleep(1000)"
    process = doctor.with_fault(fault).start()
    while not (noted.exists() and noted.read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    result = helpers.finish(process)
    assert result.status == 143 and "versions" in result.out
    assert not doctor.written()["finished"] and not doctor.written()["passed"]
    assert not Path("/proc", noted.read_text()).exists()


def test_speeds_are_set_beside_cudnn_s_and_xla_s():
    seconds = {"gpu": 1, "cudnn": 3, "xla": 12}
    timed = [
        Finding(name, "ok", "", {"backend": name, "mask": "tree", "seconds": x})
        for name, x in seconds.items()
    ]
    details = [finding.detail for finding in report.with_peers(timed)]
    assert details == ["; 3.00x cuDNN; 12.00x XLA", "; 4.00x XLA", ""]


def test_what_is_published_has_no_password_home_folder_or_nan():
    text = f"https://me:pw@host/a in {Path.home()}/runs"
    assert report.public({"x": [text, float("nan")]}) == {
        "x": ["https://<user>@host/a in ~/runs", None]
    }


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("steps=3", "does not take 'steps'"),
        ("checks=attention,speed", "'speed' is not one of matmul"),
        ("timeout_seconds=0", "is not a positive number"),
        ("timeout_seconds=9999999999999", "can be at most"),
        ("hardware=npu", "is not cpu, gpu or tpu"),
        ("output_file=.", "must name a file"),
        ("output_file=/dev/null/doctor.json", "output_file"),
    ],
)
def test_a_wrong_option_is_refused(argument, message):
    assert message in helpers.maxtext("doctor", argument).refusal()
