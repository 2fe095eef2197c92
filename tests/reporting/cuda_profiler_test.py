"""profiler=nsys, with a stand-in for the CUDA runtime that notes its calls in a file."""

import subprocess
import sys
import types

import pytest

from maxtext.errors import UserError
from maxtext.reporting import cuda_profiler
from tests import helpers

GPU = types.SimpleNamespace(platform="gpu", local_hardware_id=3)
CUDA_13, CUDA_12 = "nvidia/cu13/lib/libcudart.so.13", "nvidia/cuda_runtime/lib/libcudart.so.12"
STAND_IN = r"""
#include <stdio.h>
static int note(const char *call, int argument, int status) {
  FILE *file = fopen(CALLS, "a");
  fprintf(file, "{\"call\": \"%s\", \"argument\": %d}\n", call, argument);
  fclose(file);
  return status;
}
int cudaSetDevice(int device) { return note("device", device, ON_OPENING); }
int cudaProfilerStart(void) { return note("start", 0, ON_STARTING); }
int cudaProfilerStop(void) { return note("stop", 0, 0); }
"""


def build(path, calls, on_opening=0, on_starting=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    defined = f'-DCALLS="{calls}"', f"-DON_OPENING={on_opening}", f"-DON_STARTING={on_starting}"
    command = ["cc", "-shared", "-fPIC", *defined, "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    return str(path)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages. The system has no CUDA, whatever this machine has."""
    monkeypatch.syspath_prepend(folder := tmp_path / "site-packages")
    found = cuda_profiler._candidates
    monkeypatch.setattr(
        cuda_profiler, "_candidates", lambda: [x for x in found() if x.startswith(str(tmp_path))]
    )
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch):
    """It takes its CPU for a GPU."""
    opens = cuda_profiler.open_runtime
    monkeypatch.setattr(cuda_profiler, "open_runtime", lambda device: opens(GPU))
    return helpers.Run(tmp_path)


def test_the_chosen_steps_lie_between_the_calls(run, site, tmp_path, monkeypatch):
    build(site / CUDA_13, calls := tmp_path / "calls")

    def noting(self, step, *others):
        with calls.open("a") as file:
            file.write(f'{{"call": "{step}"}}\n')

    monkeypatch.setattr("maxtext.reporting.reporter.Reporter.step", noting)
    run.train("profiler=nsys", "skip_first_n_steps_for_profiler=1", "profiler_steps=2")
    order = [line.split('"')[3] for line in calls.open()]
    assert order == ["device", "0", "start", "1", "2", "stop", "3"]
    assert "--capture-range=cudaProfilerApi" in run.log
    assert not list(run.folder.rglob("*.xplane.pb"))


@pytest.mark.parametrize("place", [CUDA_13, CUDA_12, "toolkit/lib64/libcudart.so.12"])
def test_the_runtime_is_found_and_set_to_the_own_gpu(place, site, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(site / "toolkit"))
    path = build(site / place, tmp_path / "calls")
    assert cuda_profiler.open_runtime(GPU)._name == path
    assert (tmp_path / "calls").read_text() == '{"call": "device", "argument": 3}\n'


@pytest.mark.slow
def test_the_systems_loader_is_asked_too(tmp_path):
    build(tmp_path / "libcudart.so.13", tmp_path / "calls")
    program = (
        "import types; from maxtext.reporting import cuda_profiler as p; p._IN_WHEELS = (); "
        "p.open_runtime(types.SimpleNamespace(platform='gpu', local_hardware_id=1))"
    )
    variables = helpers.environment(LD_LIBRARY_PATH=tmp_path)
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
    assert '"argument": 1' in (tmp_path / "calls").read_text()


def test_a_runtime_that_the_driver_is_too_old_for_is_passed_over(site, tmp_path):
    build(site / CUDA_13, tmp_path / "calls", on_opening=35)
    with pytest.raises(UserError, match=r"libcudart\.so\.13 gave CUDA error 35"):
        cuda_profiler.open_runtime(GPU)
    older = build(site / CUDA_12, tmp_path / "calls")
    assert cuda_profiler.open_runtime(GPU)._name == older


def test_a_start_that_fails_costs_only_a_warning(run, site, tmp_path):
    build(site / CUDA_12, tmp_path / "calls", on_starting=5)
    assert "cudaProfilerStart gave CUDA error 5" in run.train("profiler=nsys").log
    assert "stop" not in (tmp_path / "calls").read_text()


def test_it_is_refused_without_the_library(run, site):
    assert "or set CUDA_HOME" in run.attempt("profiler=nsys").refusal()
    assert not run.folder.exists()


@pytest.mark.parametrize(("keys", "cause"), [([], "on a CPU"), (["hardware=tpu"], "hardware=tpu")])
def test_it_is_refused_on_another_device(keys, cause, tmp_path):
    message = helpers.Run(tmp_path).attempt("profiler=nsys", *keys).refusal()
    assert cause in message and "use profiler=xplane" in message
    assert not list(tmp_path.iterdir())
